"""Convolution and pooling, as PyTorch defines them: products and reductions over sliding windows.

Results are stored with their channels last, and read through a transposed view. A window is then
whole runs of neighbouring elements, and the next layer finds its input laid out the same way.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from gpu.compute.collectives import accumulator, as_factor, reduced
from gpu.compute.elementwise import WHERE, apply, cast, converted, loop_types, same_size
from gpu.compute.forms import NARROW
from gpu.compute.shaping import SHAPING, Axes, along, positions
from gpu.compute.sizes import elements
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace, stored_order
from gpu.compute.values import (
    BOOL,
    INT64,
    Apply,
    MatrixProduct,
    Pick,
    Position,
    Value,
    View,
    count,
    gathered,
    number,
    permuted,
)
from gpu.compute.views import reshaped
from gpu.pipeline.expressions import ONE, ZERO, Expression, cdiv, integer, maximum, minimum
from gpu.pipeline.model import Shape
from gpu.pipeline.types import INTEGER_RANGES, is_float

Pads: TypeAlias = tuple[tuple[Expression, Expression], ...]
"""For each axis, how much is added before it and after it."""


def windows(
    trace: Trace,
    x: Value,
    axes: Axes,
    kernel: Shape,
    stride: Axes,
    pads: Pads,
    dilation: Axes,
    fill: Value,
    spread: Axes | None = None,
) -> Value:
    """`x` with a window at each place along `axes`. The window's own axes come last.

    `spread` first moves the elements that far apart, with `fill` between them.
    """
    spread = spread or (1,) * len(axes)
    if min(*stride, *dilation, *spread) < 1:
        raise LoweringError("a stride or a dilation must be at least 1")
    shape, sides = (
        [*x.shape, *kernel],
        list(zip(axes, kernel, stride, pads, dilation, spread, strict=True)),
    )
    for axis, size, step, (before, after), gap, apart in sides:
        what, length = f"axis {axis} of {x}", (x.shape[axis] - 1) * apart + 1
        trace.require(minimum(x.shape[axis], size), ONE, None, f"{what}, and its window,", x.name)
        span = (size - 1) * gap + 1
        trace.require(length + before + after, span, None, f"{what}, with its padding,", x.name)
        shape[axis] = (length + before + after - span) // step + 1
    picks, tests = [Pick(axis) for axis in range(x.rank)], []
    for own, (axis, _, step, (before, after), gap, apart) in enumerate(sides, x.rank):
        starts, offsets = (positions(shape[a], a, len(shape)) for a in (axis, own))
        extent = tuple(size if a in (axis, own) else ONE for a, size in enumerate(shape))
        template = f"{{0}} * {step} + {{1}} * {gap} - {{2}}"
        ids: Value = Apply(INT64, extent, template, (starts, offsets, count(before)))
        if (before, after, apart) != (ZERO, ZERO, 1):
            operands = ids, count((x.shape[axis] - 1) * apart)
            test = "uint64({0}) <= {1}" + (f" && {{0}} % {apart} == 0" if apart > 1 else "")
            tests.append(Apply(BOOL, extent, test, operands))
            ids = Apply(INT64, extent, f"uint64({{0}}) <= {{1}} ? {{0}} / {apart} : 0", operands)
        picks[axis] = Pick(ids=ids)
    view = View(x.dtype, tuple(shape), x, tuple(picks))
    if not tests:
        return view
    inside = reduce(lambda a, b: Apply(BOOL, view.shape, "{0} && {1}", (a, b)), tests)
    return Apply(x.dtype, view.shape, WHERE, (inside, view, cast(trace, fill, x.dtype)))


def _channels_last(trace: Trace, x: Value) -> Value:
    """`x` with axis 1 moved to the end, from memory that is laid out so."""
    order = (0, *range(2, x.rank), 1)
    moved = permuted(x, order)
    if x.is_view and (stored_order(x) == order or ONE in (x.shape[1], elements(x.shape[2:]))):
        return moved
    return trace.spill(moved)


def _channels_first(trace: Trace, x: Value) -> Value:
    trace.reordered |= x.reads
    return permuted(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def convolve(
    trace: Trace,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Axes,
    pads: Pads,
    dilation: Axes,
    groups: int,
    spread: Axes | None = None,
) -> Value:
    """Of `x` [N, C, ...] by `weight` [O, C / groups, ...]."""
    if x.rank != weight.rank or x.rank != len(stride) + 2:
        raise LoweringError(f"expected {len(stride) + 2} axes in both {x} and {weight}")
    dtype = loop_types("convolution", np.matmul, (x, weight))[-1]
    made, taken, kernel = _group_size(trace, weight, groups), weight.shape[1], weight.shape[2:]
    same_size(trace, taken * groups, x, 1)
    x, weight = (_channels_last(trace, as_factor(trace, each, dtype)) for each in (x, weight))
    sides, split = len(kernel), integer(groups)
    x = reshaped(x, (*x.shape[:-1], split, taken))
    slides = (elements(kernel), {*stride, *(spread or ())}, set(pads)) != (ONE, {1}, {(ZERO, ZERO)})
    if slides:
        x = windows(trace, x, _spatial(1, sides), kernel, stride, pads, dilation, number(0), spread)
        x = permuted(x, (*range(sides + 2), *range(sides + 3, x.rank), sides + 2))
    places, depth = x.shape[: sides + 1], elements(kernel) * taken
    rows = reshaped(x, (elements(places), split, ONE, depth))
    weight = reshaped(weight, (split, made, depth))
    if groups > 1 and (made.constant or NARROW + 1) <= NARROW:  # Depthwise: nothing to share.
        wide = tuple(converted(each, accumulator(x.dtype)) for each in (rows, weight))
        terms = Apply(wide[0].dtype, (rows.shape[0], *weight.shape), "{0} * {1}", wide)
        result = reduced(trace, "Sum", terms, (-1,), False)
    else:
        left = permuted(reshaped(rows, (rows.shape[0], split, depth)), (1, 0, 2))
        shape = split, rows.shape[0], made
        product = MatrixProduct(x.dtype, shape, left, permuted(weight, (0, 2, 1)), slides)
        result = trace.spill(product)
        trace.products |= result.reads
        result = result if groups == 1 else permuted(result, (1, 0, 2))
    result = _channels_first(trace, cast(trace, reshaped(result, (*places, made * groups)), dtype))
    if bias is None:
        return result
    if bias.rank != 1:
        raise LoweringError(f"a bias has one axis, but {bias} has {bias.rank}")
    return apply(trace, "add", result, along(bias, 1, result.rank))


def _group_size(trace: Trace, weight: Value, groups: int) -> Expression:
    if groups < 1:
        raise LoweringError("there must be at least one group")
    what = f"axis 0 of {weight}, modulo the groups,"
    trace.require(weight.shape[0] % groups, ZERO, ZERO, what, weight.name)
    return weight.shape[0] // groups


def convolve_transposed(
    trace: Trace,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Axes,
    pads: Pads,
    dilation: Axes,
    groups: int,
) -> Value:
    """Of `x` [N, C, ...] by `weight` [C, O / groups, ...]. `pads` cut the result short."""
    if weight.rank != len(stride) + 2:
        raise LoweringError(f"expected {len(stride) + 2} axes in {weight}")
    taken, made, kernel = _group_size(trace, weight, groups), weight.shape[1], weight.shape[2:]
    grouped = reshaped(weight, (integer(groups), taken, made, *kernel))
    swapped = reshaped(
        permuted(grouped, (0, 2, 1, *range(3, grouped.rank))), (made * groups, taken, *kernel)
    )
    flipped = SHAPING["flip"](trace, swapped, _spatial(2, len(kernel)))
    full = ((size - 1) * gap for size, gap in zip(kernel, dilation, strict=True))
    pads = tuple(
        (each - before, each - after) for each, (before, after) in zip(full, pads, strict=True)
    )
    return convolve(trace, x, flipped, bias, (1,) * len(kernel), pads, dilation, groups, stride)


def pool(
    trace: Trace,
    kind: str,
    x: Value,
    kernel: Axes,
    stride: Axes,
    pads: Pads,
    dilation: Axes,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Value:
    """The `max`, `sum` or `mean` of each window over the last axes of `x`."""
    sides = len(kernel)
    if x.rank < sides or min(*kernel, *stride) < 1:
        raise LoweringError(f"expected at least {sides} axes, and a window and a stride from 1 up")
    sizes, reach = x.shape[-sides:], pads
    if ceil_mode:
        reach = tuple(map(_reaching_the_end, sizes, kernel, stride, pads, dilation))
    window = tuple(map(integer, kernel))

    def total(fold: str, of: Value, first: int, pads: Pads, fill: Value) -> Value:
        every = windows(trace, of, _spatial(first, sides), window, stride, pads, dilation, fill)
        return reduced(trace, fold, every, _spatial(of.rank, sides), False)

    reordered = x.rank == sides + 2 and not x.reads.isdisjoint(trace.reordered)
    source = _channels_last(trace, x) if reordered else trace.settle(x)
    first = 1 if reordered else x.rank - sides
    if kind == "max":
        lowest = -np.inf if is_float(x.dtype) else INTEGER_RANGES[x.dtype][0]
        result = total("Max", source, first, reach, number(lowest))
    else:
        result = total("Sum", cast(trace, source, accumulator(x.dtype)), first, reach, number(0))
    result = _channels_first(trace, result) if reordered else result
    if kind == "mean":
        counted = pads if count_include_pad else ((ZERO, ZERO),) * sides
        each = zip(
            result.shape[-sides:], sizes, kernel, stride, pads, counted, dilation, strict=True
        )
        counts = [along(_counts(*side), axis, sides) for axis, side in enumerate(each)]
        divisor = cast(trace, reduce(partial(apply, trace, "multiply"), counts), result.dtype)
        result = apply(trace, "divide", result, divisor)
    return cast(trace, result, x.dtype)


def _reaching_the_end(
    size: Expression, kernel: int, step: int, pad: tuple[Expression, Expression], gap: int
) -> tuple[Expression, Expression]:
    """Enough padding for a last window that hangs over, unless it would start in the padding."""
    span = (kernel - 1) * gap + 1
    last = minimum(cdiv(size + pad[0] + pad[1] - span, step), (size + pad[0] - 1) // step)
    return pad[0], last * step + span - size - pad[0]


def _counts(
    places: Expression,
    size: Expression,
    kernel: int,
    step: int,
    pad: tuple[Expression, Expression],
    counted: tuple[Expression, Expression],
    gap: int,
) -> Value:
    """How many elements of each window lie on the axis, or on the padding that is `counted`."""
    operands = (
        Position(INT64, (places,)),
        count(counted[0] - pad[0]),
        count(size + counted[0] + counted[1]),
    )
    return Apply(
        INT64, (places,), f"count_inside({{0}} * {step} + {{1}}, {kernel}, {gap}, {{2}})", operands
    )


def adaptive_mean(trace: Trace, x: Value, sizes: Shape) -> Value:
    """Means over the last axes, in as many nearly equal parts as `sizes` says."""
    if x.rank < len(sizes) or not is_float(x.dtype):
        raise LoweringError(f"expected floats with at least {len(sizes)} axes, not {x}")
    result = cast(trace, x, accumulator(x.dtype))
    if elements(sizes) == ONE:
        total = reduced(trace, "Sum", result, _spatial(x.rank - len(sizes), len(sizes)), True)
        return cast(
            trace, apply(trace, "divide", total, count(elements(x.shape[-len(sizes) :]))), x.dtype
        )
    for axis, parts in enumerate(sizes, x.rank - len(sizes)):
        size = x.shape[axis]
        trace.require(
            minimum(size, parts), ONE, None, f"axis {axis} of {x}, and its parts,", x.name
        )
        shape = (
            *result.shape[:axis],
            parts,
            *result.shape[axis + 1 :],
            cdiv(size, maximum(parts, 1)) + 1,
        )
        numbers = positions(parts, axis, len(shape)), count(size), count(parts)
        start = Apply(INT64, numbers[0].shape, "{0} * {1} / {2}", numbers)
        end = Apply(INT64, start.shape, "(({0} + 1) * {1} + {2} - 1) / {2}", numbers)
        at = apply(trace, "add", start, Position(INT64, shape[-1:]))
        ids = apply(trace, "minimum", at, count(size - 1))
        operands = apply(trace, "less", at, end), gathered(result, axis, ids, shape)
        every = Apply(result.dtype, shape, "{0} ? {1} : 0", operands)
        length = cast(
            trace, reshaped(apply(trace, "subtract", end, start), start.shape[:-1]), result.dtype
        )
        result = apply(trace, "divide", reduced(trace, "Sum", every, (-1,), False), length)
    return cast(trace, result, x.dtype)


def _spatial(first: int, sides: int) -> Axes:
    return tuple(range(first, first + sides))
