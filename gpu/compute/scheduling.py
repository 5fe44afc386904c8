"""Takes the tasks of a run through every pass, to the stages and loops that carry them out."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from gpu.compute.attention import fuse_attention
from gpu.compute.fusion import fuse
from gpu.compute.narrow import reduce_narrow_products
from gpu.compute.stages import Nest, Node, Stage, live_stages
from gpu.compute.sweeps import Sweeps
from gpu.compute.trace import Catalogue, Loop, Task
from gpu.compute.values import is_hidden
from gpu.pipeline.expressions import ONE, Expression, symbol
from gpu.pipeline.model import ChoiceStep, RepeatStep, Step


def schedule(
    tasks: Sequence[Task],
    loops: Sequence[Loop],
    around: RepeatStep | None,
    outside: frozenset[str],
    catalogue: Catalogue,
) -> list[Node]:
    """`loops` lie among the tasks, and all of them are the body of `around`, if there is one."""
    if not loops:
        return _rounds(tasks, around, outside, catalogue)
    cuts = sorted(cut for loop in loops for cut in (loop.start, loop.end))
    parts: dict[str, int] = {}
    for place, task in enumerate(tasks):
        part = bisect_right(cuts, place)
        hidden = filter(is_hidden, task.value.reads | task.target.reads)
        catalogue.lasting.update(name for name in hidden if parts.setdefault(name, part) != part)
    waiting = [loop for loop in reversed(loops) if loop.start < loop.end]

    def nodes_between(start: int, end: int, variables: frozenset[str]) -> list[Node]:
        nodes: list[Node] = []
        while waiting and waiting[-1].start < end:
            step, first, last = waiting.pop()
            nodes += _rounds(tasks[start:first], None, variables, catalogue)
            nodes.append(Nest(step, (nodes_between(first, last, inside(step, variables)),)))
            start = last
        return nodes + _rounds(tasks[start:end], None, variables, catalogue)

    nodes = nodes_between(0, len(tasks), inside(around, outside))
    return [Nest(around, (nodes,))] if around else nodes


def inside(loop: Step | None, variables: frozenset[str]) -> frozenset[str]:
    """The loop variables in the body of a step."""
    is_named = isinstance(loop, RepeatStep) and loop.variable
    return variables | {is_named} if is_named else variables


def stages_of(
    tasks: Sequence[Task], variables: frozenset[str], catalogue: Catalogue
) -> list[Stage]:
    return live_stages(fuse(tasks, catalogue), variables, catalogue.lasting)


def _rounds(
    tasks: Sequence[Task], loop: RepeatStep | None, outside: frozenset[str], catalogue: Catalogue
) -> list[Node]:
    variables = inside(loop, outside)
    tasks = list(reduce_narrow_products(fuse_attention(tasks, catalogue), catalogue))
    sweeps = Sweeps(tasks, loop.count if loop else ONE, variables, catalogue)
    before = stages_of(sweeps.before(), outside, catalogue)
    after = stages_of(sweeps.after_odd_rounds(), outside, catalogue)
    even = stages_of(sweeps.round(odd=False), variables, catalogue)
    if loop is None:
        return [*before, *even, *after]
    if not sweeps.alternating:
        return [*before, Nest(loop, (even,))]
    odd = stages_of(sweeps.round(odd=True), variables, catalogue)
    variable = loop.variable or f"$round{loop.pointer}"
    rounds = Nest(
        replace(loop, variable=variable), (_by_parity(loop, symbol(variable), even, odd),)
    )
    return [*before, rounds, *_by_parity(loop, loop.count, [], after)]


def _by_parity(
    like: Step, number: Expression, even: Sequence[Node], odd: Sequence[Node]
) -> Sequence[Node]:
    parity = number % 2
    if parity.constant is not None:
        return odd if parity.constant else even
    choice = ChoiceStep(pointer=like.pointer, label=like.label, selector=parity, options=())
    return [Nest(choice, (even, odd))]
