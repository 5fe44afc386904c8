"""Turns the tree of stages into steps: one block, a product's forms, or a kernel for each stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu.compute.codegen import attention, elementwise, one_block, products, rows, sorting
from gpu.compute.codegen.writer import Context
from gpu.compute.forms import generated_forms, prefers_library
from gpu.compute.kernels import Attending, Elementwise, Product, Rows, Scans, Sorts
from gpu.compute.library import LibraryCall
from gpu.compute.merging import Group, groups
from gpu.compute.stages import (
    Kept,
    Nest,
    Node,
    Stage,
    first_that_applies,
    stages_in,
    with_bodies,
)
from gpu.compute.syntax import blaming
from gpu.compute.values import is_hidden
from gpu.pipeline.expressions import ONE, ZERO, Expression, maximum, names_in
from gpu.pipeline.model import ChoiceStep, KernelStep, ProductStep, Requirement, Step

_LAUNCHERS = {
    Elementwise: elementwise.launch,
    Rows: rows.launch_reduction,
    Scans: rows.launch_scan,
    Sorts: sorting.launch,
    Attending: attention.launch,
}


class _Norm(NamedTuple):
    """A reduction, which a product on either side of it may take over."""

    stage: Stage
    done: Expression
    """1 at the shapes at which the product before it has done its work."""


class Launches:
    def __init__(self, context: Context, nodes: Sequence[Node], set_flags: Container[str]) -> None:
        self._context, self._catalogue = context, context.catalogue
        self._set_flags = set_flags
        self._uses = _count_uses(nodes)
        self.steps = self._sequence(nodes, nested=False)

    def _sequence(self, nodes: Sequence[Node], nested: bool = True) -> list[Step]:
        found = list(groups(nodes, self._catalogue, self._set_flags))
        stages = [_lone_stage(group) for group in found]
        steps: list[Step] = []
        norm, done = None, ZERO
        for group, stage, following in zip(found, stages, [*stages[1:], None], strict=False):
            if stage is None:
                steps += self._group(group, nested)
                continue
            with blaming(stage.statement.step, stage.statement.text):
                if isinstance(stage.kernel, Product):
                    launched, done = self._product(stage, norm, following)
                    steps += launched
                    norm = None
                    continue
                if (
                    isinstance(stage.kernel, Rows)
                    and following
                    and isinstance(following.kernel, Product)
                ):
                    norm = _Norm(stage, done)
                else:
                    steps += self._unless_done(_Norm(stage, done))
                done = ZERO
        return steps

    def _group(self, group: Group, nested: bool) -> list[Step]:
        first, merged = group.nodes[0], []
        if group.is_small != ZERO:
            uses = _count_uses(group.nodes)
            private = {
                name for name, n in uses.items() if is_hidden(name) and n == self._uses[name]
            }
            private -= self._catalogue.lasting if nested else set()
            merged = one_block.launch(self._context, group.nodes, private)
        if group.is_small == ONE:
            return merged
        assert isinstance(first, Nest | Kept)
        bodies = first.bodies if isinstance(first, Nest) else ()
        apart = [with_bodies(first.step, map(self._sequence, bodies))]
        return first_that_applies(first.step, (group.is_small, merged), (ONE, apart))

    def _kernels(self, stages: Sequence[Stage]) -> list[Step]:
        return [step for s in stages for step in _LAUNCHERS[type(s.kernel)](self._context, s)]

    def _unless_done(self, norm: _Norm) -> list[Step]:
        stage, done = norm
        with blaming(stage.statement.step, stage.statement.text):
            own = [] if done == ONE else self._kernels([stage])
        own = self._checked(own, stage.requires, stage.statement.step)
        return first_that_applies(stage.statement.step, (done, []), (ONE, own))

    def _product(
        self, stage: Stage, norm: _Norm | None, following: Stage | None
    ) -> tuple[list[Step], Expression]:
        """Its steps, and 1 for the shapes at which they do the work of `following` too."""
        kernel, catalogue, step = stage.kernel, self._catalogue, stage.statement.step
        assert isinstance(kernel, Product)
        forms = generated_forms(kernel, catalogue)
        joins = [norm and products.joined(norm.stage, stage, form, catalogue) for _, form in forms]
        # A norm that is done already must not join, so the product then goes to cuBLAS too.
        forced = norm.done if norm and any(joins) else ZERO
        call, library = None, ZERO
        if prefers_library(kernel, catalogue, fused=False) != ZERO:
            call = LibraryCall(stage, following, catalogue)
        if call and call.is_possible:
            fused = bool(call.before or call.after or any(joins))
            library = prefers_library(kernel, catalogue, fused=fused)
            library = library if forced == ZERO else maximum(library, forced)
        elif forced != ZERO:
            joins = [None] * len(joins)

        requires = stage.requires
        if call and call.takes_following and following:
            requires, following.requires = requires + following.requires, ()
        options: list[tuple[Expression, list[Step]]] = []
        if call and library != ZERO:
            own = [*self._kernels(call.before), call.step, *self._kernels(call.after)]
            for matrix in call.step.target, call.step.left, call.step.right:
                self._context.scratch.reserve(matrix.tensor, stage.variables)
            for tensor in () if library.names & stage.variables else call.copies:
                self._context.scratch.use_only_if(tensor, library)
            before = self._unless_done(norm) if norm else []
            options.append((library, before + self._checked(own, requires, step)))
        for (holds, form), joined in zip(forms, joins, strict=True) if library != ONE else ():
            own = [products.launch(self._context, stage, form, joined)]
            before = self._unless_done(norm) if norm and not joined else []
            needs = joined.stage.requires + requires if joined else requires
            options.append((holds, before + self._checked(own, needs, step)))
        return first_that_applies(
            step, *options
        ), library if call and call.takes_following else ZERO

    def _checked(
        self, steps: list[Step], requires: tuple[Requirement, ...], like: Step
    ) -> list[Step]:
        """The steps, with the requirements on whichever runs first."""
        if not requires:
            return steps
        bounds = (e for each in requires for e in (each.value, each.low, each.high) if e)
        patched = names_in(bounds) & self._catalogue.scalars.keys()
        match steps:
            case [ChoiceStep() as first, *rest]:
                options = (self._checked(list(each), requires, like) for each in first.options)
                return [with_bodies(first, options), *rest]
            # cuBLAS's nodes are never patched, so they cannot check a scalar.
            case [KernelStep() | ProductStep() as first, *rest] if (
                isinstance(first, KernelStep) or not patched
            ):
                return [replace(first, requires=requires), *rest]
        return [self._context.module.check(like, requires), *steps]


def _lone_stage(group: Group) -> Stage | None:
    return group.nodes[0] if group.is_small == ZERO and isinstance(group.nodes[0], Stage) else None


def _count_uses(nodes: Sequence[Node]) -> Counter[str]:
    return Counter(name for stage in stages_in(nodes) for name in stage.loads | stage.stores.keys())
