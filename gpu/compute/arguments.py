"""Checks and converts the arguments of a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import NoneType

from gpu.compute.functions import FUNCTIONS
from gpu.compute.squeezing import after_function
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import (
    Literal,
    Value,
)
from gpu.pipeline.expressions import (
    Expression,
)
from gpu.pipeline.types import DTYPES


def call(trace: Trace, name: str, arguments: list[object], keywords: dict[str, object]) -> object:
    """Calls one of `FUNCTIONS`, with each argument read as its annotation asks."""
    signature = _signature(name)
    try:
        given = signature.bind(trace, *arguments, **keywords).arguments
    except TypeError as error:
        raise LoweringError(f"{name}: {error}") from None
    converted = {}
    for parameter, argument in list(given.items())[1:]:
        declared = signature.parameters[parameter]
        kind, _, other = declared.annotation.partition(" | ")
        kind = "Values" if declared.kind is declared.VAR_POSITIONAL else kind
        as_it_is = (other, type(argument)) in (("None", NoneType), ("str", str))
        try:
            converted[parameter] = argument if as_it_is else _read(trace, kind, argument)
        except LoweringError as error:
            raise LoweringError(f"'{parameter}' of {name}: {error}") from None
    bound = inspect.BoundArguments(signature, given | converted)
    return after_function(trace, name, FUNCTIONS[name](*bound.args, **bound.kwargs), converted)


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(FUNCTIONS[name])


def as_tensor(argument: object) -> Value:
    if not isinstance(argument, Value):
        remedy = "; declare a list as a constant" if isinstance(argument, tuple) else ""
        raise LoweringError(f"expected a tensor or a number{remedy}")
    return argument


def as_tensors(argument: object) -> tuple[Value, ...]:
    if not isinstance(argument, tuple) or not argument:
        raise LoweringError("expected a list of tensors")
    return tuple(map(as_tensor, argument))


def as_size(trace: Trace, argument: object) -> Expression:
    if not isinstance(argument, Value) or argument.exact is None:
        raise LoweringError("expected an integer made of numbers, dims and integer scalars")
    return trace.exact(argument)


def as_integer(argument: object) -> int:
    if not isinstance(argument, Value) or not argument.exact or argument.exact.constant is None:
        raise LoweringError("expected a fixed integer")
    return argument.exact.constant


def _flag(argument: object) -> bool:
    if not isinstance(argument, Literal):
        raise LoweringError("expected True or False")
    return bool(argument.number)


def _text(argument: object) -> str:
    if not isinstance(argument, str):
        raise LoweringError("expected text in quotes")
    return argument


def _factor(argument: object) -> float:
    if not isinstance(argument, Literal) or not 0 < argument.number < 1 << 20:
        raise LoweringError("expected a fixed number above 0")
    return float(argument.number)


def _pads(trace: Trace, argument: object) -> object:
    """As NumPy reads them: one width, one pair, or a pair for each axis."""
    given = argument if isinstance(argument, tuple) else (argument,)
    pairs = [each for each in given if isinstance(each, tuple)] or [given]
    if any(len(pair) not in (1, 2) for pair in pairs) or (
        pairs != [given] and len(pairs) < len(given)
    ):
        raise LoweringError("expected a width, a pair of widths, or a pair for each axis")
    return tuple((as_size(trace, pair[0]), as_size(trace, pair[-1])) for pair in pairs)


def _dtype(argument: object) -> object:
    if not any(argument is dtype for dtype in DTYPES.values()):
        raise LoweringError("expected a type, such as float32")
    return argument


def _each(convert: Callable[[object], object]) -> Callable[[object], object]:
    return lambda given: tuple(map(convert, given if isinstance(given, tuple) else [given]))


def _read(trace: Trace, annotation: str, argument: object) -> object:
    """An argument, as the annotation of its parameter asks for it."""
    readers: Mapping[str, Callable[[object], object]] = {
        "Value": as_tensor,
        "Values": as_tensors,
        "Expression": partial(as_size, trace),
        "Shape": _each(partial(as_size, trace)),
        "int": as_integer,
        "Axes": _each(as_integer),
        "bool": _flag,
        "DType": _dtype,
        "str": _text,
        "Factors": _each(_factor),
        "Pads": partial(_pads, trace),
    }
    return readers[annotation](argument)
