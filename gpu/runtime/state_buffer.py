"""One session's state on the device, and how it comes from and goes to the session's slot."""

from __future__ import annotations

from gpu.driver.interface import DriverError, Memcpy, Memset
from gpu.errors import Code, Failure
from gpu.pipeline.plan import PIECE, Home
from gpu.runtime.commit import Commit
from gpu.runtime.loaded_program import Addresses, LoadedProgram
from gpu.runtime.messages import NOWHERE, StateMove
from gpu.runtime.state_slot import DATA_AT, StateSlot, pieces_of, stamp_at
from gpu.runtime.translate import failing_as, translate
from gpu.runtime.undo import transaction


class StateBuffer:
    """Lanes are bound to one. It runs one replay at a time."""

    def __init__(self, loaded: LoadedProgram) -> None:
        self.stamp = 0
        """That of the state which it holds; 0 while that is undefined."""
        self.unsaved = NOWHERE
        """The slot that its state belongs in, if no commit has sent it there."""
        self.users = 0
        self.addresses: Addresses = {}
        self._context = context = loaded.context
        self._layout = layout = loaded.state_layout
        self._largest = max(layout.regions, key=lambda name: layout.regions[name].size)

        memory = context.memory
        with transaction() as self._undo:
            undo, sizes = self._undo, {self._largest: layout.device_size}
            (self._block,) = memory.allocate(loaded.heap, sizes, undo).values()
            for name, region in layout.regions.items():
                pieces = pieces_of(region)
                self.addresses[Home.STATE, name] = memory.part(
                    name, self._block, DATA_AT + region.offset, region.size, undo
                )
                self.addresses[Home.MARKS, name] = memory.part(
                    name, self._block, layout.marks_at + pieces.start, len(pieces), undo
                )
            self._commit = (
                Commit(context, layout, self._block, undo) if layout.most_changes else None
            )

    def close(self) -> None:
        with self._undo:
            if self.unsaved != NOWHERE and self.stamp:
                self.save(self.unsaved)

    def begin(self, move: StateMove, stream: int) -> None:
        """Has the device hold the state that a replay starts from, and is about to change."""
        if self.stamp != move.stamp:
            if stamp_at(self._context.arena.memory, move.slot) != move.stamp:
                raise state_lost()
            self.stamp = 0
            self._upload(move.slot, stream)
        self.stamp, self.unsaved = 0, NOWHERE

    def commit(self, move: StateMove, stream: int) -> None:
        """Queues the sending of the changes. That is safe before the replay is known to succeed."""
        if move.commit and self._commit:
            try:
                self._commit.launch(self._pin(move.slot), stream)
            except DriverError as error:
                raise translate(error, Code.DeviceToHost, field=self._largest) from error
        elif move.commit:
            self._slot(move.slot).clear_changes()

    def succeed(self, move: StateMove) -> None:
        self.stamp = move.next_stamp
        if move.next_stamp and not move.commit:
            self.unsaved = move.slot

    def save(self, offset: int) -> None:
        """Copies the whole state to a slot, while no replay runs on it."""
        slot = self._slot(offset)
        if slot.stamp != self.stamp:
            target, slot.stamp = self._pin(offset) + DATA_AT, 0
            with failing_as(Code.DeviceToHost, field=self._largest):
                if self._layout.size:
                    self._context.copy(Memcpy(target, self._block + DATA_AT, self._layout.size))
            slot.stamp = self.stamp
        self.unsaved = NOWHERE

    def _upload(self, slot: int, stream: int) -> None:
        layout, enqueue = self._layout, self._context.driver.enqueue
        data, committed = self._block + DATA_AT, self._block + layout.committed_at
        source = self._pin(slot) + DATA_AT
        with failing_as(Code.HostToDevice, field=self._largest):
            if layout.size:
                enqueue(stream, Memcpy(data, source, layout.size))
            for run in layout.compared:
                enqueue(stream, Memcpy(committed, data + run.start * PIECE, len(run) * PIECE))
                committed += len(run) * PIECE
            if layout.marked:  # What a replay without a commit marked is no change now.
                enqueue(stream, Memset(self._block + layout.marks_at, 0, 1, layout.size // PIECE))

    def _pin(self, slot: int) -> int:
        return self._context.pins.pin("state", slot, self._layout.slot_size)

    def _slot(self, offset: int) -> StateSlot:
        return StateSlot(self._layout, self._context.arena.memory, offset)


def state_lost() -> Failure:
    return Failure(Code.StateLost, "it has no checkpoint, and its worker has restarted")
