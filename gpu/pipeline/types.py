"""Element types, and the one strict conversion of JSON values to them."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gpu.errors import Code, Failure

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

MAX_RANK = 32

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

SAFETENSORS_DTYPES: Mapping[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": BFLOAT16,
}
DTYPES: Mapping[str, DType] = {dtype.name: dtype for dtype in SAFETENSORS_DTYPES.values()}

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_EXACT_IN_FLOAT = 2**53


def is_integer(dtype: DType) -> bool:
    """False for bool."""
    return dtype.kind in "iu"


def is_float(dtype: DType) -> bool:
    """True for bfloat16 too, whose `kind` is not NumPy's "f"."""
    return dtype.kind not in "biu"


INTEGER_RANGES: Mapping[DType, tuple[int, int]] = {
    np.dtype(np.bool_): (0, 1),
    **{d: (int(np.iinfo(d).min), int(np.iinfo(d).max)) for d in DTYPES.values() if is_integer(d)},
}
_LARGEST = {
    d: float(ml_dtypes.finfo(d).max)  # type: ignore[no-untyped-call]
    for d in DTYPES.values()
    if is_float(d)
}


def brief(value: object) -> str:
    """A value as messages quote it, cut short if it is long."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return _BRIEF.repr(value)


_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 2, 80


def misfit(field: str, expected: str, got: str, *, step: str | None = None) -> Failure:
    """The InvalidParameter for one value."""
    detail = f"'{field}' must be {expected}, but is {got}"
    return Failure(
        Code.InvalidParameter, detail, step=step, field=field, expected=expected, got=got
    )


def to_scalar(value: object, dtype: DType, field: str) -> int | float:
    """The Python number that `value` is as a `dtype`. An array of one element counts as it."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if dtype in INTEGER_RANGES:
        return _to_integer(value, dtype, field)
    return _to_float(value, dtype, field)


def encode(value: object, dtype: DType, field: str) -> bytes:
    return np.array(to_scalar(value, dtype, field), dtype).tobytes()


def _to_integer(value: object, dtype: DType, field: str) -> int:
    low, high = INTEGER_RANGES[dtype]
    number = value
    # A larger float may be an integer that the JSON parser has already rounded.
    if type(value) is float and value.is_integer() and abs(value) < _EXACT_IN_FLOAT:
        number = int(value)
    if dtype.kind == "b":
        if isinstance(number, int) and low <= number <= high:
            return bool(number)
        raise misfit(field, "true or false", brief(value))
    if type(number) is int and low <= number <= high:
        return number
    raise misfit(field, f"an integer from {low} to {high} ({dtype.name})", brief(value))


def _to_float(value: object, dtype: DType, field: str) -> float:
    if isinstance(value, str) and value in NON_FINITE:
        return NON_FINITE[value]
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise misfit(field, f"a number ({dtype.name})", brief(value))
    if abs(value) <= _LARGEST[dtype]:
        return float(dtype.type(float(value)))
    if isinstance(value, float) and not math.isfinite(value):
        return value
    if abs(value) < min(2 * _LARGEST[dtype], _LARGEST[DTYPES["float64"]]):
        with np.errstate(over="ignore"):  # It may still round down to the largest.
            if math.isfinite(rounded := float(dtype.type(float(value)))):
                return rounded
    raise misfit(field, f"within the range of {dtype.name}", brief(value))


_SLICE = 16384


def to_array(value: object, dtype: DType, field: str) -> Array:
    """Nested lists as an array of their own shape; a lone number has no axes."""
    elements, shape = _flatten(value, field)
    array = np.empty(len(elements), dtype)
    for start, part in _slices(elements):
        if (converted := _convert_at_once(part, dtype)) is None:
            return np.array(_convert_each(elements, shape, dtype, field), dtype).reshape(shape)
        array[start : start + _SLICE] = converted
    return array.reshape(shape)


def _slices(items: list[Any]) -> Iterator[tuple[int, list[Any]]]:
    """One call into C holds the GIL, so millions of numbers at once would stop the server."""
    return ((start, items[start : start + _SLICE]) for start in range(0, len(items), _SLICE))


def _flatten(value: object, field: str) -> tuple[list[Any], tuple[int, ...]]:
    level: list[Any] = [value]
    shape: list[int] = []
    while level and type(level[0]) is list:
        if len(shape) == MAX_RANK:
            raise misfit(field, f"nested at most {MAX_RANK} deep", "nested deeper")
        shape.append(len(level[0]))
        inner: list[Any] = []
        for _, part in _slices(level):
            if set(map(type, part)) != {list} or set(map(len, part)) != {shape[-1]}:
                raise misfit(field, "lists of equal length", f"ragged along axis {len(shape) - 1}")
            for row in part:
                inner += row
        level = inner
    return level, tuple(shape)


def _convert_at_once(elements: list[Any], dtype: DType) -> Array | None:
    """None unless every element is plainly of the right kind and in range."""
    kinds = set(map(type, elements))
    try:
        if dtype in INTEGER_RANGES:
            plain = kinds <= {bool if dtype.kind == "b" else int}
            return np.array(elements, dtype) if plain else None
        if str in kinds:
            elements = [NON_FINITE.get(e, e) if type(e) is str else e for e in elements]
            kinds = set(map(type, elements))
        if not kinds <= {int, float}:
            return None
        exact = np.array(elements, np.float64)
    except OverflowError:
        return None
    with np.errstate(all="ignore"):
        array = exact.astype(dtype, copy=False)
    overflowed = np.count_nonzero(np.isinf(array)) > np.count_nonzero(np.isinf(exact))
    return None if overflowed else array


def _convert_each(
    elements: list[Any], shape: tuple[int, ...], dtype: DType, field: str
) -> list[int | float]:
    numbers: list[int | float] = []
    try:
        for element in elements:
            numbers.append(to_scalar(element, dtype, field))
    except Failure as failure:
        place = "".join(f"[{index}]" for index in np.unravel_index(len(numbers), shape))
        failure.detail = failure.detail.replace(f"'{field}'", f"'{field}{place}'", 1)
        raise
    return numbers
