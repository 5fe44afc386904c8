"""Unrolls tasks into ordered nodes, between the uploads and the downloads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from itertools import count

from gpu.errors import Code, Failure
from gpu.pipeline.actions import Action, Decision, LaunchAction, Task, Unroll
from gpu.pipeline.model import STATUS
from gpu.pipeline.order import Order
from gpu.pipeline.plan import (
    Address,
    Block,
    Condition,
    Conditional,
    Copy,
    Fill,
    Home,
    Launch,
    Node,
    Values,
)

_NOTHING = frozenset[str]()


class _Block:
    def __init__(self, starts: Mapping[str, Copy | Fill]) -> None:
        self.nodes: list[Node] = []
        self.reads: set[str] = set()
        self.writes: set[str] = set()
        self._order = Order()
        self._starts = dict(starts)
        """What gives each tensor its first contents, until something uses it."""

    def add(
        self, node: Node, reads: Set[str], writes: Set[str], overwrites: Set[str] = _NOTHING
    ) -> None:
        for name in sorted(name for name in (*reads, *writes) if name in self._starts):
            start = self._starts.pop(name, None)
            if start and name not in overwrites:
                self.add(Node(start, (), None), _NOTHING, {name})
        self.nodes.append(node._replace(after=self._order.add(reads, writes)))
        self.reads |= reads
        self.writes |= writes


def unroll(
    tasks: Iterable[Task],
    values: Values,
    scalars: Set[str],
    starts: Mapping[str, Copy | Fill],
    downloads: Iterable[Copy],
) -> Block:
    block = _Block(starts)
    unroller = _Unroller(scalars)
    unroller.add_tasks(block, tasks, values)
    for download in downloads:
        used = {download.source.name}
        # Kernels that raise alarms count as its readers, so only a writer waits for them all.
        block.add(Node(download, (), None), used, used & {STATUS})
    if unroller.skipped and block.nodes:
        block.nodes[0] = _guarding(block.nodes[0], unroller.skipped, scalars)
    return tuple(block.nodes)


def _guarding(node: Node, skipped: list[tuple[Action, Values]], scalars: Set[str]) -> Node:
    """Has a node's patch also check the scalars of actions that have no node of their own."""
    op = node.op
    assert not isinstance(op, Conditional), "a conditional comes after its test"

    def rebind(values: Values) -> Launch | Copy | Fill:
        for action, captured in skipped:
            action.make({**captured, **values})
        return node.rebind(values) if node.rebind else op

    watched = node.scalars.union(*(action.names & scalars for action, _ in skipped))
    return node._replace(scalars=watched, rebind=rebind)


class _Unroller:
    def __init__(self, scalars: Set[str]) -> None:
        self._scalars = scalars
        self._conditions = map(Condition, count())
        self.skipped: list[tuple[Action, Values]] = []

    def add_tasks(self, block: _Block, tasks: Iterable[Task], values: Values) -> None:
        for task in tasks:
            if isinstance(task, Unroll):
                for turn in range(task.count.measure(values)):
                    inner = {**values, task.variable: turn} if task.variable else values
                    self.add_tasks(block, task.body, inner)
            elif isinstance(task, Decision):
                self._add_decision(block, task, values)
            else:
                self._add_action(block, task, task.make, values)

    def _add_action(
        self,
        block: _Block,
        action: Action,
        make: Callable[[Values], Launch | Copy | Fill | None],
        values: Values,
    ) -> None:
        scalars = action.names & self._scalars
        if (op := make(values)) is None:
            if scalars and action.requires:
                self.skipped.append((action, values))
            return
        rebind = partial(_rebind, make, values) if scalars else None
        node = Node(op, (), action.step, scalars, rebind)
        block.add(node, action.reads, action.writes, action.overwrites)

    def _add_decision(self, block: _Block, decision: Decision, values: Values) -> None:
        condition = next(self._conditions)

        def add_test(to: _Block, test: LaunchAction) -> None:
            self._add_action(to, test, partial(_with_condition, test, condition), values)

        bodies = [_Block({}) for _ in decision.bodies]
        for body, tasks in zip(bodies, decision.bodies, strict=True):
            self.add_tasks(body, tasks, values)
        if decision.retest:
            add_test(bodies[0], decision.retest)
        while bodies and not bodies[-1].nodes:
            bodies.pop()
        if not bodies:
            return
        add_test(block, decision.test)
        op = Conditional(
            condition,
            loop=decision.retest is not None,
            decision=Address(Home.LANE, decision.progress),
            bodies=tuple(tuple(body.nodes) for body in bodies),
        )
        reads = {decision.progress}.union(*(body.reads for body in bodies))
        writes = set[str]().union(*(body.writes for body in bodies))
        block.add(Node(op, (), decision.test.step), reads, writes)


def _with_condition(test: LaunchAction, condition: Condition, values: Values) -> Launch | None:
    op = test.make(values)
    return op._replace(args=(condition, *op.args[1:])) if isinstance(op, Launch) else None


def _rebind(
    make: Callable[[Values], Launch | Copy | Fill | None], captured: Values, values: Values
) -> Launch | Copy | Fill:
    if (op := make({**captured, **values})) is None:
        raise Failure(Code.Internal, "a graph was patched for sizes other than its own")
    return op
