"""Finds the loops that PyTorch's exporters write for `EmbeddingBag`, and makes each one node.

As written, they slice by data, one bag at a time. A pattern here is a nest of calls: a name stands
for any value, the same one throughout, and a number for a constant that holds nothing else. The
outputs of a node's graphs follow its inputs.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cache
from itertools import chain, zip_longest

import numpy as np
from msgspec.structs import replace

from gpu.compiler.graph import Graph, Node, Weight
from gpu.pipeline.types import DTYPES

BAGS = "graphreel.EmbeddingBag"
"""`rows, offsets, *ids`, and `mean`: the total of the rows from each offset to the next."""

_DEFAULTS = {"axis": 0, "start": 0, "keepdims": 1, "noop_with_empty_axes": 0}


def _scripted(reduce: str) -> str:
    bounds = "Concat(offsets, Unsqueeze(Gather(Shape(ids), 0), 0))"
    ends = f"Slice({bounds}, 1, {2**63 - 1}, 0, 1)"
    first, last = (f"Unsqueeze(Gather({each}, input0), 0)" for each in (bounds, ends))
    bag = f"{reduce}(Gather(table, Slice(ids, {first}, {last}, 0)), 0, keepdims=0)"
    return f"Loop(Gather(Shape({ends}), 0), 1, Cast(1, to='bool'), {bag})"


def _dynamo(mean: bool) -> str:
    bounds, at, bags = "Concat(offsets, Shape(ids))", "Reshape(input3, -1)", "Size(offsets)"
    first, last = (
        f"Slice({bounds}, {at}, Add({at}, 1))",
        f"Slice({bounds}, Add({at}, 1), Add({at}, 2))",
    )
    bag = f"ReduceSum(Slice(rows, {first}, {last}), 0)"
    if mean:
        rest = f"Sub(Shape(flat, end=1), {first})"
        final = f"If(Greater({rest}, 0), Div({bag}, Cast({rest}, to='float32')), {bag})"
        bag = f"If(Equal(input3, Sub({bags}, 1)), {final}, {bag.replace('Sum', 'Mean')})"
    result = f"SequenceInsert(input2, If(Equal({first}, {last}), 0, {bag}))"
    body = f"Less(Add(input3, 1), {bags}), {result}, Add(input3, 1)"
    return f"ConcatFromSequence(Loop(none, Less(0, {bags}), SequenceEmpty(), 0, {body}))"


@cache
def _patterns() -> list[tuple[ast.expr, bool]]:
    texts = (_scripted("ReduceSum"), _dynamo(False)), (_scripted("ReduceMean"), _dynamo(True))
    return [
        (ast.parse(text, mode="eval").body, bool(mean)) for mean in (0, 1) for text in texts[mean]
    ]


def with_bags(graph: Graph) -> Graph:
    if not any(node.operator == "Loop" for node in graph.nodes):
        return graph
    matcher = _Matcher(graph)
    return replace(
        graph, nodes=tuple(new for node in graph.nodes for new in _rewritten(matcher, node))
    )


def _rewritten(matcher: _Matcher, node: Node) -> Iterator[Node]:
    for pattern, mean in _patterns():
        found: dict[str, str] = {}
        if len(node.outputs) == 1 and matcher.matches(pattern, node.outputs[0], found):
            operands = {name for key, name in found.items() if not key.startswith("input")}
            if found.get("none") or not operands - {""} <= matcher.outer:
                continue
            rows = found.get("rows", f"{node.outputs[0]} rows")
            if "table" in found:
                yield Node("Gather", node.name, (found["table"], found["ids"]), (rows,), {})
            inputs = rows, found["offsets"], found["ids"], found.get("flat", found["ids"])
            yield Node(BAGS, node.name, inputs, node.outputs, {"mean": mean})
            return
    yield node


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._weights: dict[str, Weight] = {}
        self._makers: dict[str, Node] = {}
        self._enter(graph)
        made = (name for node in graph.nodes for name in node.outputs)
        self.outer = {*made, *graph.weights, *(port.name for port in graph.inputs)}

    def _enter(self, graph: Graph) -> Iterator[str]:
        """Learns a graph's names, which one beside it may have used too, and gives its outputs."""
        for name in (*graph.weights, *(port.name for port in graph.inputs)):
            self._makers.pop(name, None)
        for node in graph.nodes:
            for name in node.outputs:
                self._weights.pop(name, None)
                self._makers.pop(name, None)
            self._makers |= dict.fromkeys(node.outputs[:1], node)
        self._weights |= graph.weights
        return iter(graph.outputs)

    def matches(self, pattern: ast.expr, name: str, found: dict[str, str]) -> bool:
        """Adds to `found` the value that each name of the pattern stands for."""
        node = self._makers.get(name)
        if node and (
            node.operator == "Identity"
            or (node.operator == "CastLike" and not isinstance(pattern, ast.Name))
        ):
            return self.matches(pattern, node.inputs[0], found)
        if isinstance(pattern, ast.Name):
            return found.setdefault(pattern.id, name) == name
        if not isinstance(pattern, ast.Call):
            weight = node.attributes.get("value") if node and node.operator == "Constant" else None
            return _holds(weight or self._weights.get(name), ast.literal_eval(pattern))
        if node is None or node.operator != ast.unparse(pattern.func):
            return False
        given = {key: each for key, each in node.attributes.items() if _DEFAULTS.get(key) != each}
        given.pop("allowzero", None)
        held = (given.pop(key, None) for key in ("body", "then_branch", "else_branch"))
        graphs, wanted = [each for each in held if isinstance(each, Graph)], list(pattern.args)
        for graph in graphs:
            found |= {f"input{place}": port.name for place, port in enumerate(graph.inputs)}
        if given.get("axes") == (0,):  # An input from opset 18 on.
            del given["axes"], wanted[1:]
        if given != {each.arg: ast.literal_eval(each.value) for each in pattern.keywords}:
            return False
        operands = chain(node.inputs, chain.from_iterable(map(self._enter, graphs)))
        pairs = zip_longest(wanted, operands)
        return all(None not in pair and self.matches(*pair, found) for pair in pairs)


def _holds(weight: object, number: int) -> bool:
    if not isinstance(weight, Weight) or weight.dtype not in DTYPES or not weight.data:
        return False
    return set(np.frombuffer(weight.data, DTYPES[weight.dtype]).tolist()) == {number}
