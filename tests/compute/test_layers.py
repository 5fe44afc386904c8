"""Convolution, pooling, resampling, sorting, scatters, einsum and random numbers."""

import numpy as np
import pytest

from tests.compute.checking import check, kernels, pipeline, replay
from tests.harness import problem

IMAGES = [{"n": 1, "h": 5, "w": 6}, {"n": 3, "h": 17, "w": 10}]
CONVOLUTIONS = [
    "conv2d(x, k, c, padding=1)",
    "conv2d(x, k[:, :, :2], None, (2, 1), (0, 2), (1, 2))",
    "conv2d(x[:, :3], k[:, :3, :, 1:], padding='same')",
    "conv2d(x, k[:, :8], c, 2, 1, groups=2)",
    "conv2d(x, k[:16, :1], padding=1, groups=16)",
    "conv2d(x, k[:, :, :1, :1])",
    "conv1d(x[:, :, 0], k[:2, :, 0], c[:2], padding=3, dilation=2)",
    "conv3d(x[:, None], k[:5, None, :2], stride=2)",
    "conv_transpose2d(x, k[:16], c[:16], 2, 1, 1)",
    "conv_transpose1d(x[:, :, 1], k[:16, :5, 0], stride=3, groups=2, dilation=2)",
]


@pytest.mark.parametrize(
    ("dtype", "lines"), [("float16", CONVOLUTIONS[::2]), ("float32", CONVOLUTIONS[1::2])]
)
def test_convolutions(server, dtype, lines):
    constants = {"k": f"{dtype}[24, 16, 3, 3]", "c": f"{dtype}[24]"}
    check(server, {"x": f"{dtype}[n, 16, h, w]"}, lines, IMAGES, whole=True, constants=constants)


@pytest.mark.parametrize(
    ("dtype", "side", "form"),
    [
        ("float16", 120, "matmul_tensor_cores"),
        ("float16", 170, "matmul_tensor_cores"),
        ("float32", 120, "cublas"),
    ],
)
def test_large_convolutions(server, dtype, side, form):
    inputs, constants = {"x": f"{dtype}[1, 8, {side}, {side}]"}, {"k": f"{dtype}[24, 8, 3, 3]"}
    name = check(server, inputs, ["conv2d(x, k, padding=1)"], [{}], whole=True, constants=constants)
    assert form in kernels(server, name)


def test_a_convolution_with_few_places_and_a_long_sum(server):
    inputs, constants = {"x": "float16[n, 512, 3, 4]"}, {"k": "float16[24, 512, 3, 3]"}
    check(server, inputs, ["conv2d(x, k, padding=1)"], [{"n": 2}], whole=True, constants=constants)


def test_a_residual_block_is_a_kernel_for_each_convolution(server):
    lines = [
        "w = k.transpose(0, 3, 1, 2)",
        "h = max_pool2d(maximum(conv2d(x, w, c, padding=1), 0), 3, 2, 1)",
        "t = sign(conv2d(h, w, c, padding=1) * c[:, None, None])",
        "h = clip(conv2d(t, w, c, padding=1) + h, -2, 2)",
        "t = sign(conv2d(h, w, c, padding=1))",
        "h = maximum(conv2d(t, w, padding=1) + h, 0)",
        "r0 = sum(h, (2, 3))",
    ]
    constants = {"k": "float16[16, 3, 3, 16]", "c": "float16[16]"}
    name = check(
        server, {"x": "float16[n, 16, 20, 20]"}, lines, [{"n": 2}], whole=True, constants=constants
    )
    product = "matmul_tensor_cores"
    assert kernels(server, name) == ["elementwise", product, "rows", *[product] * 4, "rows"]


POOLS = [
    *("max_pool2d(x, 2)", "max_pool2d(int8(x * 9), 3, 2, 1, ceil_mode=True)"),
    *("max_pool1d(x[0], 2, 1, 1, 2)", "max_pool3d(x, (2, 3, 1))", "avg_pool2d(x, 3, 2, 1, True)"),
    *("avg_pool2d(x, (2, 3), 2, 1, True, False)", "avg_pool1d(x[:, 0], 4)"),
    *("adaptive_avg_pool2d(x, 1)", "adaptive_avg_pool2d(x, (3, 7))"),
]
RESAMPLINGS = [
    *("interpolate(x, scale_factor=2)", "interpolate(x, (7, 4), mode='nearest-exact')"),
    *("interpolate(x, (h + 3, 4), mode='bilinear')", "interpolate(x, (3, 13), mode='bicubic')"),
    "interpolate(x, scale_factor=(1.5, 0.5), mode='bilinear', align_corners=True)",
    "interpolate(x[0], scale_factor=2.5, mode='linear')",
]


def test_pooling_and_interpolation(server):
    check(server, {"x": "float32[n, 4, h, w]"}, POOLS + RESAMPLINGS, IMAGES, exact=False)


def test_padding(server):
    modes = ("edge", "reflect", "symmetric", "wrap")
    lines = [f"pad(x, ((2, 9), (k, 1)), '{mode}')" for mode in modes]
    constant = ["pad(x, 1)", "pad(x, ((0, 0), (k, 2)), constant_values=k)", "pad(x.T, (1, 2)) * 2"]
    inputs = {"x": "int16[n, 3]", "k": "int32"}
    check(server, inputs, lines + constant, [{"n": 1, "k": 0}, {"n": 4, "k": 7}])
    check(server, inputs, constant, [{"n": 0, "k": 1}])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_sorting_is_stable_with_nans_last(server, dtype):
    lines = ["argsort(x)", "sort(x, 0, descending=True)", "topk(x, (m + 3) // 4).indices"]
    sizes = [(1, 1), (0, 4), (4, 0), (700, 5), (2, 2048), (2, 2049), (1, 9000)]
    check(server, {"x": f"{dtype}[n, m]"}, lines, [{"n": n, "m": m} for n, m in sizes], wild=True)


def test_top_100_of_a_vocabulary_is_three_kernels(server):
    document = pipeline(
        {"x": "float16[2, 50257]"},
        {"v": "float16[2, 100]", "i": "int32[2, 100]"},
        "v, i = topk(-x, 100)",
    )
    name, x = server.submit(document), np.float16(np.random.default_rng(0).normal(size=(2, 50257)))
    found = replay(server, name, {"x": x})
    np.testing.assert_array_equal(found["i"], np.argsort(x, kind="stable")[:, :100])
    np.testing.assert_array_equal(found["v"], -np.sort(x)[:, :100])
    assert kernels(server, name) == ["sort", "merge", "elementwise"]


def test_both_targets_get_what_the_tensor_held(server):
    name = server.submit(
        pipeline({"x": "int64[3]"}, {"y": "int64[3]"}, "x, i = topk(x, 3); y = x + i")
    )
    assert server.replay(name, {"x": [10, 30, 20]})["outputs"] == {"y": [31, 22, 10]}


def test_searching(server):
    lines = [
        "searchsorted(sort(a), x)",
        "searchsorted(sort(x), x[:, ::-1], 'right')",
        "searchsorted(arange(5), a)",
    ]
    requests = [{"n": 3, "m": 40}, {"n": 2, "m": 0}]
    check(server, {"a": "float16[m]", "x": "float32[n, m]"}, lines, requests, wild=True)


SCATTERS = [
    *("scatter(x, 1, ids, u)", "scatter_add(x, -1, ids, u)", "scatter(x.T, 0, ids.T, 7)"),
    *("scatter_reduce(x, 1, ids, u, 'amax')", "index_add(x.T, 0, ids[0], u.T)"),
    *(
        "index_copy(x, 1, ids[0], u)",
        "take_along_axis(x, ids, 1)",
        "take_along_axis(x, ids[:1], 1)",
    ),
    *("bincount(ids[0] % 5, minlength=5)", "bincount(ids[0] % 5, u[0], 5)"),
]


def test_scatters_and_gathers_by_ids(server):
    inputs = {"x": "float32[n, 5]", "ids": "int8[n, m]", "u": "float32[n, m]"}
    requests = [{"n": n, "m": m} for n, m in [(1, 1), (30, 4), (2, 9000)]]
    check(server, inputs, SCATTERS, requests, whole=True)


def test_scatters_check_their_ids_and_take_none(server):
    inputs, outputs = {"ids": "int32[m]"}, {"y": "float32[3]", "z": "int32[4]"}
    lines = "y = scatter_add(ones(3, float32), 0, ids, 0.5)", "z = bincount(ids, minlength=4)"
    name = server.submit(pipeline(inputs, outputs, *lines))
    assert server.replay(name, {"ids": []})["outputs"] == {"y": [1, 1, 1], "z": [0, 0, 0, 0]}
    for ids, step in ([0, 3], "/steps/0"), ([-1], "/steps/1"):
        failure = problem(server.post(name, {"ids": ids}), "InvalidParameter")
        assert (failure["field"], failure["step"]) == ("ids", step)


def test_einsum_and_eye(server):
    inputs = {"a": "int32[2, n, m]", "b": "int32[m, n]", "v": "int32[m]"}
    operands = {
        "bij,jk->bki": "a, b",
        "...j,j": "a, v",
        "bij,ji->b": "a, b",
        "ij->": "b",
        "ji": "b",
        "ii->i": "a[0] @ b",
        "i,j": "v, v",
        "bij,bkj,j->ik": "a, a, v",
        "j,j": "v, v",
        "...ij,...jk": "a, b",
        "ij,ij->j": "b, b[:1]",
        "bij,ji->ibj": "a, b",
    }
    lines = [f"einsum('{subscripts}', {each})" for subscripts, each in operands.items()]
    lines += ["eye(n)", "eye(n, m, -1, int8)"]
    check(server, inputs, lines, [{"n": 3, "m": 7}, {"n": 1, "m": 0}])


def test_attention_written_with_einsum_is_one_kernel(server):
    line = "r0 = einsum('hqk,hkd->hqd', softmax(einsum('hqd,hkd->hqk', q, k) / 8), k)"
    inputs = dict.fromkeys("qk", "float32[2, n, 16]")
    assert kernels(server, check(server, inputs, [line], [{"n": 9}], exact=False)) == ["attention"]


def test_random_numbers_depend_on_the_seed_and_the_position_alone(server):
    outputs = {"u": "float64[n]", "g": "float32[n]", "rows": "float32[3, 8]"}
    lines = "u = uniform(2, 4, n, seed=s)", "g = normal(1, 3, n, seed=s, dtype=float32)"
    lines += ("rows = uniform(size=(3, 8), seed=seeds[:, None], dtype=float32)",)
    name = server.submit(
        pipeline({"s": "int64", "n": "int32", "seeds": "int32[3]"}, outputs, *lines)
    )

    def draw(seed, n):
        inputs = {"s": np.int64(seed), "n": np.int32(n), "seeds": np.int32([5, 6, 5])}
        return replay(server, name, inputs)

    first, other, short = draw(1, 100_000), draw(2, 100_000), draw(1, 10)
    u, g, rows = first["u"], (first["g"] - 1) / 3, first["rows"]
    assert 2 <= u.min() < u.max() < 4
    np.testing.assert_allclose(np.histogram(u, 10)[0], 10_000, 0.04)
    np.testing.assert_allclose([g.mean(), g.var(), (g**4).mean() / 3], [0, 1, 1], atol=0.03)
    series = [u[1:], u[:-1], g[1:], other["u"][1:], other["u"][:-1]]
    np.testing.assert_allclose(np.corrcoef(series), np.eye(5), atol=0.02)
    assert short["g"].tolist() == first["g"][:10].tolist()
    assert rows[0].tolist() == rows[2].tolist() != rows[1].tolist()


@pytest.mark.parametrize("n", [16, 1 << 14])
def test_a_reshape_may_use_the_variable_of_a_repeat(server, n):
    butterfly = """
        t = x.reshape(-1, 2, 1 << i)
        x = ravel(stack([t[:, 0] + t[:, 1], t[:, 0] - t[:, 1]], 1))
        y[i] = max(sum(x.reshape(2 ** i, n // 2 ** i), 0))
    """
    loop = {"repeat": "clog2(n)", "as": "i", "steps": [{"compute": butterfly}]}
    name = server.submit(pipeline({"x": "int64[n]"}, {"y": "int64[clog2(n)]"}, loop))
    x, expected = np.random.default_rng(0).integers(9, size=n), []
    found = replay(server, name, {"x": x})["y"]
    for i in range(len(found)):
        t = x.reshape(-1, 2, 1 << i)
        x = np.stack([t[:, 0] + t[:, 1], t[:, 0] - t[:, 1]], 1).ravel()
        expected.append(x.reshape(2**i, -1).sum(0).max())
    assert found.tolist() == expected
