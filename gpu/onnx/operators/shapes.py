"""Operators that make tensors, read their shapes or rearrange them."""

from __future__ import annotations

import math
from functools import partial
from itertools import accumulate

import numpy as np

from gpu.compiler.graph import Weight
from gpu.compute import resampling, views
from gpu.compute.elementwise import broadcast
from gpu.compute.shaping import expand_dims, transpose
from gpu.compute.sizes import at_least_zero, elements, quotient, ratio
from gpu.compute.values import FLOAT32, INT64, Apply, Pick, Position, Value, View
from gpu.compute.views import Slice, axes_of, axis_of, reshaped, stretched
from gpu.onnx.call import Call, Listed, Operators
from gpu.onnx.constants import choice_among, dtype_called
from gpu.onnx.refusals import Unsupported
from gpu.pipeline.expressions import ONE, ZERO, Expression, cdiv, integer, maximum
from gpu.pipeline.model import Shape
from gpu.pipeline.types import is_float

JOINED = "joined"
"""Marks coordinates that lie side by side, from which a gather can take each again."""
_ENDLESS = (1 << 31) - 1
"""From here on, the bound of a slice is an exporter's way to leave it out."""
_MAX_PARTS = 4096


def part(x: Value, axis: int, start: Expression, size: Expression) -> Value:
    """A slice that is known to lie inside the axis."""
    picks = tuple(Pick(other, start if other == axis else ZERO) for other in range(x.rank))
    return View(x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :]), x, picks)


def _constant(
    call: Call,
    value: Weight | None = None,
    value_int: int | None = None,
    value_ints: tuple[int, ...] | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
) -> Value:
    if value:
        return call.scope.weight(call.node.name, value)
    [given] = (
        each for each in (value_int, value_ints, value_float, value_floats) if each is not None
    )
    dtype = INT64 if value_float is None and value_floats is None else FLOAT32
    return call.constants.of_array(call.trace, np.array(given, dtype), dtype, call.node.name)


def _of_sizes(call: Call, sizes: Shape) -> Value:
    numbers = [size.constant for size in sizes]
    array = np.array(sizes, object) if None in numbers else np.array(numbers, INT64)
    return call.constants.of_array(call.trace, array, INT64, call.node.name)


def _shape(call: Call, x: Value, start: int = 0, end: int | None = None) -> Value:
    return _of_sizes(call, x.shape[start:end])


def _constant_of_shape(call: Call, shape: Value, value: Weight | None = None) -> Value:
    filler = call.scope.weight(call.node.name, value) if value else call("float32(0)")
    return call("broadcast_to(x, shape)", x=reshaped(filler, ()), shape=call.sizes(shape))


def _eye_like(call: Call, x: Value, dtype: str | None = None, k: int = 0) -> Value:
    kind = dtype_called(dtype) if dtype else x.dtype
    return call(
        "astype(arange(n)[:, None] + k == arange(m), kind)",
        n=x.shape[0],
        m=x.shape[1],
        k=k,
        kind=kind,
    )


def _range(
    call: Call, start: Value, limit: Value, delta: Value, stash_type: str | None = "float32"
) -> Value:
    if not is_float(start.dtype) and (gaps := call.sizes(delta, "step"))[0].names:
        [first], [last], [apart] = call.sizes(start, "length"), call.sizes(limit, "length"), gaps
        many = quotient(last - first, apart) or cdiv(last - first, apart)
        formula, many = "first + arange(n) * step", at_least_zero(many, call.trace.naturals)
        return call.like(call(formula, first=first, n=many, step=apart), start)
    [step] = call.numbers(delta, "step")
    if not is_float(start.dtype):
        [first], [last] = call.sizes(start, "length"), call.sizes(limit, "length")
        return call.like(
            call("arange(first, last, step)", first=first, last=last, step=step), start
        )
    ends = [call.known(each) for each in (start, limit)]
    if any(each is not None and each.dtype == object for each in ends) and float(step).is_integer():
        [first], [last] = call.sizes(start, "length"), call.sizes(limit, "length")
        length = at_least_zero(cdiv(last - first, int(step)), call.trace.naturals)
    else:
        [low], [high] = call.numbers(start, "length"), call.numbers(limit, "length")
        length = integer(max(math.ceil((high - low) / step), 0))
    first_value, gap = (call.wide(reshaped(each, ())) for each in (start, delta))
    steps = call.like(call("arange(n)", n=length), gap)
    return call.like(call("first + steps * gap", first=first_value, steps=steps, gap=gap), start)


def _reshape(call: Call, x: Value, shape: Value, allowzero: int = 0) -> Value:
    sizes = [
        x.shape[axis] if size == ZERO and not allowzero else size
        for axis, size in enumerate(call.sizes(shape))
    ]
    if -ONE in sizes and (rest := ratio(x.shape, [size for size in sizes if size != -ONE])):
        sizes[sizes.index(-ONE)] = rest  # Plainer than a quotient, and so easier to fuse.
    return call("reshape(x, shape)", x=x, shape=sizes)


def _flatten(call: Call, x: Value, axis: int = 1) -> Value:
    at = axis if axis == x.rank else axis_of(axis, x.rank)
    return reshaped(x, (elements(x.shape[:at]), elements(x.shape[at:])))


def _squeeze(call: Call, x: Value, axes: Value | None = None) -> Value:
    if axes is None:
        return call("squeeze(x)", x=x)
    return call("squeeze(x, axes)", x=x, axes=call.numbers(axes))


def _expand(call: Call, x: Value, shape: Value) -> Value:
    wanted = call("broadcast_to(0, shape)", shape=call.sizes(shape))
    return stretched(call.trace, x, broadcast(call.trace, (wanted, x)))


def _tile(call: Call, x: Value, repeats: Value) -> Value:
    for axis, (times, size) in enumerate(zip(call.sizes(repeats, "repeats"), x.shape, strict=True)):
        if times != ONE:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            wide = (*before, times, size, *after)
            copies = call("broadcast_to(x, wide)", x=expand_dims(call.trace, x, (axis,)), wide=wide)
            x = reshaped(copies, (*before, times * size, *after))
    return x


def _concat(call: Call, *parts: Value, axis: int) -> Value:
    first, axis = parts[0], axis_of(axis, parts[0].rank)
    filled = [each for each in parts if each.shape[axis] != ZERO] or [first]
    if len(filled) == 1:
        return filled[0]
    are_ids = all((p.dtype, p.shape) == (INT64, first.shape) and not p.reads for p in parts)
    if are_ids and 0 < axis == first.rank - 1 and first.shape[-1] == ONE and len(parts) <= 8:
        place = Position(INT64, (integer(len(parts)),))
        shape = (*first.shape[:-1], *place.shape)
        return Apply(INT64, shape, choice_among(len(parts)), (place, *parts), operation=JOINED)
    return call("concatenate(parts, axis)", parts=filled, axis=axis)


def _split(
    call: Call, x: Value, split: Value | None = None, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, many = axis_of(axis, x.rank), len(call.node.outputs)
    if split:
        sizes = call.sizes(split, "sizes")
    else:
        each = cdiv(x.shape[axis], many)
        sizes = (*[each] * (many - 1), x.shape[axis] - each * (many - 1))
    if len(sizes) > _MAX_PARTS:
        raise Unsupported(f"more than {_MAX_PARTS} parts")
    *starts, total = accumulate(sizes, initial=ZERO)
    call.trace.require(x.shape[axis], total, total, f"axis {axis} of {x}", x.name)
    for size in sizes:
        call.trace.require(size, ZERO, None, "the size of a part", x.name)
    return [part(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


def _slice(
    call: Call,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = call.sizes(starts, "bounds"), call.sizes(ends, "bounds")
    chosen = axes_of(call.numbers(axes) if axes else range(len(firsts)), x.rank)
    strides = call.numbers(steps, "steps") if steps else [1] * len(firsts)
    slices = [Slice()] * x.rank
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        if step < 0 and (first.constant or 0) < 0:  # Here ONNX stops at 0, and NumPy before it.
            first = maximum(first + size, 0)
        ends_early = (last.constant or 0) * (1 if step > 0 else -1) < _ENDLESS and last != size
        stop = last if ends_early or (step < 0 and last == size) else None
        slices[axis] = Slice(first, stop, integer(step))
    return views.index(call.trace, x, slices)


def _pad(
    call: Call,
    x: Value,
    pads: Value,
    filler: Value | None = None,
    axes: Value | None = None,
    mode: str = "constant",
) -> Value:
    sizes = call.sizes(pads, "pads")
    chosen = axes_of(call.numbers(axes) if axes else range(x.rank), x.rank)
    given = dict(
        zip(chosen, zip(sizes[: len(chosen)], sizes[len(chosen) :], strict=True), strict=True)
    )
    pairs = [given.get(axis, (ZERO, ZERO)) for axis in range(x.rank)]
    natural = partial(at_least_zero, naturals=call.trace.naturals)
    widths = tuple((natural(before), natural(after)) for before, after in pairs)

    def cut(x: Value) -> Value:
        for axis, ((before, after), added) in enumerate(zip(pairs, widths, strict=True)):
            front, back = added[0] - before, added[1] - after  # What a negative pad takes.
            if (front, back) != (ZERO, ZERO):
                call.trace.require(x.shape[axis], front + back, None, f"axis {axis} of {x}", x.name)
                x = part(x, axis, front, x.shape[axis] - front - back)
        return x

    if mode == "constant":  # A cut may reach into the padding at the other end.
        return cut(resampling.pad(call.trace, x, widths, mode, filler))
    return resampling.pad(call.trace, cut(x), widths, mode)


def _trilu(call: Call, x: Value, k: Value | None = None, upper: int = 1) -> Value:
    gaps = call("arange(m) - arange(n)[:, None]", n=x.shape[-2], m=x.shape[-1])
    kept = call("gaps >= k" if upper else "gaps <= k", gaps=gaps, k=k or 0)
    return call("where(kept, x, False)", kept=kept, x=x)


def _depth_to_space(call: Call, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (n, channels, h, w), side = x.shape, blocksize
    c = channels // (side * side)
    split, order = {
        "DCR": ((n, side, side, c, h, w), (0, 3, 4, 1, 5, 2)),
        "CRD": ((n, c, side, side, h, w), (0, 1, 4, 2, 5, 3)),
    }[mode]
    moved = call("reshape(x, split).transpose(order)", x=x, split=split, order=order)
    return reshaped(moved, (n, c, h * side, w * side))


def _transpose(call: Call, x: Value, perm: Listed | None = None) -> Value:
    return transpose(call.trace, x, None if perm is None else call.numbers(perm))


OPERATORS: Operators = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye_like,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda call, x: reshaped(_of_sizes(call, (elements(x.shape),)), ()),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda call, x, axes: expand_dims(call.trace, x, call.numbers(axes)),
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Trilu": _trilu,
    "DepthToSpace": _depth_to_space,
}
