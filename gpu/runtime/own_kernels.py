"""Loads and launches the worker's own kernels: PTX, since its only compiler is the driver's."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from string import Template

from gpu.driver.interface import Driver, Kernel

BLOCK = 256

_HEADER = ".version 7.8\n.target sm_{target}\n.address_size 64\n"
_WAIT = """{{
    .reg .pred few;
    .reg .u32 blocks;
    griddepcontrol.wait;
    mov.u32 blocks, %nctaid.x;
    setp.le.u32 few, blocks, {multiprocessors};
    @few griddepcontrol.launch_dependents;
}}"""
"""With few blocks, the next kernel can start at once, and fetch its weights beside this one."""


class OwnKernels:
    """A module that lasts as long as its context."""

    def __init__(self, driver: Driver, ptx: str, signatures: Mapping[str, str]) -> None:
        """Each kernel starts with `$wait`. Its signature has a `struct` code for each parameter."""
        self._waits = driver.info.arch >= 90
        wait = _WAIT.format(multiprocessors=driver.info.multiprocessors) * self._waits
        header = _HEADER.format(target=90 if self._waits else 75)
        module = driver.load_module(b"", header + Template(ptx).substitute(wait=wait))
        self._kernels = {
            name: (driver.function(module, name), codes) for name, codes in signatures.items()
        }

    def launch(self, name: str, threads: int, *args: int) -> Kernel:
        function, codes = self._kernels[name]
        grid, packed = (-(-threads // BLOCK), 1, 1), tuple(map(struct.pack, codes, args))
        return Kernel(function, grid, (BLOCK, 1, 1), 0, packed, programmatic=self._waits)
