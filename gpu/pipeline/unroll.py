"""Unrolls tasks into ordered nodes, between the uploads and the downloads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from functools import partial
from itertools import count

from gpu.pipeline.actions import Action, Choice, Decision, Task, Unroll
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
    Patched,
    Product,
    Rounds,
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
        for name in sorted([name for name in (*reads, *writes) if name in self._starts]):
            start = self._starts.pop(name, None)
            if start and name not in overwrites:
                self.add(Node(start, (), None), _NOTHING, {name})
        self.nodes.append(Node(node.op, self._order.add(reads, writes), *node[2:]))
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
    if unroller.skipped:
        patchable = (at for at, node in enumerate(block.nodes) if not isinstance(node.op, Product))
        if (first := next(patchable, None)) is not None:
            block.nodes[first] = _guarding(block.nodes[first], unroller.skipped, scalars)
    return tuple(block.nodes)


def _guarding(node: Node, skipped: list[tuple[Action, Values]], scalars: Set[str]) -> Node:
    """Has a node's patch also check the scalars of actions that have no node of their own."""
    op = node.op
    assert not isinstance(op, Conditional | Product), "a conditional comes after its test"

    def rebind(values: Values) -> Patched:
        for action, captured in skipped:
            action.make({**captured, **values})
        return node.rebind(values) if node.rebind else op

    watched = node.scalars.union(*(action.names & scalars for action, _ in skipped))
    return node._replace(scalars=watched, rebind=rebind)


class _Unroller:
    def __init__(self, scalars: Set[str]) -> None:
        self._scalars = scalars
        self._conditions = map(Condition, count())
        self._rounds: Rounds = ()
        self.skipped: list[tuple[Action, Values]] = []

    def add_tasks(self, block: _Block, tasks: Iterable[Task], values: Values) -> None:
        for task in tasks:
            if isinstance(task, Unroll):
                outer = self._rounds
                for turn in range(task.count.measure(values)):
                    self._rounds = *outer, (task.count.step or "", turn)
                    inner = {**values, task.variable: turn} if task.variable else values
                    self.add_tasks(block, task.body, inner)
                self._rounds = outer
            elif isinstance(task, Choice):
                self.add_tasks(block, task.options[task.selector.measure(values)], values)
            elif isinstance(task, Decision):
                self._add_decision(block, task, values)
            else:
                self._add_action(block, task, values)

    def _add_action(
        self, block: _Block, action: Action, values: Values, condition: Condition | None = None
    ) -> None:
        scalars = action.names & self._scalars or _NOTHING
        if (op := action.make(values)) is None:
            if scalars and action.requires:
                self.skipped.append((action, values))
            return
        if condition and isinstance(op, Launch):
            op = op._replace(args=(condition, *op.args[1:]))
        rebind = partial(action.patch, op, scalars, values) if scalars else None
        node = Node(op, (), action.step, scalars, rebind, self._rounds)
        block.add(node, action.reads, action.writes, action.overwrites)

    def _add_decision(self, block: _Block, decision: Decision, values: Values) -> None:
        condition = next(self._conditions)
        bodies = [_Block({}) for _ in decision.bodies]
        for body, tasks in zip(bodies, decision.bodies, strict=True):
            self.add_tasks(body, tasks, values)
        if decision.retest:
            self._add_action(bodies[0], decision.retest, values, condition)
        while bodies and not bodies[-1].nodes:
            bodies.pop()
        if not bodies:
            return
        self._add_action(block, decision.test, values, condition)
        op = Conditional(
            condition,
            loop=decision.retest is not None,
            decision=Address(Home.LANE, decision.progress),
            bodies=tuple(tuple(body.nodes) for body in bodies),
        )
        reads = {decision.progress}.union(*(body.reads for body in bodies))
        writes = set[str]().union(*(body.writes for body in bodies))
        block.add(Node(op, (), decision.test.step, rounds=self._rounds), reads, writes)
