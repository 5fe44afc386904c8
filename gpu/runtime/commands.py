"""Carries out a worker's commands. One runs at a time, so nothing is freed during a capture."""

from __future__ import annotations

import pickle
from contextlib import ExitStack
from typing import Any, assert_never

from gpu.errors import Code
from gpu.runtime import messages
from gpu.runtime.context import Context
from gpu.runtime.eager import EagerLane
from gpu.runtime.executable import Executable
from gpu.runtime.lane import GraphLane
from gpu.runtime.loaded_program import LoadedProgram
from gpu.runtime.profile import ProfileLane
from gpu.runtime.state_buffer import StateBuffer, state_lost
from gpu.runtime.state_slot import stamp_at
from gpu.runtime.timer_kernel import TIMER_KERNEL
from gpu.runtime.translate import failing_as
from gpu.runtime.undo import transaction

_BufferKey = tuple[int, int]
"""A program, and the number of one of its state buffers."""


class CommandHandler:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.lanes: dict[int, GraphLane | EagerLane | ProfileLane] = {}
        self._programs: dict[int, LoadedProgram] = {}
        self._buffers: dict[_BufferKey, StateBuffer] = {}
        self._releases: dict[int, ExitStack] = {}
        """For each lane, what gives up its share of a state buffer."""

    def execute(self, command: messages.Command) -> Any:
        """The server sends no command for a lane that is running, but to look at it."""
        with failing_as(Code.CudaDriver):
            match command:
                case messages.LoadProgram(program, pickled):
                    self.context.backlog.keep_short()
                    self._programs[program] = LoadedProgram(pickle.loads(pickled), self.context)
                case messages.UnloadProgram(program):
                    self._programs.pop(program).close()
                case messages.OpenLane():
                    return self._open(command)
                case messages.CloseLane(lane):
                    with ExitStack() as closing:
                        self._strip(lane, closing)
                case messages.DescribeGraph(lane):
                    described = self.lanes[lane]
                    assert isinstance(described, GraphLane)
                    return described.executable.describe()
                case messages.SaveState():
                    self._save(command)
                case messages.PinSlot(slot, size):
                    self.context.pins.pin("state", slot, size)
                case messages.UnpinSlots(slots):
                    for buffer in self._buffers.values():
                        if buffer.unsaved in slots:
                            buffer.unsaved = messages.NOWHERE
                    for slot in slots:
                        self.context.pins.unpin(slot)
                    self.context.backlog.keep_short()
                case _:
                    assert_never(command)
        return None

    def _open(self, command: messages.OpenLane) -> messages.OpenedLane:
        loaded, key = self._programs[command.program], (command.program, command.state)
        with ExitStack() as afterwards:
            if key in self._buffers:  # It must outlive the lane that is replaced.
                afterwards.callback(self._release, self._use(key, loaded))
            unused = afterwards.enter_context(ExitStack())
            spare = None if command.replaces is None else self._strip(command.replaces, unused)
            self.context.backlog.keep_short()
            with transaction() as undo:
                state = None
                if loaded.program.state:
                    undo.callback(self._release, self._use(key, loaded))
                    state = self._buffers[key]
                parts = loaded, command.values, command.layout, command.staging, state
                lane: GraphLane | EagerLane | ProfileLane
                if command.profile:
                    self.context.own_kernels(TIMER_KERNEL)
                    lane = ProfileLane(*parts)
                else:
                    lane = EagerLane(*parts) if command.eager else GraphLane(*parts, spare)
            updated = isinstance(lane, GraphLane) and lane.executable is spare
            if updated:
                unused.pop_all()
        self.lanes[command.lane], self._releases[command.lane] = lane, undo
        return messages.OpenedLane(lane.only_kernel, updated)

    def _strip(self, number: int, later: ExitStack) -> Executable | None:
        """Closes a lane. Its exec is left to `later`, and must not run again unless updated."""
        lane = self.lanes.pop(number)
        executable = lane.executable if isinstance(lane, GraphLane) else None
        if executable:
            later.callback(executable.close)
        with self._releases.pop(number):
            lane.close()
        return executable

    def _use(self, key: _BufferKey, loaded: LoadedProgram) -> _BufferKey:
        if key not in self._buffers:
            self._buffers[key] = StateBuffer(loaded)
        self._buffers[key].users += 1
        return key

    def _release(self, key: _BufferKey) -> None:
        self._buffers[key].users -= 1
        if not self._buffers[key].users:
            self._buffers.pop(key).close()

    def _save(self, command: messages.SaveState) -> None:
        """If the state was saved already, the buffer may be running another session by now."""
        if stamp_at(self.context.arena.memory, command.slot) != command.stamp:
            buffer = self._buffers.get((command.program, command.state))
            if not buffer or buffer.stamp != command.stamp:
                raise state_lost()
            buffer.save(command.slot)
