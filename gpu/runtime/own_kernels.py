"""Loads and launches the worker's own kernels: PTX, since its only compiler is the driver's."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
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


@dataclass(eq=False, frozen=True)
class KernelSource:
    ptx: str
    """A kernel for `launch` starts with `$wait`."""
    signatures: Mapping[str, str]
    """For each kernel, the `struct` codes of its parameters."""


class OwnKernels:
    """A module that lasts as long as its context."""

    def __init__(self, driver: Driver, source: KernelSource) -> None:
        self._waits = driver.info.arch >= 90
        wait = _WAIT.format(multiprocessors=driver.info.multiprocessors) * self._waits
        header = _HEADER.format(target=90 if self._waits else 75)
        module = driver.load_module(b"", header + Template(source.ptx).substitute(wait=wait))
        self._kernels = {
            name: (driver.function(module, name), codes)
            for name, codes in source.signatures.items()
        }

    def function(self, name: str) -> int:
        return self._kernels[name][0]

    def launch(self, name: str, threads: int, *args: int) -> Kernel:
        function, codes = self._kernels[name]
        grid, packed = (-(-threads // BLOCK), 1, 1), tuple(map(struct.pack, codes, args))
        return Kernel(function, grid, (BLOCK, 1, 1), 0, packed, programmatic=self._waits)
