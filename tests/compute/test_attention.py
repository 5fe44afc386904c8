"""Attention is one kernel, however it is written, and gives what NumPy's three steps do."""

import numpy as np
import pytest

from tests.compute.checking import check, kernels, lower_document, pipeline, replay

TENSOR_CORES, PLAIN = "attention_tensor_cores", "attention"
CAUSAL = "where(arange(s) <= arange(t)[:, None] + s - t, {}, -inf)"
WRITTEN_OUT = [
    "scores = q @ k.mT / 8 + bias",
    "e = exp(scores - max(scores, -1, keepdims=True))",
    "r0 = e / sum(e, -1)[..., None] @ v",
]


def tensors(dtype, depth=32, width=32):
    shapes = {"q": f"2, t, {depth}", "k": f"2, s, {depth}", "v": f"2, s, {width}", "bias": "s"}
    return {name: f"{dtype}[{shape}]" for name, shape in shapes.items()}


def lengths(*pairs):
    return [{"t": t, "s": s} for t, s in pairs]


LENGTHS = lengths((1, 1), (4, 70), (5, 64), (65, 129), (3, 0), (9, 0), (0, 5))


@pytest.mark.parametrize(
    ("dtype", "depth", "width", "scores"),
    [
        ("float16", 32, 32, CAUSAL.format("q @ k.mT / 32 ** 0.5")),
        ("bfloat16", 20, 43, "(q * 0.125) @ k.mT + bias"),
        ("float16", 48, 144, "float32(q @ k[::-1].mT) / 64"),
        ("float32", 64, 64, CAUSAL.format("q @ k.mT / 8")),
        ("float32", 7, 50, "tanh(q @ k.mT) * bias"),
        ("float64", 24, 9, "q @ k.mT"),
    ],
)
def test_any_length_scale_and_mask(server, dtype, depth, width, scores):
    lines = [f"r0 = {dtype}(softmax({scores})) @ v"]
    name = check(server, tensors(dtype, depth, width), lines, LENGTHS, exact=False, whole=True)
    for t, form in (4, PLAIN), (5, TENSOR_CORES if "16" in dtype else PLAIN):
        assert kernels(server, name, t=t, s=70, r0size=2 * t * width) == [form]


def test_a_softmax_that_is_written_out(server):
    name = check(server, tensors("float32"), WRITTEN_OUT, LENGTHS[:4], exact=False)
    assert kernels(server, name) == [PLAIN]


@pytest.mark.software
def test_cards_before_sm_80(old_card):
    lines = ["r0 = softmax(q @ k.mT / 8) @ v"]
    name = check(old_card, tensors("float16"), lines, LENGTHS[:4], exact=False, whole=True)
    assert kernels(old_card, name) == [PLAIN]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_many_blocks_share_few_queries_over_many_keys(server, dtype):
    requests = lengths((1, 2047), (2, 4500), (5, 4095), (5, 4096))
    lines = ["r0 = softmax(q @ k.mT / 8) @ v"]
    name = check(server, tensors(dtype), lines, requests, exact=False, whole=True)
    assert kernels(server, name) == [PLAIN]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_masked_rows_and_nans_are_numpys(server, dtype):
    bias = np.zeros((6, 150))
    bias[0], bias[1, :140], bias[2, 3], bias[3, 149], bias[4, 10:] = (
        -np.inf,
        -np.inf,
        np.nan,
        np.inf,
        -np.inf,
    )
    inputs = tensors(dtype) | {"bias": f"{dtype}[t, s]"}
    given = {"t": 6, "s": 150, "bias": bias}
    lines = ["r0 = softmax(q @ k.mT / 8 + bias) @ v", "p = softmax(q @ v.mT / 8 + bias)"]
    lines.append("r1 = where(isnan(p), 0, p) @ k")
    name = check(server, inputs, lines, [given], exact=False, whole=True)
    assert len(kernels(server, name)) == 2


def test_heads_are_joined_without_a_copy(server):
    lines = [
        "p = x.reshape(b, s, 3, 2, 16).transpose(2, 0, 3, 1, 4)",
        "a = softmax(p[0] @ p[1].mT / 4) @ p[2]",
        "r0 = a.transpose(0, 2, 1, 3).reshape(b, s, 32) @ w / 16",
    ]
    inputs = {"x": "float32[b, s, 96]", "w": "float32[32, 300]"}
    name = check(server, inputs, lines, [{"b": 2, "s": 5}, {"b": 3, "s": 80}], exact=False)
    assert kernels(server, name) == [PLAIN, "cublas", "elementwise"]


def test_a_bias_stays_with_its_product_when_heads_are_split(server):
    lines = [
        "p = (x @ w + c).reshape(b, s, 3, 2, -1).transpose(2, 0, 3, 1, 4)",
        "r0 = softmax(p[0] @ p[1].mT / 64) @ p[2]",
    ]
    inputs, constants = {"x": "float16[b, s, 40]"}, {"w": "float16[40, 96]", "c": "float16[96]"}
    name = check(
        server, inputs, lines, [{"b": 2, "s": 21}], exact=False, whole=True, constants=constants
    )
    assert kernels(server, name) == ["matmul_tensor_cores", TENSOR_CORES]


@pytest.mark.parametrize(
    "lines",
    [
        ["scores = q @ k.mT", "k = k + 1", "r0 = softmax(scores / 8) @ v + k[:, :1]"],
        ["scores = q @ k.mT / 8", "scores[:, 0] = 1", "r0 = softmax(scores) @ v"],
        ["p = softmax(q @ k.mT / 8)", "r0 = p @ v", "r1 = p"],
        ["r0 = softmax(q @ k.mT / 8, 1) @ v"],
        ["r0 = softmax((q @ k.mT).mT / 8) @ v"],
        ["r0 = softmax(q @ k.mT / 8 + v @ k.mT / 8) @ v"],
        [
            "z = q @ k.mT / 8",
            "e = exp(z - max(z, -1, keepdims=True))",
            "r0 = e / sum(e, -1)[:, None] @ v",
        ],
        [
            "z = q @ k.mT / 8",
            "e = exp(z - max(z, -1, keepdims=True))",
            "r0 = e / sum(e * 2, -1, keepdims=True) @ v",
        ],
        ["r0 = softmax(q[0, 0] @ k[1].T / 8) @ v[0]", "r1 = softmax(q @ k[0].T / 8) @ v[1]"],
        ["r0 = softmax(q @ k.mT / sqrt(64.0)) @ v > 1e9", "r1 = softmax(q[:1] @ k[:1].mT / 8) @ v"],
    ],
)
def test_what_only_looks_like_attention_stays_right(server, lines):
    check(server, tensors("float32"), lines, lengths((37, 37)), exact=False, whole=True)


def test_the_scores_take_no_memory(server):
    document = pipeline(tensors("float16"), {"r0": "float16[2, t, 32]"}, *WRITTEN_OUT)
    sizes = [shape[0] for _, shape in lower_document(document).buffers.values()]
    assert sum(size.evaluate({"t": 10**5, "s": 10**5}) for size in sizes) < 10**5
    zeros = {"q": (2, 3, 32), "k": (2, 4, 32), "bias": (4,)}
    inputs = {name: np.zeros(shape, np.float16) for name, shape in zeros.items()}
    found = replay(server, server.submit(document), inputs | {"v": np.ones((2, 4, 32), np.float16)})
    assert np.unique(found["r0"]).tolist() == [1]
