"""Reads the five sections that declare tensors and scalars."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from gpu.pipeline import schema
from gpu.pipeline.expressions import ONE
from gpu.pipeline.model import Input, Shape, Stored, Tensor, spell
from gpu.pipeline.reading import Item, Scope
from gpu.pipeline.requests import ShapeReader
from gpu.pipeline.stored import BlobPath, Fields, StoredReader
from gpu.pipeline.types import DType, is_float, is_integer, to_array, to_scalar

_RESERVED = "__metadata__"  # A safetensors reply could not hold it.
_TENSOR = "a tensor, not an integer: write a dim for its size, or a slice for a part of it"
_FLOAT = "a float scalar, but an integer is needed here"
_BOOL = "a bool scalar, so it can only stand alone: declare it as an integer"
_MACRO = "a macro, which only the compiler sees: write its value here"


class Declarations:
    def __init__(self, document: Fields, blob_path: BlobPath) -> None:
        self._document = document
        self.sections: dict[str, str] = {}
        """The section of every name, also where its declaration has a problem."""
        self.inputs: dict[str, Input] = {}
        self.dims: dict[str, None] = {}
        self.checkpoint = "checkpoint" not in document or document["checkpoint"].boolean()
        self.blobs = StoredReader(blob_path)

        macros = document["defines"].value if "defines" in document else None
        self.scope = Scope(others=dict.fromkeys(macros, _MACRO) if isinstance(macros, dict) else {})
        self._read_inputs()
        self.outputs = self._read_tensors("outputs")
        self.buffers = self._read_tensors("buffers")
        self.constants = self._read_stored("constants", schema.CONSTANT)
        self.state = self._read_stored("state", schema.STATE)

    def is_scalar(self, name: str) -> bool:
        return name in self.inputs and self.inputs[name].shape is None

    def add_input(self, name: str, declared: Input) -> None:
        self.sections[name], self.inputs[name] = "inputs", declared
        if declared.shape is not None:
            self.scope.others[name] = _TENSOR
        elif is_integer(declared.dtype):
            self.scope.integers[name] = None
        else:
            self.scope.others[name] = _FLOAT if is_float(declared.dtype) else _BOOL

    def add_dims(self, shapes: Iterable[Shape]) -> None:
        bare = (size.name for shape in shapes for size in shape)
        self.dims |= dict.fromkeys(name for name in bare if name and name not in self.sections)
        self.scope.integers |= self.dims

    def _entries(
        self, section: str, allowed: schema.Members, *required: str
    ) -> Iterator[tuple[str, Item, Fields]]:
        members = self._document[section].members() if section in self._document else {}
        for name, item in members.items():
            if not item.is_identifier(name):
                continue
            if name in self.sections:
                advice = "; to return it, copy it to an output" if section == "outputs" else ""
                item.report(f"'{name}' is already declared in {self.sections[name]}{advice}")
            elif name in self.dims or name == _RESERVED:
                item.report(f"'{name}' is {'a dim' if name in self.dims else 'reserved'}")
            else:
                self.sections[name] = section
                self.scope.others[name] = _TENSOR
                short = not isinstance(item.value, dict)
                yield name, item, {"type": item} if short else item.fields(allowed, *required)

    def _read_inputs(self) -> None:
        shaped: list[tuple[Item, Shape]] = []
        for name, _, fields in self._entries("inputs", schema.INPUT, "type"):
            if "type" not in fields or (declared := fields["type"].type()) is None:
                self.scope.excused.update([name], *(f.words() for f in fields.values()))
                continue
            dtype, shape = declared
            if shape is not None:
                self.add_input(name, _tensor_input(name, Tensor(dtype, shape), fields))
                shaped.append((fields["type"], shape))
            else:
                self.add_input(name, _scalar_input(name, dtype, fields))
        self.add_dims(shape for _, shape in shaped)
        for item, shape in shaped:
            for size in shape:
                item.within(size, self.scope)

    def _read_tensors(self, section: str) -> Mapping[str, Tensor]:
        tensors = {}
        for name, _, fields in self._entries(section, schema.TENSOR, "type"):
            if "type" in fields and (declared := fields["type"].type()):
                dtype, shape = declared
                sizes = (fields["type"].within(size, self.scope) for size in shape or (ONE,))
                tensors[name] = Tensor(dtype, tuple(sizes))
        return tensors

    def _read_stored(self, section: str, allowed: schema.Members) -> Mapping[str, Stored]:
        tensors = {}
        for name, item, fields in self._entries(section, allowed):
            if stored := self.blobs.read(name, item, fields, may_be_zeros=section == "state"):
                tensors[name] = stored
            if "checkpoint" in fields:
                self.checkpoint &= fields["checkpoint"].boolean()
        return tensors


def _scalar_input(name: str, dtype: DType, fields: Fields) -> Input:
    numbers: dict[str, int | float] = {}
    for key in ("min", "max", "default"):
        if item := fields.get(key):
            with item.converting():
                numbers[key] = to_scalar(item.value, dtype, name)
    for low, high in (("min", "max"), ("min", "default"), ("default", "max")):
        if low in numbers and high in numbers and not numbers[low] <= numbers[high]:
            fields[high].report(f"{low} is {numbers[low]}, above {high}, {numbers[high]}")
    return Input(dtype, None, numbers.get("default"), numbers.get("min"), numbers.get("max"))


def _tensor_input(name: str, tensor: Tensor, fields: Fields) -> Input:
    for key in ("min", "max"):
        if key in fields:
            fields[key].report(f"only a scalar has '{key}', and '{name}' is {spell(*tensor)}")
    if item := fields.get("default"):
        with item.converting():
            default = to_array(item.value, tensor.dtype, name)
            default.flags.writeable = False
            # Alone, a shape can be held only to its rank and its fixed sizes.
            dims = [size.name for size in tensor.shape if size.name]
            ShapeReader({name: tensor}, dims).read({name: default.shape})
            return Input(*tensor, default)
    return Input(*tensor)
