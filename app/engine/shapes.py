"""Checks a request's inputs against its pipeline, and finds the graph that serves their shapes."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from app.scheduler.jobs import GraphVariant
from app.wire.replay import OutputSpec, ReplayRequest, unknown_name
from gpu.pipeline.model import spell
from gpu.pipeline.plan import Values
from gpu.pipeline.program import Program
from gpu.pipeline.types import Array, misfit

_REMEMBERED = 1024

ShapeKey: TypeAlias = tuple[object, ...]
"""All that a graph and a reply's shapes follow from: the mode, the outputs wanted, the structural
scalars, and then each input's shape."""


class ShapeEntry(NamedTuple):
    variant: GraphVariant
    outputs: OutputSpec


class Shapes:
    def __init__(self, program: Program, handle: int) -> None:
        self.known: dict[ShapeKey, ShapeEntry] = {}
        self._program = program
        self._handle = handle
        self._tensors = [
            (name, declared.dtype, declared.default)
            for name, declared in program.inputs.items()
            if declared.shape is not None
        ]
        self._pack = struct.Struct(program.scalar_format).pack
        self._structural = [program.scalars.index(name) for name in program.structural]

    def read(self, request: ReplayRequest) -> tuple[ShapeKey, list[Array], bytes]:
        """Returns the request's key, its tensors in order, and its scalars packed."""
        inputs = request.inputs
        arrays, shapes = [], []
        given = 0
        for name, dtype, default in self._tensors:
            array = inputs.get(name)
            if array is None:
                array = default
            else:
                given += 1
            if not isinstance(array, np.ndarray) or array.dtype != dtype:
                self._check_names(inputs)
                got = "nothing" if array is None else str(getattr(array, "dtype", "a number"))
                raise misfit(name, spell(dtype, self._program.inputs[name].shape or ()), got)
            arrays.append(array)
            shapes.append(array.shape)
        has_scalars = given < len(inputs) or self._program.by_value
        scalars, structural = self._scalars(inputs) if has_scalars else self._defaults
        return (request.options.mode, request.outputs, structural, *shapes), arrays, scalars

    def measure(self, key: ShapeKey) -> ShapeEntry:
        """Works a new key out. It is safe in any thread, and may be slow if the program says so."""
        program = self._program
        parts: tuple[Any, ...] = key
        mode, wanted, structural, *shapes = parts
        names = (name for name, _, _ in self._tensors)
        buffers = self._buffers_among(wanted or (), eager=mode != "graph")
        dims = program.read_dims(dict(zip(names, shapes, strict=True)))
        scalars = dict(zip(program.structural, structural, strict=True))
        layout = program.layout({**dims, **scalars}, buffers)
        outputs = layout.outputs if wanted is None else {n: layout.outputs[n] for n in wanted}
        variant = GraphVariant.of(self._handle, layout, dims, eager=mode != "graph")
        return ShapeEntry(variant, OutputSpec(outputs))

    def remember(self, key: ShapeKey, entry: ShapeEntry) -> ShapeEntry:
        if len(self.known) >= _REMEMBERED:
            del self.known[next(iter(self.known))]
        self.known[key] = entry
        return entry

    async def variant_for(self, values: Values) -> GraphVariant:
        """The graph for dims and scalars that come with no request."""
        layout = await asyncio.to_thread(self._program.layout, values)
        dims = {name: values[name] for name in self._program.dims}
        return GraphVariant.of(self._handle, layout, dims)

    def _scalars(self, inputs: Mapping[str, Any]) -> tuple[bytes, tuple[int | float, ...]]:
        """All of them packed for the staging, and the structural ones."""
        self._check_names(inputs)
        scalars = self._program.check_scalars(inputs)
        return self._pack(*scalars), tuple([scalars[at] for at in self._structural])

    @cached_property
    def _defaults(self) -> tuple[bytes, tuple[int | float, ...]]:
        return self._scalars({})

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        known = self._program.inputs
        if not inputs.keys() <= known.keys():
            raise unknown_name("input", next(name for name in inputs if name not in known), known)

    def _buffers_among(self, wanted: tuple[str, ...], *, eager: bool) -> tuple[str, ...]:
        program = self._program
        buffers = tuple(sorted(set(wanted) - program.outputs.keys()))
        for name in buffers:
            if name not in program.buffers:
                raise unknown_name("output", name, program.outputs)
            if not eager:
                failure = misfit("outputs", "names of outputs", f"the buffer '{name}'")
                failure.hint = 'Replay with "mode": "eager" to read a buffer.'
                raise failure
        return buffers
