"""Captures a plan into a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from gpu.driver.interface import Driver, DriverError
from gpu.errors import Code
from gpu.pipeline.plan import Block, Conditional, Node
from gpu.runtime.binding import Binding
from gpu.runtime.streams import Placement, place
from gpu.runtime.translate import failing_as, translate
from gpu.runtime.undo import transaction


@dataclass
class Graph:
    handle: int
    nodes: list[int] = field(default_factory=list)
    """In the order of `walk`."""
    bodies: dict[int, list[int]] = field(default_factory=dict)
    """The graphs that each conditional node owns."""


def capture(driver: Driver, block: Block, binding: Binding) -> Graph:
    """The caller owns the graph. A failure leaves nothing behind."""
    with transaction() as scaffolding:
        graph = _Capturer(driver, binding, place(block), scaffolding).run(block)
    scaffolding.close()
    return graph


class _Capturer:
    def __init__(
        self, driver: Driver, binding: Binding, placements: list[Placement], scaffolding: ExitStack
    ) -> None:
        self._driver = driver
        self._binding = binding
        self._placements = placements
        self._scaffolding = scaffolding
        with failing_as(Code.StreamCreate):
            count = 1 + max((placement.stream for placement in placements), default=0)
            self._streams = [self._new_stream() for _ in range(count)]
            awaited = {node for placement in placements for node in placement.waits}
            self._events = {node: self._new_event() for node in awaited}
            self._fork_or_join = self._new_event()
        with failing_as(Code.GraphCreate):
            self._graph = Graph(driver.create_graph())

    def _new_stream(self) -> int:
        stream = self._driver.create_stream()
        self._scaffolding.callback(self._driver.destroy_stream, stream)
        return stream

    def _new_event(self) -> int:
        event = self._driver.create_event()
        self._scaffolding.callback(self._driver.destroy_event, event)
        return event

    def run(self, block: Block) -> Graph:
        driver, graph = self._driver, self._graph
        origin, *branches = self._streams
        with failing_as(Code.GraphCapture):
            try:
                self._create_conditions(graph.handle, block)
                driver.begin_capture(origin, graph.handle)
            except BaseException:
                self._discard(capturing=False)
                raise
            try:
                driver.record_event(self._fork_or_join, origin)
                for branch in branches:
                    driver.wait_event(branch, self._fork_or_join)
                for index, node in enumerate(block):
                    self._capture_node(index, node)
                for branch in branches:
                    driver.record_event(self._fork_or_join, branch)
                    driver.wait_event(origin, self._fork_or_join)
            except BaseException:
                self._discard(capturing=True)
                raise
            driver.end_capture(origin)
        return graph

    def _discard(self, *, capturing: bool) -> None:
        with suppress(DriverError):
            if capturing:
                self._driver.end_capture(self._streams[0])  # If this fails, it frees the graph.
            self._driver.destroy_graph(self._graph.handle)

    def _capture_node(self, index: int, node: Node) -> None:
        driver, placement = self._driver, self._placements[index]
        stream = self._streams[placement.stream]
        try:
            for earlier in placement.waits:
                driver.wait_event(stream, self._events[earlier])
            if isinstance(node.op, Conditional):
                added = self._add(self._graph.handle, driver.capture_tail(stream), node)
                driver.set_capture_tail(stream, [added])
            else:
                driver.enqueue(stream, self._binding.node_work(node.op))
                self._graph.nodes += driver.capture_tail(stream)
            if index in self._events:
                driver.record_event(self._events[index], stream)
        except DriverError as error:
            raise translate(error, Code.GraphCapture, step=node.step) from error

    def _add(self, graph: int, after: Sequence[int], node: Node) -> int:
        """Bodies are built with node calls: a body's failed capture can crash the driver."""
        op = node.op
        if not isinstance(op, Conditional):
            work = self._binding.node_work(op)
            self._graph.nodes.append(self._driver.add_node(graph, after, work))
            return self._graph.nodes[-1]
        condition = self._binding.conditions[op.condition]
        added, bodies = self._driver.add_conditional(
            graph, after, condition, loop=op.loop, bodies=len(op.bodies)
        )
        self._graph.nodes.append(added)
        self._graph.bodies[added] = bodies
        for body, block in zip(bodies, op.bodies, strict=True):
            self._create_conditions(body, block)
            handles: list[int] = []
            for inner in block:
                handles.append(self._add(body, [handles[n] for n in inner.after], inner))
        return added

    def _create_conditions(self, graph: int, block: Block) -> None:
        """Ahead of the block, since the kernel that sets one comes before its node."""
        for node in block:
            if isinstance(node.op, Conditional):
                self._binding.conditions[node.op.condition] = self._driver.create_condition(graph)
