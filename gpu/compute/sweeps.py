"""Lets a tensor that is updated from its own neighbours alternate between two buffers.

A sweep, such as `u[1:-1] = u[:-2] + u[2:]`, cannot store where it still has to read. It stores in
a shadow of `u`, and the two swap roles in place of a copy back. Outside the swept part they are
kept equal: once by a copy, and after that by making every other write to both.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

from gpu.compute.kernels import kernel_for
from gpu.compute.trace import Catalogue, Task
from gpu.compute.values import Load, Value, View, alike, is_hidden, substitute
from gpu.pipeline.expressions import Expression, names_in

_SHADOW = "$shadow of "


class Sweeps:
    """Those among `tasks`, which run `rounds` times over, where alternating saves copies."""

    def __init__(
        self, tasks: Sequence[Task], rounds: Expression, variables: Set[str], catalogue: Catalogue
    ) -> None:
        self._tasks = tasks
        self._catalogue = catalogue
        self._swept: dict[str, Value] = {}
        """The part of each tensor that its sweeps store."""
        self._sweeps: dict[str, list[Task]] = {}
        for task in tasks:
            if _is_sweep(task, variables):
                part = self._swept.setdefault(task.tensor, task.target)
                if alike(task.target, part):
                    self._sweeps.setdefault(task.tensor, []).append(task)
        for tensor, sweeps in list(self._sweeps.items()):
            count = (rounds * len(sweeps)).constant
            if count is not None and count <= count % 2 + self._is_partial(tensor):
                del self._sweeps[tensor], self._swept[tensor]
            else:
                catalogue.tensors[_SHADOW + tensor] = catalogue.tensors[tensor]
                catalogue.lasting.add(_SHADOW + tensor)
        self.alternating = [tensor for tensor, each in self._sweeps.items() if len(each) % 2]
        """The tensors that each round leaves in the other buffer."""

    def before(self) -> list[Task]:
        partial = filter(self._is_partial, self._swept)
        return [self._copy(tensor, _SHADOW + tensor, tensor) for tensor in partial]

    def after_odd_rounds(self) -> list[Task]:
        return [self._copy(tensor, tensor, _SHADOW + tensor) for tensor in self.alternating]

    def round(self, *, odd: bool) -> list[Task]:
        """The tasks of one round, counting from an even one."""
        current = {tensor: tensor for tensor in self._swept}
        other = {tensor: _SHADOW + tensor for tensor in self._swept}
        for tensor in self.alternating if odd else ():
            current[tensor], other[tensor] = other[tensor], current[tensor]
        tasks = []
        for task in self._tasks:
            tensor = task.tensor
            moved = _renamed(task, current, current.get(tensor, tensor))
            if task in self._sweeps.get(tensor, ()):
                tasks.append(_renamed(task, current, other[tensor]))
                current[tensor], other[tensor] = other[tensor], current[tensor]
            elif tensor in self._swept and self._is_partial(tensor):
                tasks.append(mirror := _renamed(task, current, other[tensor]))
                tasks.append(moved._replace(value=mirror.target, requires=()))
            else:
                tasks.append(moved)
        return tasks

    def _is_partial(self, tensor: str) -> bool:
        return not isinstance(self._swept[tensor], Load)

    def _copy(self, tensor: str, target: str, source: str) -> Task:
        to, value = (Load(*self._catalogue.tensors[name], name) for name in (target, source))
        return Task(target, to, value, self._sweeps[tensor][0].statements[-1:])


def _is_sweep(task: Task, variables: Set[str]) -> bool:
    """Whether it overlaps its own right side, and stores the same part in every round."""
    if is_hidden(task.tensor) or task.tensor not in task.value.reads:
        return False
    part = task.target
    while isinstance(part, View):
        bounds = (bound for pick in part.picks for bound in (pick.start, pick.step))
        if any(pick.ids for pick in part.picks) or names_in((*part.shape, *bounds)) & variables:
            return False
        part = part.source
    return not kernel_for(task).take(task)


def _renamed(task: Task, buffers: dict[str, str], target: str) -> Task:
    """The task, reading from `buffers` and storing in `target`."""
    if not (task.value.reads | task.target.reads) & buffers.keys():
        return task

    def moved(value: Value, names: dict[str, str]) -> Value:
        return substitute(value, lambda x: replace(x, tensor=names.get(x.tensor, x.tensor)))

    part = moved(task.target, buffers | {task.tensor: target})
    return task._replace(tensor=target, target=part, value=moved(task.value, buffers))
