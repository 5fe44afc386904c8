"""Runs the nodes of a graph, making a lazy value for each of their outputs."""

from __future__ import annotations

import inspect
import re
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import itemgetter

from gpu.compiler.graph import Graph, Node, Weight
from gpu.compute.sizes import elements
from gpu.compute.syntax import LoweringError, Statement, blaming
from gpu.compute.trace import Task, Trace
from gpu.compute.values import Apply, Collective, Value
from gpu.errors import Code, Failure
from gpu.onnx.bags import BAGS
from gpu.onnx.call import Call, Operator, Operators
from gpu.onnx.constants import SMALL, Constants
from gpu.onnx.folding import Folder, Unknown
from gpu.onnx.refusals import Unsupported, not_supported, printable
from gpu.onnx.rewrites import LINEAR, MASKED, READ_SHAPES, reads_of, with_linear_layers
from gpu.pipeline.expressions import ExpressionError
from gpu.pipeline.model import ComputeStep, ModelStep
from gpu.pipeline.types import brief

_SHOWN_AS = {LINEAR: "MatMul", MASKED: "MatMul", BAGS: "Loop"}
_MAX_CALLS = 100_000
"""Loops that are written out multiply a model's nodes."""


def check_operators(graph: Graph, operators: Operators, step: str) -> None:
    nodes = (node for each in graph.walk() for node in each.nodes)
    if unknown := [(node, "") for node in nodes if node.operator not in operators]:
        raise not_supported(unknown, step)


def step_of(node: Node, model: ModelStep) -> ComputeStep:
    """What errors, graphs and profiles know a node by."""
    label, operator = printable(node.name), _SHOWN_AS.get(node.operator, node.operator)
    return ComputeStep(pointer=model.pointer, label=label, text=f"{operator} {label}")


class _Skipped(Exception):
    """A node reads the output of one that was refused."""


@dataclass
class _Run:
    """What the graphs of one model share."""

    trace: Trace
    step: ModelStep
    constants: Constants
    operators: Operators
    refused: dict[str, tuple[Node, str]] = field(default_factory=dict)
    calls: int = 0


class Scope:
    def __init__(self, run: _Run, names: ChainMap[str, Value | Weight]) -> None:
        self._run = run
        self._names = names

    @classmethod
    def run_model(
        cls,
        trace: Trace,
        step: ModelStep,
        graph: Graph,
        inputs: Mapping[str, Value],
        constants: Constants,
        operators: Operators,
    ) -> list[Value]:
        """Its outputs. Raises one NotSupported for all the nodes that are refused."""
        run, outer = _Run(trace, step, constants, operators), trace.statement
        weights = {name: each for name, each in graph.weights.items() if name not in inputs}
        ports = tuple(port for port in graph.inputs if port.name in inputs)
        graph = Graph(ports, graph.outputs, graph.nodes, weights, graph.opset)
        first = len(trace.tasks)
        try:
            outputs = cls(run, ChainMap()).run(graph, [inputs[port.name] for port in ports])
        except _Skipped:
            raise not_supported(list(run.refused.values()), step.label) from None
        except Unsupported as reason:  # An output that is a weight.
            raise LoweringError(f"there is no support for {reason}") from None
        finally:
            trace.statement = outer
        trace.tasks[first:] = _named_after_layers(trace.tasks[first:], outer)
        return outputs

    def run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of a graph that may read the names of this one."""
        graph = with_linear_layers(graph)
        given = zip((port.name for port in graph.inputs), inputs, strict=True)
        inner = Scope(self._run, self._names.new_child({**graph.weights, **dict(given)}))
        readers = (node for node in graph.nodes if node.operator not in READ_SHAPES)
        uses = Counter([*graph.outputs, *(name for node in readers for name in reads_of(node))])
        for node in graph.nodes:
            try:
                inner._lower(node, graph.opset, uses)
            except Unsupported as reason:
                self._run.refused[node.name] = node, str(reason)
            except _Skipped:
                pass
        return [inner._value(name) for name in graph.outputs]

    def weight(self, name: str, weight: Weight) -> Value:
        run = self._run
        return run.constants.weight(run.trace, printable(name), weight, run.step.files)

    def _value(self, name: str) -> Value:
        found = self._names.get(name)
        if found is None:
            raise _Skipped
        if isinstance(found, Weight):
            found = self._names[name] = self.weight(name, found)
        return found

    def _lower(self, node: Node, opset: int, uses: Mapping[str, int]) -> None:
        run, trace = self._run, self._run.trace
        run.calls += 1
        if run.calls > _MAX_CALLS:
            detail = f"the model has more than {_MAX_CALLS} nodes with its loops written out"
            raise Failure(Code.TooLarge, detail, step=run.step.label, limit=_MAX_CALLS)
        inputs = [self._value(name) if name else None for name in node.inputs]
        step = step_of(node, run.step)
        statement = Statement(step, step.label, (), lambda _: None, frozenset(), step.text)
        call = Call(trace, node, opset, run.constants, self)
        with blaming(step, step.text):
            results = self._folded(call, statement, inputs)
            if results is None:
                trace.begin(statement)
                results = self._results(call, inputs)
            for name, value in zip(node.outputs, results, strict=False):
                if name and value:
                    self._names[name] = self._kept(value, uses[name])

    def _kept(self, value: Value, uses: int) -> Value:
        if value in self._run.constants.arrays or not uses:
            return value
        if isinstance(value, Apply) and value.operation == "cast" and value.operands[0].is_view:
            return value  # Such as rows of a float16 table, which are as quick to read again.
        return self._run.trace.keep(self._run.trace.lighten(value), uses)

    def _folded(
        self, call: Call, statement: Statement, inputs: list[Value | None]
    ) -> list[Value | None] | None:
        """The results of a node that the host can work out. Trying leaves no task behind."""
        trace, constants, node = call.trace, call.constants, call.node
        is_static = all(_is_small(v) and v.reads <= trace.catalogue.constants for v in inputs if v)
        if not (is_static or node.operator in READ_SHAPES) or any(node.graphs()):
            return None
        scratch = Trace(replace(trace.catalogue, alarms={}), trace.variables, trace.naturals)
        scratch.begin(statement)
        results = self._results(replace(call, trace=scratch), inputs)
        trace.catalogue.constants = scratch.catalogue.constants
        if not all(_is_small(value) for value in results if value):
            return None
        folder = Folder(scratch, constants)
        try:
            for task in scratch.tasks:
                folder.run(task)
            return [
                value
                and constants.of_array(trace, folder.array(value), value.dtype, statement.target)
                for value in results
            ]
        except Unknown:
            return None

    def _results(self, call: Call, inputs: list[Value | None]) -> list[Value | None]:
        function = self._run.operators[call.node.operator]
        attributes = {_snake(name): each for name, each in call.node.attributes.items()}
        for name in sorted(attributes.keys() - _parameters(function)):
            raise Unsupported(f"the attribute {printable(name)}")
        try:
            results = function(call, *inputs, **attributes)
        except ExpressionError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            for name, each in call.node.attributes.items():
                if isinstance(error, KeyError) and error.args == (each,):  # A table lacks it.
                    raise Unsupported(f"{printable(name)} {brief(each)}") from None
            # The checker has seen the kinds of the inputs and attributes, but not their sizes.
            raise LoweringError(f"its inputs and attributes do not fit ({error})") from error
        listed: list[Value | None] = [results] if isinstance(results, Value) else list(results)
        for place in range(len(call.node.outputs)):
            if call.wants(place) and not any(listed[place : place + 1]):
                raise Unsupported(f"its output {place}")
        return listed


def _named_after_layers(tasks: Sequence[Task], model: Statement) -> Iterator[Task]:
    """A kernel takes the name of its last statement: make that the product or the reduction.

    Work on a layer's result is stored only when the next layer asks, and would get that name.
    """
    layers: dict[str, tuple[int, Statement]] = {}
    for place, task in enumerate(tasks):
        task = task._replace(statements=tuple(s for s in task.statements if s is not model))
        if isinstance(task.value, Collective):
            layers[task.tensor] = place, task.statements[-1]
        elif sources := [layers[name] for name in task.value.reads if name in layers]:
            layers[task.tensor] = max(sources, key=itemgetter(0))
            task = task._replace(statements=(*task.statements, layers[task.tensor][1]))
        yield task


def _is_small(value: Value) -> bool:
    size = elements(value.shape).constant
    return size is not None and size <= SMALL


@cache
def _parameters(function: Operator) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _snake(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
