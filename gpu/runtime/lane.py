"""A lane: one pipeline at one shape, with a stream, device buffers and staging of its own."""

from __future__ import annotations

import ctypes
import struct
from collections import defaultdict
from time import perf_counter_ns

from gpu.driver.interface import DriverError, Memset
from gpu.errors import Code, Failure
from gpu.pipeline.plan import WORKSPACE, Home, Launch, Layout, Product, Values
from gpu.runtime.binding import WORKSPACE_AT, Binding, walk
from gpu.runtime.captions import site_of
from gpu.runtime.executable import Executable
from gpu.runtime.loaded_program import LoadedProgram, at_home
from gpu.runtime.messages import STATELESS, Site, StateMove
from gpu.runtime.products import one_at_a_time
from gpu.runtime.state_buffer import StateBuffer
from gpu.runtime.translate import failing_as, translate
from gpu.runtime.undo import transaction

_STATUS = struct.Struct("<I")
_SCALAR_SIZE = 8
_JUNK = 0xCD
_LAUNCHES_QUEUED = 64


def _only(sites: set[Site]) -> Site | None:
    if len({site[:2] for site in sites}) != 1:
        return None
    site = sites.pop()
    return site._replace(round=None) if sites else site


class Lane:
    """What every kind of lane has: the plan, and memory for it."""

    def __init__(
        self,
        loaded: LoadedProgram,
        values: Values,
        layout: Layout,
        staging: int,
        state: StateBuffer | None = None,
    ) -> None:
        self.loaded = loaded
        self.state = state
        self.layout = layout
        self.plan = loaded.program.plan(values, layout)
        self.site: Site | None = None
        """The kernel that is running, where that can be known."""
        self.launch_ns = 0
        """How long a launch of its graph took last time."""
        self._driver = driver = loaded.driver
        self._values = values
        context = loaded.context
        self._staging = memoryview(context.arena.memory)[staging : staging + layout.size]
        self._scalars = self._staging[: struct.calcsize(loaded.program.scalar_format)]
        self._host = context.arena.address + staging
        multiplies = any(isinstance(node.op, Product) for node in walk(self.plan.nodes))
        sizes = {**self.plan.tensors, WORKSPACE_AT.name: WORKSPACE * multiplies}
        sizes |= self._extra_tensors()

        with transaction() as self._undo:
            tensors = context.memory.allocate(loaded.heap, sizes, self._undo)
            addresses = loaded.addresses | at_home(Home.LANE, tensors)
            addresses |= state.addresses if state else {}
            addresses[Home.STAGING, ""] = context.pins.pin("staging", staging, layout.size)
            self._undo.callback(context.pins.unpin, staging)
            with failing_as(Code.StreamCreate):
                self.stream = driver.create_stream()
            self._undo.callback(driver.destroy_stream, self.stream)
            self._binding = Binding(loaded, addresses)

            for node in walk(self.plan.nodes):
                if isinstance(node.op, Launch):
                    loaded.allow_shared(node.op)
                elif isinstance(node.op, Product):
                    with failing_as(Code.GraphCapture, step=node.step):
                        context.prepare(self._binding.gemm(node.op))
        self.only_kernel = _only(set(filter(None, map(site_of, walk(self.plan.nodes)))))

    def _extra_tensors(self) -> dict[str, int]:
        """The sizes of those that this kind of lane needs beside the plan's."""
        return {}

    def close(self) -> None:
        self._undo.close()

    def shake(self) -> None:
        """Fills with junk all that a replay has to write before it reads."""
        for name, size in self.plan.tensors.items():
            if size:
                address = self._binding.addresses[Home.LANE, name]
                self._driver.enqueue(self.stream, Memset(address, _JUNK, 1, size))
        for region in self.layout.outputs.values():
            ctypes.memset(self._host + region.offset, _JUNK, region.size)

    def _requested_values(self) -> Values:
        program = self.loaded.program
        scalars = struct.unpack(program.scalar_format, self._scalars)
        return {**self._values, **dict(zip(program.scalars, scalars, strict=True))}

    def _raise_alarm(self, status: int) -> None:
        (number,) = _STATUS.unpack_from(self._staging, status)
        if number:
            alarms = self.loaded.program.alarms
            if number > len(alarms):
                raise Failure(Code.GraphLaunch, "a kernel wrote outside its tensors", status=422)
            code, step, detail, members = alarms[number - 1]
            raise Failure(Code[code], detail, stage="launch", step=step, **members)


class GraphLane(Lane):
    """All that can be done once is done here, so that a replay is a patch and a launch."""

    def __init__(
        self,
        loaded: LoadedProgram,
        values: Values,
        layout: Layout,
        staging: int,
        state: StateBuffer | None = None,
        spare: Executable | None = None,
    ) -> None:
        """Reuses `spare` if it can. `executable` outlives the lane: the caller closes it."""
        super().__init__(loaded, values, layout, staging, state)
        self.started = 0
        self.launches = 1
        """How many the replay that was started last has."""
        self._launches = 0
        self._move = STATELESS
        program = loaded.program
        self._patched = struct.pack(program.scalar_format, *(values[n] for n in program.scalars))
        self._users: defaultdict[str, list[int]] = defaultdict(list)
        for index, node in enumerate(walk(self.plan.nodes)):
            for name in node.scalars:
                self._users[name].append(index)

        with transaction() as undo:
            undo.callback(self.close)
            block = one_at_a_time(self.plan.nodes) if program.multiplies else self.plan.nodes
            self.executable = Executable.build(self._driver, block, self._binding, spare)
            if self.executable is not spare:
                undo.callback(self.executable.close)
            with failing_as(Code.GraphInstantiate):
                self._driver.upload(self.executable.handle, self.stream)

    def start(self, launches: int, move: StateMove) -> None:
        self.started = perf_counter_ns()
        self.launches = self._launches = launches
        self._move = move
        try:
            if self._scalars != self._patched:
                self._patch()
            if self.state:
                self.state.begin(move, self.stream)
            self._launch()
        except DriverError as error:
            raise translate(error, Code.GraphLaunch) from error

    def poll(self) -> bool:
        """Whether the replay has finished. Never waits."""
        try:
            if not self._driver.is_idle(self.stream):
                return False
        except DriverError as error:
            raise translate(error, Code.StreamSync, faulted=Code.GraphLaunch) from error
        if self.layout.status is not None:
            self._raise_alarm(self.layout.status)
        if self._launches:
            with failing_as(Code.GraphLaunch):
                self._launch()
            return False
        if self.state:
            self.state.succeed(self._move)
        return True

    def _launch(self) -> None:
        self._driver.launch(self.executable.handle, self.stream)
        self._launches -= 1
        # Each launch clears the status, so with alarms only one may be under way.
        if self._launches and self.layout.status is None:
            for _ in range(min(self._launches, _LAUNCHES_QUEUED)):
                self._driver.launch(self.executable.handle, self.stream)
                self._launches -= 1
        if not self._launches and self.state:
            self.state.commit(self._move, self.stream)

    def _patch(self) -> None:
        scalars, values = bytes(self._scalars), self._requested_values()
        stale: set[int] = set()
        for position, name in enumerate(self.loaded.program.scalars):
            # By their bytes, since NaN differs from itself and -0.0 equals 0.0.
            where = slice(position * _SCALAR_SIZE, (position + 1) * _SCALAR_SIZE)
            if scalars[where] != self._patched[where]:
                stale.update(self._users[name])
        changes = {
            index: self._binding.node_work(rebind(values))
            for index in sorted(stale)
            if (rebind := self.executable.nodes[index].rebind)
        }
        self._patched = b""  # If the driver refuses halfway, the next replay patches everything.
        self.executable.patch(changes)
        self._patched = scalars
