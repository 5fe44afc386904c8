"""Turns into reductions the products whose tiles would be mostly empty."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gpu.compute.collectives import accumulator
from gpu.compute.elementwise import converted
from gpu.compute.forms import NARROW, suits_few_rows
from gpu.compute.geometry import ONE_BLOCK
from gpu.compute.operations import OPERATIONS, template_for
from gpu.compute.sizes import elements
from gpu.compute.trace import Catalogue, Task
from gpu.compute.values import Apply, MatrixProduct, Reduction
from gpu.compute.views import mirrored, reshaped
from gpu.pipeline.expressions import ONE


def reduce_narrow_products(tasks: Iterable[Task], catalogue: Catalogue) -> Iterator[Task]:
    for task in tasks:
        if isinstance(task.value, MatrixProduct) and _is_narrow(task.value):
            sums = _as_reduction(task.value)
            wide = catalogue.temporary(sums.dtype, sums.shape)
            yield task._replace(tensor=wide.tensor, target=wide, value=sums)
            yield task._replace(value=converted(wide, task.value.dtype), requires=())
        else:
            yield task


def _is_narrow(product: MatrixProduct) -> bool:
    height, width = product.shape[-2:]
    depth = product.left.shape[-1]
    work = (elements(product.shape) * depth).constant
    if work is not None and work <= ONE_BLOCK:  # As a reduction it can share a block with others.
        return True
    for few, many in (height, width), (width, height):
        if few.constant is not None and few.constant <= NARROW:
            # One row by any number of columns is read once as it is, and long sums are split.
            single = few == ONE and many.constant is None
            return single or not suits_few_rows(product.dtype, depth, many)
    return False


def _as_reduction(product: MatrixProduct) -> Reduction:
    dtype = accumulator(product.dtype)
    left, right = (converted(side, dtype) for side in (product.left, mirrored(product.right)))
    left = reshaped(left, (*left.shape[:-1], ONE, left.shape[-1]))
    right = reshaped(right, (*right.shape[:-2], ONE, *right.shape[-2:]))
    template = template_for(OPERATIONS["multiply"], dtype, dtype)
    assert template
    terms = Apply(dtype, (*product.shape, left.shape[-1]), template, (left, right))
    return Reduction(dtype, product.shape, terms, (product.rank,), "Sum")
