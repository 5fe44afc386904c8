"""The distinct sizes of a pipeline's steps: enough to tell which graph serves a request."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import cached_property

from gpu.pipeline.actions import Action, Choice, Decision, Measure, Task, Unroll
from gpu.pipeline.plan import Values
from gpu.pipeline.sizes import Check, Count, ProductSizes, too_many_nodes


def leaves(tasks: Iterable[Task]) -> Iterator[Task]:
    """The tasks of one round, with those inside conditionals, but not repeats or choices."""
    for task in tasks:
        yield task
        if isinstance(task, Decision):
            yield from filter(None, (task.test, task.retest))
            for body in task.bodies:
                yield from leaves(body)


def size_names(tasks: Iterable[Task]) -> Iterator[str]:
    """The names in launch sizes, copy sizes, repeat counts and choices."""
    for task in leaves(tasks):
        if isinstance(task, Action):
            yield from task.measure.names
        elif isinstance(task, Unroll):
            yield from task.count.names
            yield from size_names(task.body)
        elif isinstance(task, Choice):
            yield from task.selector.names
            for option in task.options:
                yield from size_names(option)


@dataclass(frozen=True)
class Loop:
    count: Count
    variable: str | None
    body: GraphKey


@dataclass(frozen=True)
class Branch:
    selector: Count
    options: tuple[GraphKey, ...]


@dataclass(frozen=True)
class GraphKey:
    """One round of a list of tasks."""

    nodes: int
    """Without those of `loops` and `branches`."""
    checks: tuple[Check, ...]
    measures: tuple[Measure, ...]
    loops: tuple[tuple[Loop, int], ...]
    """Each distinct loop, and how often it occurs."""
    branches: tuple[tuple[Branch, int], ...]

    @classmethod
    def of(cls, tasks: Iterable[Task], dims: Set[str], structural: Set[str]) -> GraphKey:
        known = dims | structural
        nodes = 0
        checks: dict[Check, None] = {}
        measures: dict[Measure, str | None] = {}
        loops: Counter[Loop] = Counter()
        branches: Counter[Branch] = Counter()
        for task in leaves(tasks):
            if isinstance(task, Unroll):
                loops[Loop(task.count, task.variable, cls.of(task.body, dims, structural))] += 1
                continue
            if isinstance(task, Choice):
                options = tuple(cls.of(option, dims, structural) for option in task.options)
                branches[Branch(task.selector, options)] += 1
                continue
            nodes += 1
            if isinstance(task, Action):
                checks |= {check: None for check in task.requires if check.names <= known}
                # The key has the dims, which settle a size that only they and rounds go into.
                names = task.measure.names
                varies = names and (names <= known or names & structural)
                if varies or isinstance(task.measure, ProductSizes):
                    measures.setdefault(task.measure, task.step)
        blamed = tuple(replace(measure, step=step) for measure, step in measures.items())
        return cls(nodes, tuple(checks), blamed, tuple(loops.items()), tuple(branches.items()))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset[str]().union(
            *(measure.names for measure in self.measures),
            *(loop.count.names | loop.body.names for loop, _ in self.loops),
            *(branch.selector.names for branch, _ in self.branches),
            *(option.names for branch, _ in self.branches for option in branch.options),
        )

    @property
    def effort(self) -> float:
        """How many sizes a survey evaluates; unbounded if they vary with a loop's rounds."""
        loops = (
            math.inf if loop.variable in loop.body.names else 1 + loop.body.effort
            for loop, _ in self.loops
        )
        branches = (1 + max(each.effort for each in b.options) for b, _ in self.branches)
        return len(self.checks) + len(self.measures) + sum(loops) + sum(branches)

    def survey(self, values: Values, sizes: list[Hashable], room: int, limit: int) -> int:
        """Checks it, adds its sizes to `sizes`, and returns its nodes, which must fit in `room`."""
        if self.nodes > room:
            raise too_many_nodes(limit)
        for check in self.checks:
            check.verify(values)
        sizes += [measure.measure(values) for measure in self.measures]
        nodes = self.nodes
        for branch, times in self.branches:
            sizes.append(chosen := branch.selector.measure(values))
            nodes += times * branch.options[chosen].survey(values, sizes, room - nodes, limit)
            if nodes > room:
                raise too_many_nodes(limit, branch.selector.step)
        for loop, times in self.loops:
            rounds = loop.count.measure(values)
            sizes.append(rounds)
            # An empty round, or a repeat of no rounds, counts as a node: unrolling it takes time.
            nodes += 0 if rounds else times
            if nodes + times * rounds * max(loop.body.nodes, 1) > room:
                raise too_many_nodes(limit, loop.count.step)
            varies = loop.variable in loop.body.names
            for turn in range(rounds if varies else min(rounds, 1)):
                inner = {**values, loop.variable or "": turn}
                each = max(loop.body.survey(inner, sizes, room - nodes, limit), 1)
                nodes += times * each * (1 if varies else rounds)
                if nodes > room:
                    raise too_many_nodes(limit, loop.count.step)
        return nodes
