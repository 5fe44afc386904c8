"""A session's host memory: its whole state, and what the last replay changed.

stamp, count   two uint64, in a piece of their own
data           the state, each tensor from the start of a piece
contents       the pieces that changed
pieces         which those are, as uint32
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu.pipeline.plan import PIECE, Region
from gpu.pipeline.program import Program
from gpu.pipeline.sizes import round_up
from gpu.runtime.commit_kernels import MARKS_A_THREAD

COUNT_AT, DATA_AT = 8, PIECE
_LARGE_ALIGNMENT = MARKS_A_THREAD * PIECE
_SMALL = 16 << 10
"""A tensor of up to this size is sent sooner than its changes are found."""


def pieces_of(region: Region) -> range:
    return range(region.offset // PIECE, -(-(region.offset + region.size) // PIECE))


class StateLayout:
    """Where a program's state lies, in a slot and on the device, and how changes are found.

    `regions` and `size` follow from the tensors' names, types and shapes alone.
    """

    def __init__(self, program: Program) -> None:
        self.regions: dict[str, Region] = {}
        self.size = 0
        # The small ones first, so that their marks stay apart from those that are looked at.
        for is_large in False, True:
            for name, region in sorted(program.state.items()):
                if (region.size > _SMALL) == is_large:
                    self.size = round_up(self.size, _LARGE_ALIGNMENT if is_large else PIECE)
                    self.regions[name] = region._replace(offset=self.size)
                    self.size += round_up(region.size, PIECE)

        self.whole: list[range] = []
        """The pieces that every commit sends."""
        self.marked: list[range] = []
        """Those whose kernels mark what they store."""
        self.compared: list[range] = []
        """Those that are compared with a copy of what was committed."""
        for name, region in self.regions.items():
            if name not in program.state_written or not region.size:
                continue
            if region.size <= _SMALL or not program.checkpoint:
                _extend(self.whole, pieces_of(region))
            else:
                marked = name in program.state_marked
                _extend(self.marked if marked else self.compared, pieces_of(region))

        self.most_changes = sum(map(len, (*self.whole, *self.marked, *self.compared)))
        self.contents_at = DATA_AT + self.size
        self.pieces_at = self.contents_at + self.most_changes * PIECE
        self.slot_size = self.pieces_at + 4 * self.most_changes

        # On the device the data lies as it does in a slot, and the rest follows.
        self.marks_at = DATA_AT + self.size + PIECE
        self.list_at = self.marks_at + round_up(self.size // PIECE, PIECE)
        self.committed_at = self.list_at + round_up(4 * self.most_changes, PIECE)
        self.device_size = self.committed_at + sum(map(len, self.compared)) * PIECE


def _extend(runs: list[range], pieces: range) -> None:
    if runs and runs[-1].stop == pieces.start:
        pieces = range(runs.pop().start, pieces.stop)
    runs.append(pieces)


def stamp_at(memory: Any, offset: int) -> int:
    """That of a slot of any layout."""
    return int.from_bytes(memory[offset : offset + COUNT_AT], "little")


class StateSlot:
    """Views of the slot at `offset` in `memory`."""

    def __init__(self, layout: StateLayout, memory: Any, offset: int) -> None:
        def view(shape: tuple[int, ...], dtype: type, at: int) -> NDArray[Any]:
            return np.ndarray(shape, dtype, memory, offset + at)

        self._header = view((2,), np.uint64, 0)
        self.data = view((layout.size,), np.uint8, DATA_AT)
        self._contents = view((layout.most_changes, PIECE), np.uint8, layout.contents_at)
        self._pieces = view((layout.most_changes,), np.uint32, layout.pieces_at)

    @property
    def stamp(self) -> int:
        """That of the state in `data`; 0 for none."""
        return int(self._header[0])

    @stamp.setter
    def stamp(self, stamp: int) -> None:
        self._header[0] = stamp

    def changes(self) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
        """The numbers and the contents of the pieces that the last commit sent, in any order."""
        count = int(self._header[1])
        return self._pieces[:count], self._contents[:count]

    def clear_changes(self) -> None:
        self._header[1] = 0

    def apply(self, stamp: int) -> None:
        """Brings `data` up to date with the changes, which make it the state `stamp`."""
        pieces, contents = self.changes()
        self.data.reshape(-1, PIECE)[pieces] = contents
        self.stamp = stamp
