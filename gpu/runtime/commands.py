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
from gpu.runtime.translate import failing_as


class CommandHandler:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.lanes: dict[int, GraphLane | EagerLane] = {}
        self._programs: dict[int, LoadedProgram] = {}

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
                    if executable := self._strip(lane):
                        executable.close()
                case messages.DescribeGraph(lane):
                    described = self.lanes[lane]
                    assert isinstance(described, GraphLane)
                    return described.executable.describe()
                case messages.SaveState(program, stamp, target):
                    self._programs[program].save_state(stamp, target)
                case messages.UnpinSlots(slots):
                    for slot in slots:
                        self.context.pins.unpin(slot)
                    self.context.backlog.keep_short()
                case _:
                    assert_never(command)
        return None

    def _open(self, command: messages.OpenLane) -> messages.OpenedLane:
        spare = None if command.replaces is None else self._strip(command.replaces)
        parts = (self._programs[command.program], command.values, command.layout, command.staging)
        with ExitStack() as unused:
            if spare:
                unused.callback(spare.close)
            self.context.backlog.keep_short()
            lane = EagerLane(*parts) if command.eager else GraphLane(*parts, spare)
            updated = isinstance(lane, GraphLane) and lane.executable is spare
            if updated:
                unused.pop_all()
        self.lanes[command.lane] = lane
        return messages.OpenedLane(lane.only_kernel, updated)

    def _strip(self, number: int) -> Executable | None:
        """Closes a lane, all but its exec, which must not run again unless it is updated."""
        lane = self.lanes.pop(number)
        lane.close()
        return lane.executable if isinstance(lane, GraphLane) else None
