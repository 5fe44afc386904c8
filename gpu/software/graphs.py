"""Graphs as they are built: nodes, edges, conditions and bodies."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gpu.driver.interface import EdgeKind, Gemm, Kernel, Memcpy, NodeKind, Work
from gpu.driver.status import Status
from gpu.software.executor import Executor
from gpu.software.handles import Handles, invalid
from gpu.software.memory import CONDITION, Memory
from gpu.software.resources import Op


class Condition:
    """The uint32 that a conditional node tests. Its graph holds it, and so may an exec."""

    def __init__(self, graph: int, memory: Memory, executor: Executor) -> None:
        self.graph = graph
        self.has_node = False
        self._memory = memory
        self._executor = executor
        self._address = memory.alloc(
            ctypes.sizeof(ctypes.c_uint32), "cuGraphConditionalHandleCreate"
        )
        self._holders = 1
        self.handle = self._address | CONDITION
        self.host = memory.host(self._address) or 0

    def hold(self) -> None:
        self._holders += 1

    def drop(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._executor.retire(partial(self._memory.free, self._address))


@dataclass(slots=True)
class Conditional:
    condition: Condition
    loop: bool
    bodies: list[Graph]


@dataclass(eq=False, slots=True)
class Node:
    graph: Graph
    position: int
    after: tuple[int, ...]
    """Positions in the graph, all before its own."""
    action: Op | Conditional
    handle: int = 0
    is_child: bool = False

    @property
    def kind(self) -> NodeKind:
        if isinstance(self.action, Conditional):
            return "conditional"
        if self.is_child:
            return "child"
        if isinstance(self.action.work, Kernel | Gemm):
            return "kernel"
        return "memcpy" if isinstance(self.action.work, Memcpy) else "memset"

    @property
    def work(self) -> Work | Gemm | None:
        return self.action.work if isinstance(self.action, Op) else None

    @property
    def is_programmatic(self) -> bool:
        return self.kind == "kernel" and isinstance(self.work, Kernel) and self.work.programmatic


class Graph:
    def __init__(self, parent: Graph | None) -> None:
        self.handle = 0
        self.parent = parent
        self.nodes: list[Node] = []
        # The rest is kept by the outermost graph, for its bodies too.
        self.conditions: list[Condition] = []
        self.size = 0
        self.edited: set[Node] = set()
        self.live_execs = 0
        self.capturing = False

    def edges(self) -> dict[tuple[int, int], EdgeKind]:
        return {
            (earlier.handle, node.handle): "programmatic"
            if node.is_programmatic and earlier.kind == "kernel"
            else "ordinary"
            for node in self.nodes
            for earlier in map(self.nodes.__getitem__, node.after)
        }

    def lineage(self) -> list[Graph]:
        """Itself, then each graph around it."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    @property
    def root(self) -> Graph:
        return self.parent.root if self.parent else self


class Graphs:
    def __init__(self, memory: Memory, executor: Executor) -> None:
        self._memory = memory
        self._executor = executor
        self.graphs: Handles[Graph] = Handles("graph", Status.INVALID_VALUE)
        self.nodes: Handles[Node] = Handles("node", Status.INVALID_VALUE)
        self._conditions: Handles[Condition] = Handles("condition", Status.INVALID_VALUE)

    def create(self, parent: Graph | None = None) -> Graph:
        graph = Graph(parent)
        graph.handle = self.graphs.add(graph)
        return graph

    def whole(self, handle: int) -> Graph:
        """A graph that may be instantiated, updated from or destroyed."""
        graph = self.graphs[handle]
        if graph.parent:
            raise invalid("the graph is a body, and belongs to its conditional node")
        if graph.capturing:
            raise invalid("the graph is still being captured")
        return graph

    def destroy(self, graph: Graph) -> None:
        del self.graphs[graph.handle]
        for node in graph.nodes:
            del self.nodes[node.handle]
            if isinstance(node.action, Conditional):
                for body in node.action.bodies:
                    self.destroy(body)
        for condition in graph.conditions:
            del self._conditions[condition.handle]
            condition.drop()
        graph.nodes.clear()
        graph.edited.clear()

    def positions(self, graph: Graph, handles: Sequence[int]) -> tuple[int, ...]:
        nodes = [self.nodes[handle] for handle in handles]
        if any(node.graph is not graph for node in nodes) or len(set(nodes)) < len(nodes):
            raise invalid("dependencies must be distinct nodes of the same graph")
        return tuple(node.position for node in nodes)

    def add(self, graph: Graph, after: tuple[int, ...], action: Op | Conditional) -> Node:
        node = Node(graph, len(graph.nodes), after, action)
        node.handle = self.nodes.add(node)
        graph.nodes.append(node)
        graph.root.size += 1
        return node

    def add_work(self, graph: Graph, handles: Sequence[int], op: Op) -> Node:
        after = self.positions(graph, handles)
        programmatic = isinstance(op.work, Kernel) and op.work.programmatic
        if programmatic and any(graph.nodes[earlier].kind != "kernel" for earlier in after):
            raise invalid("a programmatic edge joins two kernels")
        return self.add(graph, after, op)

    def add_child(self, graph: Graph, handles: Sequence[int], child: Graph) -> Node:
        """The child becomes one op, which runs its nodes in the order that they were added."""
        ops = [node.action for node in child.nodes if isinstance(node.action, Op)]
        if not ops or len(ops) < len(child.nodes):
            raise invalid("a child graph has nodes, and no conditional ones")
        op = Op(
            ops[-1].work,
            b"".join(op.code for op in ops),
            sum(op.cost for op in ops),
            tuple(resource for op in ops for resource in op.uses),
            tuple(op.form for op in ops),
        )
        node = self.add(graph, self.positions(graph, handles), op)
        node.is_child = True
        return node

    def edit(self, node: Node, op: Op) -> None:
        if node.is_child or type(node.work) is not type(op.work):
            raise invalid(f"the node is a {node.kind}")
        node.action = op
        node.graph.root.edited.add(node)

    def create_condition(self, graph: Graph) -> int:
        condition = Condition(graph.handle, self._memory, self._executor)
        graph.root.conditions.append(condition)
        self._conditions[condition.handle] = condition
        return condition.handle

    def add_conditional(
        self, graph: Graph, after: tuple[int, ...], handle: int, loop: bool, count: int
    ) -> tuple[Node, list[Graph]]:
        condition = self._conditions[handle]
        if condition.has_node:
            raise invalid("the condition already has a node")
        if all(around.handle != condition.graph for around in graph.lineage()):
            raise invalid("the condition belongs to another graph")
        if count not in ((1,) if loop else (1, 2)):
            raise invalid("a WHILE node has one body, and an IF node one or two")
        condition.has_node = True
        bodies = [self.create(graph) for _ in range(count)]
        return self.add(graph, after, Conditional(condition, loop, bodies)), bodies
