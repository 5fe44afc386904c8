"""Refuses statements that would let one request's rows reach another's in a shared launch.

A value either does not have the batch dim, or each of its elements belongs to one row. Such an
element may depend on its own row, and on values without the dim, but not on which row that is or
on how many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu.compute.sizes import elements, is_unit, quotient, ratio
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Task
from gpu.compute.values import (
    AlongAxes,
    Apply,
    Count,
    Load,
    MatrixProduct,
    Position,
    Reduction,
    Reshape,
    RoundedCount,
    RowStart,
    Value,
    View,
)
from gpu.pipeline.expressions import ONE, ZERO, Expression, names_in, symbol
from gpu.pipeline.model import RepeatStep, Shape, WhileStep


class _Rows(NamedTuple):
    """Where the rows lie: the size of `axis` is `outer * rows * inner`, in that order."""

    axis: int
    outer: Expression
    inner: Expression


class RowCheck:
    def __init__(self, dim: str) -> None:
        self._dim = dim
        self._known: dict[Value, _Rows | None] = {}
        self._tensors: dict[str, _Rows | None] = {}

    def task(self, task: Task) -> None:
        rows = self.value(task.value)
        if isinstance(task.target, Load):
            self._tensors.setdefault(task.tensor, rows)
        if rows != self.value(task.target):
            raise self._refusal("it stores rows in the places of others")

    def loop(self, step: RepeatStep | WhileStep) -> None:
        if self._dim in (step.count if isinstance(step, RepeatStep) else step.limit).names:
            raise self._refusal("the number of rounds depends on it")

    def value(self, value: Value) -> _Rows | None:
        if value not in self._known:
            self._known[value] = self._find(value)
        return self._known[value]

    def _find(self, value: Value) -> _Rows | None:
        match value:
            case Count(exact=number) | RoundedCount(integer=number) if self._dim in number.names:
                raise self._refusal("it uses the number of rows")
            case Position() if self._dim in names_in(value.shape):
                raise self._refusal("it uses the position of a row")
            case Load():
                if value.tensor not in self._tensors:
                    self._tensors[value.tensor] = self._joined(value.shape, [])
                return self._tensors[value.tensor]
            case Apply():
                return self._joined(
                    value.shape, [self._broadcast(o, value) for o in value.operands]
                )
            case View():
                return self._view(value)
            case Reshape():
                return self._reshape(value)
            case RowStart():
                rows = self.value(value.source)
                if rows and rows.axis == value.source.rank - 1:
                    raise self._refusal("it combines the elements of several rows")
                return rows
            case AlongAxes():
                rows = self.value(value.source)
                if rows and rows.axis in value.axes:
                    raise self._refusal("it combines the elements of several rows")
                gone = value.axes if isinstance(value, Reduction) else ()
                return rows and rows._replace(axis=rows.axis - sum(a < rows.axis for a in gone))
            case MatrixProduct():
                return self._product(value)
        return self._joined(value.shape, [])

    def _joined(self, shape: Shape, operands: Sequence[_Rows | None]) -> _Rows | None:
        """The rows of a result of `shape`, given those of what it is made from."""
        axes = [axis for axis, size in enumerate(shape) if self._dim in size.names]
        found = set(filter(None, operands))
        if len(axes) > 1 or len(found) > 1 or any([rows.axis] != axes for rows in found):
            raise self._refusal("it pairs each row with others")
        if found or not axes:
            return found.pop() if found else None
        return _Rows(axes[0], ONE, self._per_row(shape[axes[0]]))  # They are all alike.

    def _broadcast(self, value: Value, result: Value, summed: int = 0) -> _Rows | None:
        """The rows of an operand, by the axes of its result. Its axis `summed` is not there."""
        rows = self.value(value)
        if rows and rows.axis - value.rank == summed:
            raise self._refusal("it combines the elements of several rows")
        for axis in range(-value.rank, 0):
            if axis != summed:
                self._check_fits(value.shape[axis], result.shape[axis])
        return rows and rows._replace(axis=rows.axis + result.rank - value.rank)

    def _check_fits(self, size: Expression, wanted: Expression) -> None:
        """An axis that is laid along the rows, or along which they are laid, must be theirs."""
        fits = size == wanted or (is_unit(size) and self._dim not in size.names)
        if not fits and self._dim in size.names | wanted.names:
            raise self._refusal(f"it matches an axis of {size} with one of {wanted}")

    def _product(self, value: MatrixProduct) -> _Rows | None:
        sides = self._broadcast(value.left, value, -1), self._broadcast(value.right, value, -2)
        return self._joined(value.shape, sides)

    def _view(self, view: View) -> _Rows | None:
        source = self.value(view.source)
        found: list[_Rows | None] = []
        for axis, (pick, size) in enumerate(zip(view.picks, view.source.shape, strict=True)):
            own = source if source and source.axis == axis else None
            if own and pick.ids and self._is_every_row(pick.ids) and own.outer == own.inner == ONE:
                place = pick.ids.shape.index(size) - pick.ids.rank
                self._check_fits(size, view.shape[place])
                found.append(own._replace(axis=view.rank + place))
            elif own and (pick.axis is None or (pick.start, pick.step) != (ZERO, ONE)):
                raise self._refusal("it picks rows, or moves them")
            elif pick.ids:
                found.append(self._broadcast(pick.ids, view))
            elif self._dim in pick.start.names | pick.step.names:
                raise self._refusal("it uses the number of rows")
            elif pick.axis is not None:
                self._check_fits(size, view.shape[pick.axis])
                found.append(own and own._replace(axis=pick.axis))
        return self._joined(view.shape, found)

    def _is_every_row(self, ids: Value) -> bool:
        """Whether they are `arange(rows)`, as in `x[arange(b), labels]`."""
        rows = (symbol(self._dim),)
        if tuple(size for size in ids.shape if size != ONE) != rows:
            return False
        while not isinstance(ids, Position):
            checks = isinstance(ids, Apply) and ids.operation == "checked_id"
            turns = isinstance(ids, View) and all(p[1:] == (ZERO, ONE, None) for p in ids.picks)
            if not (checks or turns or isinstance(ids, Reshape)) or elements(ids.shape) != rows[0]:
                return False
            ids = ids.children()[0]
        return ids.shape == rows

    def _reshape(self, value: Reshape) -> _Rows | None:
        old, rows = value.source.shape, self.value(value.source)
        new = self._joined(value.shape, [])
        if rows is None and new is None:
            return None
        if rows and new:
            # What lies before and after a row in memory stays there.
            before = ratio([*old[: rows.axis], rows.outer], value.shape[: new.axis])
            after = ratio([rows.inner, *old[rows.axis + 1 :]], value.shape[new.axis + 1 :])
            if before and after:
                return _Rows(new.axis, before, after)
            if ONE in (before, after):  # The other side is spelt differently, but must be equal.
                return new if before == ONE else _Rows(new.axis, new.inner, ONE)
        raise self._refusal("the new shape cuts across the rows")

    def _per_row(self, size: Expression) -> Expression:
        each = quotient(size, symbol(self._dim))
        if each is None or self._dim in each.names:
            raise self._refusal(f"an axis of {size} is not the same part of every row")
        return each

    def _refusal(self, reason: str) -> LoweringError:
        return LoweringError(f"requests cannot share a launch along '{self._dim}': {reason}")
