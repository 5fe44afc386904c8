"""Kernels that stand in for a graph's small copy and memset nodes.

Each change between a GPU's copy engine and its multiprocessors costs microseconds, and a graph
of kernels alone is cheaper to launch. These read and write the staging where it is, over the bus.
"""

from __future__ import annotations

from math import gcd

from gpu.driver.interface import Driver, Memcpy, Memset, Work
from gpu.runtime.own_kernels import BLOCK, KernelSource, OwnKernels

_WIDTHS = (1, 2, 4)
_KERNEL = """
.visible .entry {name}{width}(.param .u64 target, .param .u64 source, .param .u32 count) {{
    .reg .pred past;
    .reg .u32 block, thread, index, end;
    .reg .u64 to, value;
    $wait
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


def _ptx(name: str, width: int) -> str:
    sizes = {"width": width, "bits": 8 * width}
    return _KERNEL.format(name=name, block=BLOCK, fetch=_FETCH[name].format(**sizes), **sizes)


class CopyKernels:
    """One set serves a whole context, and lasts as long."""

    def __init__(self, driver: Driver, limit: int) -> None:
        """They take work of up to `limit` elements."""
        self._limit = limit
        if limit:
            kinds = {f"{name}{width}": _ptx(name, width) for name in _FETCH for width in _WIDTHS}
            source = KernelSource("".join(kinds.values()), dict.fromkeys(kinds, "QQI"))
            self._kernels = OwnKernels(driver, source)

    def quickest(self, work: Work) -> Work:
        """Only the size decides, since a patch may move a node's ends but not change its type."""
        match work:
            case Memcpy(target, source, size) if size // gcd(size, 4) <= self._limit:
                width = gcd(target, source, size, 4)
                return self._kernel("copy", width, target, source, size // width)
            case Memset(target, value, width, elements) if elements <= self._limit:
                return self._kernel("fill", width, target, value, elements)
        return work

    def _kernel(self, name: str, width: int, target: int, source: int, count: int) -> Work:
        return self._kernels.launch(f"{name}{width}", count, target, source, count)
