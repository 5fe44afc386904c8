"""Turns each `onnx` step into statements for `compute` to lower."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gpu import compute
from gpu.compiler.graph import Port
from gpu.compute.assignment import built
from gpu.compute.elementwise import cast
from gpu.compute.evaluate import look_up
from gpu.compute.syntax import LoweringError, Statement
from gpu.compute.trace import Trace
from gpu.compute.values import Value
from gpu.compute.views import reshaped
from gpu.driver.interface import DeviceInfo
from gpu.onnx.bags import with_bags
from gpu.onnx.constants import Constants
from gpu.onnx.operators import OPERATORS
from gpu.onnx.rewrites import needed_by, with_late_masks
from gpu.onnx.scope import Scope, check_operators, step_of
from gpu.pipeline.batching import check_batched_shapes
from gpu.pipeline.expressions import ONE
from gpu.pipeline.model import ComputeStep, ModelStep, Parsed, Tensor, references, spell, walk
from gpu.pipeline.types import DTYPES, brief, is_float


def lower(
    parsed: Parsed, device: DeviceInfo, read_only: frozenset[str], shown: frozenset[str]
) -> Parsed:
    """As `compute.lower`, for `onnx` steps too. Also raises NotSupported."""
    steps = [step for step in walk(parsed.steps) if isinstance(step, ModelStep)]
    if not steps:
        return compute.lower(parsed, device, read_only, shown)
    constants = Constants(parsed)
    models = [_Model(step, constants) for step in steps]
    statements = {model.step.pointer: list(model.statements()) for model in models}
    returned = [name for step in steps for name in step.returned]
    lowered = compute.lower(parsed, device, read_only, shown, statements)
    used = {each.tensor for step in walk(lowered.steps) for each in references(step)}
    lowered = replace(
        lowered,
        outputs={**parsed.outputs, **{name: lowered.buffers[name] for name in returned}},
        buffers={name: each for name, each in lowered.buffers.items() if name not in returned},
        constants={**parsed.constants, **{n: s for n, s in constants.added.items() if n in used}},
    )
    check_batched_shapes(lowered)
    return lowered


class _Model:
    def __init__(self, step: ModelStep, constants: Constants) -> None:
        self.step = step
        self._constants = constants
        self._graph = needed_by(with_late_masks(with_bags(step.graph)), tuple(step.outputs))
        self._results: list[Value] = []
        check_operators(self._graph, OPERATORS, step.label)

    def statements(self) -> Iterator[Statement]:
        """Every output has a temporary before any is stored, since it may overwrite an input."""
        step = self.step
        whole = ComputeStep(pointer=step.pointer, label=step.label, text=step.text)
        makers = {name: node for node in self._graph.nodes for name in node.outputs}
        parts = [step_of(makers[name], step) if name in makers else whole for name in step.outputs]
        temporaries = [f"{step.pointer}: {name}" for name in step.outputs]
        for place, (name, part) in enumerate(zip(temporaries, parts, strict=True)):
            part = part if place else whole
            yield built(part, name, step.inputs.values(), part.text, partial(self._result, place))
        for name, part, target in zip(temporaries, parts, step.outputs.values(), strict=True):
            yield built(part, target, [name], part.text, partial(self._output, name, target))

    def _output(self, temporary: str, target: str, trace: Trace) -> Value:
        value, catalogue = look_up(trace, temporary), trace.catalogue
        if target in self.step.returned:  # A buffer, until `lower` makes it an output.
            catalogue.tensors[target] = Tensor(value.dtype, value.shape or (ONE,))
            catalogue.undeclared.add(target)
        return value

    def _result(self, place: int, trace: Trace) -> Value:
        if place == 0:
            step = self.step
            ports = [port for port in step.graph.inputs if port.name in step.inputs]
            inputs = {p.name: _fitted(trace, look_up(trace, step.inputs[p.name]), p) for p in ports}
            self._results = Scope.run_model(
                trace, step, self._graph, inputs, self._constants, OPERATORS
            )
        return self._results[place]


def _fitted(trace: Trace, value: Value, port: Port) -> Value:
    """A tensor of the pipeline as an input of the model."""
    what, dtype = f"the model's input {brief(port.name)}", DTYPES.get(port.dtype)
    if port.shape in ((), (1,)) and value.shape in ((), (ONE,)):
        value = reshaped(value, (ONE,) * len(port.shape))
    if dtype is None or (is_float(value.dtype) and not is_float(dtype)):
        raise LoweringError(f"{what} is of type {port.dtype}, but gets {value.dtype.name}")
    if port.shape is not None and len(port.shape) != value.rank:
        got = spell(value.dtype, value.shape)
        raise LoweringError(f"{what} has {len(port.shape)} axes, but gets {got}")
    for axis, size in enumerate(port.shape or ()):
        if isinstance(size, int):
            wanted = ONE * size
            trace.require(value.shape[axis], wanted, wanted, f"axis {axis} of {what}", value.name)
    return cast(trace, value, dtype)
