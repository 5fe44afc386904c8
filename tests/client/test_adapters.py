"""Kernels of the real Triton, Numba and Warp, none of which needs a GPU to compile."""

import math
import subprocess
import sys

import numpy as np
import pytest
import triton
import triton.language as tl
import warp as wp
from numba import cuda
from triton.backends.compiler import GPUTarget

import graphreel
from graphreel.adapters import Array, from_numba, from_triton, from_warp
from tests.harness import ROOT

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def run(server, tmp_path_factory):
    with graphreel.Client(server.url) as client, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_HOME", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        patch.setattr(wp.config, "kernel_cache_dir", str(tmp_path_factory.mktemp("warp")))
        yield lambda document, **inputs: client.submit(document)(**inputs)


def compiled(function, types, attrs=None, **constants):
    signature = dict(
        zip(function.arg_names, [*types.split(), *["constexpr"] * len(constants)], strict=True)
    )
    source = triton.compiler.ASTSource(function, signature, constants, attrs)
    return from_triton(triton.compile(source, target=GPUTarget("cuda", 80, 32)))


@triton.jit
def multiply(a, b, c, m, K: tl.constexpr, N: tl.constexpr):
    rows, columns, depth = (
        tl.program_id(0) * 32 + tl.arange(0, 32),
        tl.arange(0, N),
        tl.arange(0, 16),
    )
    total = tl.zeros((32, N), tl.float32)
    for start in range(0, K, 16):
        left = tl.load(a + rows[:, None] * K + start + depth, mask=rows[:, None] < m, other=0)
        total += tl.dot(left, tl.load(b + (start + depth[:, None]) * N + columns))
    tl.store(c + rows[:, None] * N + columns, total, mask=rows[:, None] < m)


@triton.jit
def shift(x, y, n, by, negate, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < n) + by
    tl.store(y + at, tl.where(negate, -value, value), mask=at < n)


def test_two_triton_kernels_in_one_pipeline(run):
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    product = compiled(multiply, "*fp16 *fp16 *fp32 i32", aligned, K=64, N=32)
    shifted = compiled(shift, "*kfp32 *fp32 i64 fp32 u1", BLOCK=128)
    document = {
        "inputs": {"a": "float16[m, 64]", "b": "float16[64, 32]", "by": "float32"},
        "buffers": {"c": "float32[m, 32]"},
        "outputs": {"y": "float32[m, 32]"},
    }
    document["steps"] = [
        product.step(document, "a", "b", "c", "m", grid="cdiv(m, 32)", reads=["a", "b"]),
        shifted.step(document, "c", "y", "m * 32", "by / 2", True, grid="cdiv(m, 4)"),
    ]
    a, b = (RNG.integers(-3, 4, shape).astype(np.float16) for shape in ((45, 64), (64, 32)))
    np.testing.assert_array_equal(run(document, a=a, b=b, by=3)["y"], -(a @ b + 1.5))
    with pytest.raises(graphreel.InvalidParameter, match="takes a tensor of float16"):
        run(document | {"inputs": document["inputs"] | {"b": "float32[64, 32]"}})
    with pytest.raises(TypeError, match=r"multiply\(a, b, c, m\) takes 4 arguments"):
        product.step(document, "a", grid=1)


def test_what_triton_was_told_to_assume_is_checked(run):
    multiples = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    kernel = compiled(shift, "*fp32 *fp32 i32 fp32 u1", multiples, BLOCK=512)
    document = {"inputs": {"x": "float32[n]", "k": "int32"}, "outputs": {"y": "float32[n]"}}
    document["steps"] = [kernel.step(document, "x[k:]", "y", "n - k", 1, False, grid=1)]
    x = np.arange(20, dtype=np.float32)
    assert run(document, x=x, k=4)["y"].tolist() == [*range(5, 21), 0, 0, 0, 0]
    for k, words in (0, "compiled to assume"), (2, "for alignment"):
        with pytest.raises(graphreel.InvalidParameter, match=words):
            run(document, x=x, k=k)


@cuda.jit
def turn(z, by, weights, out, options):
    i, j = cuda.grid(2)
    if i < out.shape[0] and j < out.shape[1]:
        value = abs(z[i] * by + 1) * math.exp(weights[-1 - j]) + weights.size
        out[i, j] = options[1] - value if options[0] else value


@cuda.jit
def total(x, out):
    tile = cuda.shared.array(0, np.int32)
    tile[cuda.threadIdx.x] = x[cuda.grid(1)]
    cuda.syncthreads()
    cuda.atomic.add(out, 0, tile[cuda.blockDim.x - 1 - cuda.threadIdx.x])
    cuda.cg.this_grid().sync()
    out[1 + cuda.blockIdx.x] = out[0]


def test_numba_arrays_tuples_and_complex_numbers(run):
    types = "(complex64[:], complex64, float64[::1], float32[:, ::1], Tuple((boolean, int16)))"
    kernel = from_numba(turn, types)
    document = {
        "inputs": {"z": "float32[n, 2]", "w": "float64[2, m]"},
        "outputs": {"y": "float32[n - 1, m]"},
    }
    arguments = "z[1:]", [0, 2], "w[1]", "y", [True, "-n"]
    document["steps"] = [kernel.step(document, *arguments, threads=["n", "m"])]
    z, w = RNG.random((20, 2), np.float32), RNG.random((2, 3))
    expected = -20 - abs(z[1:].view(np.complex64) * 2j + 1) * np.exp(w[1, ::-1]) - 3
    np.testing.assert_allclose(run(document, z=z, w=w)["y"], expected, rtol=1e-6)
    with pytest.raises(TypeError, match=r"'z' of turn takes float32\[:, 2\], but w is float64"):
        kernel.step(document, "w", *arguments[1:], grid=1)


def test_a_numba_kernel_synchronizes_its_grid(run):
    document = {"inputs": {"x": "int32[96]"}, "outputs": {"y": "int32[4]"}}
    kernel = from_numba(total, "void(int32[:], int32[:])")
    document["steps"] = [
        {"compute": "twice = 2 * x"},
        kernel.step(document, Array("twice", "int32[96]"), "y", grid=3, block=32, shared=128),
    ]
    assert run(document, x=np.arange(96, dtype=np.int32))["y"].tolist() == [96 * 95] * 4


@cuda.jit(device=True)
def halved(value):
    return value / np.float16(2)


@cuda.jit
def halve(x, y):
    y[cuda.grid(1)] = halved(x[cuda.grid(1)]) + x[0]


def test_numba_calls_its_own_library_for_halves(run):
    document = {"inputs": {"x": "float16[3]"}, "outputs": {"y": "float16[3]"}}
    kernel = from_numba(halve, "void(float16[:], float16[:])")
    document["steps"] = [kernel.step(document, "x", "y", grid=1, block=3)]
    assert run(document, x=np.float16([1, 2, 3]))["y"].tolist() == [1.5, 2, 2.5]


@wp.struct
class Field:
    pull: wp.vec3
    masses: wp.array(dtype=wp.float64)
    on: bool


@wp.kernel
def push(x: wp.array2d(dtype=wp.vec3), field: Field, dt: float, y: wp.array2d(dtype=wp.vec3)):
    i, j = wp.tid()
    if field.on:
        y[i, j] = x[i, j] + field.pull * dt / float(field.masses[j])


@wp.kernel
def row_sums(x: wp.array2d(dtype=float), sums: wp.array(dtype=float)):
    row = wp.tid()
    wp.tile_store(sums, wp.tile_sum(wp.tile_load(x[row], shape=100, storage="shared")), offset=row)


def test_warp_arrays_structs_and_tiles(run):
    document = {
        "inputs": {
            "x": "float32[n, 2, 3]",
            "m": "float64[2]",
            "t": "float32[n, 100]",
            "dt": "float32",
        },
        "outputs": {"y": "float32[n, 2, 3]", "sums": "float32[n]"},
    }
    field = {"pull": [0, -8, "n"], "masses": "m", "on": True}
    document["steps"] = [
        from_warp(push).step(document, "x", field, "dt", "y", dim=["n", 2]),
        from_warp(row_sums, block_dim=64).step(document, "t", "sums", dim=["n", 64]),
    ]
    x, t = (RNG.integers(9, size=shape).astype(np.float32) for shape in ((150, 2, 3), (150, 100)))
    result = run(document, x=x, m=np.array([1.0, 4.0]), t=t, dt=0.5)
    np.testing.assert_array_equal(result["y"], x + np.outer([1, 0.25], [0, -4, 75]))
    np.testing.assert_array_equal(result["sums"], t.sum(axis=1))


@pytest.mark.host
def test_the_adapters_import_none_of_the_tools():
    script = "import sys, graphreel.adapters; print({'triton', 'numba', 'warp'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "client") == b"set()\n"
    )
