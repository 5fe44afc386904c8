"""A checked pipeline, from which each request's layout and each shape's plan are made."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from gpu.compiler.binary import Binary
from gpu.errors import Code, Failure
from gpu.pipeline.actions import Task
from gpu.pipeline.expressions import names_in, product
from gpu.pipeline.graph_key import GraphKey, size_names
from gpu.pipeline.model import STATUS, Parsed, ProductStep, Tensor, element_name, spell, walk
from gpu.pipeline.plan import (
    WORKSPACE,
    Address,
    Alarm,
    Copy,
    Fill,
    Home,
    Layout,
    ModuleVariable,
    Plan,
    Region,
    Values,
)
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.requests import ShapeReader, check_scalar, nearest_zero
from gpu.pipeline.sizes import ProductShape, byte_size, open_checks, round_up, size_of
from gpu.pipeline.types import DTYPES, brief, is_float, misfit, to_scalar
from gpu.pipeline.unroll import unroll

_HOST_ALIGNMENT = 64
_STATUS_SIZE = 4
_QUICK_SIZES = 200


class Program:
    """Never changed once made, and picklable."""

    def __init__(
        self,
        parsed: Parsed,
        *,
        tasks: tuple[Task, ...],
        hidden: Mapping[str, Tensor],
        fresh: frozenset[str],
        state_written: frozenset[str],
        state_marked: frozenset[str],
        by_value: tuple[str, ...],
        alarms: tuple[Alarm, ...],
        modules: tuple[Binary, ...],
        variables: Mapping[str, ModuleVariable],
        exclusive: bool,
        max_nodes: int,
    ) -> None:
        self.name = parsed.name
        self.device = parsed.device
        self.warm = parsed.warm
        self.dims = parsed.dims
        self.batch = parsed.batch
        self.stack = parsed.stack
        self.blobs = parsed.blobs
        self.generated = parsed.generated
        self.temporaries = parsed.temporaries
        self.modules = modules
        self.variables = variables
        self.exclusive = exclusive
        """Whether a replay changes module variables, so that only one may run at a time."""
        self.alarms = alarms
        self.multiplies = any(isinstance(step, ProductStep) for step in walk(parsed.steps))
        """Whether a plan may hold a `Product`."""

        self.inputs = parsed.inputs
        self.outputs = parsed.outputs
        self.buffers = {n: each for n, each in parsed.buffers.items() if not n.startswith("$")}
        self.constants = {name: stored.contents for name, stored in parsed.constants.items()}
        self.state_contents = {name: stored.contents for name, stored in parsed.state.items()}
        self.state, self.state_size = _regions(parsed.state, parsed.tensors, {}, 0)
        self.state_written = state_written
        """The state tensors that a step may write."""
        self.state_marked = state_marked
        """Those of them whose every store is noted in their `Home.MARKS`."""
        self.checkpoint = parsed.checkpoint

        self._scalars = {name: each for name, each in self.inputs.items() if each.shape is None}
        self._uploads = {n: parsed.tensors[n] for n in self.inputs if n not in self._scalars}
        self._fresh = fresh
        self._scratch = hidden.keys() - {STATUS}
        self._lane = {**self._uploads, **self.outputs, **parsed.buffers, **hidden}
        self._lane |= {name: parsed.tensors[name] for name in sorted(fresh)}
        self.dtypes = {name: tensor.dtype for name, tensor in {**parsed.tensors, **hidden}.items()}
        """Those of every tensor, hidden ones too."""
        self._types: dict[Tensor, list[str]] = {}
        for name, tensor in self._lane.items():
            self._types.setdefault(tensor, []).append(name)

        self.by_value = by_value
        """The input tensors that `check_scalars` needs too, since kernels get them by value."""
        self._elements = {
            element_name(name, index): self.inputs[name].dtype
            for name in by_value
            for index in range(product(parsed.tensors[name].shape).evaluate({}))
        }
        dtypes = {name: each.dtype for name, each in self._scalars.items()} | self._elements
        self.scalars = tuple(dtypes)
        """The scalar inputs, then hidden ones for the elements of `by_value`."""
        self.scalar_format = "<" + "".join(
            "d" if is_float(dtype) else "Q" if dtype.kind == "u" else "q"
            for dtype in dtypes.values()
        )
        self.guesses = bool(by_value) or any(e.default is None for e in self._scalars.values())
        """Whether `placeholders` may have to make a value up."""
        sized = names_in(size for _, shape in self._types for size in shape).union(
            size_names(tasks)
        )
        self.structural = tuple(name for name in self.scalars if name in sized)
        """The scalars that `layout` depends on."""

        self._shapes = ShapeReader(self._uploads, self.dims)
        self._shape_checks = open_checks(self._shapes.requirements, None)
        self._tasks = tasks
        self._graph_key = GraphKey.of(tasks, set(self.dims), set(self.structural))
        self._max_nodes = max_nodes
        self.slow_layout = self._graph_key.effort + len(self._types) > _QUICK_SIZES
        """Whether `layout` may take more than about a millisecond."""

    def check_scalars(self, given: Mapping[str, object]) -> tuple[int | float, ...]:
        """Their values in the order of `scalars`, with the defaults filled in."""
        numbers = []
        for name, declared in self._scalars.items():
            if name in given:
                numbers.append(check_scalar(name, declared, given[name]))
            elif isinstance(declared.default, int | float):
                numbers.append(declared.default)
            else:
                raise misfit(name, f"a scalar of {declared.dtype.name}", "missing")
        for name in self.by_value:
            array = np.asarray(given.get(name, self.inputs[name].default))
            shape = tuple(size.constant for size in self._uploads[name].shape)
            if array.shape != shape:
                raise misfit(name, spell(*self._uploads[name]), f"of shape {list(array.shape)}")
            numbers += array.ravel().tolist()
        return tuple(numbers)

    def read_dims(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """Checks every input's shape. The result may have hidden dims, which `layout` needs."""
        return self._shapes.read(shapes)

    def placeholders(self, values: Mapping[str, object]) -> Values:
        """Completes the values of a `warm` entry or a graph query, which come with no request."""
        known = (*self.dims, *self._scalars)
        for name in values:
            if name not in known and name not in self._shapes.hidden and name not in self._elements:
                raise Failure(
                    Code.InvalidParameter,
                    f"{brief(name)} is not a dim or a scalar{did_you_mean(name, known)}",
                    field=name,
                    expected=f"one of: {', '.join(known)}",
                    got=name,
                )
        complete: dict[str, int | float] = {}
        for name in self.dims:
            if name not in values:
                raise misfit(name, "given, since it is a dim", "missing")
            complete[name] = to_scalar(values[name], DTYPES["uint64"], name)
        guesses: dict[str, object] = {
            name: nearest_zero(each)
            for name, each in self._scalars.items()
            if each.default is None and name not in self.structural
        }
        for name in self.by_value:
            dtype, shape = self._uploads[name]
            guesses[name] = np.zeros([size.evaluate({}) for size in shape], dtype)
        complete |= zip(self.scalars, self.check_scalars({**guesses, **values}), strict=True)
        for name, size in self._shapes.hidden.items():
            complete[name] = size_of(size, complete, str(size))
        return complete

    def layout(self, values: Values, buffers: tuple[str, ...] = ()) -> Layout:
        """For the dims and the structural scalars. `buffers` are downloaded beside the outputs."""
        for check in self._shape_checks:
            check.verify(values)
        sizes: list[Hashable] = [buffers, *(values[dim] for dim in self.dims)]
        device_size = 0
        for tensor, names in self._types.items():
            region = _region(names[0], tensor, values, 0)
            sizes.append(region.shape)
            device_size += len(names) * region.size
        nodes = self._graph_key.survey(values, sizes, self._max_nodes, self._max_nodes)
        if self.multiplies and any(isinstance(size, ProductShape) for size in sizes):
            device_size += WORKSPACE

        inputs, end = _regions(
            self._uploads, self._lane, values, struct.calcsize(self.scalar_format)
        )
        status = end if self.alarms else None
        end += _STATUS_SIZE if self.alarms else 0
        outputs, end = _regions((*self.outputs, *buffers), self._lane, values, end)
        # A digest, since the key is hashed on every request and `sizes` grows with the steps.
        key = hashlib.blake2b(repr(sizes).encode(), digest_size=16).digest()
        nodes += len(inputs) + 2 * len(outputs)
        return Layout(key, end, inputs, outputs, status, device_size, nodes)

    def plan(self, values: Values, layout: Layout) -> Plan:
        """For the dims and all the scalars."""
        tensors: dict[str, int] = {}
        for tensor, names in self._types.items():
            tensors |= dict.fromkeys(names, _region(names[0], tensor, values, 0).size)
        starts = {
            name: self._start(name, size, layout)
            for name, size in tensors.items()
            if size and name not in self._scratch
        }
        results = {name: region.offset for name, region in layout.outputs.items()}
        if layout.status is not None:
            results[STATUS] = layout.status
        downloads = [
            Copy(Address(Home.STAGING, "", offset), Address(Home.LANE, name), tensors[name])
            for name, offset in results.items()
            if tensors[name]
        ]
        return Plan(tensors, unroll(self._tasks, values, set(self.scalars), starts, downloads))

    def _start(self, name: str, size: int, layout: Layout) -> Copy | Fill:
        """What gives a tensor of the lane its first contents."""
        target = Address(Home.LANE, name)
        if name in layout.inputs:
            return Copy(target, Address(Home.STAGING, "", layout.inputs[name].offset), size)
        if name in self._fresh:
            return Copy(target, Address(Home.CONSTANT, name), size)
        width = 1 if size % 4 else 4
        return Fill(target, 0, width, size // width)


def _region(name: str, tensor: Tensor, values: Values, offset: int) -> Region:
    shape = tuple([size_of(size, values, name) for size in tensor.shape])
    return Region(tensor.dtype, shape, offset, byte_size(name, tensor.dtype, shape))


def _regions(
    names: Iterable[str], tensors: Mapping[str, Tensor], values: Values, start: int
) -> tuple[dict[str, Region], int]:
    """Packs tensors from `start` on, and returns where they end too."""
    regions, end = {}, round_up(start, _HOST_ALIGNMENT)
    for name in names:
        region = regions[name] = _region(name, tensors[name], values, end)
        end += round_up(region.size, _HOST_ALIGNMENT)
    return regions, end
