"""Finds `softmax(f(queries @ keys)) @ values` among tasks, and makes it one task.

It looks at the arithmetic, so a softmax that is written out is found as well as the function.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from gpu.compute.trace import Catalogue, Task
from gpu.compute.values import (
    Apply,
    Attention,
    Collective,
    Literal,
    Load,
    MatrixProduct,
    Pick,
    Reduction,
    Reshape,
    Total,
    Value,
    View,
    alike,
    is_hidden,
    permuted,
    substitute,
)
from gpu.compute.views import reshaped
from gpu.pipeline.expressions import ONE
from gpu.pipeline.types import is_float

MAX_HEAD = 256
"""The longest query or value that a kernel can keep in registers."""
_MAX_STEPS = 512
"""Bounds the search at one product, and with that the code for one score."""
_LOOK_AHEAD = 16


class _NoMatch(Exception):
    pass


def fuse_attention(tasks: Sequence[Task], catalogue: Catalogue) -> list[Task]:
    tasks = list(tasks)
    writes: dict[str, list[int]] = defaultdict(list)
    relaid: dict[str, Value] = {}
    stores, found = Counter(task.tensor for task in tasks), False
    for place, task in enumerate(tasks):
        if (task.value.reads | task.target.reads) & relaid.keys():
            target, value = (
                substitute(each, lambda load: relaid.get(load.tensor, load))
                for each in (task.target, task.value)
            )
            tasks[place] = task = task._replace(target=target, value=value)
        if isinstance(task.value, MatrixProduct):
            try:
                task = task._replace(
                    value=_Search(tasks, writes, catalogue.lasting).attention(task.value)
                )
            except _NoMatch:
                pass
            else:
                found = True
                if view := _in_reading_order(task, tasks, place, stores, catalogue):
                    relaid[task.tensor] = view
                    task = task._replace(tensor=min(view.reads), target=view)
                tasks[place] = task
        writes[task.tensor].append(place)
    return _without_unread(tasks, catalogue.lasting) if found else tasks


class _Search:
    """Follows temporaries back to the values that they were given."""

    def __init__(
        self, tasks: Sequence[Task], writes: dict[str, list[int]], lasting: Set[str]
    ) -> None:
        self._lasting = lasting
        self._tasks = tasks
        self._writes = writes
        self._steps = 0
        self._products: set[MatrixProduct] = set()

    def attention(self, last: MatrixProduct) -> Attention:
        weights = self._without_nans(last.left)
        powers, total = self._operands(weights or last.left, "divide")
        (shifted,) = self._operands(powers, "exp")
        scores, top = self._operands(shifted, "subtract")
        self._check_reduces(total, "Sum", powers)
        self._check_reduces(top, "Max", scores)
        scored = self._with_total(scores)
        if scored is None or len(self._products) != 1:
            raise _NoMatch
        [first] = self._products
        sizes = first.left.shape[-1].constant, last.shape[-1].constant
        if first.shape != last.left.shape or not all(s and s <= MAX_HEAD for s in sizes):
            raise _NoMatch
        # A block reads its queries once, so work on them need not be stored first.
        queries = self._definition(first.left)
        queries = first.left if queries is None or isinstance(queries, Collective) else queries
        scored = reshaped(scored, first.shape)
        return Attention(
            last.dtype, last.shape, queries, first.right, scored, last.right, bool(weights)
        )

    def _without_nans(self, value: Value) -> Value | None:
        """`p`, if the value is `where(isnan(p), 0, p)`."""
        match self._plain(value):
            case Apply(operation="where", operands=(Apply() as test, Literal(number=0), weights)):
                tested = test.operation == "isnan" and alike(
                    *map(self._plain, (test.operands[0], weights))
                )
                return weights if tested else None
        return None

    def _definition(self, value: Value) -> Value | None:
        """What a temporary was given, if working that out again now would give the same."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise _NoMatch
        if (
            not isinstance(value, Load)
            or not is_hidden(value.tensor)
            or value.tensor in self._lasting
        ):
            return None
        place, *others = self._writes[value.tensor]
        task = self._tasks[place]
        stale = any(self._writes[tensor][-1:] > [place] for tensor in task.value.reads)
        return None if others or stale or not isinstance(task.target, Load) else task.value

    def _plain(self, value: Value) -> Value:
        """Without what changes neither the rows nor, but for rounding, the numbers."""
        while is_float(value.dtype):
            if isinstance(value, Apply) and value.operation == "cast":
                value = value.operands[0]
            elif isinstance(value, Reshape) and value.shape[-1:] == value.source.shape[-1:]:
                value = value.source
            elif (given := self._definition(value)) and not isinstance(given, Collective):
                value = given
            else:
                return value
        raise _NoMatch

    def _operands(self, value: Value, operation: str) -> tuple[Value, ...]:
        value = self._plain(value)
        if not isinstance(value, Apply) or value.operation != operation:
            raise _NoMatch
        if value.operands[0].shape != value.shape:
            raise _NoMatch
        return value.operands

    def _check_reduces(self, value: Value, fold: str, source: Value) -> None:
        """`value` must have, for each row of `source`, the `fold` of that row."""
        rows = source.shape[:-1]
        if value.shape != (*rows, ONE):
            raise _NoMatch
        value = self._plain(value)
        while isinstance(value, Reshape) or _adds_last_axis(value):
            value = self._plain(value.children()[0])
        reduction = self._definition(value)
        if not (
            isinstance(reduction, Reduction)
            and (reduction.fold, reduction.shape, reduction.axes) == (fold, rows, (len(rows),))
            and alike(self._plain(reduction.source), self._plain(source))
        ):
            raise _NoMatch

    def _with_total(self, value: Value) -> Value | None:
        """The value with a `Total` for the product that it is made of; None if it has none."""
        given = self._definition(value)
        if isinstance(given, MatrixProduct) and is_float(given.dtype):
            self._products.add(given)
            return Total(value.dtype, value.shape)
        if given:
            return self._with_total(given)
        if isinstance(value, Reshape) and value.shape[-1:] == value.source.shape[-1:]:
            source = self._with_total(value.source)
            return source and reshaped(source, value.shape)
        if isinstance(value, Apply):
            made = [self._with_total(o) if o.shape == value.shape else None for o in value.operands]
            if any(made):
                pairs = zip(made, value.operands, strict=True)
                return replace(value, operands=tuple(new or old for new, old in pairs))
        return None


def _adds_last_axis(value: Value) -> bool:
    """Whether it is `x[..., None]`."""
    return isinstance(value, View) and (value.shape, value.picks) == (
        (*value.source.shape, ONE),
        tuple(map(Pick, range(value.source.rank))),
    )


def _in_reading_order(
    task: Task, tasks: Sequence[Task], place: int, stores: Counter[str], catalogue: Catalogue
) -> Value | None:
    """A new place for a result whose heads are joined next, so that joining them moves nothing."""
    rank = task.value.rank
    if task.tensor in catalogue.lasting or stores[task.tensor] > 1:
        return None
    for reader in tasks[place + 1 : place + _LOOK_AHEAD]:
        for view in _views_of(task.tensor, reader.value):
            order = [pick.axis for pick in view.picks if pick.axis is not None]
            if sorted(order) == list(range(rank)) and order[-1] == rank - 1 == view.rank - 1:
                shape = tuple(task.value.shape[order.index(axis)] for axis in range(rank))
                return permuted(catalogue.temporary(task.value.dtype, shape), order)
    return None


def _views_of(tensor: str, value: Value) -> Iterator[View]:
    if isinstance(value, View) and isinstance(value.source, Load) and value.source.tensor == tensor:
        yield value
    for child in value.children():
        if tensor in child.reads:
            yield from _views_of(tensor, child)


def _without_unread(tasks: Sequence[Task], lasting: Set[str]) -> list[Task]:
    """Drops the temporaries that nothing reads. The next task takes over their requirements."""
    kept: list[Task] = []
    read = set(lasting)
    for task in reversed(tasks):
        if task.tensor in read or not is_hidden(task.tensor) or not kept:
            read |= task.value.reads | task.target.reads
            kept.append(task)
        else:
            kept[-1] = kept[-1]._replace(
                statements=task.statements + kept[-1].statements,
                requires=task.requires + kept[-1].requires,
            )
    return kept[::-1]
