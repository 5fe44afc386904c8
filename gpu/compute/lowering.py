"""Replaces each run of `compute` steps in a pipeline by kernel steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from gpu.compute import assignment
from gpu.compute.emit import Function, Module, Writer
from gpu.compute.fusion import fuse
from gpu.compute.kernels import Kernel
from gpu.compute.scratch import Scratch
from gpu.compute.syntax import Statement, blaming, statements_of
from gpu.compute.trace import Catalogue, Trace
from gpu.driver.interface import DeviceInfo
from gpu.pipeline.model import (
    ComputeStep,
    IfStep,
    KernelStep,
    Origin,
    Parsed,
    RepeatStep,
    Requirement,
    Step,
    WhileStep,
    references,
    walk,
)
from gpu.pipeline.problems import Problems, child, did_you_mean


def lower(
    parsed: Parsed, device: DeviceInfo | None = None, read_only: frozenset[str] = frozenset()
) -> Parsed:
    """Raises CodeGen for an expression that cannot be lowered, and Validation for a bad name."""
    return _Lowering(parsed).run()


def _runs(steps: Sequence[Step]) -> Iterator[list[ComputeStep] | Step]:
    """The steps, with consecutive `compute` steps as one list."""
    for is_compute, group in groupby(steps, lambda step: isinstance(step, ComputeStep)):
        if is_compute:
            yield [step for step in group if isinstance(step, ComputeStep)]
        else:
            yield from group


class _Lowering:
    def __init__(self, parsed: Parsed) -> None:
        self._parsed = parsed
        scalars = {name: entry for name, entry in parsed.inputs.items() if entry.shape is None}
        self._catalogue = Catalogue(dict(parsed.tensors), scalars, frozenset(parsed.dims))
        self._naturals = self._catalogue.dims | {
            name
            for name, entry in scalars.items()
            if entry.dtype.kind == "u" or (entry.minimum is not None and entry.minimum >= 0)
        }
        self._statements = {
            step.pointer: statements_of(step)
            for step in walk(parsed.steps)
            if isinstance(step, ComputeStep)
        }
        self._outliving: set[str] = set()
        self._scratch = Scratch(self._catalogue)
        self._module = Module()

    def run(self) -> Parsed:
        parsed, catalogue = self._parsed, self._catalogue
        self._find_outliving(parsed.steps)
        steps = self._steps(parsed.steps, frozenset())
        self._check_all_read()
        undeclared = {name: catalogue.tensors[name] for name in sorted(catalogue.undeclared)}
        return replace(
            parsed,
            steps=steps,
            buffers={**parsed.buffers, **undeclared, **self._scratch.buffers},
            generated=self._module.source(),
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
            if isinstance(item, RepeatStep | WhileStep | IfStep):
                self._find_outliving(item.steps)
            if isinstance(item, IfStep):
                self._find_outliving(item.otherwise)

    def _check_all_read(self) -> None:
        """An undeclared target that nothing reads is most likely a misspelt one."""
        statements = [statement for each in self._statements.values() for statement in each]
        read = {reference.tensor for s in walk(self._parsed.steps) for reference in references(s)}
        read.update(name for s in statements for name in s.reads if name != s.target)
        problems = Problems()
        for statement in statements:
            name = statement.target
            if name not in read and name not in self._parsed.tensors:
                guess = did_you_mean(name, self._parsed.tensors)
                detail = f"'{name}' is not declared, and no step reads it{guess}"
                problems.add(child(statement.step.pointer, "compute"), detail)
        problems.raise_if_any()

    def _steps(self, steps: Sequence[Step], variables: frozenset[str]) -> tuple[Step, ...]:
        lowered: list[Step] = []
        for item in _runs(steps):
            match item:
                case list():
                    lowered += self._run(item, variables)
                case RepeatStep():
                    inner = variables | {item.variable} if item.variable else variables
                    lowered.append(replace(item, steps=self._steps(item.steps, inner)))
                case WhileStep():
                    lowered.append(replace(item, steps=self._steps(item.steps, variables)))
                case IfStep():
                    then, otherwise = (
                        self._steps(s, variables) for s in (item.steps, item.otherwise)
                    )
                    lowered.append(replace(item, steps=then, otherwise=otherwise))
                case _:
                    lowered.append(item)
        return tuple(lowered)

    def _run(self, run: list[ComputeStep], variables: frozenset[str]) -> list[KernelStep]:
        trace = Trace(self._catalogue, variables, self._naturals)
        tasks = assignment.run(trace, self._statements_in(run), self._outliving)
        with blaming(run[0], self._statements[run[0].pointer][0].text):
            kernels = fuse(tasks, self._catalogue)
        # Backwards, since a temporary is stored only if a later kernel loads it.
        self._scratch.begin(kernels, variables)
        functions = [self._write(kernel) for kernel in reversed(kernels)][::-1]
        steps: list[KernelStep] = []
        requires: list[Requirement] = []
        for kernel, function in zip(kernels, functions, strict=True):
            requires += [each for task in kernel.tasks for each in task.requires]
            if function is None:
                continue
            name, step = self._module.add(function), kernel.tasks[-1].statements[-1].step
            for launch in function.launches:
                steps.append(
                    KernelStep(
                        pointer=step.pointer,
                        label=step.label,
                        kernel=name,
                        args=launch.args,
                        grid=launch.grid,
                        block=launch.block,
                        origin=Origin.GENERATED,
                        overwrites=function.overwrites,
                        requires=tuple(requires),
                    )
                )
                requires = []
        if steps and requires:
            steps[-1] = replace(steps[-1], requires=(*steps[-1].requires, *requires))
        return steps

    def _write(self, kernel: Kernel) -> Function | None:
        """None if nothing that the kernel stores is needed."""
        scratch = self._scratch
        stores = {name: store for name, store in kernel.stores.items() if scratch.is_needed(name)}
        if not stores:
            return None
        last = kernel.tasks[-1].statements[-1]
        with blaming(last.step, last.text):
            function = Writer(stores, self._catalogue, scratch).write(kernel)
        scratch.release(kernel)
        return function
