"""An instantiated graph: a snapshot of its nodes, flattened to a command buffer."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass

from gpu.driver.interface import Memset
from gpu.driver.status import Status
from gpu.software import command_buffer
from gpu.software.command_buffer import CommandBuffer
from gpu.software.executor import Executor, Queue
from gpu.software.graphs import Condition, Conditional, Graph, Node
from gpu.software.handles import Refused, invalid
from gpu.software.resources import Op, Resource, Resources


@dataclass(eq=False, slots=True)
class _Step:
    after: tuple[int, ...]
    op: Op
    offset: int = 0
    """Where its op is on the command buffer."""


@dataclass(eq=False, slots=True)
class _Choice:
    after: tuple[int, ...]
    condition: Condition
    loop: bool
    bodies: list[_Block]


_Block = list[_Step | _Choice]


def _random_order(block: _Block, rng: random.Random) -> Iterator[_Step | _Choice]:
    waiting = [len(step.after) for step in block]
    followers: list[list[int]] = [[] for _ in block]
    for position, step in enumerate(block):
        for earlier in step.after:
            followers[earlier].append(position)
    ready = [position for position, count in enumerate(waiting) if not count]
    while ready:
        pick = rng.randrange(len(ready))
        ready[pick], ready[-1] = ready[-1], ready[pick]
        position = ready.pop()
        yield block[position]
        for follower in followers[position]:
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.append(follower)


def _lay_out(block: _Block, code: bytearray, rng: random.Random | None) -> int:
    """Appends the block's ops to `code`, and returns their cost."""

    def reserve_jump() -> int:
        code.extend(bytes(command_buffer.JUMP_SIZE))
        return len(code) - command_buffer.JUMP_SIZE

    cost = 0
    for step in _random_order(block, rng) if rng else block:
        if isinstance(step, _Step):
            step.offset = len(code)
            code += step.op.code
            cost += step.op.cost
            continue
        test = reserve_jump()
        cost += _lay_out(step.bodies[0], code, rng) + (command_buffer.UNBOUNDED if step.loop else 0)
        leave = reserve_jump()
        otherwise = len(code)
        for body in step.bodies[1:]:
            cost += _lay_out(body, code, rng)
        code[test : test + command_buffer.JUMP_SIZE] = command_buffer.jump_unless(
            step.condition.host, otherwise - test
        )
        code[leave:otherwise] = command_buffer.jump((test if step.loop else len(code)) - leave)
    return cost


def _pair(block: _Block, graph: Graph, pairs: list[tuple[_Step | _Choice, Node]]) -> bool:
    """Whether an update can make `block` run `graph`: like nodes, added in the same order."""
    if len(block) != len(graph.nodes):
        return False
    for step, node in zip(block, graph.nodes, strict=True):
        action = node.action
        if isinstance(step, _Step):
            fits = isinstance(action, Op) and action.form == step.op.form
        else:
            fits = (
                isinstance(action, Conditional)
                and (action.loop, len(action.bodies)) == (step.loop, len(step.bodies))
                and all(
                    _pair(old, new, pairs)
                    for old, new in zip(step.bodies, action.bodies, strict=True)
                )
            )
        if not fits or step.after != node.after:
            return False
        pairs.append((step, node))
    return True


class Executable:
    def __init__(
        self, graph: Graph, resources: Resources, executor: Executor, rng: random.Random | None
    ) -> None:
        """With `rng`, each launch runs the nodes in a new order that the edges allow."""
        if not all(condition.has_node for condition in graph.conditions):
            raise invalid("a condition has no conditional node")
        if graph.conditions and graph.live_execs:
            raise Refused(Status.NOT_SUPPORTED, "a graph with conditional nodes has one exec")
        self._source = graph
        self._resources = resources
        self._executor = executor
        self._rng = rng
        self._steps: dict[int, _Step] = {}
        """By the handle of its node in the source graph."""
        self._block = self._snapshot(graph)
        self._mirrored_size: int | None = graph.size
        """The source's size, for as long as only `set_node` can have made the two differ."""
        self._uses: set[Resource] = set()
        self._releases_seen = resources.releases
        self._check_uses()
        self._conditions: list[Condition] = []
        self._hold(graph.conditions)
        self._commands = self._launched = self._assemble()
        self._queue = Queue()
        graph.live_execs += 1

    def close(self) -> None:
        self._source.live_execs -= 1
        self._hold([])

    def launch(self, queue: Queue) -> None:
        if self._releases_seen != self._resources.releases:
            releases = self._resources.releases
            if not all(resource.live for resource in self._uses):
                self._check_uses()
            self._releases_seen = releases
        if queue is not self._queue:  # An exec never overlaps itself.
            self._executor.follow(queue, self._executor.mark(self._queue, self._launched))
            self._queue = queue
        self._launched = self._assemble(self._rng) if self._rng else self._commands
        self._executor.push(queue, self._launched)

    def patch(self, node: Node, op: Op) -> None:
        step = self._steps.get(node.handle)
        if step is None or step.op.form != op.form:
            raise invalid("the exec has no node of that kind, on memory of those kinds")
        old, new = step.op.work, op.work
        resized = isinstance(old, Memset) and old[2:] != new[2:]
        if resized:
            raise invalid("a GPU may refuse to change the size of a memset")
        self._mirrored_size = None
        self._replace(step, op)

    def update(self, graph: Graph) -> bool:
        if graph is self._source and graph.size == self._mirrored_size:
            return self._take_edits(graph)
        pairs: list[tuple[_Step | _Choice, Node]] = []
        if not _pair(self._block, graph, pairs):
            return False
        for step, node in pairs:
            if isinstance(step, _Step) and isinstance(node.action, Op):
                step.op = node.action
                self._uses.update(step.op.uses)
            elif isinstance(step, _Choice) and isinstance(node.action, Conditional):
                step.condition = node.action.condition
        self._releases_seen = -1
        self._mirrored_size = graph.size if graph is self._source else None
        self._hold(graph.conditions)
        self._commands = self._assemble()
        return True

    def _take_edits(self, graph: Graph) -> bool:
        """An update from its own source costs only as much as the nodes ever edited."""
        edits = [
            (step, node.action)
            for node in graph.edited
            if isinstance(node.action, Op)
            and node.action is not (step := self._steps[node.handle]).op
        ]
        if any(step.op.form != op.form for step, op in edits):
            return False
        for step, op in edits:
            self._replace(step, op)
        self._releases_seen = -1
        return True

    def _replace(self, step: _Step, op: Op) -> None:
        old, step.op = step.op, op
        self._uses.update(op.uses)
        if self._rng:
            return  # Each launch assembles its own command buffer.
        if len(op.code) != len(old.code):
            self._commands = self._assemble()
            return
        if self._commands is self._launched and (self._queue.put_off or self._queue.runner):
            self._commands = self._commands.clone()  # Launches already queued keep their values.
        self._commands.overwrite(step.offset, op.code)
        self._commands.cost += op.cost - old.cost

    def _snapshot(self, graph: Graph) -> _Block:
        block: _Block = []
        for node in graph.nodes:
            action = node.action
            if isinstance(action, Op):
                self._steps[node.handle] = step = _Step(node.after, action)
                block.append(step)
            else:
                bodies = [self._snapshot(body) for body in action.bodies]
                block.append(_Choice(node.after, action.condition, action.loop, bodies))
        return block

    def _assemble(self, rng: random.Random | None = None) -> CommandBuffer:
        code = bytearray().join(command_buffer.fill(c.host, 0, 4, 1) for c in self._conditions)
        cost = _lay_out(self._block, code, rng)
        return CommandBuffer(code, cost + command_buffer.OP_COST * (1 + len(self._conditions)))

    def _check_uses(self) -> None:
        """A GPU would read freed memory or code; here that is an error."""
        self._uses = {resource for step in self._steps.values() for resource in step.op.uses}
        for resource in self._uses:
            if not resource.live:
                raise invalid(f"the graph uses {resource.name}, which has been released")

    def _hold(self, conditions: list[Condition]) -> None:
        for condition in conditions:
            condition.hold()
        for condition in self._conditions:
            condition.drop()
        self._conditions = list(conditions)
