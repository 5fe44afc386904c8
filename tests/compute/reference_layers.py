"""The functions that are PyTorch's, in plain NumPy loops."""

import math
from collections import namedtuple
from functools import partial

import numpy as np

Top = namedtuple("Top", "values indices")


def each(value, sides):
    return np.broadcast_to(value, sides)


def conv(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1):
    sides, kernel = w.ndim - 2, np.array(w.shape[2:])
    stride, span = each(stride, sides), (kernel - 1) * each(dilation, sides)
    pads = (
        zip(span // 2, span - span // 2, strict=True)
        if padding == "same"
        else [(p, p) for p in each(padding, sides)]
    )
    wide = np.pad(x.astype(float), [(0, 0), (0, 0), *pads])
    sizes = (np.array(wide.shape[2:]) - span - 1) // stride + 1
    total = np.zeros((len(x), groups, len(w) // groups, *sizes))
    for tap in np.ndindex(*kernel):
        seen = wide[:, :, *map(_taps, tap * each(dilation, sides), sizes, stride)]
        weights = w[:, :, *tap].astype(float).reshape(groups, -1, w.shape[1])
        total += np.einsum(
            "ngc...,goc->ngo...",
            seen.reshape(len(x), groups, w.shape[1], *sizes),
            weights,
            optimize=True,
        )
    return _with_bias(total.reshape(len(x), len(w), *sizes).astype(x.dtype), bias)


def _taps(start, count, step):
    return slice(start, start + (count - 1) * step + 1, step)


def _with_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def conv_transpose(x, w, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    sides, kernel, sizes = w.ndim - 2, np.array(w.shape[2:]), np.array(x.shape[2:])
    full = (sizes - 1) * stride + (kernel - 1) * dilation + 1 + output_padding
    total = np.zeros((len(x), groups, w.shape[1], *full))
    for tap in np.ndindex(*kernel):
        parts = (
            x.astype(float).reshape(len(x), groups, -1, *sizes),
            w[:, :, *tap].reshape(groups, -1, w.shape[1]),
        )
        places = map(_taps, tap * each(dilation, sides), sizes, each(stride, sides))
        total[:, :, :, *places] += np.einsum("ngc...,gco->ngo...", *parts)
    kept = (slice(p, size - p) for p, size in zip(each(padding, sides), full, strict=True))
    return _with_bias(total.reshape(len(x), -1, *full)[:, :, *kept].astype(x.dtype), bias)


def _pooled(x, sides, combine, kernel, stride, padding, dilation, ceil_mode):
    """One axis after another. `combine` also gets how much of a window is within the padding."""
    settings = (each(value, sides) for value in (kernel, stride or kernel, padding, dilation))
    for axis, size, step, pad, gap in zip(range(-sides, 0), *settings, strict=True):
        length, parts = x.shape[axis], []
        last = (length + 2 * pad - (size - 1) * gap - 1) / step
        for place in range((math.ceil(last) if ceil_mode else math.floor(last)) + 1):
            taps = place * step - pad + gap * np.arange(size)
            if taps[0] < length:
                seen = np.take(x, taps[(taps >= 0) & (taps < length)], axis)
                parts.append(combine(seen, axis, (taps < length + pad).sum()))
        x = np.stack(parts, axis)
    return x


def max_pool(sides, x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    return _pooled(
        x, sides, lambda a, axis, _: a.max(axis), kernel, stride, padding, dilation, ceil_mode
    )


def avg_pool(sides, x, kernel, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    def mean(seen, axis, padded):
        return seen.sum(axis) / (padded if count_include_pad else seen.shape[axis])

    return _pooled(x.astype(float), sides, mean, kernel, stride, padding, 1, ceil_mode).astype(
        x.dtype
    )


def adaptive_avg_pool(sides, x, output_size):
    y = x.astype(float)
    for axis, parts in zip(range(-sides, 0), each(output_size, sides), strict=True):
        n = x.shape[axis]
        bins = (range(i * n // parts, -(-(i + 1) * n // parts)) for i in range(parts))
        y = np.stack([np.take(y, taps, axis).mean(axis) for taps in bins], axis)
    return y.astype(x.dtype)


def interpolate(x, size=None, scale_factor=None, mode="nearest", align_corners=False):
    y = x.astype(float)
    for axis, wanted in enumerate(each(size or scale_factor, x.ndim - 2), 2):
        old = x.shape[axis]
        new, scale = (wanted, wanted / old) if size else (int(old * wanted), wanted)
        matrix = np.zeros((new, old))
        for i in range(new):
            at = i * (old - 1) / max(new - 1, 1) if align_corners else (i + 0.5) / scale - 0.5
            if "nearest" in mode:
                matrix[i, min(int((i + 0.5 * (mode != "nearest")) / scale + 1e-9), old - 1)] = 1
                continue
            for tap in range(math.floor(at) - 1, math.floor(at) + 3):
                d = abs(at - tap)
                cubic = np.polyval([1.25, -2.25, 0, 1] if d <= 1 else [-0.75, 3.75, -6, 3], d)
                matrix[i, np.clip(tap, 0, old - 1)] += cubic if mode == "bicubic" else max(1 - d, 0)
        y = np.moveaxis(np.tensordot(matrix, y, (1, axis)), 0, axis)
    return y.astype(x.dtype)


def argsort(x, axis=-1, descending=False):
    x = x.astype(float) if x.dtype.kind == "V" else x
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


def topk(x, k, dim=-1, largest=True):
    indices = np.take(argsort(x, dim, largest), range(k), dim)
    return Top(np.take_along_axis(x, indices, dim), indices)


def searchsorted(a, v, side="left"):
    if a.ndim == 1:
        return np.searchsorted(a, v, side)
    found = [searchsorted(row, wanted, side) for row, wanted in zip(a, v, strict=True)]
    return np.array(found, np.int64).reshape(v.shape)


def scatter(x, dim, index, src, reduce=None):
    y, src = x.copy(), np.broadcast_to(src, index.shape).astype(x.dtype)
    places = [*np.indices(index.shape)]
    places[dim] = index
    if reduce is None:
        y[*places] = src
    else:
        ufuncs = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}
        ufuncs[reduce].at(y, tuple(places), src)
    return y


def by_index(reduce, x, dim, index, source):
    spread = np.expand_dims(index, tuple(a for a in range(x.ndim) if a != dim % x.ndim))
    return scatter(x, dim, np.broadcast_to(spread, source.shape), source, reduce)


LAYERS = {
    **{f.__name__: f for f in (interpolate, argsort, sort, topk, searchsorted, scatter)},
    **{f"{f.__name__}{n}d": f for f in (conv, conv_transpose) for n in (1, 2, 3)},
    **{
        f"{f.__name__}{n}d": partial(f, n)
        for f in (max_pool, avg_pool, adaptive_avg_pool)
        for n in (1, 2, 3)
    },
    "scatter_reduce": scatter,
    "scatter_add": partial(scatter, reduce="sum"),
    "index_copy": partial(by_index, None),
    "index_add": partial(by_index, "sum"),
}
