"""Evaluates sizes and requirements, and says which one was wrong."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpu.errors import Code, Failure, in_bytes
from gpu.pipeline.expressions import Expression, ExpressionError, names_in
from gpu.pipeline.formulas import Formula
from gpu.pipeline.model import Requirement, Shape
from gpu.pipeline.plan import Values
from gpu.pipeline.types import DType

MAX_TENSOR = 1 << 48
_MAX_PRODUCT_SIZE = 2**31 - 1


def value_of(expression: Expression, values: Values, what: str, step: str | None = None) -> int:
    if expression.constant is not None:
        return expression.constant
    try:
        return expression.evaluate(values)
    except ExpressionError as error:
        detail = f"{expression} has no value{_where([expression], values)}: {error}"
        raise _invalid(detail, what, "an integer", str(error), step) from None


def float_of(formula: Formula, values: Values, what: str) -> float:
    try:
        return formula.evaluate(values)
    except ExpressionError as error:
        detail = f"{formula.text} has no value: {error}"
        raise _invalid(detail, what, "a number", str(error), None) from None


def size_of(expression: Expression, values: Values, what: str, step: str | None = None) -> int:
    size = value_of(expression, values, what, step)
    if size < 0:
        detail = f"a size of '{what}' is {size}{_where([expression], values)}"
        raise _invalid(detail, what, "at least 0", str(size), step)
    return size


def byte_size(name: str, dtype: DType, shape: tuple[int, ...]) -> int:
    # NumPy refuses an empty array too, if its other axes are too long together.
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR:
        detail = f"'{name}' is larger than {in_bytes(MAX_TENSOR)}"
        hint = "Use a smaller shape."
        raise Failure(Code.TooLarge, detail, hint=hint, limit=MAX_TENSOR, field=name)
    return math.prod(shape) * dtype.itemsize


def too_many_nodes(limit: int, step: str | None = None) -> Failure:
    return Failure(
        Code.TooLarge,
        f"the graph would have more than {limit} nodes after unrolling",
        hint="Loop on the device with `while`, or raise --max-nodes.",
        step=step,
        limit=limit,
    )


def _invalid(detail: str, what: str, expected: str, got: str, step: str | None) -> Failure:
    return Failure(Code.InvalidParameter, detail, step=step, field=what, expected=expected, got=got)


def _where(expressions: Iterable[Expression], values: Values) -> str:
    names = [name for name in sorted(names_in(expressions)) if not name.startswith("$")]
    return f", where {', '.join(f'{name} = {values[name]}' for name in names)}" if names else ""


@dataclass(frozen=True)
class Check:
    """A requirement, and the step that has it."""

    requirement: Requirement
    step: str | None = field(compare=False)

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        value, low, high, *_ = self.requirement
        return tuple(e for e in (value, low, high) if e is not None)

    @cached_property
    def names(self) -> frozenset[str]:
        return names_in(self.expressions)

    def verify(self, values: Values) -> None:
        value, low, high, name, what, _ = self.requirement
        got = value_of(value, values, name, self.step)
        least = None if low is None else value_of(low, values, name, self.step)
        most = None if high is None else value_of(high, values, name, self.step)
        if (least is None or least <= got) and (most is None or got <= most):
            return
        if least is None or most is None:
            expected = f"at least {least}" if most is None else f"at most {most}"
        else:
            expected = str(least) if least == most else f"from {least} to {most}"
        detail = f"{what} must be {expected}, but is {got}{_where(self.expressions, values)}"
        raise _invalid(detail, name, expected, str(got), self.step)


def open_checks(requirements: Iterable[Requirement], step: str | None) -> tuple[Check, ...]:
    """Those that depend on the request. One that no request can meet fails here."""
    checks = []
    for requirement in requirements:
        check = Check(requirement._replace(step=None), requirement.step or step)
        value, low, high, *_ = requirement
        if not check.names:
            check.verify({})
        elif not (_is_ordered(low, value) and _is_ordered(value, high)):
            checks.append(check)
    return tuple(checks)


def _is_ordered(low: Expression | None, high: Expression | None) -> bool:
    if low is None or high is None:
        return True
    gap = (high - low).constant
    return gap is not None and gap >= 0


@dataclass(frozen=True)
class Count:
    """A size that a graph is captured for: the bytes of a copy or a fill, or rounds to unroll."""

    expression: Expression
    what: str = field(compare=False)
    step: str | None = field(compare=False)

    @property
    def names(self) -> frozenset[str]:
        return self.expression.names

    def measure(self, values: Values) -> int:
        return size_of(self.expression, values, self.what, self.step)


class ProductShape(NamedTuple):
    extents: tuple[int, ...]
    leading: tuple[int, ...]
    strides: tuple[int, ...]
    scalars: tuple[int, ...]


@dataclass(frozen=True)
class ProductSizes:
    """All that a cuBLAS call is captured for."""

    extents: Shape
    """m, n, k and the batch."""
    leading: Shape
    strides: Shape
    scalars: frozenset[str]
    """Others that the call depends on. They are part of the key, as its nodes take no patches."""
    step: str | None = field(compare=False)

    @cached_property
    def names(self) -> frozenset[str]:
        return names_in((*self.extents, *self.leading, *self.strides)) | self.scalars

    def measure(self, values: Values) -> ProductShape | None:
        """None for an empty product."""
        extents, leading, strides = (
            tuple([size_of(size, values, "product", self.step) for size in sizes])
            for sizes in (self.extents, self.leading, self.strides)
        )
        if not all(extents):
            return None
        if (largest := max(*extents, *leading)) > _MAX_PRODUCT_SIZE:
            detail = f"a product has a size of {largest}; the limit is {_MAX_PRODUCT_SIZE}"
            hint = "Use a smaller shape."
            raise Failure(Code.TooLarge, detail, hint=hint, step=self.step, limit=_MAX_PRODUCT_SIZE)
        scalars = tuple(int(values[name]) for name in sorted(self.scalars))
        return ProductShape(extents, leading, strides, scalars)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
