"""Each function of the language, on a device, against NumPy."""

import itertools

import numpy as np
import pytest

from gpu.compute.operations import OPERATIONS
from gpu.pipeline.types import DTYPES
from tests.compute.checking import check, pipeline, replay
from tests.compute.reference import evaluate

ROUNDED_EXACTLY = """
    add subtract multiply divide floor_divide remainder fmod negative positive abs sign square
    reciprocal minimum maximum fmin fmax sqrt rint round floor ceil trunc copysign isnan isinf
    isfinite signbit less less_equal greater greater_equal equal not_equal bitwise_and bitwise_or
    bitwise_xor invert left_shift right_shift
""".split()  # noqa: SIM905


def calls(names, dtype):
    """A call of each function that NumPy has for that type."""
    ones = np.ones(1, DTYPES[dtype])
    for name in names:
        call = f"{name}({', '.join('ab'[: OPERATIONS[name].ufunc.nin])})"
        try:
            evaluate([f"r = {call}"], {"a": ones, "b": ones})
        except TypeError:
            continue
        if "float" in dtype or name != "reciprocal":
            yield call


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float32", "float64"])
def test_arithmetic_gives_numpys_bits(server, dtype):
    inputs = {"a": f"{dtype}[n]", "b": f"{dtype}[n]"}
    check(server, inputs, list(calls(ROUNDED_EXACTLY, dtype)), [{"n": 2001}], wild=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_math_library(server, dtype):
    names = [name for name in OPERATIONS if name not in ROUNDED_EXACTLY]
    lines = [*calls(names, dtype), "a ** 2", "a ** 3", "a ** -1", "abs(a) ** 0.5", "2 ** a"]
    inputs = {"a": f"{dtype}[n]", "b": f"{dtype}[n]"}
    check(server, inputs, lines, [{"n": 500}], exact=False, wild=True)


def test_every_cast(server):
    pairs = itertools.product(DTYPES, repeat=2)
    lines = [f"{target}(x_{source})" for source, target in pairs]
    check(server, {f"x_{name}": f"{name}[n]" for name in DTYPES}, lines, [{"n": 300}], wild=True)


def test_numbers_dims_and_scalars_promote_as_in_numpy(server):
    inputs = {"i": "int8[n]", "u": "uint64[n]", "l": "int64[n]", "h": "float16[n]", "b": "bool[n]"}
    inputs |= {"g": "bfloat16[n]", "s": "float32", "k": "int16", "t": "float16", "flag": "bool"}
    lines = [
        *("i + 1", "i * 2.5", "i / 3", "i // -2", "i % -3", "i + n", "h * 0.1", "h / n", "b + 1"),
        *("h * (1 / n)", "h * n ** -1", "h * 2 ** -3", "h * s", "i + k", "h * t", "b ^ flag"),
        *("i < 1000", "u > -1", "u < l", "l == u", "i >= n", "u + 2 ** 63", "l + u", "b + b"),
        *("g * g + g", "b * b", "~b", "i ** 3", "l ** uint8(i)", "h * sqrt(4.0)", "1 + 2"),
        *("where(b, i, 7)", "where(i, h, 0.5)", "where(b, 1, 2.5)", "logical_and(i, h)"),
        *("logical_or(b, 0)", "logical_xor(h, u)", "logical_not(h)", "i.astype(float32)"),
        *("clip(i, -3, 300)", "clip(h, None, 1)", "clip(l, i, 4)", "np.maximum(h, np.pi)"),
        *("h * i.shape[0] + len(i) - i.size", "i * (-1) ** n", "l * 2 ** -n"),
    ]
    check(server, inputs, lines, [{"n": 101}, {"n": 1}], wild=True)


def test_bfloat16_promotes_as_float16_does(server):
    bfloat16 = DTYPES["bfloat16"]
    document = pipeline(
        {"g": "bfloat16[2]", "h": "float16[2]"},
        {"weak": "bfloat16[2]", "mixed": "float32[2]"},
        *("a = g * 0.1", "b = g + h", {"copy": "a", "to": "weak"}, {"copy": "b", "to": "mixed"}),
    )
    g, h = np.array([3, 2**20], bfloat16), np.array([0.001, 1], np.float16)
    outputs = replay(server, server.submit(document), {"g": g, "h": h})
    assert outputs["weak"].tolist() == (g * bfloat16.type(0.1)).tolist()
    assert outputs["mixed"].tolist() == (np.float32(g) + np.float32(h)).tolist()


def test_slices_are_cut_short_as_in_numpy(server):
    bounds = ["", "0", "1", "3", "-1", "-4"]
    slices = [f"{a}:{b}:{step}" for a in bounds for b in bounds for step in ("", "2", "-1", "-3")]
    slices += ["1:n - 1", "n // 2:", ":k", "k:", "k:-k", "-k:", "k::-2", "::n + 1", "1:][:-1"]
    requests = [{"n": n, "k": k} for n, k in [(0, 1), (1, 0), (2, -5), (3, 9), (4, -1), (9, 2)]]
    check(server, {"x": "int16[n]", "k": "int32"}, [f"x[{s}]" for s in slices], requests)


def test_views_and_gathers(server):
    inputs = {"x": "int32[a, b, 6]", "ids": "int8[2, 3]", "u": "uint64[3]", "k": "int32"}
    lines = [
        *("x.T", "x.mT", "transpose(x, (1, 2, 0))", "x.transpose(0, 2, 1).reshape(a, -1)"),
        *("x.reshape(a * b, 2, 3)[:, 1]", "ravel(x[:, ::-1])", "swapaxes(x, 0, 1).flatten()"),
        *("x[k]", "x[:, -1, k]", "x[..., None, k + 1:k + 3]", "x - x[:, :1]", "x + x[-1:]"),
        *("x[ids]", "x[:, :, ids]", "x[ids, :, u]", "x[:, ids, u]", "x[0, :, ids]", "x[ids[0, 1]]"),
        *("x[arange(a), 0, arange(a) % 6]", "flip(x, (0, 2))", "squeeze(expand_dims(x, 1), 1)"),
        *("roll(x, k - 8, 1)", "roll(x, b)", "take(x, ids, 2)", "tril(x)", "triu(x > 0, k).copy()"),
        *("broadcast_to(u, (a, 3))", "outer(u, ids)", "arange(a, -3, -2)", "full((a, 2), k)"),
        *("zeros(b) + ones((a, 1), float32)", "zeros_like(x) + ones_like(u[0]) * full_like(x, 2)"),
        *("concatenate([x[0], x[1, :1], 0.5 * x[:, 0]])", "stack([u, u + 1], axis=-1)"),
    ]
    fixed = {"ids": [[0, -2, 1], [-1, 1, 1]], "u": [1, 0, 5]}
    check(
        server, inputs, lines, [fixed | {"a": 2, "b": 3, "k": 0}, fixed | {"a": 5, "b": 2, "k": 1}]
    )


SHAPES = [{"n": n, "m": m} for n, m in [(1, 1), (3, 37), (300, 5), (2, 9001), (4500, 3), (33, 300)]]
EMPTY = [{"n": 0, "m": 4}, {"n": 4, "m": 0}]


ALL, DOWN, ACROSS = "", ", 0", ", axis=-1, keepdims=True"


def along(functions, *axes):
    return [f"{function}(x{axis})" for axis in axes for function in functions.split()]


def test_integer_reductions_wrap_around(server):
    lines = [*along("sum prod", DOWN), *along("any all", ACROSS), *along("count_nonzero", ALL)]
    lines.append("sum(x, dtype=int8)")
    check(server, {"x": "int32[n, m]"}, lines, SHAPES + EMPTY, wild=True)


@pytest.mark.parametrize(("dtype", "axis"), [("float16", ALL), ("float64", ACROSS), ("int8", DOWN)])
def test_extremes_find_the_first_of_ties_and_of_nans(server, dtype, axis):
    check(
        server,
        {"x": f"{dtype}[n, m]"},
        along("max min argmax argmin", axis),
        SHAPES,
        wild=axis != ALL,
    )


def test_statistics(server):
    lines = [*along("sum mean", DOWN), "std(x, 1, ddof=1)", "mean(int8(x), 1)", "var(x)"]
    check(server, {"x": "float64[n, m]"}, lines, SHAPES + EMPTY, exact=False)


def test_reductions_over_several_axes(server):
    lines = ["sum(x, (0, 2))", "x.max(axis=1)", "sum(x.T, axis=(-1, 1), keepdims=True)"]
    check(server, {"x": "uint8[a, b, 7]"}, lines, [{"a": 3, "b": 50}, {"a": 1, "b": 1}])


def test_half_sums_accumulate_in_float32(server):
    lines = ["sum(x)", "cumsum(x)", "x @ x"]
    check(server, {"x": "float16[n]"}, lines, [{"n": 5000, "x": np.ones(5000)}])


def test_softmax_and_its_kin(server):
    lines = ["softmax(x * 30)", "log_softmax(x, 0)", "logsumexp(x, 1)", "softmax(x[0])"]
    lines.append("softmax(where(arange(m) <= arange(n)[:, None], x, -inf))")
    check(server, {"x": "float64[n, m]"}, lines, [*SHAPES[:4], EMPTY[1]], exact=False)


def test_running_totals(server):
    lines = ["cumsum(x)", "cumsum(x, 0) - x", "cumprod(x | 1, axis=1)", "x = cumsum(x, -1)", "+x"]
    check(server, {"x": "int32[n, m]"}, lines, SHAPES + EMPTY, wild=True)


PRODUCTS = [
    {"n": n, "k": k, "m": m}
    for n, k, m in [(1, 1, 1), (65, 17, 130), (64, 32, 64), (5, 0, 3), (0, 2, 3), (3, 700, 40)]
]


def test_matrix_products(server):
    inputs = {"a": "float32[n, k]", "b": "float32[k, m]", "c": "float32[m, k]", "v": "float32[k]"}
    lines = ["maximum(a @ b + 1, 0)", "b.T @ tanh(a.T)", "a @ c.T", "a @ v", "v @ b", "dot(v, v)"]
    check(server, inputs, lines, PRODUCTS, exact=False)


def test_batched_products_of_other_types(server):
    inputs = {"a": "int8[2, 1, n, k]", "b": "int8[3, k, m]", "v": "uint32[k]", "w": "int8[k, 2]"}
    lines = ["a @ b", "matmul(a > 7, b[0] > 7)", "v @ b", "a @ w", "float64(a[0]) @ b"]
    check(server, inputs, lines, PRODUCTS[:5], wild=True)
