"""Checks arguments against a kernel's real parameters, and resolves slices to places."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from typing import NamedTuple

from gpu.compiler.binary import Parameter
from gpu.errors import Code, Failure
from gpu.pipeline.actions import Number, Packed, Place, Slot
from gpu.pipeline.expressions import ONE, ZERO, Expression, product, symbol
from gpu.pipeline.formulas import Formula
from gpu.pipeline.model import (
    Argument,
    Input,
    KernelStep,
    Numbers,
    Numeric,
    Record,
    Reference,
    Requirement,
    Scalar,
    Tensor,
    element_name,
    references_in,
    spell,
)
from gpu.pipeline.plan import Home
from gpu.pipeline.sizes import round_up
from gpu.pipeline.types import DTYPES, DType, brief, encode, is_float, misfit

_POINTER_SIZE = 8
_MAX_BY_VALUE = 256
"""The most elements of an input that goes by value, since each is patched like a scalar."""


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
    value: Numeric,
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
    if isinstance(value, Formula) and not is_float(dtype):
        return None
    if isinstance(value, Expression | Formula):
        number = Number(value, dtype, field, signless)
        return number if value.names else number.resolve({})
    if isinstance(value, bool):
        return None if is_float(dtype) else encode(int(value), dtype, field)
    return encode(value, dtype, field)


class Arguments:
    """Those of one launch, checked against its parameters."""

    def __init__(
        self,
        step: KernelStep,
        parameters: Iterable[Parameter],
        inputs: Mapping[str, Input],
        window: Callable[[Reference], Window],
    ) -> None:
        self.slots: list[Slot] = []
        self.requirements: list[Requirement] = []
        self.tensors: set[str] = set()
        """Those whose addresses the kernel gets."""
        self.by_value: set[str] = set()
        """The inputs whose elements it gets."""
        self._step = step
        self._inputs = inputs
        self._window = window
        for parameter, argument in zip(parameters, step.args, strict=True):
            self.slots.append(self._slot(parameter, argument))

    def _slot(self, parameter: Parameter, value: Argument) -> Slot:
        if isinstance(value, Reference):
            return self._tensor(parameter, value)
        named = value.name if isinstance(value, Scalar | Expression) else None
        field = named or f"args[{len(self.slots)}]"
        slot: Slot | None = None
        if value is None:
            slot = bytes(_POINTER_SIZE) if _takes_address(parameter) else None
        elif isinstance(value, bytes):
            slot = value if len(value) == parameter.size and not parameter.pointer else None
        elif isinstance(value, Numbers | Record):
            slot = self._aggregate(parameter, value, field)
        elif (dtype := self._dtype_for(parameter, value)) is not None:
            signless = dtype.kind == "u" and parameter.dtype in (None, "char")
            slot = number_as(value, dtype, self._inputs, field, signless=signless)
            if parameter.alignment > 1 and isinstance(value, Expression):
                what = (
                    f"{value} modulo {parameter.alignment}, as the kernel was compiled to assume,"
                )
                self.requirements.append(
                    Requirement(value % parameter.alignment, ZERO, ZERO, field, what)
                )
        if slot is None:
            raise self._misfit(parameter, field, self._describe(value))
        return slot

    def _tensor(self, parameter: Parameter, reference: Reference) -> Slot:
        name, window = reference.tensor, self._window(reference)
        dtype, elements = window.tensor.dtype, window.elements.constant or 0
        if holds(parameter.dtype, dtype) and _takes_address(parameter):
            if parameter.alignment > dtype.itemsize:
                what = (
                    f"the byte offset of {reference} modulo {parameter.alignment}, for alignment,"
                )
                excess = window.place.offset % parameter.alignment
                self.requirements.append(Requirement(excess, ZERO, ZERO, name, what))
            return self._place(reference)
        fits = elements <= _MAX_BY_VALUE and elements * dtype.itemsize == parameter.size
        if fits and _goes_by_value(parameter, reference, dtype) and name in self._inputs:
            self.by_value.add(name)
            numbers = (Number(Scalar(element_name(name, i)), dtype, name) for i in range(elements))
            offsets = range(0, parameter.size, dtype.itemsize)
            return Packed(bytes(parameter.size), tuple(zip(offsets, numbers, strict=True)), ())
        raise self._misfit(parameter, name, spell(*window.tensor))

    def _place(self, reference: Reference) -> Place:
        window = self._window(reference)
        self.requirements += window.requirements
        self.tensors.add(reference.tensor)
        return window.place

    def _aggregate(self, parameter: Parameter, value: Numbers | Record, field: str) -> Slot | None:
        if isinstance(value, Numbers):
            own = DTYPES.get("int8" if parameter.dtype == "char" else parameter.dtype or "")
            dtype = own if value.dtype is None else value.dtype
            if dtype is None or not holds(parameter.dtype, dtype):
                return None
            value = value._replace(dtype=dtype)
        if parameter.pointer:
            return None
        size, _, parts = self._lay_out(value, field)
        if size != parameter.size:
            kind = "a struct" if isinstance(value, Record) else "a value"
            raise self._misfit(parameter, field, f"{kind} of {size} bytes")
        data = bytearray(size)
        for offset, part in parts:
            if isinstance(part, bytes):
                data[offset : offset + len(part)] = part
        numbers = tuple((offset, part) for offset, part in parts if isinstance(part, Number))
        places = tuple((offset, part) for offset, part in parts if isinstance(part, Place))
        return Packed(bytes(data), numbers, places) if numbers or places else bytes(data)

    def _lay_out(
        self, value: Reference | Numbers | Record | bytes | None, field: str
    ) -> tuple[int, int, list[tuple[int, bytes | Number | Place]]]:
        """Its size and its alignment by C's rules, and its parts with their offsets."""
        if value is None:
            return _POINTER_SIZE, _POINTER_SIZE, []
        if isinstance(value, Reference):
            return _POINTER_SIZE, _POINTER_SIZE, [(0, self._place(value))]
        if isinstance(value, bytes):
            return len(value), 1, [(0, value)]
        parts: list[tuple[int, bytes | Number | Place]] = []
        if isinstance(value, Numbers):
            dtype = value.dtype
            assert dtype is not None
            for index, number in enumerate(value.values):
                if (part := number_as(number, dtype, self._inputs, field)) is None:
                    raise misfit(
                        field, f"of a kind that {dtype.name} takes", self._describe(number)
                    )
                parts.append((index * dtype.itemsize, part))
            return len(parts) * dtype.itemsize, dtype.itemsize, parts
        end, widest = 0, value.alignment
        for index, member in enumerate(value.members):
            size, alignment, inner = self._lay_out(member, f"{field}.struct[{index}]")
            start = round_up(end, alignment)
            parts += [(start + offset, part) for offset, part in inner]
            end, widest = start + size, max(widest, alignment)
        return round_up(end, widest), widest, parts

    def _dtype_for(self, parameter: Parameter, value: Numeric) -> DType | None:
        """The type in which a parameter takes a number, if it takes one."""
        if parameter.spelling or parameter.dtype:
            name = "uint8" if parameter.dtype == "char" else parameter.dtype
            return None if parameter.pointer or parameter.lanes > 1 else DTYPES.get(name or "")
        # The PTX gives only a size, so the argument's own kind decides.
        if isinstance(value, Scalar) and is_float(dtype := self._inputs[value.name].dtype):
            return dtype if dtype.itemsize == parameter.size else None
        floating = value.has_floats if isinstance(value, Formula) else isinstance(value, float)
        return DTYPES.get(f"{'float' if floating else 'uint'}{8 * parameter.size}")

    def _describe(self, value: Argument) -> str:
        if isinstance(value, Scalar):
            return f"a {self._inputs[value.name].dtype.name} scalar"
        if isinstance(value, Expression):
            return f"the integer {value}"
        if isinstance(value, Formula):
            return f"the float {value.text} (for an integer quotient, use // or cdiv)"
        if isinstance(value, Numbers):
            return "a list with no type" if value.dtype is None else f"of {value.dtype.name}"
        if isinstance(value, Record):
            return "a struct"
        return f"{len(value)} bytes" if isinstance(value, bytes) else brief(value)

    def _misfit(self, parameter: Parameter, field: str, got: str) -> Failure:
        expected = _expected(parameter)
        spelt = f" ({parameter.spelling})" if parameter.spelling else ""
        detail = (
            f"parameter {len(self.slots)}{spelt} of '{self._step.kernel}' takes {expected}, "
            f"but '{field}' is {got}"
        )
        return Failure(
            Code.InvalidParameter,
            detail,
            hint="Make the step's `args`, their declared types and the kernel's parameters agree.",
            step=self._step.label,
            field=field,
            expected=expected,
            got=got,
        )


def written_by(step: KernelStep, parameters: Iterable[Parameter]) -> Set[str]:
    """The tensors that a launch may write. A struct does not say which pointers are const."""
    return step.writes | {
        reference.tensor
        for argument, parameter in zip(step.args, parameters, strict=False)
        if not parameter.const and (isinstance(argument, Record) or _takes_address(parameter))
        for reference in references_in([argument])
        if reference.tensor not in step.reads
    }


def spell_parameters(parameters: Iterable[Parameter]) -> str:
    return ", ".join(each.spelling or each.dtype or f"{each.size} bytes" for each in parameters)


def holds(element: str | None, dtype: DType) -> bool:
    """Whether C++ data, with elements as `Parameter.dtype` names them, may be a `dtype` tensor."""
    return dtype.name in ("int8", "uint8") if element == "char" else element in (None, dtype.name)


def _takes_address(parameter: Parameter) -> bool:
    untyped = parameter.spelling is None and parameter.dtype is None
    return parameter.pointer or (untyped and parameter.size == _POINTER_SIZE)


def _goes_by_value(parameter: Parameter, reference: Reference, dtype: DType) -> bool:
    """A lone number takes a scalar instead, and a tensor given for one is likely a mistake."""
    aggregate = parameter.lanes > 1 or (parameter.dtype is None and parameter.size > dtype.itemsize)
    return aggregate and not parameter.pointer and reference.whole and holds(parameter.dtype, dtype)


def _expected(parameter: Parameter) -> str:
    dtype = "int8 or uint8" if parameter.dtype == "char" else parameter.dtype
    if parameter.pointer:
        return f"a tensor of {dtype}" if dtype else "a tensor"
    if not (parameter.spelling or dtype):
        return f"a value of {parameter.size} bytes"
    if dtype and parameter.lanes == 1:
        return f"a scalar of {dtype}"
    if dtype:
        return f"a list of {parameter.lanes} numbers of {dtype}"
    return f'a struct of {parameter.size} bytes, as {{"struct": […]}}'
