"""Checks arguments against a kernel's real parameters, and resolves slices to places."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gpu.compiler.binary import Parameter
from gpu.errors import Code, Failure
from gpu.pipeline.actions import Number, Place, Slot
from gpu.pipeline.expressions import ONE, ZERO, Expression, product, symbol
from gpu.pipeline.model import Argument, Input, Reference, Requirement, Scalar, Tensor, spell
from gpu.pipeline.plan import Home
from gpu.pipeline.types import DTYPES, DType, brief, encode, is_float

_POINTER_SIZE = 8


class Window(NamedTuple):
    """The part of a tensor that a reference means."""

    place: Place
    tensor: Tensor
    elements: Expression
    whole: bool
    requirements: tuple[Requirement, ...] = ()

    @property
    def size(self) -> Expression:
        return self.elements * self.tensor.dtype.itemsize


def window_of(reference: Reference, tensor: Tensor, home: Home) -> Window:
    name, (rows, *inner) = reference.tensor, tensor.shape
    row = product(inner)

    def position(index: Expression) -> Expression:
        return rows + index if (index.constant or 0) < 0 else index

    start = position(reference.start or ZERO)
    stop = start + ONE if reference.indexed else position(reference.stop or rows)
    requirements = []
    if reference.indexed:
        what = f"the index of {reference}"
        requirements.append(Requirement(start, ZERO, rows - ONE, name, what))
    if reference.start and not reference.indexed:
        requirements.append(Requirement(start, ZERO, rows, name, f"the start of {reference}"))
    if reference.stop:
        requirements.append(Requirement(stop, start, rows, name, f"the end of {reference}"))
    place = Place(home, name, start * row * tensor.dtype.itemsize)
    return Window(place, tensor, (stop - start) * row, stop - start == rows, tuple(requirements))


def number_as(
    value: Scalar | Expression | float | bool,
    dtype: DType,
    inputs: Mapping[str, Input],
    field: str,
    *,
    signless: bool = False,
) -> bytes | Number | None:
    """None if it is not of a kind that a `dtype` takes. A value out of range raises."""
    if isinstance(value, Scalar):
        if is_float(inputs[value.name].dtype):
            return Number(value, dtype, field) if is_float(dtype) else None
        value = symbol(value.name)
    if isinstance(value, Expression):
        number = Number(value, dtype, field, signless)
        return number if value.names else number.resolve({})
    if isinstance(value, bool):
        return None if is_float(dtype) else encode(int(value), dtype, field)
    return encode(value, dtype, field)


class Arguments:
    """Those of one launch."""

    def __init__(self, kernel: str, step: str | None, inputs: Mapping[str, Input]) -> None:
        self.slots: list[Slot] = []
        self.requirements: list[Requirement] = []
        self._kernel = kernel
        self._step = step
        self._inputs = inputs

    def check_count(self, parameters: tuple[Parameter, ...], given: int) -> None:
        if given != len(parameters):
            spelt = ", ".join(p.spelling or f"{p.size} bytes" for p in parameters)
            detail = f"{self._kernel}({spelt}) takes {len(parameters)} arguments, but got {given}"
            raise self._failure(detail, "args", f"{len(parameters)} arguments", str(given))

    def add_tensor(self, parameter: Parameter, reference: Reference, window: Window) -> None:
        dtype = window.tensor.dtype
        if not _takes_address(parameter) or not holds(parameter.dtype, dtype):
            raise self._misfit(parameter, reference.tensor, spell(*window.tensor))
        self.requirements += window.requirements
        if parameter.alignment > dtype.itemsize:
            what = f"the byte offset of {reference} modulo {parameter.alignment}, for alignment,"
            excess = window.place.offset % parameter.alignment
            self.requirements.append(Requirement(excess, ZERO, ZERO, reference.tensor, what))
        self.slots.append(window.place)

    def add_value(self, parameter: Parameter, value: Argument) -> None:
        named = value.name if isinstance(value, Scalar | Expression) else None
        field = named or f"args[{len(self.slots)}]"
        slot: Slot | None = None
        if value is None:
            slot = bytes(_POINTER_SIZE) if _takes_address(parameter) else None
        elif isinstance(value, bytes):
            slot = value if len(value) == parameter.size and not parameter.pointer else None
        elif (
            not isinstance(value, Reference)
            and (dtype := self._dtype_for(parameter, value)) is not None
        ):
            signless = dtype.kind == "u" and parameter.dtype in (None, "char")
            slot = number_as(value, dtype, self._inputs, field, signless=signless)
        if slot is None:
            raise self._misfit(parameter, field, self._describe(value))
        self.slots.append(slot)

    def _dtype_for(self, parameter: Parameter, value: Argument) -> DType | None:
        """The type in which a parameter takes a number, if it takes one."""
        if parameter.spelling or parameter.dtype:
            name = "uint8" if parameter.dtype == "char" else parameter.dtype
            return None if parameter.pointer or parameter.lanes > 1 else DTYPES.get(name or "")
        # The PTX gives only a size, so the argument's own kind decides.
        if isinstance(value, Scalar) and is_float(dtype := self._inputs[value.name].dtype):
            return dtype if dtype.itemsize == parameter.size else None
        return DTYPES.get(f"{'float' if isinstance(value, float) else 'uint'}{8 * parameter.size}")

    def _describe(self, value: Argument) -> str:
        if isinstance(value, Scalar):
            return f"a {self._inputs[value.name].dtype.name} scalar"
        if isinstance(value, Expression):
            return f"the integer {value}"
        return f"{len(value)} bytes" if isinstance(value, bytes) else brief(value)

    def _misfit(self, parameter: Parameter, field: str, got: str) -> Failure:
        expected = _expected(parameter)
        spelt = f" ({parameter.spelling})" if parameter.spelling else ""
        detail = (
            f"parameter {len(self.slots)}{spelt} of '{self._kernel}' takes {expected}, "
            f"but '{field}' is {got}"
        )
        return self._failure(detail, field, expected, got)

    def _failure(self, detail: str, field: str, expected: str, got: str) -> Failure:
        return Failure(
            Code.InvalidParameter,
            detail,
            hint="Make the step's `args`, their declared types and the kernel's parameters agree.",
            step=self._step,
            field=field,
            expected=expected,
            got=got,
        )


def holds(element: str | None, dtype: DType) -> bool:
    """Whether C++ data, with elements as `Parameter.dtype` names them, may be a `dtype` tensor."""
    return dtype.name in ("int8", "uint8") if element == "char" else element in (None, dtype.name)


def _takes_address(parameter: Parameter) -> bool:
    untyped = parameter.spelling is None and parameter.dtype is None
    return parameter.pointer or (untyped and parameter.size == _POINTER_SIZE)


def _expected(parameter: Parameter) -> str:
    dtype = "int8 or uint8" if parameter.dtype == "char" else parameter.dtype
    if parameter.pointer:
        return f"a tensor of {dtype}" if dtype else "a tensor"
    if not (parameter.spelling or dtype):
        return f"a value of {parameter.size} bytes"
    if dtype and parameter.lanes == 1:
        return f"a scalar of {dtype}"
    return f'{parameter.size} bytes, as {{"bytes": BASE64}}'
