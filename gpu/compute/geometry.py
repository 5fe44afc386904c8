"""Launch sizes, as expressions: the host picks them for each shape, and nothing recompiles."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from gpu.compute.sizes import at_most, power_of_two
from gpu.driver.interface import DeviceInfo
from gpu.pipeline.expressions import ONE, Expression, Operand, cdiv, integer, maximum, minimum

BLOCK = 256
WARP = 32
ONE_BLOCK = 8192
"""Up to this many elements, a step in one block takes less time than a launch does."""
MAX_SPLIT_BLOCKS = 1024
"""Enough to fill any GPU. Work is split only to come up to this."""

_BUSY_THREADS = 1 << 17
_LANE_ELEMENTS = 8
_SPLIT_LANE_ELEMENTS = 16
_SHORT_BLOCK = 1 << 17


class Grid(NamedTuple):
    groups: Expression
    """How many blocks cover the rows."""
    splits: Expression = ONE
    """How many blocks share each row."""

    @property
    def split_groups(self) -> Expression:
        """`groups` if rows are split at this shape, else 0."""
        return self.groups * minimum(self.splits - 1, 1)


def split_grid(groups: Expression, worthwhile: Expression, most: int = MAX_SPLIT_BLOCKS) -> Grid:
    """Shares each row among up to `worthwhile` blocks, while there are fewer than `most` in all."""
    if worthwhile.constant in (0, 1):
        return Grid(groups)
    return Grid(groups, maximum(minimum(worthwhile, integer(most) // maximum(groups, 1)), 1))


@lru_cache(maxsize=1024)
def row_launch(
    rows: Expression, columns: Expression, run: int, strided: bool, split: bool
) -> tuple[Expression, Grid]:
    """The lanes of a row, and the grid. A thread takes `run` neighbours in memory at once."""
    each = _LANE_ELEMENTS
    if strided:
        rows = cdiv(rows, run)
        # Threads abreast need only cover a line of the cache, and very many rows need few lanes.
        most = integer(BLOCK) // minimum(power_of_two(rows), WARP // min(run, 4))
        most = minimum(most, power_of_two(cdiv(4 * _BUSY_THREADS, maximum(rows, 1))))
        each //= min(run, 2)
    else:  # With rows enough to fill the GPU, a warp for each saves the barriers.
        wanted = power_of_two(cdiv(_BUSY_THREADS, maximum(rows, 1)))
        most, each = minimum(maximum(wanted, WARP), BLOCK), max(each, 2 * run)
        split = split and (columns.constant is None or columns.constant > BLOCK * each)
    lanes = power_of_two(cdiv(columns, each))
    if strided or lanes.constant is None or lanes.constant > WARP:
        lanes = minimum(lanes, most)
    groups = cdiv(rows, integer(BLOCK) // lanes)
    worthwhile = columns // (lanes * max(_SPLIT_LANE_ELEMENTS, 2 * each)) if split else ONE
    return lanes, split_grid(groups, worthwhile)


def starts_next(blocks: Expression, elements: Operand, device: DeviceInfo) -> Expression:
    """1 if a kernel should let the next one start early, given the elements that a block reads.

    That pays only from a short kernel with at most one block a multiprocessor.
    """
    return at_most(blocks, device.multiprocessors) * at_most(elements, _SHORT_BLOCK)
