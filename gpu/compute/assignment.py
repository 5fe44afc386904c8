"""Runs statements: decides for each target whether it is a name for a value, or memory."""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from gpu.compute.batching import RowCheck
from gpu.compute.elementwise import cast, loop_types, same_size
from gpu.compute.evaluate import subscripted, tensor_of, tensors_of
from gpu.compute.operations import OPERATIONS
from gpu.compute.sizes import elements
from gpu.compute.syntax import LoweringError, Statement, blaming
from gpu.compute.trace import Task, Trace
from gpu.compute.values import Load, Value, View, is_hidden
from gpu.compute.views import stretched
from gpu.pipeline.expressions import ONE, names_in
from gpu.pipeline.model import ComputeStep, Tensor, spell


def built(
    step: ComputeStep, target: str, reads: Iterable[str], text: str, build: Callable[[Trace], Value]
) -> Statement:
    """`target = build(trace)`, which looks up no names but `reads`. Messages quote `text`."""
    return Statement(step, target, (), build, frozenset(reads), text)


def run(
    trace: Trace,
    statements: Sequence[Statement],
    outliving: Container[str],
    shown: Container[Statement],
    rows: RowCheck | None,
) -> list[Task]:
    """Returns the tasks that carry out the statements.

    `outliving` has the undeclared names that are needed outside the run that assigns them. After a
    statement in `shown`, its temporary is also stored in a buffer of that name.
    """
    uses = _count_uses(statements)
    left: dict[str, int] = {}
    for statement, used in zip(statements, uses, strict=True):
        with blaming(statement.step, statement.text):
            trace.begin(statement)
            done = len(trace.tasks)
            value = _right_side(trace, statement)
            name = statement.target
            is_local = name not in trace.catalogue.tensors and name not in outliving
            _check_assignable(trace, name)
            target = _slice_target(trace, statement) if statement.subscripts else None
            for read in statement.reads & left.keys():
                left[read] -= 1
                if not left[read]:  # Or a later store would save a value that nothing needs.
                    del trace.locals[read], left[read]
            if target is not None:
                _store(trace, target, value)
            elif not is_local:
                _store(trace, _whole_target(trace, name, value), value)
            elif used:
                left[name] = used
                trace.bind(name, trace.keep(value, used))
            if is_local and statement in shown:
                _show(trace, name, value if target is None else _whole(target))
            if rows:
                for task in trace.tasks[done:]:
                    with blaming(task.statements[-1].step, task.statements[-1].text):
                        rows.task(task)
                for loop in trace.loops:
                    rows.loop(loop.step)
                if value.exact is None:  # A size may still be used for a shape alone.
                    rows.value(value)
    return trace.finish()


def _right_side(trace: Trace, statement: Statement) -> Value:
    if not isinstance(statement.value, ast.expr):
        return trace.lighten(statement.value(trace))
    if statement.part is None:
        return tensor_of(trace, statement.value)
    place, count = statement.part
    if place == 0:  # As locals, the parts keep their values when an earlier target is stored.
        for at, part in enumerate(tensors_of(trace, statement.value, count)):
            trace.bind(f"part {at}", part)
    return trace.locals.pop(f"part {place}")


def _count_uses(statements: Sequence[Statement]) -> list[int]:
    """For each statement, how many later ones read its target before it is replaced."""
    later: dict[str, int] = {}
    uses = []
    for statement in reversed(statements):
        uses.append(0 if statement.subscripts else later.pop(statement.target, 0))
        for name in statement.reads:
            later[name] = later.get(name, 0) + 1
    return uses[::-1]


def _check_assignable(trace: Trace, name: str) -> None:
    if name in trace.catalogue.scalars or name in trace.catalogue.dims or name in trace.variables:
        raise LoweringError(f"'{name}' is a scalar, a dim or a loop variable, and cannot change")


def _whole(target: Value) -> Load:
    while isinstance(target, View):
        target = target.source
    assert isinstance(target, Load)
    return target


def _show(trace: Trace, name: str, value: Value) -> None:
    if names_in(value.shape) & trace.variables:
        raise LoweringError(f"'{name}' cannot be shown, as its shape changes from round to round")
    _store(trace, _whole_target(trace, name, value), value)


def _store(trace: Trace, target: Value, value: Value) -> None:
    value = stretched(trace, cast(trace, value, target.dtype), target.shape)
    trace.store(_whole(target).tensor, target, value, owner=trace.statement.target)


def _whole_target(trace: Trace, name: str, value: Value) -> Load:
    catalogue = trace.catalogue
    if name not in catalogue.tensors:
        if names_in(value.shape) & trace.variables:
            raise LoweringError(
                f"'{name}' becomes a buffer, so its shape cannot use a loop variable"
            )
        catalogue.tensors[name] = Tensor(value.dtype, value.shape or (ONE,))
        catalogue.undeclared.add(name)
        catalogue.pass_on_kept_axes(value, name)
    target = Load(*catalogue.tensors[name], name)
    if name in catalogue.undeclared:
        _check_same_type(trace, target, value)
    return target


def _check_same_type(trace: Trace, target: Load, value: Value) -> None:
    """In NumPy the name would take the new type. A buffer cannot, and must not pretend to."""
    ufunc = OPERATIONS["maximum"].ufunc
    dtype = loop_types("=", ufunc, (target, value))[-1] if value.weak else value.dtype
    if dtype != target.dtype or value.rank not in (0, target.rank):
        raise LoweringError(
            f"'{target.tensor}' became a {spell(target.dtype, target.shape)} buffer at its first "
            f"assignment, and this is {spell(dtype, value.shape)}; declare it, or use a new name"
        )
    for axis in range(value.rank):
        same_size(trace, target.shape[axis], value, axis)


def _slice_target(trace: Trace, statement: Statement) -> Value:
    name = statement.target
    target = trace.locals.get(name)
    if target is None:
        if name not in trace.catalogue.tensors:
            raise LoweringError(f"declare '{name}', or assign all of it, before assigning a slice")
        target = Load(*trace.catalogue.tensors[name], name)
    elif not (isinstance(target, Load) and is_hidden(target.tensor)):
        target = trace.spill(target)
    if name in trace.locals:
        plain = replace(target, weak=False, is_truth=False, exact=None)
        trace.catalogue.pass_on_kept_axes(target, plain)
        trace.bind(name, target := plain)
    trace.catalogue.pass_on_kept_axes(name, target)
    written = target.reads
    for subscript in statement.subscripts:
        target = subscripted(trace, target, subscript)
        assert isinstance(target, View)
        picks = list(target.picks)
        for axis, pick in enumerate(picks):
            if pick.ids and elements(pick.ids.shape) != ONE:
                raise LoweringError("a target takes one id at most, as several could collide")
            if pick.ids and pick.ids.reads & written:
                picks[axis] = pick._replace(ids=trace.spill(pick.ids))
        target = View(target.dtype, target.shape, target.source, tuple(picks))
    return target
