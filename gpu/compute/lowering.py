"""Replaces each run of `compute` steps in a pipeline by kernel steps."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from gpu.compute import assignment
from gpu.compute.batching import RowCheck
from gpu.compute.codegen.module import Module
from gpu.compute.codegen.writer import Context
from gpu.compute.launches import Launches
from gpu.compute.merging import task_for
from gpu.compute.scheduling import inside, schedule, stages_of
from gpu.compute.scratch import Scratch
from gpu.compute.stages import Kept, Nest, Node
from gpu.compute.syntax import Statement, blaming, statements_of
from gpu.compute.trace import Catalogue, Trace
from gpu.driver.interface import DeviceInfo
from gpu.pipeline.model import (
    ComputeStep,
    CopyStep,
    FillStep,
    IfStep,
    Parsed,
    RepeatStep,
    Step,
    WhileStep,
    bodies_of,
    references,
    walk,
)
from gpu.pipeline.problems import Problems, child, did_you_mean


def lower(
    parsed: Parsed,
    device: DeviceInfo,
    read_only: frozenset[str],
    shown: frozenset[str] = frozenset(),
    built: Mapping[str, Sequence[Statement]] | None = None,
) -> Parsed:
    """Replaces the `compute` steps. No other kind of step writes the constants in `read_only`.

    `built` has, by their pointers, the statements of steps that are not to be read from their text.
    Each temporary in `shown` becomes a buffer, with the value of the last statement to assign it.
    Raises CodeGen for an expression that cannot be lowered, and Validation for a bad name.
    """
    return _Lowering(parsed, device, read_only, shown, built or {}).run()


def _runs(steps: Sequence[Step]) -> Iterator[list[ComputeStep] | Step]:
    """The steps, with consecutive `compute` steps as one list."""
    for is_compute, group in groupby(steps, lambda step: isinstance(step, ComputeStep)):
        if is_compute:
            yield [step for step in group if isinstance(step, ComputeStep)]
        else:
            yield from group


class _Lowering:
    def __init__(
        self,
        parsed: Parsed,
        device: DeviceInfo,
        read_only: frozenset[str],
        shown: frozenset[str],
        built: Mapping[str, Sequence[Statement]],
    ) -> None:
        self._parsed = parsed
        self._statements = {
            step.pointer: built[step.pointer] if step.pointer in built else statements_of(step)
            for step in walk(parsed.steps)
            if isinstance(step, ComputeStep)
        }
        last = {each.target: each for step in self._statements.values() for each in step}
        self._targets = frozenset(last)
        self._shown = {last[name] for name in shown & self._targets}
        self._rows = RowCheck(parsed.batch.dim) if parsed.batch and not shown else None
        scalars = {name: entry for name, entry in parsed.inputs.items() if entry.shape is None}
        self._catalogue = Catalogue(
            dict(parsed.tensors),
            scalars,
            frozenset(parsed.dims),
            read_only - self._targets,
            device,
            parsed.tf32,
            frozenset(parsed.state),
        )
        self._naturals = self._catalogue.dims | {
            name
            for name, entry in scalars.items()
            if entry.dtype.kind == "u" or (entry.minimum is not None and entry.minimum >= 0)
        }
        self._outliving: set[str] = set()

    def run(self) -> Parsed:
        parsed, catalogue = self._parsed, self._catalogue
        self._find_outliving(parsed.steps)
        nodes = self._nodes(parsed.steps, frozenset())
        self._check_all_read()
        scratch, module = Scratch(catalogue), Module()
        launches = Launches(Context(catalogue, scratch, module), nodes, self._set_flags())
        steps = scratch.assign(launches.steps)
        undeclared = {name: catalogue.tensors[name] for name in sorted(catalogue.undeclared)}
        return replace(
            parsed,
            steps=steps,
            buffers={**parsed.buffers, **undeclared, **scratch.buffers},
            temporaries=self._targets - catalogue.tensors.keys(),
            generated=module.source(),
            alarms=tuple(alarm for _, alarm in catalogue.alarms.values()),
        )

    def _statements_in(self, run: list[ComputeStep]) -> list[Statement]:
        return [statement for step in run for statement in self._statements[step.pointer]]

    def _find_outliving(self, steps: Sequence[Step]) -> None:
        """Notes the names that another kind of step uses, or that a run reads before it assigns."""
        for item in _runs(steps):
            if isinstance(item, list):
                assigned: set[str] = set()
                for statement in self._statements_in(item):
                    self._outliving |= statement.reads - assigned
                    assigned.add(statement.target)
                continue
            self._outliving.update(reference.tensor for reference in references(item))
            for body in bodies_of(item):
                self._find_outliving(body)

    def _check_all_read(self) -> None:
        """An undeclared target that nothing reads is most likely a misspelt one."""
        statements = [statement for each in self._statements.values() for statement in each]
        read = {reference.tensor for s in walk(self._parsed.steps) for reference in references(s)}
        read.update(name for s in statements for name in s.reads if name != s.target)
        problems = Problems()
        for statement in statements:
            name = statement.target
            is_text = isinstance(statement.value, ast.expr) and statement.part is None
            if is_text and name not in read and name not in self._parsed.tensors:
                guess = did_you_mean(name, self._parsed.tensors)
                detail = f"'{name}' is not declared, and no step reads it{guess}"
                problems.add(child(statement.step.pointer, "compute"), detail)
        problems.raise_if_any()

    def _set_flags(self) -> set[str]:
        """The tensors that are known not to stay zero throughout."""
        parsed = self._parsed
        filled = (s.target.tensor for s in walk(parsed.steps) if isinstance(s, FillStep | CopyStep))
        return {
            *self._targets,
            *filled,
            *parsed.inputs,
            *parsed.constants,
            *parsed.state,
            *self._catalogue.lasting,
        }

    def _nodes(self, steps: Sequence[Step], variables: frozenset[str]) -> list[Node]:
        nodes: list[Node] = []
        for item in _runs(steps):
            match item:
                case list():
                    nodes += self._run(item, None, variables)
                case RepeatStep():
                    match list(_runs(item.steps)):
                        case [list() as run]:
                            nodes += self._run(run, item, variables)
                        case _:
                            nodes.append(
                                Nest(item, (self._nodes(item.steps, inside(item, variables)),))
                            )
                case WhileStep() | IfStep():
                    bodies = (self._nodes(body, variables) for body in bodies_of(item))
                    nodes.append(Nest(item, tuple(bodies)))
                case _:
                    task = task_for(item, self._catalogue)
                    nodes.append(
                        Kept(item, task and stages_of([task], variables, self._catalogue)[0])
                    )
        return nodes

    def _run(
        self, run: list[ComputeStep], loop: RepeatStep | None, outside: frozenset[str]
    ) -> list[Node]:
        """A run of steps, alone or as the whole body of `loop`."""
        trace, statements = (
            Trace(self._catalogue, inside(loop, outside), self._naturals),
            self._statements_in(run),
        )
        tasks = assignment.run(trace, statements, self._outliving, self._shown, self._rows)
        with blaming(run[0], statements[0].text if statements else run[0].text):
            return schedule(tasks, trace.loops, loop, outside, self._catalogue)
