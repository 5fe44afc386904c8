"""From a pipeline document to a program: parse, compile, lower, then check against the code."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu.compiler.graph import Graph, ModelFile
from gpu.driver.interface import DeviceInfo
from gpu.pipeline.batching import check_batching
from gpu.pipeline.binder import Binder, writes_of
from gpu.pipeline.document import parse
from gpu.pipeline.expressions import ExpressionError
from gpu.pipeline.model import ComputeStep, Parsed, walk
from gpu.pipeline.modules import Compile, Modules
from gpu.pipeline.problems import invalid
from gpu.pipeline.program import Program
from gpu.pipeline.stored import BlobPath


def build(
    document: dict[str, Any],
    *,
    compile: Compile,
    device: DeviceInfo,
    blob_path: BlobPath,
    max_nodes: int,
    max_depth: int,
    read_model: Callable[[ModelFile], Graph | None] = lambda _: None,
    shown: frozenset[str] = frozenset(),
) -> Program:
    """Blocks while it compiles, and raises only Failure. Temporaries in `shown` become buffers."""

    def read(path: Path) -> Graph | None:
        from gpu.onnx import OPERATORS

        return read_model(ModelFile(str(path.absolute()), frozenset(OPERATORS), max_nodes))

    parsed = parse(
        document, blob_path=blob_path, read_model=read, max_nodes=max_nodes, max_depth=max_depth
    )
    try:
        return _program(parsed, compile, device, max_nodes, shown)
    except ExpressionError as error:
        raise invalid("", f"the sizes cannot be combined: {error}") from None


def _program(
    parsed: Parsed, compile: Compile, device: DeviceInfo, max_nodes: int, shown: frozenset[str]
) -> Program:
    modules = Modules(parsed, compile, device)
    check_batching(parsed, modules)
    if any(isinstance(step, ComputeStep) for step in walk(parsed.steps)):
        from gpu.onnx import lower  # Most pipelines never pay for this import.

        written = {name for step in walk(parsed.steps) for name in writes_of(step, modules)}
        parsed = lower(parsed, device, frozenset(parsed.constants.keys() - written), shown)
        modules.add_generated(parsed)
    bound = Binder(parsed, modules, device)
    return Program(
        parsed,
        tasks=bound.tasks,
        hidden=bound.hidden,
        fresh=bound.fresh,
        state_written=bound.state_written,
        state_marked=bound.state_marked,
        by_value=tuple(sorted(bound.by_value)),
        alarms=tuple(bound.alarms),
        modules=tuple(modules.binaries),
        variables=modules.variables,
        exclusive=bound.exclusive,
        max_nodes=max_nodes,
    )
