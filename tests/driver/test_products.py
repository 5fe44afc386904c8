"""cuBLAS's products, on any device."""

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.driver.interface import Gemm, Matrix, Memcpy
from gpu.driver.status import Status
from tests.driver.rig import Rig, refused

WORKSPACE = 4 << 20
TYPES = [
    ("float16", "float16"),
    ("float16", "float32"),
    ("bfloat16", "bfloat16"),
    ("bfloat16", "float32"),
    ("float32", "float32"),
    ("float64", "float64"),
]


@pytest.fixture(scope="module", autouse=True)
def cublas(driver):
    driver.load_cublas()


def upload(rig, array):
    address = rig.empty(array.nbytes)
    rig.run(Memcpy(address, array.ctypes.data, array.nbytes))
    return address


def download(rig, address, like):
    array = np.empty_like(like)
    rig.run(Memcpy(array.ctypes.data, address, array.nbytes))
    return array


def square(rig, left, right, tf32=False):
    n, dtype = len(left), left.dtype.name
    matrices = (Matrix(upload(rig, each), n, 0) for each in (np.zeros_like(left), left, right))
    return Gemm(*matrices, n, n, n, 1, dtype, dtype, tf32, rig.empty(WORKSPACE), WORKSPACE)


@settings(max_examples=40)
@given(st.sampled_from(TYPES), st.tuples(*[st.integers(1, 7)] * 4), st.integers(0, 2**32))
def test_padded_transposed_and_broadcast_operands(driver, module, types, sizes, seed):
    """Small integers, so that every type is exact. What lies between the target's rows stays."""
    (dtype, result), (m, n, k, batch), rng = types, sizes, np.random.default_rng(seed)

    def operand(rows, columns, dtype, is_target=False):
        transposed, broadcast = (0, 0) if is_target else rng.integers(2, size=2)
        lines, length = (columns, rows) if transposed else (rows, columns)
        shape = 1 if broadcast else batch, lines + rng.integers(2), length + rng.integers(3)
        stored = rng.integers(-4, 5, shape).astype(dtype)
        view = stored[:, :lines, :length]
        stride = 0 if broadcast else stored[0].size
        matrix = Matrix(upload(rig, stored), int(shape[2]), stride, bool(transposed))
        return matrix, view.mT if transposed else view, stored

    with Rig(driver, module) as rig:
        (left, a, _), (right, b, _) = operand(m, k, dtype), operand(k, n, dtype)
        target, c, expected = operand(m, n, result, is_target=True)
        workspace = rig.empty(WORKSPACE), WORKSPACE
        rig.run(Gemm(target, left, right, m, n, k, batch, dtype, result, False, *workspace))
        c[...] = a.astype(float) @ b.astype(float)
        assert download(rig, target.address, expected).tobytes() == expected.tobytes()


def test_float32_keeps_its_precision_unless_tf32_is_allowed(rig):
    left, right = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    exact, errors = left.astype(float) @ right, []
    for tf32 in False, True:
        rig.run(product := square(rig, left, right, tf32))
        errors.append(abs(download(rig, product.target.address, left) - exact).max())
    assert errors[0] < 1e-4 and errors[1] < 0.1
    assert errors[1] > 1e-3 or rig.driver.info.arch < 80


def test_a_product_runs_as_a_child_graph_in_a_loop(rig, driver):
    ones, count = np.ones((2, 2), np.float32), rig.ints(0)
    product = square(rig, ones, ones)
    child, graph = rig.new_graph(), rig.new_graph()
    driver.begin_capture(rig.stream, child)
    driver.enqueue(rig.stream, product)
    driver.end_capture(rig.stream)

    test = rig.kernel("set_if_below", condition := driver.create_condition(graph), count, 5)
    _, start = rig.chain(test, graph=graph)
    _, (body,) = driver.add_conditional(graph, start, condition, loop=True, bodies=1)
    node = driver.add_child(body, [], child)
    feed_back = Memcpy(product.left.address, product.target.address, ones.nbytes)
    rig.chain(feed_back, rig.affine(count, 1, 1), test, graph=body, after=[node])
    rig.replay(rig.instantiate(graph))
    assert driver.nodes(body)[node] == "child"
    assert download(rig, product.target.address, ones).tolist() == [[32, 32], [32, 32]]


def test_rows_that_overlap_are_refused(rig):
    product = square(rig, *np.ones((2, 4, 4), np.float32))
    with refused(Status.INVALID_VALUE) as caught:
        rig.run(product._replace(left=product.left._replace(leading=3)))
    assert caught.value.call == "cublasGemmStridedBatchedEx"
