"""Gives memory to the temporaries that cross from one kernel to another."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu.compute.geometry import MAX_SPLIT_BLOCKS, Grid
from gpu.compute.sizes import elements
from gpu.compute.stages import with_bodies
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Catalogue
from gpu.compute.values import UINT32, UINT64, is_hidden
from gpu.pipeline.expressions import Expression, integer, names_in
from gpu.pipeline.model import (
    KernelStep,
    ProductStep,
    Reference,
    Step,
    Tensor,
    bodies_of,
    references,
    walk,
)
from gpu.pipeline.types import DType

_SPARE = 4
"""Reuse orders a buffer's two users. Where they could run side by side, so many may lie idle."""


class Workspace(NamedTuple):
    """Where the blocks that share a row meet."""

    partials: str
    tickets: str


@dataclass
class _Buffer:
    name: str
    scale: int
    users: int = 0
    """A bit for each step that has used it."""


class Scratch:
    def __init__(self, catalogue: Catalogue) -> None:
        self.buffers: dict[str, Tensor] = {}
        self._catalogue = catalogue
        self._sizes: dict[str, Expression] = {}
        """The elements of each temporary that may share its memory."""

    def reserve(self, tensor: str, variables: Set[str]) -> None:
        """Notes that a tensor needs memory, in every round of the enclosing `repeat` steps."""
        if is_hidden(tensor) and tensor not in self._sizes:
            shape = self._catalogue.ceiling(self._catalogue.tensors[tensor].shape)
            if varying := names_in(shape) & variables:
                raise LoweringError(
                    f"a temporary needs memory here, but its size has no bound as '{min(varying)}' "
                    "grows; slice a value of the full size instead"
                )
            if tensor in self._catalogue.lasting:
                self.buffers[tensor] = Tensor(
                    self._catalogue.tensors[tensor].dtype, (elements(shape),)
                )
            else:
                self._sizes[tensor] = elements(shape)

    def use_only_if(self, tensor: str, condition: Expression) -> None:
        self._sizes[tensor] *= condition

    def workspace(self, grid: Grid, words: Expression, most: int, variables: Set[str]) -> Workspace:
        """`words` for each block, which are never more than `most`; nothing if none is split."""
        groups, size = grid.split_groups, grid.split_groups * grid.splits * words
        if size.names & variables:
            groups, size = integer(MAX_SPLIT_BLOCKS), integer(MAX_SPLIT_BLOCKS * most)
        partials = self._catalogue.temporary(UINT64, (size,)).tensor
        self._sizes[partials] = size
        tickets = f"$tickets{len(self.buffers)}"
        self.buffers[tickets] = Tensor(UINT32, (groups,))
        return Workspace(partials, tickets)

    def assign(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """The steps, with a buffer for each temporary: if possible, one that is idle by then."""
        uses = [[each.tensor for each in references(step)] for step in walk(steps)]
        last = {tensor: place for place, tensors in enumerate(uses) for tensor in tensors}
        idle: dict[tuple[DType, Expression], list[_Buffer]] = defaultdict(list)
        placed: dict[str, _Buffer] = {}
        # For each temporary, the steps so far that used it or led to one that did.
        history: dict[str, int] = defaultdict(int)
        for place, tensors in enumerate(uses):
            before = 1 << place
            for tensor in tensors:
                before |= history[tensor]
            for tensor in set(tensors) - self._catalogue.constants:
                history[tensor] = before
            own = [tensor for tensor in dict.fromkeys(tensors) if tensor in self._sizes]
            for tensor in own:
                if tensor not in placed:
                    placed[tensor] = self._take(tensor, idle[self._kind(tensor)], before)
                placed[tensor].users |= 1 << place
            for tensor in own:
                if last[tensor] == place:
                    idle[self._kind(tensor)].append(placed[tensor])
        return _renamed(steps, {tensor: buffer.name for tensor, buffer in placed.items()})

    def _kind(self, tensor: str) -> tuple[DType, Expression]:
        """Equal for temporaries whose sizes differ only by a fixed factor."""
        size = self._sizes[tensor]
        return self._catalogue.tensors[tensor].dtype, size // _scale(size)

    def _take(self, tensor: str, idle: list[_Buffer], before: int) -> _Buffer:
        scale = _scale(self._sizes[tensor])
        fitting = [buffer for buffer in idle if not buffer.users & ~before]
        if fitting := fitting or idle[:-_SPARE]:
            buffer = min(fitting, key=lambda b: (b.scale < scale, abs(b.scale - scale)))
            idle.remove(buffer)
        else:
            buffer = _Buffer(f"$temporary{len(self.buffers)}", scale)
        buffer.scale, buffer.users = max(buffer.scale, scale), 0
        dtype, unit = self._kind(tensor)
        self.buffers[buffer.name] = Tensor(dtype, (unit * buffer.scale,))
        return buffer


def _scale(size: Expression) -> int:
    return math.gcd(*(coefficient for _, coefficient in size.terms)) or 1


def _renamed(steps: Iterable[Step], buffers: dict[str, str]) -> tuple[Step, ...]:
    """A temporary is always written before it is read, so its buffer needs no zeros."""

    def rename(step: Step) -> Step:
        if bodies := bodies_of(step):
            return with_bodies(step, (_renamed(body, buffers) for body in bodies))
        used = {buffers[each.tensor] for each in references(step) if each.tensor in buffers}
        if not used:
            return step
        assert isinstance(step, KernelStep | ProductStep)
        step = replace(step, overwrites=step.overwrites.difference(buffers) | used)
        if isinstance(step, ProductStep):
            target, left, right = (
                matrix._replace(tensor=buffers.get(matrix.tensor, matrix.tensor))
                for matrix in (step.target, step.left, step.right)
            )
            return replace(step, target=target, left=left, right=right)
        args = (
            Reference(buffers.get(arg.tensor, arg.tensor)) if isinstance(arg, Reference) else arg
            for arg in step.args
        )
        return replace(step, args=tuple(args))

    return tuple(map(rename, steps))
