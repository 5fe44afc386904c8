"""Makes values of a model's weights, and of the arrays that folding leaves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpu.compiler.graph import Weight
from gpu.compute.elementwise import converted
from gpu.compute.trace import Trace
from gpu.compute.values import INT64, Apply, Literal, Load, Position, Value, count
from gpu.compute.views import reshaped, stretched
from gpu.errors import Code, Failure
from gpu.onnx.refusals import Unsupported
from gpu.pipeline.expressions import Expression, integer
from gpu.pipeline.model import Parsed, Stored, Tensor
from gpu.pipeline.plan import Contents, Converted, Extent, Repeated
from gpu.pipeline.types import DTYPES, Array, DType

SMALL = 256
"""The most elements of a value that is folded as soon as it is made."""
READABLE = 1 << 16
"""The most elements of an array that the host works with."""


def dtype_called(name: str) -> DType:
    if name not in DTYPES:
        raise Unsupported(f"tensors of {name}")
    return DTYPES[name]


def choice_among(many: int) -> str:
    """The template of an `Apply` whose first operand says which of the others it is."""
    return " ".join(f"{{0}} == {at} ? {{{at + 1}}} :" for at in range(many)) + " 0"


class Constants:
    """Those of all the models of a pipeline."""

    def __init__(self, parsed: Parsed) -> None:
        self.float16 = parsed.float16
        self.added: dict[str, Stored] = {}
        self.arrays: dict[Value, Array] = {}
        """The elements of the values that were folded: numbers, or else `Expression`s."""
        self._declared = parsed.constants
        self._names: dict[Stored, str] = {}

    def weight(self, trace: Trace, name: str, weight: Weight, files: Mapping[str, Path]) -> Value:
        dtype, size = dtype_called(weight.dtype), math.prod(weight.shape)
        contents: Contents | None = weight.data
        if contents is None:
            contents = (Extent(files[weight.file], weight.offset, size * dtype.itemsize),)
        stored = Stored(Tensor(dtype, tuple(map(integer, weight.shape))), contents)
        if size <= SMALL:
            return self.of_array(trace, _read(stored), dtype, name)
        return self._load(trace, name, stored)

    def of_array(self, trace: Trace, array: Array, dtype: DType, name: str) -> Value:
        shape = tuple(map(integer, array.shape))
        if array.dtype == object:
            value = reshaped(_chosen_by_position(list(array.flat), dtype), shape)
        elif array.tobytes() == array.ravel()[:1].tobytes() * array.size:
            number = array.ravel()[:1].item() if array.size else dtype.type(0).item()
            exact = integer(number) if dtype.kind == "i" else None
            value = stretched(trace, Literal(dtype, (), number, exact=exact), shape)
        else:
            value = self._load(trace, name, Stored(Tensor(dtype, shape), array.tobytes()))
        self.arrays[value] = array
        return value

    def stored(self, trace: Trace, tensor: str) -> Stored | None:
        """None unless it is a constant that no step writes."""
        if tensor not in trace.catalogue.constants:
            return None
        return self.added.get(tensor) or self._declared.get(tensor)

    def array(self, trace: Trace, tensor: str) -> Array | None:
        """The elements of a constant that the host can afford to read."""
        stored = self.stored(trace, tensor)
        return _read(stored) if stored and math.prod(_sizes(stored)) <= READABLE else None

    def stacked(
        self, trace: Trace, parts: Sequence[Value], dtype: DType, axes: Sequence[int]
    ) -> Value | None:
        """`stack(parts).transpose(axes).astype(dtype)`, done at load. None if it cannot be."""
        names = [part.tensor for part in parts if isinstance(part, Load)]
        found = [self.added[name] for name in names if name in self.added]
        if len(found) < len(parts) or len({each.tensor for each in found}) != 1:
            return None
        source, shape = found[0].tensor.dtype, (len(parts), *_sizes(found[0]))
        moved = [axis for axis in axes if shape[axis] != 1]
        order = () if moved == sorted(moved) else (shape, tuple(axes))
        contents: Contents
        if all(type(each.contents) is tuple for each in found):
            extents = tuple(e for each in found for e in each.contents if isinstance(e, Extent))
            contents = (
                Converted(extents, source, dtype, *order) if order or source != dtype else extents
            )
        elif all(isinstance(each.contents, bytes) for each in found):
            data = b"".join(_read(each).tobytes() for each in found)
            contents = Converted((), source, dtype, *order).convert(data)
        else:
            return None
        tensor = Tensor(dtype, tuple(integer(shape[axis]) for axis in axes))
        return self._load(trace, names[0], Stored(tensor, contents))

    def _load(self, trace: Trace, name: str, stored: Stored) -> Load:
        catalogue = trace.catalogue
        if stored not in self._names:
            name = f"{name.partition(' #')[0].lstrip('$')[:200]} #{len(self.added)}"
            while name in catalogue.tensors:
                name += "#"
            self._names[stored], self.added[name] = name, stored
            catalogue.tensors[name] = stored.tensor
            catalogue.constants |= {name}
        return Load(*stored.tensor, self._names[stored])


def _chosen_by_position(sizes: list[Expression], dtype: DType) -> Value:
    """A vector of integers that the host sends as arguments."""
    value = replace(count(sizes[0]), weak=False)
    if len(sizes) > 1:
        operands = (replace(count(size), weak=False) for size in sizes)
        shape = (integer(len(sizes)),)
        value = Apply(INT64, shape, choice_among(len(sizes)), (Position(INT64, shape), *operands))
    return value if dtype == INT64 else converted(value, dtype)


def _sizes(stored: Stored) -> tuple[int, ...]:
    return tuple(size.evaluate({}) for size in stored.tensor.shape)


def _read(stored: Stored) -> Array:
    return np.frombuffer(_bytes(stored.contents), stored.tensor.dtype).reshape(_sizes(stored))


def _bytes(contents: Contents) -> bytes:
    if isinstance(contents, bytes):
        return contents
    if isinstance(contents, Repeated):
        return contents.element * (contents.size // len(contents.element))
    if isinstance(contents, Converted):
        return contents.convert(_bytes(contents.extents))
    try:
        parts = (np.fromfile(e.path, np.uint8, e.size, offset=e.offset) for e in contents)
        return b"".join(map(bytes, parts))
    except OSError as error:
        raise Failure(Code.Io, f"could not read a model's weights: {error.strerror}") from error
