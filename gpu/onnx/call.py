"""What an operator has to work with while one node is lowered."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeAlias

from gpu.compiler.graph import Graph, Node, Weight
from gpu.compute.collectives import matmul
from gpu.compute.elementwise import cast
from gpu.compute.evaluate import tensor_of
from gpu.compute.operations import is_half
from gpu.compute.trace import Trace
from gpu.compute.values import FLOAT16, FLOAT32, Apply, Load, Reshape, Value, View, count, number
from gpu.compute.views import reshaped
from gpu.onnx.constants import Constants
from gpu.onnx.folding import Folder, Unknown
from gpu.onnx.refusals import Unsupported
from gpu.pipeline.expressions import Expression, integer
from gpu.pipeline.model import Shape
from gpu.pipeline.types import Array

Listed: TypeAlias = Value | Sequence[Any]
"""Numbers that one opset has as an attribute, and another as an input."""
Operator: TypeAlias = Callable[..., Value | Sequence[Value | None]]
"""Takes a `Call`, then a node's inputs, then its attributes by their names in snake case."""
Operators: TypeAlias = Mapping[str, Operator]

ROUNDED = "rounded total"
"""Marks the cast of a total to 16 bits, which a node that works in float32 can do without."""


class Enclosing(Protocol):
    """The graph that a node is in."""

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]: ...

    def weight(self, name: str, weight: Weight) -> Value: ...


@dataclass
class Call:
    trace: Trace
    node: Node
    opset: int
    constants: Constants
    scope: Enclosing

    def __call__(self, formula: str, /, **names: object) -> Value:
        """Evaluates the right side of a `compute` statement, with those names."""
        bound: dict[str, Any] = {_local(name): _lifted(each) for name, each in names.items()}
        self.trace.locals.update(bound)
        try:
            return tensor_of(self.trace, _parsed(formula, frozenset(names)))
        finally:
            for name in bound:
                del self.trace.locals[name]

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def known(self, value: Value) -> Array | None:
        """Its elements, if the host can work them out."""
        try:
            return Folder(self.trace, self.constants).array(value)
        except Unknown:
            return None

    def _elements(self, given: Listed | int | float, what: str) -> list[Any]:
        if not isinstance(given, Value):
            return list(given) if isinstance(given, Sequence) else [given]
        if (array := self.known(given)) is None:
            raise Unsupported(f"data that decides its {what}")
        return list(array.ravel().tolist())

    def sizes(self, given: Listed | int, what: str = "shape") -> Shape:
        """Integers, which may depend on dims."""
        found = self._elements(given, what)
        return tuple(n if isinstance(n, Expression) else integer(n) for n in found)

    def numbers(self, given: Listed | int | float, what: str = "axes") -> tuple[Any, ...]:
        """Numbers that are the same in every request."""
        found = self._elements(given, what)
        if any(isinstance(each, Expression) for each in found):
            raise Unsupported(f"a dim that decides its {what}")
        return tuple(found)

    def like(self, value: Value, model: Value) -> Value:
        """With the type of `model`."""
        return cast(self.trace, value, model.dtype)

    def wide(self, value: Value) -> Value:
        """16-bit floats as float32, so that a formula rounds only its result."""
        if isinstance(value, Apply) and value.operation == ROUNDED:
            return value.operands[0]
        return cast(self.trace, value, FLOAT32) if is_half(value.dtype) else value

    def narrow(self, value: Value) -> Value:
        """An operand of a product, as `"precision": "float16"` has it."""
        if not self.constants.float16 or value.dtype != FLOAT32:
            return value
        match value:
            case Apply(operation="cast", operands=[source]) if source.dtype == FLOAT16:
                return source
            case Reshape():
                return reshaped(self.narrow(value.source), value.shape)
            case View():
                return View(FLOAT16, value.shape, self.narrow(value.source), value.picks)
            case Load():
                if loaded := self.constants.stacked(
                    self.trace, [value], FLOAT16, range(value.rank + 1)
                ):
                    return reshaped(loaded, value.shape)
        return cast(self.trace, value, FLOAT16)

    def product(self, a: Value, b: Value) -> Value:
        result = self.like(matmul(self.trace, self.narrow(a), self.narrow(b)), a)
        return reshaped(result, ()) if a.rank == b.rank == 1 else result

    def rounded(self, value: Value) -> Value:
        """The result of a layer, stored as narrow as its operands were."""
        narrow = self.narrow(value)
        return value if narrow is value else self.like(self.trace.finish_product(narrow), value)


def _local(name: str) -> str:
    """A name that none of the pipeline's can hide."""
    return f"${name}"


def _lifted(given: object) -> object:
    if isinstance(given, Expression):
        return count(given)
    if isinstance(given, tuple | list | range):
        return tuple(map(_lifted, given))
    return number(given) if isinstance(given, int | float) else given


@cache
def _parsed(formula: str, names: frozenset[str]) -> ast.expr:
    tree = ast.parse(formula, mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in names:
            node.id = _local(node.id)
    return tree
