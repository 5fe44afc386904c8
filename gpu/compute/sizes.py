"""What can be known of a symbolic size before any request."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from functools import lru_cache

from gpu.pipeline.expressions import (
    ONE,
    ZERO,
    Expression,
    ExpressionError,
    Factor,
    Operand,
    Operation,
    clog2,
    maximum,
    minimum,
    product,
)
from gpu.pipeline.model import Shape

MAX_NESTING = 24


@lru_cache(maxsize=4096)
def strides(shape: Shape) -> Shape:
    """Row-major, in elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=4096)
def elements(shape: Shape) -> Expression:
    return product(shape)


def at_most(value: Operand, limit: Operand) -> Expression:
    """1 if `value <= limit`, else 0."""
    return minimum(maximum(ONE + limit - value, 0), 1)


def power_of_two(at_least: Operand) -> Expression:
    return ONE << clog2(at_least)


def is_multiple(value: Expression, unit: int) -> bool:
    """True only if it can be seen whatever the names stand for."""
    return all(coefficient % unit == 0 for _, coefficient in value.terms)


def quotient(dividend: Expression, divisor: Expression) -> Expression | None:
    """Known only if they are equal, or if the divisor is one term that goes into every other."""
    if dividend == divisor or len(divisor.terms) != 1:
        return ONE if dividend == divisor else None
    [(by, scale)], total = divisor.terms, ZERO
    for factors, coefficient in dividend.terms:
        if coefficient % scale or Counter(by) - Counter(factors):
            return None
        left = tuple((Counter(factors) - Counter(by)).elements())
        total += Expression(((left, coefficient // scale),))
    return total


def ratio(sizes: Sequence[Expression], divisors: Sequence[Expression]) -> Expression | None:
    """The product of `sizes` over that of `divisors`, if it is known to be exact."""
    above, below = Counter(sizes), Counter(divisors)
    return quotient(product((above - below).elements()), product((below - above).elements()))


def may_be_huge(value: Expression) -> bool:
    """Whether it could pass 64 bits at the sizes that tensors have."""

    def grows(factor: Factor) -> bool:
        if isinstance(factor, str):
            return False
        return factor.name in ("**", "<<", "*") or any(map(may_be_huge, factor.operands))

    return any(
        len(factors) > 2 or abs(coefficient) >> 16 or any(map(grows, factors))
        for factors, coefficient in value.terms
        if factors
    ) or any(abs(coefficient) >> 62 for _, coefficient in value.terms)


def check_simple(size: Expression, room: int = MAX_NESTING) -> None:
    """Statements can build on each other's sizes without end, and all that reads one recurses."""
    if not room:
        raise ExpressionError("a size has become too complex; assign to a declared buffer")
    for factors, _ in size.terms:
        for factor in factors:
            for operand in () if isinstance(factor, str) else factor.operands:
                check_simple(operand, room - 1)


def is_unit(size: Expression) -> bool:
    """Whether an axis stretches: its size is 1, or at most 1, like that of `x[:1]`."""
    match size.terms:
        case (((Operation("min", operands),), 1),):
            return ONE in operands
    return size == ONE


def never_negative(value: Expression, naturals: Container[str]) -> bool:
    """True only if it can be seen from the names that are never negative themselves."""

    def holds(factor: Factor) -> bool:
        if isinstance(factor, str):
            return factor in naturals
        enough = any if factor.name == "max" else all
        return enough(never_negative(operand, naturals) for operand in factor.operands)

    return all(scale > 0 and all(map(holds, factors)) for factors, scale in value.terms)


def at_least_zero(value: Expression, naturals: Container[str]) -> Expression:
    """`max(value, 0)`, in a form that does not grow when a slice is sliced again."""
    if never_negative(value, naturals):
        return value
    match value.terms:
        case (((), shift), ((Operation("max", (first, second)),), 1)) if ZERO in (first, second):
            if shift < 0:
                return maximum(first + second + shift, 0)
    return maximum(value, 0)
