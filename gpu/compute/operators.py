"""Operators: NumPy's where a tensor takes part, and Python's own between plain numbers."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpu.compute.elementwise import apply, cast, converted
from gpu.compute.sizes import check_simple, never_negative
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import BOOL, FLOAT64, INT64, Apply, Literal, Value, count, number
from gpu.pipeline.expressions import MAX_BITS, ZERO, Expression, ExpressionError

OPERATORS: Mapping[type[ast.AST], tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("subtract", operator.sub),
    ast.Mult: ("multiply", operator.mul),
    ast.Div: ("divide", operator.truediv),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("remainder", operator.mod),
    ast.Pow: ("power", operator.pow),
    ast.LShift: ("left_shift", operator.lshift),
    ast.RShift: ("right_shift", operator.rshift),
    ast.BitAnd: ("bitwise_and", operator.and_),
    ast.BitOr: ("bitwise_or", operator.or_),
    ast.BitXor: ("bitwise_xor", operator.xor),
    ast.USub: ("negative", operator.neg),
    ast.UAdd: ("positive", operator.pos),
    ast.Invert: ("invert", operator.invert),
    ast.Lt: ("less", operator.lt),
    ast.LtE: ("less_equal", operator.le),
    ast.Gt: ("greater", operator.gt),
    ast.GtE: ("greater_equal", operator.ge),
    ast.Eq: ("equal", operator.eq),
    ast.NotEq: ("not_equal", operator.ne),
}
_ON_SIZES = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.LShift, ast.RShift, ast.USub)
_LOGICAL = (ast.BitAnd, ast.BitOr, ast.BitXor, ast.Invert)
_GROWING: Mapping[type[ast.AST], str] = {
    ast.Add: "double({0}) + double({1})",
    ast.Sub: "double({0}) - double({1})",
    ast.Mult: "double({0}) * double({1})",
    ast.Pow: "pow(double({0}), double({1}))",
    ast.LShift: "{1} < 0 ? infinity<double>() : ldexp(double({0}), int(min({1}, 64LL)))",
}
"""Those that can leave the range of int64, each with its result in doubles."""


def operate(trace: Trace, op: ast.AST, *operands: Value) -> Value:
    """Unlike a function, an operator leaves Python's numbers weak."""
    name, function = OPERATORS[type(op)]
    if isinstance(op, _LOGICAL) and all(operand.is_truth for operand in operands):
        return replace(apply(trace, name, *operands), is_truth=True)
    if all(operand.weak or operand.is_truth for operand in operands):
        return _between_numbers(trace, op, *map(_as_number, operands))
    exact = None
    if isinstance(op, _ON_SIZES) and all(operand.exact for operand in operands):
        with suppress(ExpressionError):  # Then it is only of use on the device.
            candidate = function(*(operand.exact for operand in operands))
            check_simple(candidate)
            exact = candidate
    return replace(apply(trace, name, *operands), exact=exact)


def _as_number(value: Value) -> Value:
    if isinstance(value, Literal) and value.is_truth:
        return number(int(value.number))
    return replace(converted(value, INT64), weak=True) if value.is_truth else value


def _between_numbers(trace: Trace, op: ast.AST, *operands: Value) -> Value:
    name, function = OPERATORS[type(op)]
    literals = [operand.number for operand in operands if isinstance(operand, Literal)]
    if len(literals) == len(operands):
        return _fold(op, function, literals)
    exponent = operands[-1].exact if isinstance(op, ast.Pow) else None
    if exponent and exponent != ZERO and never_negative(-exponent, trace.naturals):
        operands = cast(trace, operands[0], FLOAT64), operands[1]  # As in Python: `2 ** -i`.
    integers = [operand.exact for operand in operands if operand.exact is not None]
    if len(integers) == len(operands) and not isinstance(op, ast.Div | ast.cmpop):
        return count(_exactly(op, function, integers))
    result = apply(trace, name, *operands)
    if result.dtype == BOOL:
        return replace(result, is_truth=True)
    if result.dtype == INT64 and type(op) in _GROWING:
        whole = tuple(cast(trace, operand, INT64) for operand in operands)
        roughly = Apply(FLOAT64, (), _GROWING[type(op)].replace("{1}", "int64({1})"), whole)
        alarm = trace.alarm(result, "integers that fit 64 bits", "a larger one")
        result = Apply(INT64, (), "checked_integer({0}, {1}, {2})", (result, roughly), alarm)
    return replace(result, weak=True)


def _exactly(op: ast.AST, function: Callable[..., Any], integers: list[Expression]) -> Expression:
    """The host works it out, with as many bits as it takes."""
    if isinstance(op, ast.UAdd | ast.Invert):
        return integers[0] if isinstance(op, ast.UAdd) else -integers[0] - 1
    result: Expression = function(*integers)
    return result


def _fold(op: ast.AST, function: Callable[..., Any], literals: list[int | float]) -> Value:
    last = literals[-1]
    grows = isinstance(op, ast.LShift) or (isinstance(op, ast.Pow) and type(literals[0]) is int)
    if grows and type(last) is int and last > MAX_BITS:
        raise LoweringError(f"a number has more than {MAX_BITS} bits")
    try:
        result = function(*literals)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise LoweringError(str(error.args[-1])) from None
    if isinstance(result, complex):
        raise LoweringError("a negative number has no fractional power")
    return number(result)
