"""Every form of a product against NumPy. Small whole numbers make each sum exact in any order."""

import random

import numpy as np
import pytest

from tests.compute.checking import check, kernels, pipeline, replay
from tests.compute.test_programs import others_read

TENSOR_CORES, FEW_ROWS, PLAIN = "matmul_tensor_cores", "matmul_few_rows", "matmul"
NORM = "{0}(({1} - mean({1}, -1, keepdims=True)) / sqrt(var({1}, -1, keepdims=True) + 1e-5))"


def sizes(names, *values):
    return [dict(zip(names, each, strict=True)) for each in values]


def forms(server, name, **dims):
    """The kernels of a pipeline that `check` made, whose result has `size` elements."""
    return kernels(server, name, r0size=dims.pop("size"), **dims)


RAGGED = sizes(
    "nkm",
    *[(1, 1, 1), (16, 40, 33), (17, 129, 8), (70, 520, 96), (5, 0, 3), (0, 2, 3), (500, 9, 450)],
)


@pytest.mark.parametrize(
    ("dtype", "line"),
    [
        ("float16", "maximum(a @ b + b[:1].size, 0)"),
        ("bfloat16", "at.T @ bt.T"),
        ("float16", "(a[:, ::-1] * 2) @ abs(bt).T"),
        ("float32", "at.T @ b"),
        ("float32", "a @ bt.T"),
    ],
)
def test_tensor_cores_at_ragged_sizes_and_in_every_layout(server, dtype, line):
    shapes = {"a": "n, k", "at": "k, n", "b": "k, m", "bt": "m, k"}
    inputs = {name: f"{dtype}[{shape}]" for name, shape in shapes.items()}
    name = check(server, inputs, [f"r0 = {line}"], RAGGED, whole=True, precision="tf32")
    assert forms(server, name, n=70, k=520, m=96, size=70 * 96) == [TENSOR_CORES]


def random_operand(rng, name, dtype, *shape):
    """A declaration, and a view of it that has `shape`: transposed, sliced, stepped or reversed."""
    sides, cuts = [], []
    for size in shape:
        start, step = rng.choice([0, 0, 3, 8]), rng.choice([1, 1, 1, 1, 2, -1])
        sides.append(start + size * abs(step) + rng.choice([0, 0, 5, 8]))
        cut = f"{start}:{start + size * abs(step)}:{abs(step)}"
        cuts.append((cut, "::-1" if step < 0 else ":"))
    view = name + "".join(f"[{', '.join(each)}]" for each in zip(*cuts, strict=True))
    if rng.random() < 0.5:
        sides[-2:] = sides[:-3:-1]
        view = view.replace(name, f"{name}.mT", 1)
    return f"{dtype}[{', '.join(map(str, sides))}]", view


def random_product(seed):
    rng = random.Random(seed)
    dtype = rng.choice(["float16", "float16", "bfloat16", "float32", "float64"])
    m, n = rng.sample([rng.choice([1, 2, 4, 5, 8, 9, 16, 17, 100]), rng.choice([40, 64, 200])], 2)
    k = rng.choice([24, 64, 200, 777, 1664])
    batches = rng.choice([((), ()), ((), ()), ((3,), ()), ((2,), (2,)), ((2, 1), (3,))])
    a, left = random_operand(rng, "a", dtype, *batches[0], m, k)
    b, right = random_operand(rng, "b", dtype, *batches[1], k, n)
    before = rng.choice(["{}", "{}", "abs({})"]), rng.choice(["{}", "{}", "(-{})"])
    after = rng.choice(["{}", "maximum({} - c, 1)", "float32({}) * 3", "({}).mT"])
    line = after.format(f"{before[0].format(left)} @ {before[1].format(right)}")
    declared = {"a": a, "b": b, "c": f"{dtype}[{n}]"}
    constants = {name: declared.pop(name) for name in rng.choice(["", "b", "bc", "a"])}
    return declared, [f"r0 = {line}"], constants, rng.choice(["full", "tf32"])


@pytest.mark.parametrize("seed", range(16))
def test_random_products_of_declared_sizes(server, seed):
    inputs, lines, constants, precision = random_product(seed)
    check(server, inputs, lines, [{}], whole=True, constants=constants, precision=precision)


@pytest.mark.software
@pytest.mark.parametrize("seed", [0, 2, 4])
def test_cards_before_sm_80_give_the_same(old_card, seed):
    inputs, lines, constants, _ = random_product(seed)
    name = check(old_card, inputs, lines, [{}], whole=True, constants=constants, precision="tf32")
    source = old_card.http.get(f"/v1/pipelines/{name}/graph", params={"format": "source"}).text
    assert "mma.sync" not in source


SWITCHES = {
    "halves, with fused work": (
        *("float16", 256, 512, "maximum(x @ w, 1)"),
        {16: [TENSOR_CORES], 17: [TENSOR_CORES], 384: [TENSOR_CORES], 385: [TENSOR_CORES]}
        | {2288: [TENSOR_CORES], 2289: ["cublas", "elementwise"]},
    ),
    "halves alone": ("bfloat16", 512, 256, "x @ w", {762: [TENSOR_CORES], 763: ["cublas"]}),
    "a long sum": ("float16", 16385, 8, "x @ w", {9: ["cublas"]}),
    "floats": (
        *("float32", 96, 130, "x @ w"),
        {1: [FEW_ROWS], 8: [FEW_ROWS], 9: [PLAIN], 168: [PLAIN], 169: ["cublas"]},
    ),
    "doubles, with a copy": (
        *("float64", 64, 64, "(x + 1) @ w[::-1]"),
        {3: [FEW_ROWS], 512: [PLAIN], 513: ["elementwise", "elementwise", "cublas"]},
    ),
    "a few rows stream": ("float32", 1100, 300, "x @ w", {8: [FEW_ROWS], 9: ["cublas"]}),
}


@pytest.mark.parametrize(("dtype", "k", "m", "line", "expected"), SWITCHES.values(), ids=SWITCHES)
def test_both_sides_of_every_switch(server, dtype, k, m, line, expected):
    inputs, constants = {"x": f"{dtype}[n, {k}]"}, {"w": f"{dtype}[{k}, {m}]"}
    requests = [{"n": n} for n in (0, *expected)]
    name = check(server, inputs, [f"r0 = {line}"], requests, whole=True, constants=constants)
    assert {n: forms(server, name, n=n, size=n * m) for n in expected} == expected


@pytest.mark.parametrize(
    ("line", "beside"),
    [
        ("a[1].T @ b[0, 3:].T", 0),
        ("a[:, 2:, 1:-1] @ b[:, 1:-1]", 0),
        ("a.mT @ b[1].T", 0),
        ("a.reshape(160, 3, 160).transpose(1, 0, 2) @ b", 0),
        ("a[:, None] @ b[:2]", 2),
        ("(a @ b).mT + 1", 1),
        ("a[k] @ b[0]", 1),
    ],
)
def test_what_cublas_reads_in_place_and_what_is_copied_for_it(server, line, beside):
    inputs = {"a": "float32[3, 160, 160]", "b": "float32[3, 160, 160]", "k": "int32"}
    name = check(server, inputs, [f"r0 = {line}"], [{"k": 1}, {"k": -1}], whole=True)
    assert sorted(kernels(server, name)) == ["cublas", *["elementwise"] * beside]


def test_a_result_that_is_changed_where_it_lies(server):
    lines = ["t = a @ a", "t[:] = t * 2", "r0 = t"]
    name = check(server, {"a": "float32[n, n]"}, lines, [{"n": 9}, {"n": 160}], whole=True)
    assert kernels(server, name) == ["cublas", "elementwise"]


def test_products_in_place_and_in_loops(server):
    inputs = {"x": "float32[n, n]", "w": "float32[2, n, n]"}
    body = "y[i] = sign(x @ w[i]); x = sign(x @ x); y[i, : i + 5] += x[: i + 5] @ w[1 - i]"
    document = pipeline(
        inputs, {"y": "float32[2, n, n]"}, {"repeat": 2, "as": "i", "steps": [{"compute": body}]}
    )
    name, rng = server.submit(document), np.random.default_rng(0)
    for n in (9, 140, 700):
        x, w = (np.float32(rng.integers(-1, 2, shape)) for shape in ((n, n), (2, n, n)))
        found, y = replay(server, name, {"x": x, "w": w})["y"], np.zeros_like(w)
        for i in range(2):
            y[i], x = np.sign(x @ w[i]), np.sign(x @ x)
            y[i, : i + 5] += x[: i + 5] @ w[1 - i]
        np.testing.assert_array_equal(found, y)


@pytest.mark.parametrize("n", [64, 800])
def test_float32_keeps_its_precision_unless_tf32_is_allowed(server, n):
    x = np.full((n, 512), 1 + 2**-15, np.float32)
    document = pipeline(
        {"x": "float32[n, 512]", "w": "float32[512, 256]"}, {"y": "float32[n, 256]"}, "y = x @ w"
    )
    inputs = {"x": x, "w": np.eye(512, 256, dtype=np.float32)}
    full, rounded = (
        replay(server, server.submit(document | {"precision": precision}), inputs)["y"]
        for precision in ("full", "tf32")
    )
    assert (np.unique(full).tolist(), np.unique(rounded).tolist()) == ([1 + 2**-15], [1])


def test_junk_past_a_ragged_edge_never_reaches_the_result(server):
    x = np.full((20, 48), np.nan, np.float16)
    x[:19, :41] = 1
    document = pipeline(
        {"x": "float16[20, 48]"}, {"y": "float16[19, 19]"}, "y = x[:19, :41] @ x[:19, :41].T"
    )
    assert np.unique(replay(server, server.submit(document), {"x": x})["y"]).tolist() == [41]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (
            "float16",
            {
                **dict.fromkeys([1, 16, 45], [TENSOR_CORES] * 2),
                1700: [TENSOR_CORES, "rows", TENSOR_CORES],
            },
        ),
        (
            "float32",
            {
                3: [FEW_ROWS] * 2,
                20: [PLAIN, "rows", PLAIN],
                300: ["cublas", "rows", "cublas", "elementwise"],
            },
        ),
    ],
)
def test_a_norm_joins_the_product_after_it_or_the_library_call_before(server, dtype, expected):
    constants = {"v": f"{dtype}[72, 120]", "w": f"{dtype}[120, 120]", "gain": f"{dtype}[120]"}
    lines = ["s = float32(x @ v) + 1", f"h = {NORM.format(dtype, 's')} * gain", "r0 = h @ w / 32"]
    requests = [{"n": n} for n in expected]
    inputs = {"x": f"{dtype}[n, 72]"}
    name = check(server, inputs, lines, requests, exact=False, whole=True, constants=constants)
    assert {n: forms(server, name, n=n, size=n * 120) for n in expected} == expected


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        (["h = NORM", "u = h @ w / 32", "r0 = u @ w / 32 + h"], 2),
        (["h = NORM", "r0 = h @ w / 32 + h"], 2),
        (["x = NORM", "r0 = x @ w / 32"], 2),
        (["x += NORM @ w / 32", "r0 = x"], 2),
        (["h = NORM", "r0 = h[::-1] @ w / 32", "r1 = h"], 2),
    ],
    ids=["kept for later", "read after", "in place", "its input is overwritten", "other rows"],
)
def test_a_norm_joins_only_where_no_block_could_disturb_another(server, lines, count):
    lines = [line.replace("NORM", NORM.format("float16", "float32(x)")) for line in lines]
    inputs = {"x": "float16[70, 136]", "w": "float16[136, 136]"}
    name = check(server, inputs, lines, [{}], exact=False, whole=True)
    assert len(kernels(server, name)) == count


def test_a_norm_joins_weights_on_the_left(server):
    lines = [f"r0 = w @ {NORM.format('float32', 'x')} / 32"]
    name = check(
        server, {"x": "float32[200]"}, lines, [{}], exact=False, constants={"w": "float32[90, 200]"}
    )
    assert kernels(server, name) == [FEW_ROWS]


CHAINED = [
    *("{t} = sign({a} @ w)", "{t} = sign({a} @ w + {b})", "{t} = {a} @ sign(w.T) % 3 - {b}"),
    *("{t} = sign({a} - max({a}, -1, keepdims=True) + 1)", "{t} = sign({a}[::-1] - {b})"),
    "{t} = sign({a} * {b} + sum({a}, -1, keepdims=True) % 2)",
    *("{t} = {a} @ w; {t}[1:] = {t}[:-1]; {t} = sign({t})", "{a}[:, 0] = sign({b} @ w)[:, 1]"),
    *("{t} = sign(({a}[:3] @ w)[1] + {b})", "{a}[:] = sign({a} @ w)"),
]


def random_chain(seed):
    """Products, work along their rows, and stores in place, on numbers that stay small."""
    rng, names, lines = random.Random(seed), ["x", "z"], []
    for number in range(7):
        target = rng.choice([f"t{number}", f"t{number}", rng.choice(names)])
        a, b = rng.choice(names[-2:]), rng.choice(names)
        lines += rng.choice(CHAINED).format(t=target, a=a, b=b).split("; ")
        names += [target] * (lines[-1].startswith(f"{target} =") and target not in names)
    unread = [name for name in names if not any(name in others_read(line) for line in lines)]
    results = dict.fromkeys([*unread, names[-1], "x"])
    return lines + [f"r{place} = {name}" for place, name in enumerate(results)]


@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float32"), (2, "float16")])
def test_random_chains_of_products_and_norms(server, seed, dtype):
    inputs, constants = dict.fromkeys("xz", f"{dtype}[n, 72]"), {"w": f"{dtype}[72, 72]"}
    requests = [{"n": n} for n in (3, 40, 410)]
    check(server, inputs, random_chain(seed), requests, whole=True, constants=constants)
