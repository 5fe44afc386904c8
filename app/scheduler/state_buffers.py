"""Which session's state lies where in one worker, so that sessions run side by side and stay."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass

from app.scheduler.attempt import Attempt
from app.scheduler.command_channel import WorkerGone
from app.scheduler.inventory import WorkerInventory
from app.scheduler.programs import ProgramRecord
from app.scheduler.tasks import spawn
from app.scheduler.worker_client import WorkerClient
from gpu.errors import Code, Failure
from gpu.runtime.messages import NOWHERE, PinSlot, SaveState, StateMove, UnpinSlots

_MOST = 256
_MOST_SMALL = 32
_SMALL = 64 << 10
"""State of up to this size is uploaded sooner than a graph is captured for a buffer of its own."""
_QUICK_TO_PIN = 1 << 20


@dataclass(eq=False)
class StateBuffer:
    """Room on the device for one session of a program. It has lanes of its own."""

    program: ProgramRecord
    number: int
    slot: int = NOWHERE
    """That of the session which used it last."""
    move: StateMove | None = None
    """That of the job which has it now."""
    unsaved: int = 0
    """The stamp of its state, if the slot does not have that."""


class StateBuffers:
    def __init__(
        self,
        worker: WorkerClient,
        inventory: WorkerInventory,
        start: Callable[[Attempt, StateBuffer], None],
        refuse: Callable[[Attempt, Failure], None],
    ) -> None:
        self.by_slot: dict[int, StateBuffer] = {}
        self._waiting: deque[Attempt] = deque()
        self._worker = worker
        self._inventory = inventory
        self._start = start
        self._refuse = refuse
        self._of: defaultdict[ProgramRecord, dict[StateBuffer, None]] = defaultdict(dict)
        """Least recently used first."""
        self._preparing: set[Attempt] = set()
        self._pinned: set[int] = set()

    @property
    def arriving(self) -> int:
        """How many sessions have yet to get a buffer."""
        return len(self._preparing) + len(self._waiting)

    def assign(self, attempt: Attempt) -> None:
        """Starts an attempt on a buffer, as soon as there is one for it."""
        move, program = attempt.job.move, attempt.program
        if (buffer := self._choose(program, move.slot)) is None or buffer.move:
            self._waiting.append(attempt)
            return
        buffer.move = move
        buffers = self._of[program]
        buffers.pop(buffer, None)
        buffers[buffer] = None
        must_pin = program.spec.slot_size > _QUICK_TO_PIN and move.slot not in self._pinned
        if must_pin or (buffer.unsaved and buffer.slot != move.slot):
            self._preparing.add(attempt)
            spawn(self._prepare(attempt, buffer))
        else:
            self._hand_over(attempt, buffer)

    def release(self, buffer: StateBuffer, *, ran: bool) -> None:
        move, buffer.move = buffer.move, None
        if move and ran:
            buffer.unsaved = 0 if move.commit else move.next_stamp
        if not self._worker.doomed:
            waiting, self._waiting = self._waiting, deque()
            for attempt in waiting:
                self.assign(attempt)

    async def save(self, slot: int) -> None:
        """Has the slot hold its session's state, if that is only here."""
        if not ((buffer := self.by_slot.get(slot)) and (stamp := buffer.unsaved)):
            return
        try:
            if buffer.program in self._inventory.programs:
                await self._worker.call(
                    SaveState(buffer.program.handle, buffer.number, slot, stamp)
                )
            else:  # Its eviction saves it, and any command is answered after that.
                await self._worker.call(UnpinSlots(()))
        except Failure as failure:
            if failure.code is not Code.StateLost:  # The slot's stamp tells its owner that.
                raise
        if buffer.unsaved == stamp:
            buffer.unsaved = 0

    async def forget_slot(self, slot: int) -> None:
        """Returns once the worker will not touch the slot again."""
        if buffer := self.by_slot.pop(slot, None):
            buffer.slot, buffer.unsaved = NOWHERE, 0
        self._pinned.discard(slot)
        await self._worker.call(UnpinSlots((slot,)))

    def forget_program(self, program: ProgramRecord) -> None:
        for buffer in self._of.pop(program, ()):
            self._disown(buffer)

    def abandon(self) -> list[Attempt]:
        """The attempts that had no buffer yet when the worker ended."""
        attempts = [*self._preparing, *self._waiting]
        self._preparing.clear()
        self._waiting.clear()
        return attempts

    def _choose(self, program: ProgramRecord, slot: int) -> StateBuffer | None:
        if (own := self.by_slot.get(slot)) and own.program is program:
            return own
        buffers, size = self._of[program], program.spec.state_size
        idle = [buffer for buffer in buffers if not buffer.move]
        if unused := next((buffer for buffer in idle if buffer.slot == NOWHERE), None):
            return unused
        if size <= _SMALL:
            grows = not idle and len(buffers) < _MOST_SMALL
        else:
            room = self._worker.memory_limit - self._worker.memory_used
            grows = len(buffers) < _MOST and room > (2 + len(self._preparing)) * size
        if grows or not buffers:
            return StateBuffer(program, len(buffers))
        return idle[0] if idle else None

    async def _prepare(self, attempt: Attempt, buffer: StateBuffer) -> None:
        slot = attempt.job.move.slot
        try:
            if buffer.unsaved and buffer.slot != slot:
                await self.save(buffer.slot)
            if slot not in self._pinned:
                await self._worker.call(PinSlot(slot, attempt.program.spec.slot_size))
                self._pinned.add(slot)
        except WorkerGone:
            return
        except Failure as failure:
            if attempt in self._preparing:
                self._preparing.remove(attempt)
                self._refuse(attempt, copy(failure))
                self.release(buffer, ran=False)
            return
        if not self._worker.doomed:
            self._preparing.remove(attempt)
            self._hand_over(attempt, buffer)

    def _hand_over(self, attempt: Attempt, buffer: StateBuffer) -> None:
        if buffer.slot != (slot := attempt.job.move.slot):
            self._disown(buffer)
            buffer.slot = slot
        self.by_slot[slot] = buffer
        self._start(attempt, buffer)

    def _disown(self, buffer: StateBuffer) -> None:
        if self.by_slot.get(buffer.slot) is buffer:
            del self.by_slot[buffer.slot]
