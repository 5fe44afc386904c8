"""An instantiated graph, with the source graph that patches need in order to name its nodes."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gpu.driver.interface import Driver, DriverError, EdgeKind, Work
from gpu.driver.status import Status
from gpu.errors import Code
from gpu.pipeline.plan import Block, Conditional, Node, Product
from gpu.runtime.binding import Binding, walk
from gpu.runtime.captions import caption
from gpu.runtime.capture import Graph, capture
from gpu.runtime.translate import failing_as, translate
from gpu.runtime.undo import transaction


def _topology(block: Block, graph: Graph) -> object:
    """Equal for two graphs if an update can turn one into the other; None if none is tried."""
    if any(isinstance(node.op, Conditional | Product) for node in block):
        return None
    return [(node.after, form) for node, form in zip(block, graph.forms, strict=True)]


def _between(
    ids: Mapping[int, int], edges: Mapping[tuple[int, int], EdgeKind]
) -> Iterator[tuple[tuple[int, int], EdgeKind]]:
    """The edges among the plan's nodes. One that leads into a product goes on to its last node."""
    followers = defaultdict(list)
    for first, then in edges:
        followers[first].append(then)
    for (first, then), kind in edges.items():
        reached = [then] if first in ids else []
        for node in reached:  # grows
            if node in ids:
                yield (ids[first], ids[node]), kind
            else:
                reached += followers[node]


class Executable:
    def __init__(self, driver: Driver, graph: Graph, block: Block) -> None:
        """Takes `graph` over, also if this fails."""
        self._driver = driver
        self._graph = graph
        self._graph_lock = threading.Lock()  # One thread may describe while the other patches.
        self._topology = _topology(block, graph)
        self.nodes: list[Node] = list(walk(block))
        with transaction() as self._undo:
            self._undo.callback(driver.destroy_graph, graph.handle)
            try:
                self.handle = driver.instantiate(graph.handle)
            except DriverError as error:
                steps = {h: node.step for h, node in zip(graph.nodes, self.nodes, strict=True)}
                step = steps.get(error.node or 0)
                raise translate(error, Code.GraphInstantiate, step=step) from error
            self._undo.callback(driver.destroy_exec, self.handle)

    @classmethod
    def build(
        cls, driver: Driver, block: Block, binding: Binding, spare: Executable | None
    ) -> Executable:
        """Returns `spare` itself if an update can make it run `block`."""
        graph = capture(driver, block, binding)
        if not (spare and spare._topology and spare._topology == _topology(block, graph)):
            return cls(driver, graph, block)
        with transaction() as undo, failing_as(Code.GraphInstantiate):
            undo.callback(driver.destroy_graph, graph.handle)
            updated = driver.update(spare.handle, graph.handle)
        if not updated:
            return cls(driver, graph, block)
        # Patches still go by the nodes of the graph that the exec was instantiated from.
        undo.close()
        spare.nodes = list(block)
        return spare

    def close(self) -> None:
        self._undo.close()

    def patch(self, changes: Mapping[int, Work]) -> None:
        """`changes` is by position in `nodes`."""
        driver, graph = self._driver, self._graph
        with self._graph_lock:
            if not graph.bodies:
                for index, work in changes.items():
                    driver.patch(self.handle, graph.nodes[index], work)
            elif changes:
                # Only a whole-graph update is documented to reach into conditional bodies.
                for index, work in changes.items():
                    driver.set_node(graph.nodes[index], work)
                if not driver.update(self.handle, graph.handle):
                    raise DriverError(Status.GRAPH_EXEC_UPDATE_FAILURE, "cuGraphExecUpdate")

    def describe(self) -> dict[str, Any]:
        """Nodes and edges are read back from the driver; the plan gives only the captions."""
        graph = self._graph
        ids = {handle: index for index, handle in enumerate(graph.nodes)}
        owners: dict[int, dict[str, int]] = {graph.handle: {}}
        for node, bodies in graph.bodies.items():
            owners |= {body: {"parent": ids[node], "branch": at} for at, body in enumerate(bodies)}
        nodes: list[dict[str, Any]] = []
        edges: dict[tuple[int, int], EdgeKind] = {}
        with self._graph_lock, failing_as(Code.CudaDriver):
            for part, owner in owners.items():
                known = (ids[handle] for handle in self._driver.nodes(part) if handle in ids)
                nodes += [{"id": at} | caption(self.nodes[at]) | owner for at in known]
                edges.update(_between(ids, self._driver.edges(part)))
        return {
            "nodes": sorted(nodes, key=lambda node: node["id"]),
            "edges": [list(edge) for edge in sorted(edges)],
            "programmatic": [list(edge) for edge in sorted(edges) if edges[edge] == "programmatic"],
        }
