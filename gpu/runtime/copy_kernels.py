"""Kernels that stand in for a graph's small copy and memset nodes.

Each change between a GPU's copy engine and its multiprocessors costs microseconds, and a graph
of kernels alone is cheaper to launch. These read and write the staging where it is, over the bus.
"""

from __future__ import annotations

import struct
from math import gcd

from gpu.driver.interface import Driver, Kernel, Memcpy, Memset, Work

_BLOCK = 256
_WIDTHS = (1, 2, 4)

# PTX, since a worker has no compiler but the driver's.
_HEADER = ".version 7.8\n.target sm_{target}\n.address_size 64\n"
_WAIT = """
    griddepcontrol.wait;
    mov.u32 end, %nctaid.x;
    setp.le.u32 few, end, {multiprocessors};
    @few griddepcontrol.launch_dependents;
"""
"""With few blocks, the next kernel can start at once, and fetch its weights beside this one."""
_KERNEL = """
.visible .entry {name}{width}(.param .u64 target, .param .u64 source, .param .u32 count) {{
    .reg .pred past, few;
    .reg .u32 block, thread, index, end;
    .reg .u64 to, value;
    {wait}
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 index, block, {block}, thread;
    ld.param.u32 end, [count];
    setp.ge.u32 past, index, end;
    @past ret;
    ld.param.u64 value, [source];
    {fetch}
    ld.param.u64 to, [target];
    mad.wide.u32 to, index, {width}, to;
    st.global.u{bits} [to], value;
    ret;
}}
"""
_FETCH = {
    "copy": "mad.wide.u32 value, index, {width}, value; ld.global.u{bits} value, [value];",
    "fill": "",  # Its source is the value itself.
}


def _ptx(name: str, width: int, wait: str) -> str:
    sizes = {"width": width, "bits": 8 * width}
    return _KERNEL.format(
        name=name, block=_BLOCK, wait=wait, fetch=_FETCH[name].format(**sizes), **sizes
    )


class CopyKernels:
    """One set serves a whole context, and lasts as long."""

    def __init__(self, driver: Driver, limit: int) -> None:
        """They take work of up to `limit` elements."""
        self._limit = limit
        self._waits = driver.info.arch >= 90
        if limit:
            header = _HEADER.format(target=90 if self._waits else 75)
            wait = _WAIT.format(multiprocessors=driver.info.multiprocessors) * self._waits
            kinds = [(name, width) for name in _FETCH for width in _WIDTHS]
            module = driver.load_module(b"", header + "".join(_ptx(*kind, wait) for kind in kinds))
            self._functions = {(n, w): driver.function(module, f"{n}{w}") for n, w in kinds}

    def quickest(self, work: Work) -> Work:
        """Only the size decides, since a patch may move a node's ends but not change its type."""
        match work:
            case Memcpy(target, source, size) if size // gcd(size, 4) <= self._limit:
                width = gcd(target, source, size, 4)
                return self._kernel("copy", width, target, source, size // width)
            case Memset(target, value, width, elements) if elements <= self._limit:
                return self._kernel("fill", width, target, value, elements)
        return work

    def _kernel(self, name: str, width: int, target: int, source: int, count: int) -> Kernel:
        args = struct.pack("<Q", target), struct.pack("<Q", source), struct.pack("<I", count)
        grid = -(-count // _BLOCK), 1, 1
        return Kernel(
            self._functions[name, width], grid, (_BLOCK, 1, 1), 0, args, programmatic=self._waits
        )
