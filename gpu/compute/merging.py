"""Finds the neighbouring stages, and the loops around them, that are small enough for one block."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from gpu.compute.geometry import ONE_BLOCK
from gpu.compute.kernels import AlongRows, Elementwise
from gpu.compute.sizes import at_most, elements
from gpu.compute.stages import Kept, Nest, Node, Stage, nodes_in, stage_of, stages_in
from gpu.compute.syntax import Statement
from gpu.compute.terms import Rounded, reachable
from gpu.compute.trace import Catalogue, Task
from gpu.compute.values import Literal, Load, ScalarInput, Value, View
from gpu.errors import Failure
from gpu.pipeline.expressions import ONE, ZERO, Expression, minimum, names_in
from gpu.pipeline.model import (
    ComputeStep,
    CopyStep,
    FillStep,
    IfStep,
    RepeatStep,
    Scalar,
    Step,
    WhileStep,
)
from gpu.pipeline.types import DType, is_float, to_scalar

MAX_ROUNDS = 1_000_000
"""Of a `repeat` in one block, which makes no nodes for the node limit to count."""
_LIGHT_TERMS = 24
_MAX_TERMS = 600
"""Of all the stages in one kernel, which bounds its parameters and the time to compile it."""


class Group(NamedTuple):
    nodes: Sequence[Node]
    is_small: Expression
    """1 at the shapes at which they are one kernel, else 0."""


def groups(
    nodes: Sequence[Node], catalogue: Catalogue, set_flags: Container[str]
) -> Iterator[Group]:
    """`set_flags` has the tensors that may be other than zero."""
    flags = [_is_small(node, catalogue, set_flags) for node in nodes]
    for always, pairs in groupby(zip(nodes, flags, strict=True), lambda pair: pair[1] == ONE):
        if always:
            for connected in _connected([node for node, _ in pairs]):
                yield from _within_limits(connected)
        else:  # A second form costs time to compile, which only a loop repays.
            for node, flag in pairs:
                yield Group([node], flag if isinstance(node, Nest) else ZERO)


def work_of(stage: Stage) -> Expression:
    """How many elements it goes over."""
    assert isinstance(stage.kernel, Elementwise | AlongRows)
    rows, columns = stage.kernel.rows, stage.kernel.columns
    return rows if columns == ZERO else rows * columns


def tensors_of(node: Node) -> set[str]:
    """All that it, or anything in it, reads or writes."""
    steps = (each.step for each in nodes_in([node]) if isinstance(each, Nest))
    flags = {step.flag.tensor for step in steps if isinstance(step, WhileStep | IfStep)}
    return flags.union(*(stage.loads | stage.stores.keys() for stage in stages_in([node])))


def _terms(stages: Sequence[Stage]) -> int:
    return sum(len(reachable(stage.roots)) for stage in stages)


def _is_small(node: Node, catalogue: Catalogue, set_flags: Container[str]) -> Expression:
    flags = [ONE]
    variables: set[str | None] = set()
    for each in nodes_in([node]):
        if isinstance(each, Nest):
            if not _can_run(each.step, catalogue, set_flags):
                return ZERO
            variables.add(each.step.variable if isinstance(each.step, RepeatStep) else None)
            continue
        stage = stage_of(each)
        if stage is None or not isinstance(stage.kernel, Elementwise | AlongRows):
            return ZERO
        operands = (operand for term in reachable(stage.roots) for operand in term.operands)
        from_host = (operand.integer for operand in operands if isinstance(operand, Rounded))
        if names_in([work_of(stage), *from_host]) & variables:
            return ZERO
        # One multiprocessor has little arithmetic, so heavy work is small only on fewer elements.
        most = ONE_BLOCK * _LIGHT_TERMS // max(_terms([stage]), _LIGHT_TERMS)
        flags.append(at_most(work_of(stage), most))
    stages = stages_in([node])
    if not stages or ZERO in flags or _terms(stages) > _MAX_TERMS:
        return ZERO
    return minimum(*{flag for flag in flags if flag != ONE} or [ONE])


def _can_run(step: Step, catalogue: Catalogue, set_flags: Container[str]) -> bool:
    """False also for a step that is wrong, which is then refused as it stands."""
    if isinstance(step, RepeatStep):
        return 0 <= (step.count.constant or 0) <= MAX_ROUNDS
    if isinstance(step, WhileStep | IfStep):
        name = step.flag.tensor
        if not step.flag.whole or name not in set_flags or name not in catalogue.tensors:
            return False
        dtype, shape = catalogue.tensors[name]
        return not is_float(dtype) and elements(shape) == ONE
    return True


def _connected(nodes: Sequence[Node]) -> list[list[Node]]:
    """Splits nodes into sets that share no written tensor, and so may run side by side."""
    written = {tensor for stage in stages_in(nodes) for tensor in stage.stores}
    leaders = list(range(len(nodes)))
    first_user: dict[str, int] = {}

    def leader(place: int) -> int:
        while leaders[place] != place:
            leaders[place] = leaders[leaders[place]]
            place = leaders[place]
        return place

    for place, node in enumerate(nodes):
        for tensor in tensors_of(node) & written:
            low, high = sorted((leader(place), leader(first_user.setdefault(tensor, place))))
            leaders[high] = low
    sets: dict[int, list[Node]] = {}
    for place, node in enumerate(nodes):
        sets.setdefault(leader(place), []).append(node)
    return list(sets.values())


def _within_limits(nodes: Sequence[Node]) -> Iterator[Group]:
    """A fill or a copy stays the node that it is, unless it is beside a loop."""
    has_loop = any(isinstance(node, Nest) for node in nodes)
    parts: list[list[Node]] = []
    room = 0
    for node in nodes:
        terms = _terms(stages_in([node])) if has_loop or not isinstance(node, Kept) else _MAX_TERMS
        if terms > room or not parts:
            parts.append([])
            room = _MAX_TERMS
        parts[-1].append(node)
        room -= max(terms, 1)
    for part in parts:
        yield Group(part, ONE if len(part) > 1 or isinstance(part[0], Nest) else ZERO)


def task_for(step: Step, catalogue: Catalogue) -> Task | None:
    """A fill or a copy as a task, if it is of whole tensors and there is nothing to check."""
    if not isinstance(step, FillStep | CopyStep) or not step.target.whole:
        return None
    if (tensor := catalogue.tensors.get(name := step.target.tensor)) is None:
        return None
    value: Value | None = None
    if isinstance(step, FillStep):
        filler = _filler(step.value, tensor.dtype, catalogue)
        value = filler and View(*tensor, filler, ())
    elif step.source.whole and catalogue.tensors.get(step.source.tensor) == tensor:
        value = Load(*tensor, step.source.tensor)
    if value is None:
        return None
    text = f"{'fill' if isinstance(step, FillStep) else 'copy to'} {name}"
    blamed = ComputeStep(pointer=step.pointer, label=step.label, text=text)
    statement = Statement(blamed, name, (), ast.Constant(None), frozenset(), text)
    return Task(name, Load(*tensor, name), value, (statement,))


def _filler(
    value: Scalar | Expression | float | bool, dtype: DType, catalogue: Catalogue
) -> Value | None:
    if isinstance(value, Scalar | Expression) and (
        declared := catalogue.scalars.get(value.name or "")
    ):
        return ScalarInput(dtype, (), value.name or "") if declared.dtype == dtype else None
    number = value.constant if isinstance(value, Expression) else value
    try:
        return Literal(dtype, (), to_scalar(number, dtype, "value"))
    except Failure:
        return None
