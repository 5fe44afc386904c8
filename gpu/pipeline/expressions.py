"""Integer expressions over dims, scalars and loop variables.

An expression is kept as a polynomial whose factors are names and the operations that do not
distribute, so `n + 1` equals `1 + n`, and `(i + 4) - i` is the constant 4.
"""

from __future__ import annotations

import ast
import operator
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

MAX_LENGTH = 1000
MAX_DEPTH = 48
MAX_BITS = 256
_MAX_TERMS = 64
_PARSER = threading.Lock()


class ExpressionError(ValueError):
    """Text that is no integer expression, or an expression that has no value."""


class Operation(NamedTuple):
    name: str
    """A key of `_OPERATIONS`."""
    operands: tuple[Expression, ...]

    def __str__(self) -> str:
        if self.name in FUNCTIONS:
            return f"{self.name}({', '.join(map(str, self.operands))})"
        operands = (str(e) if e.is_simple else f"({e})" for e in self.operands)
        return f"({f' {self.name} '.join(operands)})"


Factor: TypeAlias = str | Operation
Term: TypeAlias = tuple[tuple[Factor, ...], int]
"""Sorted factors and their coefficient."""


@dataclass(frozen=True, repr=False)
class Expression:
    """Build one with `parse`, `integer` or `symbol`, and Python's operators."""

    terms: tuple[Term, ...]

    @cached_property
    def constant(self) -> int | None:
        """Its value, if that depends on nothing."""
        if any(factors for factors, _ in self.terms):
            return None
        return self.terms[0][1] if self.terms else 0

    @cached_property
    def name(self) -> str | None:
        """The name, if it is nothing more than one."""
        match self.terms:
            case (((str(name),), 1),):
                return name
        return None

    @cached_property
    def names(self) -> frozenset[str]:
        found: set[str] = set()
        for factors, _ in self.terms:
            for factor in factors:
                found |= {factor} if isinstance(factor, str) else names_in(factor.operands)
        return frozenset(found)

    @property
    def is_simple(self) -> bool:
        return self.name is not None or (self.constant is not None and self.constant >= 0)

    def evaluate(self, values: Mapping[str, Any]) -> int:
        total = 0
        for factors, product in self.terms:
            for factor in factors:
                if isinstance(factor, str):
                    product *= values[factor]
                else:
                    product *= _apply(factor.name, [e.evaluate(values) for e in factor.operands])
            total += product
        return _bounded(total)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"<{self}>"

    @cached_property
    def _text(self) -> str:
        match self.terms:
            case (((Operation() as lone,), 1),) if lone.name not in FUNCTIONS:
                return str(lone)[1:-1]
        text = ""
        for factors, coefficient in sorted(self.terms, key=lambda t: (t[1] < 0, not t[0])):
            scale = [] if factors and abs(coefficient) == 1 else [abs(coefficient)]
            text += (" - " if coefficient < 0 else " + ") + " * ".join(map(str, [*scale, *factors]))
        return f"-{text[3:]}" if text.startswith(" - ") else text[3:] or "0"

    def __add__(self, other: Operand) -> Expression:
        return _sum((*self.terms, *_lift(other).terms))

    def __neg__(self) -> Expression:
        return self * -1

    def __sub__(self, other: Operand) -> Expression:
        return self + -_lift(other)

    def __rsub__(self, other: int) -> Expression:
        return -self + other

    def __mul__(self, other: Operand) -> Expression:
        right = _lift(other)
        sizes = len(self.terms), len(right.terms)
        if min(sizes) > 1 and sizes[0] * sizes[1] > _MAX_TERMS:
            return _operation("*", self, right)
        return _sum(
            (tuple(sorted(these + those, key=str)), a * b)
            for these, a in self.terms
            for those, b in right.terms
        )

    def __floordiv__(self, other: Operand) -> Expression:
        return _exact_quotient(self, _lift(other)) or _operation("//", self, other)

    def __mod__(self, other: Operand) -> Expression:
        return ZERO if _exact_quotient(self, _lift(other)) else _operation("%", self, other)

    def __lshift__(self, other: Operand) -> Expression:
        return self * _operation("<<", 1, other)

    def __rshift__(self, other: Operand) -> Expression:
        return _operation(">>", self, other)

    def __pow__(self, other: Operand) -> Expression:
        return _operation("**", self, other)

    def __and__(self, other: Operand) -> Expression:
        return _operation("&", self, other)

    def __or__(self, other: Operand) -> Expression:
        return _operation("|", self, other)

    def __xor__(self, other: Operand) -> Expression:
        return _operation("^", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Expression | int


@lru_cache(maxsize=1024)
def integer(value: int) -> Expression:
    return Expression((((), _bounded(int(value))),) if value else ())


@lru_cache(maxsize=1024)
def symbol(name: str) -> Expression:
    return Expression((((name,), 1),))


def cdiv(dividend: Operand, divisor: Operand) -> Expression:
    """The quotient, rounded up."""
    exact = _exact_quotient(_lift(dividend), _lift(divisor))
    return exact or _operation("cdiv", dividend, divisor)


def clog2(value: Operand) -> Expression:
    """The least k >= 0 with `1 << k >= value`."""
    return _operation("clog2", value)


def minimum(*operands: Operand) -> Expression:
    return _extreme("min", operands)


def maximum(*operands: Operand) -> Expression:
    return _extreme("max", operands)


def product(factors: Iterable[Expression]) -> Expression:
    return reduce(operator.mul, factors, ONE)


def names_in(expressions: Iterable[Expression]) -> frozenset[str]:
    return frozenset[str]().union(*(expression.names for expression in expressions))


def _lift(operand: Operand) -> Expression:
    return operand if isinstance(operand, Expression) else integer(operand)


def _sum(terms: Iterable[Term]) -> Expression:
    merged: dict[tuple[Factor, ...], int] = {}
    for factors, coefficient in terms:
        merged[factors] = merged.get(factors, 0) + coefficient
    kept = [(factors, _bounded(total)) for factors, total in merged.items() if total]
    return Expression(tuple(sorted(kept, key=lambda term: [str(f) for f in term[0]])))


def _operation(name: str, *operands: Operand) -> Expression:
    lifted = tuple(map(_lift, operands))
    constants = [e.constant for e in lifted if e.constant is not None]
    if len(constants) == len(lifted):
        return integer(_apply(name, constants))
    operation = Operation(name, lifted)
    if len(str(operation)) > 8 * MAX_LENGTH:  # Multiplying out repeats the operands.
        raise ExpressionError("the expression is too complex")
    return Expression((((operation,), 1),))


def _extreme(name: str, operands: Iterable[Operand]) -> Expression:
    distinct = sorted(set(map(_lift, operands)), key=str)
    gaps = [(e - distinct[0]).constant for e in distinct]
    if None not in gaps:
        return distinct[0] + _OPERATIONS[name](0, *gaps)
    return _operation(name, *distinct)


def _exact_quotient(dividend: Expression, divisor: Expression) -> Expression | None:
    """The quotient, where a constant divisor goes into every term."""
    by = divisor.constant
    if not by or any(coefficient % by for _, coefficient in dividend.terms):
        return None
    return _sum((factors, coefficient // by) for factors, coefficient in dividend.terms)


def _bounded(value: int) -> int:
    if value.bit_length() > MAX_BITS:
        raise ExpressionError(f"a value has more than {MAX_BITS} bits")
    return value


def _apply(name: str, operands: list[int]) -> int:
    try:
        return _bounded(_OPERATIONS[name](*operands))
    except ZeroDivisionError:
        raise ExpressionError("division by zero") from None
    except ValueError as error:
        raise ExpressionError(str(error)) from None


def _clog2(value: int) -> int:
    if value < 0:
        raise ValueError("clog2 of a negative number")
    return max(value - 1, 0).bit_length()


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError("a negative power of an integer")
    return int(base ** (exponent if abs(base) <= 1 else min(exponent, MAX_BITS + 1)))


_OPERATIONS: Mapping[str, Callable[..., int]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<<": lambda value, count: value << min(count, MAX_BITS + 1),
    ">>": operator.rshift,
    "**": _power,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "cdiv": lambda dividend, divisor: -(-dividend // divisor),
    "clog2": _clog2,
    "min": min,
    "max": max,
}
_OPERATORS: Mapping[type[ast.operator], Callable[[Expression, Expression], Expression]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
}
FUNCTIONS = ("min", "max", "cdiv", "clog2")

ZERO = integer(0)
ONE = integer(1)


@contextmanager
def parsing_python() -> Iterator[None]:
    """Keeps the parser's warnings out of the log. Filters are global, so threads take turns."""
    with _PARSER, warnings.catch_warnings(action="ignore"):
        yield


def keyword_in(text: str) -> str | None:
    """What to say of text that does not parse, if it has a name that only Python reserves."""
    found = re.search(r"\b(in|is|as|from|lambda|global|del|pass|yield|with)\b", text)
    return f"'{found[0]}' is a keyword here; choose another name" if found else None


@lru_cache(maxsize=1024)
def syntax_tree(text: str) -> ast.expr:
    """Python's reading of a short expression. It is never run."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"an expression may have at most {MAX_LENGTH} characters")
    try:
        with parsing_python():
            return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ExpressionError(keyword_in(text) or error.msg) from None
    except (ValueError, RecursionError, MemoryError):
        raise ExpressionError("invalid syntax") from None


@lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    return from_ast(syntax_tree(text))


def from_ast(node: ast.expr, depth: int = 0) -> Expression:
    if depth > MAX_DEPTH:
        raise ExpressionError(f"an expression may nest at most {MAX_DEPTH} deep")
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return integer(value)
        case ast.Name(id=name):
            return symbol(name)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return from_ast(operand, depth + 1) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](from_ast(left, depth + 1), from_ast(right, depth + 1))
        case ast.BinOp(op=ast.Div()):
            raise ExpressionError("/ is not integer division; use // or cdiv")
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in FUNCTIONS:
            return _call(name, [from_ast(arg, depth + 1) for arg in args])
        case ast.Call(func=ast.Name(id="ceil")):
            raise ExpressionError("cdiv(a, b) is the quotient, rounded up")
        case ast.Call(func=ast.Name(id="sizeof")):
            raise ExpressionError("write the number of bytes in place of sizeof")
        case (
            ast.Call(func=ast.Name(id="len"))
            | ast.Attribute(attr="size")
            | ast.Subscript(value=ast.Attribute(attr="shape"))
        ):
            raise ExpressionError("write the size as in the tensor's type, such as n")
        case ast.Constant(value=float()):
            raise ExpressionError("it has a float where an integer is needed")
    raise ExpressionError(
        "only integers, names, + - * // % << >>, min, max, cdiv and clog2 are allowed"
    )


def _call(name: str, operands: list[Expression]) -> Expression:
    match name, operands:
        case "cdiv", [dividend, divisor]:
            return cdiv(dividend, divisor)
        case "clog2", [value]:
            return clog2(value)
        case "min" | "max", [_, _, *_]:
            return _extreme(name, operands)
    wanted = {"cdiv": "two arguments", "clog2": "one argument"}.get(name, "two or more arguments")
    raise ExpressionError(f"{name} takes {wanted}")
