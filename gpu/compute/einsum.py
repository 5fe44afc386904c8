"""`einsum`, as transposes, sums and one product for each further operand, from left to right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple

from gpu.compute.collectives import COLLECTIVES, matmul
from gpu.compute.elementwise import apply, fit_size, same_size
from gpu.compute.sizes import elements, is_unit
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import Pick, Value, View, permuted
from gpu.compute.views import reshaped
from gpu.pipeline.expressions import ONE

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_SUBSCRIPTS = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


class _Labelled(NamedTuple):
    value: Value
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Value:
        order = [self.labels.index(label) for label in labels]
        return self.value if labels == self.labels else permuted(self.value, order)


def einsum(trace: Trace, subscripts: str, /, *operands: Value) -> Value:
    found = _SUBSCRIPTS.fullmatch(subscripts.replace(" ", "")) if len(subscripts) < 256 else None
    if not found or len(terms := found[1].split(",")) != len(operands):
        raise LoweringError("einsum takes subscripts such as 'ij,jk->ik', and an operand for each")
    labels = [_labels(term, operand.rank) for term, operand in zip(terms, operands, strict=True)]
    counts = Counter(label for each in labels for label in each)
    unnamed = sorted((label for label in counts if not label.isalpha()), key=int)
    if found[2] is None:
        output = unnamed + sorted(n for n, count in counts.items() if count == 1 and n.isalpha())
    else:
        output = _labels(found[2], len(found[2].replace("...", "")) + len(unnamed))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise LoweringError("each subscript of the result must be an operand's, and come once")
    result = _diagonal(trace, operands[0], labels[0])
    for place in range(1, len(operands)):
        later = set(output).union(*labels[place + 1 :])
        result = _contracted(trace, result, _diagonal(trace, operands[place], labels[place]), later)
    value = _summed(trace, result, set(output)).arranged(output)
    return reshaped(value, value.shape or (ONE,))


def _labels(term: str, rank: int) -> list[str]:
    """The axes that `...` stands for are numbered from the last, so that they broadcast."""
    before, dots, after = term.partition("...")
    spare = rank - len(before + after)
    if spare < 0 or (spare and not dots):
        raise LoweringError(f"the subscripts '{term}' do not fit {rank} axes")
    return [*before, *map(str, range(-spare, 0)), *after]


def _diagonal(trace: Trace, x: Value, labels: list[str]) -> _Labelled:
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return _Labelled(x, labels)
    shape = tuple(x.shape[labels.index(label)] for label in distinct)
    picks = tuple(Pick(distinct.index(label)) for label in labels)
    for axis, label in enumerate(labels):
        same_size(trace, shape[distinct.index(label)], x, axis)
    return _Labelled(View(x.dtype, shape, x, picks), distinct)


def _summed(trace: Trace, x: _Labelled, kept: Set[str]) -> _Labelled:
    axes = tuple(axis for axis, label in enumerate(x.labels) if label not in kept)
    if not axes:
        return x
    total = COLLECTIVES["sum"](trace, x.value, axes, dtype=x.value.dtype)
    shape = tuple(size for axis, size in enumerate(x.value.shape) if axis not in axes)
    return _Labelled(reshaped(total, shape), [label for label in x.labels if label in kept])


def _contracted(trace: Trace, a: _Labelled, b: _Labelled, later: Set[str]) -> _Labelled:
    a, b = _summed(trace, a, {*later, *b.labels}), _summed(trace, b, {*later, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in later]
    summed = [label for label in a.labels if label not in later]
    rows, columns = ([n for n in x.labels if n not in y.labels] for x, y in ((a, b), (b, a)))
    left, right = a.arranged(batch + rows + summed), b.arranged(batch + summed + columns)
    first = len(batch)
    tall, wide = left.shape[first : first + len(rows)], right.shape[first + len(summed) :]
    deep = left.shape[first + len(rows) :], right.shape[first : first + len(summed)]
    if not summed or any(is_unit(x) != is_unit(y) for x, y in zip(*deep, strict=True)):
        # With nothing to sum, or a summed axis that stretches, the product is elementwise.
        left = reshaped(left, (*left.shape[:first], *tall, *deep[0], *[ONE] * len(wide)))
        right = reshaped(right, (*right.shape[:first], *[ONE] * len(tall), *deep[1], *wide))
        terms = _Labelled(apply(trace, "multiply", left, right), batch + rows + summed + columns)
        return _summed(trace, terms, later)
    for axis, size in enumerate(deep[0], first):
        fit_size(trace, size, right, axis)
    left = reshaped(left, (*left.shape[:first], elements(tall), elements(deep[0])))
    right = reshaped(right, (*right.shape[:first], elements(deep[1]), elements(wide)))
    result = matmul(trace, left, right)
    return _Labelled(reshaped(result, (*result.shape[:-2], *tall, *wide)), batch + rows + columns)
