"""Captures a plan into a CUDA graph.

The edges into a kernel that waits by itself are programmatic if they all come from kernels. Such an
edge lets it start early, and its wait then lasts until those kernels have ended. They in turn ended
only after their own waits, so what a path of edges implies still holds.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from gpu.driver.interface import Driver, DriverError, Kernel, Work
from gpu.errors import Code
from gpu.pipeline.plan import Block, Conditional, Node, Product
from gpu.runtime.binding import Binding, walk
from gpu.runtime.streams import Placement, place
from gpu.runtime.translate import failing_as, translate
from gpu.runtime.undo import transaction


@dataclass
class Graph:
    handle: int
    nodes: list[int] = field(default_factory=list)
    """In the order of `walk`. A product may be several nodes, of which this has the last."""
    forms: list[Hashable] = field(default_factory=list)
    """Likewise, what an update cannot change of each."""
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
        self._children: dict[Product, int] = {}
        self._kernels: set[int] = set()
        """The nodes that a programmatic edge may come from."""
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
                self._capture_children(block)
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

    def _capture_children(self, block: Block) -> None:
        """cuBLAS works only on a stream, so each product in a body is captured apart, first."""
        for node in walk(tuple(node for node in block if isinstance(node.op, Conditional))):
            if isinstance(node.op, Product) and node.op not in self._children:
                with failing_as(Code.GraphCapture, step=node.step):
                    child = self._binding.loaded.context.capture_alone(self._binding.gemm(node.op))
                self._scaffolding.callback(self._driver.destroy_graph, child)
                self._children[node.op] = child

    def _capture_node(self, index: int, node: Node) -> None:
        driver, placement = self._driver, self._placements[index]
        stream = self._streams[placement.stream]
        try:
            for earlier in placement.waits:
                driver.wait_event(stream, self._events[earlier])
            if isinstance(node.op, Conditional):
                added = self._add(self._graph.handle, driver.capture_tail(stream), node)
                driver.set_capture_tail(stream, [added])
            elif isinstance(node.op, Product):
                driver.enqueue(stream, self._binding.gemm(node.op))
                self._kernels.add(self._note(driver.capture_tail(stream)[-1], None))
            else:
                work = self._behind(driver.capture_tail(stream), self._binding.node_work(node.op))
                driver.enqueue(stream, work)
                self._note(driver.capture_tail(stream)[-1], work)
            if index in self._events:
                driver.record_event(self._events[index], stream)
        except DriverError as error:
            raise translate(error, Code.GraphCapture, step=node.step) from error

    def _behind(self, after: Sequence[int], work: Work) -> Work:
        if isinstance(work, Kernel) and not (after and self._kernels.issuperset(after)):
            return work._replace(programmatic=False)
        return work

    def _note(self, node: int, work: Work | None) -> int:
        self._graph.nodes.append(node)
        if isinstance(work, Kernel):
            self._graph.forms.append((work.programmatic, work.cooperative, work.cluster))
            if not work.cooperative:
                self._kernels.add(node)
        else:
            self._graph.forms.append(type(work).__name__)
        return node

    def _add(self, graph: int, after: Sequence[int], node: Node) -> int:
        """Bodies are built with node calls: a body's failed capture can crash the driver."""
        op = node.op
        try:
            if isinstance(op, Product):
                return self._note(self._driver.add_child(graph, after, self._children[op]), None)
            if not isinstance(op, Conditional):
                work = self._behind(after, self._binding.node_work(op))
                return self._note(self._driver.add_node(graph, after, work), work)
        except DriverError as error:
            raise translate(error, Code.GraphCapture, step=node.step) from error
        condition = self._binding.conditions[op.condition]
        added, bodies = self._driver.add_conditional(
            graph, after, condition, loop=op.loop, bodies=len(op.bodies)
        )
        self._note(added, None)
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
