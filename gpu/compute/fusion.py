"""Packs tasks into as few kernels as their order allows, in one pass."""

from __future__ import annotations

from collections.abc import Iterable

from gpu.compute.kernels import Elementwise, Kernel, Rows, kernel_for
from gpu.compute.sizes import elements
from gpu.compute.stages import roots_of
from gpu.compute.terms import Digit, reachable
from gpu.compute.trace import Catalogue, Task
from gpu.compute.values import Reduction


def fuse(tasks: Iterable[Task], catalogue: Catalogue) -> list[Kernel]:
    schedule = _Schedule()
    for task in tasks:
        if not schedule.add(task):  # It overlaps its own right side, so read all of that first.
            staged = catalogue.temporary(task.value.dtype, task.target.shape)
            for half in (
                task._replace(tensor=staged.tensor, target=staged),
                task._replace(value=staged, requires=()),
            ):
                added = schedule.add(half)
                assert added
    return [_with_fewer_divisions(kernel) for kernel in schedule.kernels]


def _with_fewer_divisions(kernel: Kernel) -> Kernel:
    """Where the length of a row is not declared, a thread finds its row once for all its run."""
    shape = kernel.tasks[0].target.shape
    if not isinstance(kernel, Elementwise) or len(shape) < 2 or shape[-1].constant is not None:
        return kernel
    roots = roots_of(kernel.stores.values())
    if not any(isinstance(term, Digit) for term in reachable(roots)):
        return kernel
    by_rows = Elementwise(shape, by_rows=True)
    return by_rows if all(map(by_rows.take, kernel.tasks)) else kernel


class _Schedule:
    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self._last_write: dict[str, int] = {}
        self._last_use: dict[str, int] = {}

    def add(self, task: Task) -> bool:
        reads = task.value.reads | task.target.reads
        place = self._join(task, reads)
        if place is None:
            kernel = kernel_for(task)
            if not kernel.take(task):
                return False
            place = len(self.kernels)
            self.kernels.append(kernel)
        self._last_write[task.tensor] = place
        for tensor in reads:
            self._last_use[tensor] = max(place, self._last_use.get(tensor, place))
        return True

    def _join(self, task: Task, reads: frozenset[str]) -> int | None:
        """Tries the last kernel that the task must wait for, then the last with an input in common.

        Work that shares nothing stays apart, to run on a branch of its own.
        """
        written = (self._last_write.get(tensor, -1) for tensor in reads)
        awaited = max(self._last_use.get(task.tensor, -1), *written)
        sibling = max(self._last_use.get(tensor, -1) for tensor in reads)
        for place in sorted({awaited, sibling} - {-1}):
            if grown := _grown(self.kernels[place], task):
                self.kernels[place] = grown
                return place
        return None


def _grown(kernel: Kernel, task: Task) -> Kernel | None:
    value = task.value
    if isinstance(kernel, Elementwise) and isinstance(value, Reduction):
        if kernel.size not in (elements(value.source.shape), elements(value.shape)):
            return None
        rows = Rows(value)
        return rows if all(map(rows.take, [*kernel.tasks, task])) else None
    return kernel if kernel.take(task) else None
