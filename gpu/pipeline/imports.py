"""Reads an `onnx` step: its model, the files of its weights, and the tensors that it is tied to."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from gpu.compiler.graph import Graph, Port, Weight
from gpu.errors import Code, Failure
from gpu.pipeline.declarations import Declarations
from gpu.pipeline.expressions import Expression, ExpressionError, integer, parse, symbol
from gpu.pipeline.model import Input, ModelStep
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.reading import Item
from gpu.pipeline.stored import Fields
from gpu.pipeline.types import DTYPES, MAX_RANK, brief

ReadModel: TypeAlias = Callable[[Path], Graph | None]

_MAX_NAME = 256


class ModelReader:
    def __init__(self, declared: Declarations, assigned: set[str], read_model: ReadModel) -> None:
        self._declared = declared
        self._assigned = assigned
        self._read_model = read_model
        self._graphs: dict[Path, Graph | None] = {}

    def step(self, item: Item, fields: Fields, label: str) -> ModelStep | None:
        named = fields["files"].members() if "files" in fields else {}
        found = {name: self._declared.blobs.path(blob) for name, blob in named.items()}
        path = self._declared.blobs.path(fields["onnx"])
        if path is None or (graph := self._graph(path, fields["onnx"], label)) is None:
            return None
        files = {name: file for name, file in found.items() if file} | {"": path}
        _check_weights(graph, files, fields.get("files", item))

        inputs = _ties(fields.get("inputs"), [port.name for port in graph.inputs], "input")
        loose = [p for p in graph.inputs if p.name not in inputs and p.name not in graph.weights]
        self._declare(item, [port for port in loose if not self._is_known(port.name)])
        for name in inputs.values():
            if not self._is_known(name):
                guess = did_you_mean(name, [*self._declared.sections, *self._assigned])
                fields["inputs"].report(
                    f"'{name}' is not declared, and no earlier step assigns it{guess}"
                )
        inputs |= {port.name: port.name for port in loose}

        outputs = _ties(fields.get("outputs"), graph.outputs, "output")
        returned = []
        if "outputs" not in fields:
            outputs = {name: name for name in graph.outputs}
            returned = [n for n in outputs if not self._is_known(n) and _is_fit(item, n, "outputs")]
        self._assigned.update(outputs.values())
        return ModelStep(
            pointer=item.pointer,
            label=label,
            text="the model",
            graph=graph,
            files=files,
            inputs=inputs,
            outputs=outputs,
            returned=tuple(returned),
        )

    def _graph(self, path: Path, item: Item, label: str) -> Graph | None:
        try:
            if path not in self._graphs:
                self._graphs[path] = self._read_model(path)
        except Failure as failure:
            if failure.code is not Code.Validation:
                failure.step = label
                raise
            item.report(failure.detail)
        return self._graphs.get(path)

    def _is_known(self, name: str) -> bool:
        return (
            name in self._declared.sections
            or name in self._assigned
            or name in self._declared.scope
        )

    def _declare(self, item: Item, ports: list[Port]) -> None:
        """Makes them inputs of the pipeline, with their named axes as dims."""
        declared = self._declared
        for port in ports:
            if port.dtype not in DTYPES:
                detail = f"the model's input {brief(port.name)} is of type {port.dtype}"
                hint = "Export it with tensors of numbers as its inputs."
                raise Failure(
                    Code.NotSupported, detail, hint=hint, feature=port.dtype, step=item.pointer
                )
            declared.sections[port.name] = "inputs"
        axes = (size for port in ports for size in port.shape or () if isinstance(size, str))
        bare = {self._dim_called(size) for size in axes if size.isidentifier()}
        for port in ports:
            if port.shape is None or len(port.shape) > MAX_RANK:
                item.report(f"the model gives no usable shape for {brief(port.name)}; declare it")
            elif _is_fit(item, port.name, "inputs"):
                shape = tuple(self._size(port, axis, bare) for axis in range(len(port.shape)))
                declared.add_input(port.name, Input(DTYPES[port.dtype], shape or None))
                declared.add_dims([shape])

    def _size(self, port: Port, axis: int, bare: set[str]) -> Expression:
        size = (port.shape or ())[axis]
        if isinstance(size, int):
            return integer(size)
        with suppress(ExpressionError):  # Exporters write sizes such as `past + 1`.
            if (expression := parse(size)).names and expression.names <= bare:
                return expression
        # A mark such as `?` does not say that two axes are equal.
        return symbol(
            self._dim_called(size if re.search("[A-Za-z]", size) else f"{port.name}_{axis}")
        )

    def _dim_called(self, text: str) -> str:
        name = re.sub(r"\W+|^(?=\d)", "_", text[:100], flags=re.ASCII)
        while self._is_known(name) and name not in self._declared.dims:
            name += "_"
        return name


def _is_fit(item: Item, name: str, section: str) -> bool:
    """Whether requests and replies can call a tensor that."""
    if name.isprintable() and len(name) <= _MAX_NAME and not re.match(r"\$|__metadata__$|$", name):
        return True
    item.report(f"{brief(name)} cannot be the name of a tensor here; give it one in '{section}'")
    return False


def _ties(item: Item | None, known: Collection[str], kind: str) -> dict[str, str]:
    """The pipeline's name for each of the model's that is given one."""
    ties = {}
    for name, member in item.members().items() if item else ():
        if name not in known:
            advice = did_you_mean(name, known) or f"; it has {brief(list(known))}"
            member.report(f"the model has no {kind} {brief(name)}{advice}")
        elif member.is_identifier(member.value):
            ties[name] = member.value
    return ties


def _check_weights(graph: Graph, files: dict[str, Path], item: Item) -> None:
    ends: dict[str, int] = {}
    for weight in _weights(graph):
        if weight.data is None and weight.dtype in DTYPES:
            end = weight.offset + math.prod(weight.shape) * DTYPES[weight.dtype].itemsize
            ends[weight.file] = max(end, ends.get(weight.file, 0))
    for name, end in ends.items():
        if name not in files:
            item.report(
                f"the model keeps weights in {brief(name)}; put that file in the model's folder, "
                "or upload it and give its digest under that name in 'files'"
            )
        elif (size := files[name].stat().st_size) < end:
            what = brief(name) if name else "the model"
            item.report(f"{what} is cut short: it has {size:,} bytes, and its weights need {end:,}")


def _weights(graph: Graph) -> Iterable[Weight]:
    for each in graph.walk():
        yield from each.weights.values()
        for node in each.nodes:
            yield from (value for value in node.attributes.values() if isinstance(value, Weight))
