"""Changes to a graph's nodes that must be made before any of them is lowered."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from gpu.compiler.graph import Graph, Node

LINEAR = "graphreel.Linear"
"""`x, weight, bias, weight, bias, ...`: one product for several layers that read the same `x`."""
MASKED = "graphreel.MaskedMatMul"
"""`hidden, fill, a, b`: the product of `where(hidden, fill, a)` and `b`."""
READ_SHAPES = ("Shape", "Size")


def reads_of(node: Node) -> Iterator[str]:
    """Its inputs, and every name that its graphs read."""
    yield from filter(None, node.inputs)
    for graph in node.graphs():
        yield from graph.outputs
        for inner in graph.nodes:
            yield from reads_of(inner)


def needed_by(graph: Graph, outputs: tuple[str, ...]) -> Graph:
    """The part of a graph that makes those outputs."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(reads_of(node))
            nodes.append(
                replace(node, outputs=tuple(n if n in needed else "" for n in node.outputs))
            )
    return replace(graph, outputs=outputs, nodes=tuple(reversed(nodes)))


def with_late_masks(graph: Graph) -> Graph:
    """Hands `Where(Equal(...), fill, a) @ b` whole to the product, which may mask its result."""
    makers = {name: node for node in graph.nodes for name in node.outputs}

    def rewritten(node: Node) -> Node:
        choice = makers.get(node.inputs[0]) if node.operator == "MatMul" else None
        test = makers.get(choice.inputs[0]) if choice and choice.operator == "Where" else None
        if not (choice and test and test.operator == "Equal"):
            return node
        return replace(node, operator=MASKED, inputs=(*choice.inputs, node.inputs[1]))

    return replace(graph, nodes=tuple(map(rewritten, graph.nodes)))


def with_linear_layers(graph: Graph) -> Graph:
    """Joins each product by a weight with its bias, and with its like, such as Q, K and V."""
    weights = dict(graph.weights)
    nodes = []
    for node in graph.nodes:  # An exporter gives equal weights one copy, and aliases.
        if node.operator == "Identity" and node.inputs[0] in weights:
            weights[node.outputs[0]] = weights[node.inputs[0]]
        else:
            nodes.append(node)
    uses = Counter([*graph.outputs, *(name for node in nodes for name in reads_of(node))])
    adds = {name: node for node in nodes if node.operator == "Add" for name in node.inputs}
    groups: dict[object, list[tuple[Node, Node | None, str]]] = defaultdict(list)
    for node in nodes:
        matrix = weights.get(node.inputs[1]) if node.operator == "MatMul" else None
        if matrix and len(matrix.shape) == 2:
            [product] = node.outputs
            add = adds.get(product) if uses[product] == 1 else None
            bias = next((name for name in add.inputs if name in weights), "") if add else ""
            if not bias or weights[bias].shape != matrix.shape[1:]:
                add, bias = None, ""
            groups[node.inputs[0], matrix.shape].append((node, add, bias))
    replaced: dict[int, Node | None] = {}
    for group in groups.values():
        replaced |= {id(each): None for node, add, _ in group for each in (node, add)}
        first = group[0][0]
        inputs = (name for node, _, bias in group for name in (node.inputs[1], bias))
        outputs = tuple((add or node).outputs[0] for node, add, _ in group)
        replaced[id(first)] = Node(LINEAR, first.name, (first.inputs[0], *inputs), outputs, {})
    kept = (replaced.get(id(node), node) for node in nodes)
    return replace(graph, nodes=tuple(filter(None, kept)), weights=weights)
