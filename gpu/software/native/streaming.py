"""Prefetches the tensors that a run of blocks steps through.

A thread's bounds checks are so long that the CPU sees few loads at a time, and waits for each.
"""

from __future__ import annotations

from gpu.software.memory import DEVICE, FIRST_SLOT, READ_ONLY, SLOT_SHIFT, SLOTS
from gpu.software.native.abi import MAX_STREAMS, Block
from gpu.software.native.primitives import prefetch

_CACHE_LINE = 64
_WIDEST_ACCESS = 16
_FEWEST_BLOCKS = 16


def prefetch_streams(block: Block, done: int, total: int) -> None:
    """Called before each block of a run. The first two show how its addresses move."""
    if total < _FEWEST_BLOCKS:
        return
    for check in range(min(block.program.check_count, MAX_STREAMS)):
        stream = block.streams[check]
        if done == 0:
            stream.start = host_address(block, check)
        elif done == 1:
            stride = host_address(block, check) - stream.start
            widest = block.shape[0] * block.shape[1] * block.shape[2] * _WIDEST_ACCESS
            stream.stride = stride if stride > 0 and stride <= widest else 0
        else:
            ahead = stream.start + (done + 2) * stream.stride
            for offset in range(0, stream.stride, _CACHE_LINE):
                prefetch(ahead + offset)


def host_address(block: Block, check: int) -> int:
    """That of the first thread's access, or 0 unless it is global and follows from the indexes."""
    address: int = block.program.find_culprit(block, 0, check, 0) & ~READ_ONLY
    slot = address >> SLOT_SHIFT & SLOTS - 1
    if not address & DEVICE or slot < FIRST_SLOT:
        return 0
    extent = block.program.extents[slot]
    host: int = extent.host + address - extent.base
    return host
