"""`cp.async`. A copy arrives only once it is waited for, so a missing wait shows as junk."""

from __future__ import annotations

from gpu.software.native.abi import MAX_COPIES, Copies
from gpu.software.native.primitives import copy_bytes, fill_with_junk, fill_with_zeros


def start_copy(copies: Copies, target: int, source: int, size: int, length: int) -> int:
    """`length` bytes come from `source`, and zeros follow up to `size`."""
    if copies.started - copies.finished == MAX_COPIES:
        finish_oldest(copies)
    copy = copies.pending[copies.started % MAX_COPIES]
    copy.target = target
    copy.source = source
    copy.size = size
    copy.length = length
    copy.group = copies.groups
    copies.started += 1
    fill_with_junk(target, size)
    return 0


def await_copies(copies: Copies, newest: int) -> int:
    """Finishes all but the `newest` committed groups; with -1, what is not committed too."""
    while copies.finished < copies.started:
        if copies.pending[copies.finished % MAX_COPIES].group >= copies.groups - newest:
            break
        finish_oldest(copies)
    return 0


def finish_oldest(copies: Copies) -> None:
    copy = copies.pending[copies.finished % MAX_COPIES]
    copies.finished += 1
    if copy.length < copy.size:
        fill_with_zeros(copy.target, copy.size)
    copy_bytes(copy.target, copy.source, copy.length)
