"""An instantiated graph, with the source graph that patches need in order to name its nodes."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from gpu.driver.interface import Driver, DriverError, Work
from gpu.driver.status import Status
from gpu.errors import Code
from gpu.pipeline.plan import Address, Block, Copy, Fill, Home, Launch, Node
from gpu.runtime.binding import Binding, walk
from gpu.runtime.capture import Graph, capture
from gpu.runtime.translate import failing_as, translate
from gpu.runtime.undo import transaction


def _topology(block: Block) -> object:
    return tuple((type(node.op), node.after) for node in block)


def _caption(node: Node) -> dict[str, str]:
    """A copy or a fill keeps its kind where a kernel does it, so a graph looks alike anywhere."""
    match node.op:
        case Launch(kernel=kernel):
            return {"kernel": kernel}
        case Copy(target, Address(Home.STAGING)):
            return {"kind": "memcpy", "tensor": target.name, "direction": "upload"}
        case Copy(Address(Home.STAGING), source):
            return {"kind": "memcpy", "tensor": source.name, "direction": "download"}
        case Copy(target):
            return {"kind": "memcpy", "tensor": target.name}
        case Fill(target):
            return {"kind": "memset", "tensor": target.name}
    return {}


class Executable:
    def __init__(self, driver: Driver, graph: Graph, block: Block) -> None:
        """Takes `graph` over, also if this fails."""
        self._driver = driver
        self._graph = graph
        self._graph_lock = threading.Lock()  # One thread may describe while the other patches.
        self._topology = _topology(block)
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
        if spare is None or graph.bodies or spare._topology != _topology(block):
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
        owners = {graph.handle: None} | {
            body: ids[node] for node, bodies in graph.bodies.items() for body in bodies
        }
        nodes, edges = [], []
        with self._graph_lock, failing_as(Code.CudaDriver):
            for part, owner in owners.items():
                for handle, kind in self._driver.nodes(part).items():
                    planned = self.nodes[ids[handle]]
                    node = {"id": ids[handle], "kind": kind, "step": planned.step}
                    node |= _caption(planned)
                    if owner is not None:
                        node["parent"] = owner
                    nodes.append(node)
                edges += [[ids[first], ids[then]] for first, then in self._driver.edges(part)]
        return {"nodes": sorted(nodes, key=lambda node: node["id"]), "edges": sorted(edges)}
