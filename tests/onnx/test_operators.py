"""Operators: a sample of the standard's own tests, and what those leave out, which is dims."""

import random

import numpy as np
import pytest
from onnx import TensorProto

from tests.compute.checking import kernels
from tests.harness import problem
from tests.onnx import node_cases
from tests.onnx.architectures import Builder
from tests.onnx.checking import alone, check, model_of, normal


def test_a_sample_of_the_node_tests(server):
    cases = random.Random(0).sample(node_cases.plain_cases(), 24)
    outcomes = dict(node_cases.run(server, cases))
    assert {
        name: each for name, each in outcomes.items() if each.verdict in ("failed", "wrong")
    } == {}
    assert sum(each.verdict == "passed" for each in outcomes.values()) >= 20


def test_shape_arithmetic_is_folded_over_dims(server):
    model = model_of("""
        g (float[n, m] x) => (float[?, ?] flipped, float[?] some, int64[?] sizes, float[?] part) {
            zero = Constant<value_ints = [0]>()
            two = Constant<value_ints = [2]>()
            rest = Constant<value_ints = [-1]>()
            n = Shape<end = 1>(x)
            m = Shape<start = 1>(x)
            turned = Concat<axis = 0>(m, rest)
            flipped = Reshape(x, turned)
            flat = Reshape(x, rest)
            gap = Sub(n, m)
            half = Div(gap, two)
            some = Slice(flat, zero, half)
            fewer = Less(n, m)
            least = Where(fewer, n, m)
            whole = Shape(x)
            size = ReduceProd(whole)
            sizes = Concat<axis = 0>(half, least, size)
            real = Cast<to = 1>(size)
            factor = Constant<value_float = 0.75>()
            scaled = Mul(real, factor)
            down = Floor(scaled)
            start = Cast<to = 7>(down)
            part = Slice(flat, start, size)
        }""")
    check(server, model, *({"x": normal(n, m)} for n, m in [(7, 2), (2, 7), (3, 3), (1, 1)]))


def test_a_scalar_wraps_around_in_its_own_type(server):
    model = model_of("g (int32 k) => (bool y) { square = Mul(k, k) y = Less(square, k) }")
    check(server, model, *({"k": np.array(k, np.int32)} for k in (3, 50_000)))


def test_slices_and_pads_at_the_edges(server):
    b = Builder()
    x, far = b.input("x", TensorProto.FLOAT, "n"), 2**63 - 1
    bounds = [
        (1, far, 1),
        (-3, -1, 1),
        (-1, -far, -1),
        (-9, -far, -1),
        (4, 0, -2),
        (far, 1, -1),
        (0, 99, 3),
    ]
    outputs = [b.Slice(x, [start], [end], [0], [step]) for start, end, step in bounds]
    outputs += [b.Pad(x, [2, -1], mode=mode) for mode in ("constant", "edge")]
    check(server, b.model(*outputs), *({"x": normal(n)} for n in (2, 3, 11)))


def test_images_of_any_size(server):
    b = Builder()
    x = b.input("x", TensorProto.FLOAT, "n", 4, "h", "w")
    small = b.AveragePool(
        b.Conv(x, b.random(4, 1, 3, 3), group=4, auto_pad="SAME_UPPER", strides=[2, 2]),
        kernel_shape=[2, 2],
        ceil_mode=1,
        strides=[2, 2],
    )
    large = b.ConvTranspose(small, b.random(4, 80, 2, 2), strides=[2, 2])
    back = b.Resize(small, "", "", b.Shape(x), mode="linear")
    doubled = b.Resize(small, "", np.float32([1, 1, 2, 1.5]))
    check(
        server, b.model(large, back, doubled), {"x": normal(2, 4, 9, 14)}, {"x": normal(1, 4, 5, 4)}
    )


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_of_any_length(server, kind, gates):
    b = Builder()
    x, lengths = (
        b.input("x", TensorProto.FLOAT, "t", "n", 5),
        b.input("lengths", TensorProto.INT32, "n"),
    )
    weights = (b.random(2, 6 * gates, *rest, scale=0.5) for rest in [(5,), (6,)])
    more = {"linear_before_reset": 1} if kind == "GRU" else {}
    y = getattr(b, kind)(
        x,
        *weights,
        b.random(2, 12 * gates),
        lengths,
        hidden_size=6,
        direction="bidirectional",
        **more,
    )
    requests = [(1, [1]), (12, [12, 3, 7])]
    check(
        server,
        b.model(y),
        *({"x": normal(t, len(n), 5), "lengths": np.int32(n)} for t, n in requests),
    )


def test_branches_and_loops(server):
    model = model_of("""
        g (float[n] x, int64 rounds)
            => (float[?] chosen, float[?] a, float[?] b, float[?, ?] every, float[?] small) {
            zero = Constant<value_float = 0.0>()
            half = Constant<value_float = 0.5>()
            yes = Constant<value = bool {1}>()
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            chosen = If(positive) <
                then_branch = up () => (float[?] y) { y = Exp(x) },
                else_branch = down () => (float[?] z) { z = Neg(x) }>
            a, b, every = Loop(rounds, yes, x, chosen) <
                body = swap (int64 i, bool go, float[?] p, float[?] q)
                    => (bool more, float[?] p2, float[?] q2, float[?] seen) {
                    more = Identity(go)
                    at = Cast<to = 1>(i)
                    p2 = Add(q, at)
                    q2 = Mul(p, half)
                    seen = Add(p, x)
                }>
            small = Loop("", yes, x) <
                body = halve (int64 j, bool on, float[?] v) => (bool again, float[?] v2) {
                    v2 = Mul(v, half)
                    norm = ReduceL1<keepdims = 0>(v2)
                    again = Greater(norm, half)
                }>
        }""")
    requests = [(np.float32([40, -3, 1]), 11), (np.float32([-0.25]), 1)]
    check(server, model, *({"x": x, "rounds": np.array(n)} for x, n in requests))


NUMBERS = f"""<int64 zero = {{0}}, int64 one = {{1}}, int64[1] front = {{0}},
    int64[1] second = {{1}}, int64[1] third = {{2}}, int64[1] rest = {{-1}},
    int64[1] end = {{{2**63 - 1}}}, bool yes = {{1}}, float[1, 2] nothing = {{0, 0}}>"""
SCRIPTED_BAGS = """
    shape = Shape(ids) many = Gather(shape, zero) last = Unsqueeze(many, front)
    bounds = Concat<axis = 0>(offsets, last)
    ends = Slice(bounds, second, end, front, second)
    sizes = Shape(ends) bags = Gather(sizes, zero)
    y = Loop(bags, yes) <body = bag (int64 i, bool go) => (bool more, float[2] total) {
        a = Gather(bounds, i) b = Gather(ends, i)
        first = Unsqueeze(a, front) stop = Unsqueeze(b, front)
        own = Slice(ids, first, stop, front) rows = Gather(table, own)
        total = ReduceSum<keepdims = 0>(rows, front) more = Cast<to = 9>(yes) }>"""
DYNAMO_BAGS = """
    rows = Gather(table, ids) last = Shape(ids) bags = Size(offsets)
    bounds = Concat<axis = 0>(offsets, last) empty = SequenceEmpty() any = Less(zero, bags)
    all, done = Loop("", any, empty, zero) <body = bag (int64 t, bool go, seq(float[1, 2]) s,
        int64 i) => (bool more, seq(float[1, 2]) longer, int64 next) {
        at = Reshape(i, rest) a = Add(at, second) b = Add(at, third)
        first = Slice(bounds, at, a) stop = Slice(bounds, a, b) same = Equal(first, stop)
        total = If(same) <then_branch = none () => (float[1, 2] z) { z = Identity(nothing) },
            else_branch = some () => (float[1, 2] z) {
                own = Slice(rows, first, stop) z = ReduceSum(own, front) }>
        longer = SequenceInsert(s, total) next = Add(i, one) more = Less(next, bags) }>
    y = ConcatFromSequence<axis = 0>(all)"""


@pytest.mark.parametrize("loop", [SCRIPTED_BAGS, DYNAMO_BAGS], ids=["scripted", "dynamo"])
def test_an_embedding_bag_is_no_loop(server, loop):
    head = f"g (float[9, 2] table, int64[n] ids, int64[b] offsets) => (float[?, 2] y) {NUMBERS}"
    inputs = {"table": normal(9, 2), "ids": np.arange(700) % 9}
    each = [0], [0, 0, 3, 3, 650, 700], [5, 6]
    model = model_of(f"{head} {{ {loop} }}")
    name = check(
        server, model, *(inputs | {"offsets": np.array(at)} for at in each), tolerance=1e-4
    )
    problem(server.post(name, inputs | {"offsets": [4, 2]}), "InvalidParameter")
    other = model_of(f"{head} {{ {loop.replace('first, stop', 'stop, first')} }}")
    problem(server.http.post("/v1/pipelines", json=alone(server, other)), "NotSupported")


def test_an_old_opset_and_functions(server):
    twice = '<domain: "own", opset_import: ["": 11]> Twice (a) => (b) { b = Add(a, a) }'
    graph = """g (float[n, 2, 3] x) => (float[?, ?, ?] y) {
        doubled = own.Twice(x)
        y = Softmax<axis = 1>(doubled) }"""
    check(server, model_of(graph, 11, twice), {"x": normal(4, 2, 3)})


def test_an_operator_that_the_standard_defines_may_have_weights(server):
    b = Builder()
    y = b.GroupNormalization(
        b.input("x", TensorProto.FLOAT, "n", 300, 2), b.random(300), b.random(300), num_groups=3
    )
    model = b.model(y)
    model.opset_import[0].version = 21
    name = check(server, model, {"x": normal(2, 300, 2)})
    assert len(kernels(server, name, n=2)) <= 2


def test_the_standards_attention_stores_no_scores(server):
    graph = """g (float[b, 4, s, 16] q, float[b, 2, t, 16] k, bool[b, 1, s, t] mask)
        => (float[?, ?, ?, ?] y) { y = Attention(q, k, k, mask) }"""
    mask = normal(2, 1, 3, 9) > -1
    mask[1, 0, 2] = False
    inputs = {"q": normal(2, 4, 3, 16), "k": normal(2, 2, 9, 16), "mask": mask}
    found = kernels(server, check(server, model_of(graph, 23), inputs), b=2, s=3, t=9)
    assert "attention" in found
    assert "matmul" not in found


def test_one_refusal_lists_every_operator(server):
    model = model_of("""
        g (float[n] x) => (float[?] y, int64[?, ?] found) {
            [first] a = own.Mystery(x)
            [second] y = own.Mystery(a)
            [where] found = NonZero(x)
            [unused] b = Det(x)
        }""")
    response = server.http.post("/v1/pipelines", json=alone(server, model))
    assert problem(response, "NotSupported")["operators"] == [
        {"operator": "own.Mystery", "nodes": ["first", "second"]},
        {"operator": "NonZero", "nodes": ["where"]},
    ]
    model = model_of("""
        g (float[n] x, int64[1] size) => (float[?] y, float[?] z) {
            [sized] a = Reshape(x, size)
            y = Neg(a)
            [tiny] b = Cast<to = 17>(x)
            z = Cast<to = 1>(b)
        }""")
    detail = problem(server.http.post("/v1/pipelines", json=alone(server, model)), "NotSupported")[
        "detail"
    ]
    assert "Reshape with data that decides its shape (node 'sized')" in detail
    assert "Cast with tensors of float8e4m3fn (node 'tiny')" in detail
