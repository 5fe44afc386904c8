"""Launch sizes, as expressions: the host picks them for each shape, and nothing recompiles."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from gpu.pipeline.expressions import ONE, Expression, cdiv, clog2, integer, maximum, minimum
from gpu.pipeline.model import Shape

BLOCK = 256
WARP = 32
TILE = 64
MAX_SPLIT_BLOCKS = 1024
"""Enough to fill any GPU. Rows are split only to come up to this."""

_BUSY_THREADS = 1 << 17
_LANE_ELEMENTS = 8
_SPLIT_LANE_ELEMENTS = 16


class RowLaunch(NamedTuple):
    groups: Expression
    """How many blocks cover the rows."""
    splits: Expression
    """How many blocks share each row."""
    block: Shape
    split_groups: Expression
    """`groups` if rows are split at this shape, else 0."""
    partials: Expression
    """How many totals the blocks of split rows hand over."""


def _power_of_two(at_least: Expression) -> Expression:
    return ONE << clog2(at_least)


@lru_cache(maxsize=1024)
def row_launch(rows: Expression, columns: Expression, strided: bool, split: bool) -> RowLaunch:
    """Whatever is adjacent in memory goes along the block's x, so that loads coalesce."""
    if strided:
        most = integer(BLOCK) // minimum(_power_of_two(rows), WARP)
    else:  # With rows enough to fill the GPU, a warp for each saves the barriers.
        wanted = _power_of_two(cdiv(_BUSY_THREADS, maximum(rows, 1)))
        most = minimum(maximum(wanted, WARP), BLOCK)
        split = split and (columns.constant is None or columns.constant > BLOCK * _LANE_ELEMENTS)
    lanes = minimum(_power_of_two(cdiv(columns, _LANE_ELEMENTS)), most)
    abreast = integer(BLOCK) // lanes
    groups = cdiv(rows, abreast)
    splits = ONE
    worthwhile = columns // (lanes * _SPLIT_LANE_ELEMENTS)
    if split and worthwhile.constant not in (0, 1):
        splits = maximum(minimum(worthwhile, integer(MAX_SPLIT_BLOCKS) // maximum(groups, 1)), 1)
    block = (abreast, lanes) if strided else (lanes, abreast)
    is_split = minimum(splits - 1, 1)
    return RowLaunch(groups, splits, block, groups * is_split, rows * splits * is_split)
