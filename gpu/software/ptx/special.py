"""The special registers, such as `%tid.x`."""

from __future__ import annotations

import re
from collections.abc import Callable

from gpu.software.ir import U32, U64, Value
from gpu.software.memory import GRID_SLOT, base_of
from gpu.software.native.abi import WARP
from gpu.software.native.primitives import read_clock
from gpu.software.ptx.emitter import Emitter
from gpu.software.ptx.layout import RESERVED_SHARED

LEFT_OUT = re.compile(r"%(n?cluster|is_explicit_cluster|aggr_smem|pm\d|current_graph_exec)")


def _lanes_below(emitter: Emitter, *, inclusive: bool) -> Value:
    return (emitter.constant(U32, 1 + inclusive) << emitter.lane) - 1


def _reserved_shared(emitter: Emitter, offset: int) -> Value:
    return emitter.constant(U32, emitter.layout.offsets[RESERVED_SHARED] + offset)


def _grid_workspace(emitter: Emitter) -> Value:
    """Cooperative groups find it through two environment registers; null in any other launch."""
    return emitter.constant(U64, base_of(GRID_SLOT)).where(
        emitter.launch.field("cooperative").load().eq(0), 0
    )


_FIXED: dict[str, Callable[[Emitter], Value]] = {
    "%laneid": lambda e: e.lane,
    "%warpid": lambda e: e.thread.to(U32) / WARP,
    "%nwarpid": lambda e: e.constant(U32, 64),
    "%smid": lambda e: e.constant(U32, 0),
    "%nsmid": lambda e: e.constant(U32, 1),
    "%gridid": lambda e: e.constant(U64, 0),
    "%lanemask_eq": lambda e: e.constant(U32, 1) << e.lane,
    "%lanemask_lt": lambda e: _lanes_below(e, inclusive=False),
    "%lanemask_le": lambda e: _lanes_below(e, inclusive=True),
    "%lanemask_ge": lambda e: ~_lanes_below(e, inclusive=False),
    "%lanemask_gt": lambda e: ~_lanes_below(e, inclusive=True),
    "%dynamic_smem_size": lambda e: e.launch.field("dynamic_shared").load(),
    "%total_smem_size": lambda e: e.shared_size,
    "%reserved_smem_offset_begin": lambda e: _reserved_shared(e, 0),
    "%reserved_smem_offset_0": lambda e: _reserved_shared(e, 0),
    "%reserved_smem_offset_1": lambda e: _reserved_shared(e, 0),
    "%reserved_smem_offset_end": lambda e: _reserved_shared(e, RESERVED_SHARED.size),
    "%reserved_smem_offset_cap": lambda e: _reserved_shared(e, RESERVED_SHARED.size),
    **{f"%envreg{number}": lambda e: e.constant(U32, 0) for number in range(32)},
    "%envreg1": lambda e: _grid_workspace(e) >> 32,
    "%envreg2": _grid_workspace,
}
_BY_AXIS: dict[str, Callable[[Emitter, int], Value]] = {
    "%tid": lambda e, axis: e.given("%" + "xyz"[axis], U32),
    "%ntid": lambda e, axis: e.context.field("shape").item(axis).load(),
    "%ctaid": lambda e, axis: e.context.field("index").item(axis).load(),
    "%nctaid": lambda e, axis: e.launch.field("grid").item(axis).load(),
}
_CLOCK_SHIFTS = {
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), 0),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), 32),
}


def special_register(emitter: Emitter, name: str) -> Value | None:
    stem, _, axis = name.partition(".")
    if stem in _BY_AXIS and axis in ("x", "y", "z"):
        return emitter.hoisted(name, lambda: _BY_AXIS[stem](emitter, "xyz".index(axis)))
    if name in _FIXED:
        return emitter.hoisted(name, lambda: _FIXED[name](emitter))
    if name in _CLOCK_SHIFTS:
        return read_clock(emitter.context).bits >> _CLOCK_SHIFTS[name]
    return None
