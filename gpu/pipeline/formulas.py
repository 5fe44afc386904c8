"""Float expressions over dims, scalars and loop variables, such as `a * 0.5` or `1 / sqrt(d)`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gpu.pipeline.expressions import MAX_DEPTH, Expression, ExpressionError, from_ast, syntax_tree

_OPERATORS: Mapping[type[ast.AST], np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_UNARY: Mapping[str, np.ufunc] = {
    name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "log2", "sin", "cos")
}
_FOLDS: Mapping[str, np.ufunc] = {"min": np.minimum, "max": np.maximum}


class _Application(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[_Application | Expression | str | float, ...]


class Formula(NamedTuple):
    """It is evaluated in float64, as NumPy would. Its integer parts are exact."""

    text: str
    names: frozenset[str]
    tree: _Application | Expression | str | float
    has_floats: bool
    """Unlike `n / 2`, which its author may have meant as an integer."""

    def evaluate(self, values: Mapping[str, int | float]) -> float:
        with np.errstate(all="ignore"):
            return float(_evaluate(self.tree, values))


def parse_formula(text: str, is_float: Callable[[str], bool]) -> Formula:
    """`is_float` tells the float scalars from the other names. Raises ExpressionError."""
    names: set[str] = set()
    floats: list[object] = []

    def read(node: ast.expr, depth: int) -> _Application | Expression | str | float:
        if depth > MAX_DEPTH:
            raise ExpressionError(f"an expression may nest at most {MAX_DEPTH} deep")

        def apply(function: np.ufunc, *operands: ast.expr) -> _Application:
            return _Application(function, tuple(read(each, depth + 1) for each in operands))

        match node:
            case ast.Constant(value=float(number)):
                floats.append(number)
                return number
            case ast.Name(id=name) if is_float(name):
                floats.append(name)
                names.add(name)
                return name
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
                return apply(_OPERATORS[type(sign)], operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], left, right)
            case ast.Call(func=ast.Name(id=name), args=[operand], keywords=[]) if name in _UNARY:
                return apply(_UNARY[name], operand)
            case ast.Call(func=ast.Name(id=name), args=[_, _, *_], keywords=[]) if name in _FOLDS:
                function, operands = apply(_FOLDS[name], *node.args)
                return reduce(lambda a, b: _Application(function, (a, b)), operands)
        whole = from_ast(node, depth)
        if any(map(is_float, whole.names)):
            raise ExpressionError(f"a float takes + - * / **, {', '.join([*_FOLDS, *_UNARY])}")
        names.update(whole.names)
        return whole

    tree = read(syntax_tree(text), 0)
    return Formula(text, frozenset(names), tree, bool(floats))


def _evaluate(
    tree: _Application | Expression | str | float, values: Mapping[str, int | float]
) -> Any:
    if isinstance(tree, _Application):
        return tree.function(*[_evaluate(operand, values) for operand in tree.operands])
    if isinstance(tree, Expression):
        return float(tree.evaluate(values))
    return values[tree] if isinstance(tree, str) else tree
