"""A pipeline after fusion: kernels that know what they must store, in a tree of control steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from gpu.compute.kernels import Kernel, Store
from gpu.compute.syntax import Statement
from gpu.compute.terms import Operand, loads_in
from gpu.compute.values import is_hidden
from gpu.pipeline.expressions import ONE, ZERO, Expression, minimum
from gpu.pipeline.model import (
    ChoiceStep,
    IfStep,
    RepeatStep,
    Requirement,
    Step,
    WhileStep,
)

_MAX_QUOTES = 16


@dataclass(eq=False)
class Stage:
    kernel: Kernel
    stores: dict[str, Store]
    """Those of the kernel's that something needs."""
    variables: frozenset[str]
    """Those of the enclosing `repeat` steps."""
    spent: frozenset[str] = frozenset()
    """The temporaries that it is the last to read."""
    requires: tuple[Requirement, ...] = ()

    @cached_property
    def roots(self) -> list[Operand]:
        return [*roots_of(self.stores.values()), *self.kernel.sources]

    @cached_property
    def loads(self) -> frozenset[str]:
        return frozenset(load.tensor for load in loads_in(self.roots))

    @property
    def overwrites(self) -> frozenset[str]:
        return frozenset(name for name, store in self.stores.items() if store.whole) - self.loads

    @property
    def statements(self) -> list[Statement]:
        return [statement for task in self.kernel.tasks for statement in task.statements]

    @property
    def statement(self) -> Statement:
        """The one whose step the kernel is named after."""
        return self.kernel.tasks[-1].statements[-1]


class Nest(NamedTuple):
    """A step that holds others. Its own steps are out of date: `bodies` stands for them."""

    step: RepeatStep | WhileStep | IfStep | ChoiceStep
    bodies: tuple[Sequence[Node], ...]


class Kept(NamedTuple):
    """A step that is not `compute`. A plain fill or copy also has a stage that does the same."""

    step: Step
    stage: Stage | None


Node: TypeAlias = Stage | Nest | Kept


def with_bodies(step: Step, bodies: Iterable[Sequence[Step]]) -> Step:
    filled = tuple(map(tuple, bodies))
    match step:
        case RepeatStep() | WhileStep():
            return replace(step, steps=filled[0])
        case IfStep():
            return replace(step, steps=filled[0], otherwise=filled[1])
        case ChoiceStep():
            return replace(step, options=filled)
    return step


def nodes_in(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies if isinstance(node, Nest) else ():
            yield from nodes_in(body)


def stage_of(node: Node) -> Stage | None:
    return node if isinstance(node, Stage) else node.stage if isinstance(node, Kept) else None


def stages_in(nodes: Iterable[Node]) -> list[Stage]:
    return [stage for node in nodes_in(nodes) if (stage := stage_of(node))]


def quotes(stages: Iterable[Stage]) -> list[str]:
    """The text of the statements that they carry out, cut short if those are many."""
    distinct = {id(each): each.text for stage in stages for each in stage.statements}
    texts = list(distinct.values())
    left_out = len(texts) - _MAX_QUOTES
    return texts if left_out <= 0 else [*texts[:_MAX_QUOTES], f"and {left_out} more"]


def roots_of(stores: Iterable[Store]) -> list[Operand]:
    return [operand for store in stores for operand in (store.term, store.address)]


def live_stages(
    kernels: Sequence[Kernel], variables: frozenset[str], needed: Set[str] = frozenset()
) -> list[Stage]:
    """Backwards, since a temporary is stored only if it is `needed` or a later kernel loads it."""
    needed = set(needed)
    stages: list[Stage] = []
    unchecked: tuple[Requirement, ...] = ()
    for kernel in reversed(kernels):
        requires = tuple(each for task in kernel.tasks for each in task.requires)
        stores = {n: store for n, store in kernel.stores.items() if n in needed or not is_hidden(n)}
        if stores:
            stage = Stage(kernel, stores, variables, requires=requires + unchecked)
            stage.spent = frozenset(filter(is_hidden, stage.loads - needed))
            needed |= stage.loads
            stages.append(stage)
            unchecked = ()
        elif stages:
            stages[-1].requires = requires + stages[-1].requires
        else:
            unchecked = requires + unchecked
    return stages[::-1]


def first_that_applies(like: Step, *options: tuple[Expression, Sequence[Step]]) -> list[Step]:
    """The steps of the first option whose condition is 1 at capture. The last must have ONE."""
    open_ = [option for option in options if option[0] != ZERO]
    open_ = open_[: 1 + [condition for condition, _ in open_].index(ONE)]
    if len(open_) == 1:
        return list(open_[0][1])
    selector = minimum(*(n + (1 - holds) * len(open_) for n, (holds, _) in enumerate(open_)))
    bodies = tuple(tuple(steps) for _, steps in open_)
    return [ChoiceStep(pointer=like.pointer, label=like.label, selector=selector, options=bodies)]
