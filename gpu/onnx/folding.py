"""Works out values on the host, where they depend only on dims and constants.

An operator is written once, as values. To fold a node, this reads those values and the tasks that
they left, with NumPy. An array that depends on dims holds `Expression`s; a truth is 0 or 1.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpu.compute.sizes import at_least_zero, never_negative, quotient
from gpu.compute.trace import Task, Trace
from gpu.compute.values import (
    BOOL,
    INT64,
    Apply,
    Literal,
    Load,
    Position,
    Reduction,
    Reshape,
    Value,
    View,
)
from gpu.onnx.constants import READABLE, Constants
from gpu.pipeline.expressions import (
    ONE,
    ZERO,
    Expression,
    cdiv,
    integer,
    maximum,
    minimum,
    names_in,
)
from gpu.pipeline.types import INTEGER_RANGES, Array, DType, is_float

_FOLDS: Mapping[str, np.ufunc] = {
    "Sum": np.add,
    "Product": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
}
_LOGIC = {"bitwise_and": "and", "bitwise_or": "or", "invert": "not"}
_MAX_DIM = 1 << 62
"""No dim reaches it, so exporters write such a number for "to the end"."""


class Unknown(Exception):
    """Only the device can work the value out."""


class Folder:
    def __init__(self, trace: Trace, constants: Constants) -> None:
        self._trace = trace
        self._constants = constants
        self._arrays: dict[Value, Array] = {}
        self._temporaries: dict[str, Array] = {}

    def run(self, task: Task) -> None:
        whole = task.target.source if isinstance(task.target, View) else task.target
        array = self.array(task.value)
        held = self._temporaries.get(task.tensor, np.zeros(_shape(whole), whole.dtype))
        if object in (array.dtype, held.dtype):
            array, held = _symbolic(array), _symbolic(held)
        held[self._positions(task.target) if isinstance(task.target, View) else ...] = array
        self._temporaries[task.tensor] = held

    def array(self, value: Value) -> Array:
        """Raises Unknown."""
        if value in self._constants.arrays:
            return self._constants.arrays[value]
        if value not in self._arrays:
            shape = _shape(value)
            with np.errstate(all="ignore"):
                found = _plain(np.asarray(self._find(value)), value.dtype)
            self._arrays[value] = np.broadcast_to(found, shape)
        return self._arrays[value]

    def _find(self, value: Value) -> Any:
        match value:
            case Literal():
                return np.array(value.number, value.dtype)
            case Position():
                return np.arange(*_shape(value))
            case Load() if value.tensor in self._temporaries:
                return self._temporaries[value.tensor]
            case Load() if (array := self._constants.array(self._trace, value.tensor)) is not None:
                return array
            case Reshape():
                return self.array(value.source).reshape(_shape(value))
            case View():
                return self.array(value.source)[self._positions(value)]
            case Reduction() if value.fold in _FOLDS:
                source = self.array(value.source)
                if value.fold in ("Sum", "Product") or (source.size and source.dtype != object):
                    return _FOLDS[value.fold].reduce(source, value.axes)
            case Apply():
                return self._apply(value)
            case Value(exact=Expression() as exact):  # A dim, or an integer scalar of the request.
                return np.array(exact, object)
        raise Unknown

    def _positions(self, view: View) -> tuple[Array, ...]:
        grid = np.indices(_shape(view), sparse=True)
        positions: list[Any] = []
        for axis, start, step, ids in view.picks:
            if ids:
                positions.append(_numbers(self.array(ids)))
            elif start.constant is None or step.constant is None:
                raise Unknown
            else:
                positions.append(
                    start.constant + (0 if axis is None else step.constant * grid[axis])
                )
        return tuple(np.broadcast_to(each, _shape(view)) for each in positions)

    def _apply(self, value: Apply) -> Any:
        name, first = value.operation, value.operands[0]
        rounds = name in ("floor", "ceil") or (name == "cast" and not is_float(value.dtype))
        if rounds and (ratio := self._ratio(first)):
            return self._each(name if name != "cast" else "trunc", *ratio)
        operands = [self.array(operand) for operand in value.operands]
        if name == "checked_id":
            ids, size = map(_numbers, operands)
            if ((ids < -size) | (ids >= size)).any():
                raise Unknown  # The device raises the alarm.
            return np.where(ids < 0, ids + size, ids)
        if name == "joined":
            return np.concatenate([*map(_symbolic, operands[1:])], -1)
        if name == "where" and operands[0].dtype != object:
            truth, *choices = operands
            alike = choices[0].dtype == choices[1].dtype
            return np.where(truth, *(choices if alike else map(_symbolic, choices)))
        if sizes := [size for each in operands if each.dtype == object for size in each.flat]:
            if (
                value.dtype not in (INT64, BOOL)
                and names_in(sizes) & self._trace.catalogue.scalars.keys()
            ):
                raise Unknown  # Unlike a dim, a scalar may well wrap around or be rounded.
            if name == "cast":
                return self._cast(operands[0], value.dtype)
            return self._each(_LOGIC.get(name, name) if value.dtype == BOOL else name, *operands)
        return _between_numbers(value, *operands)

    def _ratio(self, value: Value) -> tuple[Array, Array] | None:
        """A float that depends on dims, as two integers, if it is a quotient of such."""
        if not (isinstance(value, Apply) and is_float(value.dtype)):
            return None
        if value.operation not in ("divide", "multiply"):
            return None
        left, right = map(self.array, value.operands)
        if object not in (left.dtype, right.dtype):
            return None
        if value.operation == "divide":
            return left, right
        left, right = (left, right) if left.dtype == object else (right, left)
        # A factor such as 0.5 or 1.25 rounds nothing.
        return self._each("multiply", left, right * 16), np.array(16)

    def _cast(self, array: Array, dtype: DType) -> Any:
        if dtype == BOOL:
            return self._each("not_equal", array, np.array(0))
        if dtype.itemsize < 4:  # A dim may not fit.
            raise Unknown
        return array

    def _each(self, name: str, *operands: Array) -> Any:
        function = _Arithmetic(self._trace.naturals).function(name)
        return np.frompyfunc(function, len(operands), 1)(*map(_symbolic, operands))


class _Arithmetic:
    """Operations on expressions, whose results stay simple where the signs are known."""

    def __init__(self, naturals: frozenset[str]) -> None:
        self._naturals = naturals

    def function(self, name: str) -> Callable[..., Expression]:
        table: Mapping[str, Callable[..., Expression]] = {
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "negative": operator.neg,
            "remainder": operator.mod,
            "floor": lambda a, b=ONE: quotient(a, b) or a // b,
            "ceil": lambda a, b=ONE: quotient(a, b) or cdiv(a, b),
            "trunc": self._truncated,
            "abs": lambda a: self._larger(a, -a),
            "maximum": self._larger,
            "minimum": self._smaller,
            "less": lambda a, b: self._at_most(a + 1, b),
            "less_equal": self._at_most,
            "greater": lambda a, b: self._at_most(b + 1, a),
            "greater_equal": lambda a, b: self._at_most(b, a),
            "equal": self._equal,
            "not_equal": lambda a, b: 1 - self._equal(a, b),
            "where": lambda truth, a, b: b + truth * (a - b),
            "and": operator.mul,
            "or": lambda a, b: a + b - a * b,
            "not": lambda a: 1 - a,
        }
        if name not in table:
            raise Unknown
        return table[name]

    def _at_most(self, a: Expression, b: Expression) -> Expression:
        if a == b or never_negative(b - a, self._naturals) or (b.constant or 0) >= _MAX_DIM:
            return ONE
        if never_negative(a - b - 1, self._naturals) or (a.constant or 0) >= _MAX_DIM:
            return ZERO
        return minimum(maximum(b - a + 1, 0), 1)

    def _equal(self, a: Expression, b: Expression) -> Expression:
        return self._at_most(a, b) * self._at_most(b, a)

    def _larger(self, a: Expression, b: Expression) -> Expression:
        return (
            b if self._at_most(a, b) == ONE else a if self._at_most(b, a) == ONE else maximum(a, b)
        )

    def _smaller(self, a: Expression, b: Expression) -> Expression:
        return (
            a if self._at_most(a, b) == ONE else b if self._at_most(b, a) == ONE else minimum(a, b)
        )

    def _truncated(self, a: Expression, b: Expression) -> Expression:
        if not never_negative(b, self._naturals):
            raise Unknown
        if exact := quotient(a, b):
            return exact
        if never_negative(a, self._naturals):
            return a // b
        return at_least_zero(a, self._naturals) // b - at_least_zero(-a, self._naturals) // b


def _between_numbers(value: Apply, *operands: Array) -> Any:
    if value.operation == "cast":
        [source] = operands
        if is_float(source.dtype) and value.dtype.kind in "iu":
            low, high = INTEGER_RANGES[value.dtype]
            if not ((source > low - 1) & (source < high)).all():
                raise Unknown  # The device saturates.
        return source.astype(value.dtype)
    if value.operation == "trunc" and len(operands) == 2:
        return (operands[0] - np.fmod(*operands)) // operands[1]
    function = getattr(np, value.operation, None)
    if not isinstance(function, np.ufunc) or value.alarm:
        raise Unknown
    return function(*operands)


def _shape(value: Value) -> tuple[int, ...]:
    sizes = [size.constant for size in value.shape if size.constant is not None]
    if len(sizes) < value.rank or np.prod([size or 1 for size in sizes], dtype=float) > READABLE:
        raise Unknown
    return tuple(sizes)


def _numbers(array: Array) -> Array:
    if array.dtype == object:
        raise Unknown
    return array


def _symbolic(array: Array) -> Array:
    def lifted(number: Any) -> Expression:
        if isinstance(number, float) and not number.is_integer():
            raise Unknown
        return number if isinstance(number, Expression) else integer(int(number))

    return np.array([lifted(each) for each in array.ravel().tolist()], object).reshape(array.shape)


def _plain(array: Array, dtype: DType) -> Array:
    """As numbers, if it depends on no dim."""
    if array.dtype != object:
        return array.astype(dtype)
    numbers = [each.constant for each in array.flat]
    return (
        array if None in numbers else np.array(numbers, object).astype(dtype).reshape(array.shape)
    )
