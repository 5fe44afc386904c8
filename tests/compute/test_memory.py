"""Wide accesses, rows held in registers, sweeps without a copy back, and shared temporaries."""

import random
import re
from itertools import pairwise

import numpy as np
import pytest

from gpu.build import build
from gpu.devices import select_devices
from tests.compute.checking import check, kernels, lower_document, pipeline, replay
from tests.compute.reference import evaluate
from tests.harness import problem

RUNS = [
    "a * 2 + b",
    "a[1:] - a[:-1] * b[::-1]",
    "a[:, 1:] + h[:, :-1]",
    "where(u > 3, h, 1)",
    "a.T + 1",
    "float64(a[::-1]) + arange(m)",
    "a[ids % n] + u[:, ids[0] % m, None]",
    "sum(a, 0) + max(h, 0)",
    "sum(u, 1) + argmax(h, 1)",
    "h - max(h, -1, keepdims=True) + b * sum(a, -1, keepdims=True)",
]


def tensors(n, m):
    types = {"a": "float32", "h": "float16", "u": "uint8"}
    inputs = {name: f"{dtype}[{n}, {m}]" for name, dtype in types.items()}
    return inputs | {"b": f"float32[{m}]", "ids": f"int32[{n}]"}


def test_runs_at_every_alignment(server):
    requests = [
        {"n": n, "m": m} for n, m in [(1, 1), (3, 7), (9, 8), (2, 4099), (700, 130), (5000, 4)]
    ]
    check(server, tensors("n", "m"), RUNS, requests, whole=True)


@pytest.mark.parametrize(("n", "m"), [(300, 128), (131, 301), (9, 4104), (5, 8192)])
def test_runs_of_declared_sizes(server, n, m):
    lines = [re.sub(r"\b[nm]\b", lambda dim: str({"n": n, "m": m}[dim[0]]), line) for line in RUNS]
    inputs = tensors(n, m)
    check(server, inputs, lines, [{}], whole=True, constants={"b": inputs.pop("b")})


def test_the_unused_slots_of_a_run_raise_no_alarm(server):
    document = pipeline({"p": "int32[n]"}, {"y": "int32[n]"}, "y = 2 ** (p - 1)")
    name = server.submit(document)
    assert server.replay(name, {"p": [1, 2, 3, 4, 5]})["outputs"] == {"y": [1, 2, 4, 8, 16]}
    problem(server.post(name, {"p": [1, 2, 3, 4, 0]}), "InvalidParameter")


def ptx_of(compiler, *args):
    device = select_devices(["software"])[0]
    limits = {"max_nodes": 1000, "max_depth": 8, "blob_path": lambda digest: None}
    [module] = build(pipeline(*args), compile=compiler.compile, device=device, **limits).modules
    return module.ptx


@pytest.mark.host
def test_a_declared_row_is_read_once_16_bytes_at_a_time(compiler):
    ptx = ptx_of(compiler, {"x": "float16[n, 4096]"}, {"y": "float16[n, 4096]"}, "y = softmax(x)")
    accesses = re.findall(r"\b(ld|st)\.global(?:\.v(\d))?\.[a-z](\d+)", ptx)
    bits = [(kind, int(lanes or 1) * int(each)) for kind, lanes, each in accesses]
    assert bits == [("ld", 128)] * 2 + [("st", 128)] * 2


@pytest.mark.host
@pytest.mark.parametrize(
    ("size", "line", "index"),
    [
        (2**30, "y = sum(x)", "int32"),
        (2**30 + 1, "y = sum(x)", "int64"),
        ("n", "y = sum(x)", "int64"),
        (2**16, "y = ravel(outer(x, x))[-1]", "int64"),
    ],
)
def test_indexes_have_32_bits_where_every_request_fits(size, line, index):
    generated = lower_document(pipeline({"x": f"int8[{size}]"}, {"y": "int64"}, line)).generated
    assert set(re.findall(r"using Index = (\w+)", generated)) == {index}


def test_an_index_past_32_bits(server):
    x = np.arange(70_000, dtype=np.int64)
    document = pipeline(
        {"x": "int64[70000]"}, {"y": "int64[5]"}, "y = ravel(outer(x, x))[::1100000001]"
    )
    expected = [i // len(x) * (i % len(x)) for i in range(0, len(x) ** 2, 1_100_000_001)]
    assert replay(server, server.submit(document), {"x": x})["y"].tolist() == expected


SWEEP = "u[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] - u[1:-1, :-2] * u[1:-1, 2:]"
STATEMENTS = [
    *(SWEEP, SWEEP, "u = u[::-1] + v", "v = v.T - u", "u[0] = u[1] + i", "u[1:] = u[:-1]"),
    *("u *= 3", "v[:, 0] = sum(u, 1)", "u[i % 3] += u[2 - i % 3, ::-1]", "u[v[0, 0] % 3, 1] = 7"),
]


def swept(side, lines, rounds):
    tensor = f"int32[{side}, {side}]"
    loop = {"repeat": rounds, "as": "i", "steps": [{"compute": line} for line in lines]}
    return pipeline({"u": tensor, "v": tensor, "k": "int32"}, {"y": tensor}, loop, "y = u + v")


@pytest.mark.parametrize("seed", range(7))
def test_random_sweeps(server, seed):
    rng = random.Random(seed)
    lines = [rng.choice(STATEMENTS[:4]), *rng.choices(STATEMENTS, k=rng.randint(0, 4))]
    rng.shuffle(lines)
    side, rounds = rng.choice(["n", 20, 100]), rng.choice(["k", "k", 1, 3, 4])
    name = server.submit(swept(side, lines, rounds))
    for n, k in (3, 3), (100, 0), (100, 1), (100, 2), (100, 5):
        u, v = np.random.default_rng(k).integers(
            99, size=(2, *[n if side == "n" else side] * 2), dtype=np.int32
        )
        names = {"u": u, "v": v}
        for i in range(k if rounds == "k" else rounds):
            names = evaluate(lines, names | {"i": i})
        found = replay(server, name, {"u": u, "v": v, "k": np.int32(k)})["y"]
        np.testing.assert_array_equal(found, names["u"] + names["v"], str(lines))


def test_a_sweep_is_one_kernel(server):
    for side, rounds, count in (200, 50, 52), (200, 51, 54), (64, 50, 1):
        assert len(kernels(server, server.submit(swept(side, [SWEEP], rounds)), k=0)) == count
    tensor = "int32[200, 200]"
    written_out = pipeline({"u": tensor}, {"y": tensor}, *[SWEEP] * 10, "y = u")
    assert len(kernels(server, server.submit(written_out))) == 12


@pytest.mark.host
def test_layers_of_any_widths_share_their_temporaries():
    def memory(layers):
        widths = [256 + 64 * (layer % 24) for layer in range(layers + 1)]
        lines = [f"h = tanh(h @ w[: {a}, : {b}])" for a, b in pairwise(widths)]
        inputs = {"h0": "float16[n, 256]", "w": "float16[2048, 2048]"}
        parsed = lower_document(
            pipeline(inputs, {"y": "float16[n]"}, "h = h0", *lines, "y = h[:, 0]")
        )
        return sum(shape[0].evaluate({"n": 1}) for _, shape in parsed.buffers.values())

    assert memory(96) <= 3 * 1728  # Three of the widest layer's results.
