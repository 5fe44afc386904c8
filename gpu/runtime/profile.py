"""Times each node of a real graph.

The nodes run one after another, with a kernel between each two that reads the device's clock.
Unlike an event, a kernel can stand in a loop's body. Two of them with nothing between give the
cost of the timing itself, which is taken off.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from time import perf_counter_ns
from typing import Any

import numpy as np

from gpu.driver.interface import DriverError, Memcpy, Memset
from gpu.errors import Code
from gpu.pipeline.plan import Address, Block, Conditional, Home, Launch, Node
from gpu.runtime.binding import walk
from gpu.runtime.captions import caption
from gpu.runtime.executable import Executable
from gpu.runtime.lane import Lane
from gpu.runtime.loaded_program import TIMER
from gpu.runtime.messages import FinishedEagerly, StateMove
from gpu.runtime.translate import translate
from gpu.runtime.undo import transaction

_TIMES = "the profile"
_ROW = np.dtype([("nanoseconds", "<u8"), ("calls", "<u8")])
_CLOCK, _UNTIMED, _EMPTY, _FIRST_NODE = range(4)
"""The rows of the times: the last reading, the graph's start, no node at all, and each node."""
_CALIBRATIONS = 16


def _tick(row: int) -> Node:
    """Charges the time since the last tick to a row."""
    args = Address(Home.LANE, _TIMES), struct.pack("<I", row)
    return Node(Launch(TIMER, "tick", "tick", (1, 1, 1), (1, 1, 1), 0, args, ()), (), None)


def _timed(block: Block, rows: Iterator[int]) -> Iterator[Node]:
    for node in block:
        row = next(rows)
        if isinstance(op := node.op, Conditional):
            op = op._replace(bodies=tuple(_in_turn(_timed(body, rows)) for body in op.bodies))
        yield node._replace(op=op)
        yield _tick(row)


def _in_turn(nodes: Iterator[Node]) -> Block:
    return tuple(node._replace(after=(at - 1,) if at else ()) for at, node in enumerate(nodes))


class ProfileLane(Lane):
    """It blocks, as an eager lane does. Its graph is captured for one request's scalars."""

    def run(self, lane: int, launches: int, move: StateMove) -> FinishedEagerly:
        block = self.loaded.program.plan(self._requested_values(), self.layout).nodes
        nodes = list(walk(block))
        times = np.zeros(_FIRST_NODE + len(nodes), _ROW)
        ticks = [_tick(_UNTIMED), *[_tick(_EMPTY)] * _CALIBRATIONS]
        timed = _in_turn(itertools.chain(ticks, _timed(block, itertools.count(_FIRST_NODE))))

        executable = Executable.build(self._driver, timed, self._binding, None)
        with transaction() as undo:
            undo.callback(executable.close)
            self._measure(executable, 1, move, times)  # Caches are cold at a first launch.
            started = perf_counter_ns()
            self._measure(executable, launches, move, times)
            took = perf_counter_ns() - started
        undo.close()

        overhead = times["nanoseconds"][_EMPTY] / times["calls"][_EMPTY]
        profile = []
        for index, node in enumerate(nodes):
            nanoseconds, calls = times[_FIRST_NODE + index].tolist()
            if calls:
                us = max(0, nanoseconds - overhead * calls) / launches / 1000
                numbers = {"node": index, "us": round(float(us), 2), "calls": calls // launches}
                profile.append({"kernel": None} | caption(node) | numbers)
        return FinishedEagerly(lane, took, self._driver.take_stdout(), [], profile)

    def _extra_tensors(self) -> dict[str, int]:
        return {_TIMES: _ROW.itemsize * (_FIRST_NODE + sum(1 for _ in walk(self.plan.nodes)))}

    def _measure(self, executable: Executable, launches: int, move: StateMove, times: Any) -> None:
        """It commits nothing: the state is left undefined, and the next run uploads it again."""
        driver, address = self._driver, self._binding.addresses[Home.LANE, _TIMES]
        if self.state:
            self.state.begin(move, self.stream)
        try:
            driver.take_stdout()
            driver.enqueue(self.stream, Memset(address, 0, 1, times.nbytes))
            for _ in range(launches):
                driver.launch(executable.handle, self.stream)
                driver.synchronize(self.stream)
                if self.layout.status is not None:
                    self._raise_alarm(self.layout.status)
            driver.enqueue(self.stream, Memcpy(times.ctypes.data, address, times.nbytes))
            driver.synchronize(self.stream)
        except DriverError as error:
            raise translate(error, Code.GraphLaunch) from error
