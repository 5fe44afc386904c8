"""Checks a request's inputs against its pipeline, and finds the graph that serves their shapes."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from msgspec import Struct
from numpy import ndarray

from app.scheduler.jobs import GraphVariant, Ladder
from app.wire.replay import OutputSpec, ReplayRequest, unknown_name
from gpu.errors import Failure
from gpu.pipeline.model import Batch, Shape, spell
from gpu.pipeline.plan import Values
from gpu.pipeline.program import Program
from gpu.pipeline.sizes import size_of
from gpu.pipeline.types import Array, misfit

_REMEMBERED = 1024

ShapeKey: TypeAlias = tuple[object, ...]
"""All that a graph and a reply's shapes follow from: the mode, the outputs wanted, the structural
scalars, and then each input's shape."""
_Pairs: TypeAlias = tuple[tuple[str, int | float], ...]


class ShapeEntry(Struct, frozen=True):
    variant: GraphVariant
    outputs: OutputSpec
    ladder: Ladder | None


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
        self._ladder = lru_cache(_REMEMBERED // 8)(self._measure_ladder)
        self._pack = struct.Struct(program.scalar_format).pack
        self._structural = [program.scalars.index(name) for name in program.structural]

    def read(self, request: ReplayRequest) -> tuple[ShapeKey, list[Array], bytes]:
        """Returns the request's key, its tensors in order, and its scalars packed."""
        inputs = request.inputs
        arrays, shapes = [], []
        others = len(inputs)
        for name, dtype, default in self._tensors:
            array = inputs.get(name)
            if array is None:
                array = default
            else:
                others -= 1
            if not isinstance(array, ndarray) or array.dtype != dtype:
                self._check_names(inputs)
                got = "nothing" if array is None else str(getattr(array, "dtype", "a number"))
                raise misfit(name, spell(dtype, self._program.inputs[name].shape or ()), got)
            arrays.append(array)
            shapes.append(array.shape)
        has_scalars = others or self._program.by_value
        scalars, structural = self._scalars(inputs) if has_scalars else self._defaults
        return (request.options.mode, request.outputs, structural, *shapes), arrays, scalars

    def measure(self, key: ShapeKey) -> ShapeEntry:
        """Works a new key out. It is safe in any thread, and may be slow if the program says so."""
        program = self._program
        parts: tuple[Any, ...] = key
        mode, wanted, structural, *shapes = parts
        names = (name for name, _, _ in self._tensors)
        buffers = self._buffers_among(wanted or (), eager=mode in ("eager", "check"))
        dims = program.read_dims(dict(zip(names, shapes, strict=True)))
        scalars = dict(zip(program.structural, structural, strict=True))
        layout = program.layout({**dims, **scalars}, buffers)
        outputs = layout.outputs if wanted is None else {n: layout.outputs[n] for n in wanted}
        variant = GraphVariant.of(
            self._handle, layout, dims, eager=mode != "graph", profile=mode == "profile"
        )
        ladder = None
        if (batch := program.batch) and mode == "graph" and 0 < dims[batch.dim] < batch.max:
            others = tuple({**dims, batch.dim: 0}.items())
            ladder = self._ladder(batch, others, tuple(scalars.items()))
        fits = ladder and dims[ladder.dim] < ladder.sizes[-1]
        return ShapeEntry(variant, OutputSpec(outputs), ladder if fits else None)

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

    def request_for(self, values: Values) -> dict[str, Any]:
        """The `values` and the shapes of the `inputs` of a request for which a graph was drawn."""
        program, inputs = self._program, self._program.inputs
        numbers = [*program.dims, *(name for name in inputs if inputs[name].shape is None)]
        return {
            "values": {name: values[name] for name in numbers},
            "inputs": {
                name: [size_of(size, values, name) for size in inputs[name].shape or ()]
                for name, _, _ in self._tensors
            },
        }

    def _measure_ladder(self, batch: Batch, dims: _Pairs, scalars: _Pairs) -> Ladder | None:
        """Powers of two, and then the most. It ends at the first size that a launch cannot take."""
        program, variants = self._program, {}
        for size in sorted({min(2 << rung, batch.max) for rung in range(batch.max.bit_length())}):
            sized = {**dict(dims), batch.dim: size}
            try:
                layout = program.layout({**sized, **dict(scalars)})
            except Failure:
                break
            variants[size] = GraphVariant.of(self._handle, layout, sized)

        def axis_in(shape: Shape | None) -> int | None:
            return next((at for at, size in enumerate(shape or ()) if size.name == batch.dim), None)

        inputs = tuple(axis_in(program.inputs[name].shape) for name, _, _ in self._tensors)
        outputs = {name: axis_in(tensor.shape) or 0 for name, tensor in program.outputs.items()}
        ladder = Ladder(batch.dim, tuple(variants), tuple(variants.values()), inputs, outputs)
        return ladder if variants else None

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
            if name not in program.buffers and name not in program.temporaries:
                raise unknown_name("output", name, program.outputs)
            if not eager:
                failure = misfit("outputs", "names of outputs", f"the buffer '{name}'")
                failure.hint = 'Replay with "mode": "eager" to read a buffer.'
                raise failure
        return buffers
