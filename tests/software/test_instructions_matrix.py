"""wmma, and mma.sync with ldmatrix, against NumPy. Small integers keep every product exact."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.software.launching import module_of

C_TYPES = {np.float16: "__half", bfloat16: "__nv_bfloat16", np.float32: "float"}

# Shape, input type, accumulator type, and whether A, B and C are row-major.
WMMA = [
    ((16, 16, 16), np.float16, np.float32, (True, False, True)),
    ((16, 16, 16), np.float16, np.float32, (False, True, False)),
    ((16, 16, 16), np.float16, np.float16, (True, True, True)),
    ((32, 8, 16), np.float16, np.float32, (True, True, False)),
    ((8, 32, 16), np.float16, np.float16, (False, False, True)),
    ((16, 16, 16), bfloat16, np.float32, (True, False, True)),
    ((8, 32, 16), bfloat16, np.float32, (False, True, True)),
]
STRIDE = 40
MMA = [
    (depth, source, total)
    for depth in (8, 16)
    for source, total in (("f16", "f32"), ("f16", "f16"), ("bf16", "f32"))
] + [(8, "tf32", "f32"), (32, "s8", "s32")]
QUAD_PAIRS = [("row", "col", "f32"), ("col", "row", "f16")]
LDMATRIX = [(count, transposed) for count in (1, 2, 4) for transposed in (False, True)]
DTYPES = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32}
DTYPES |= {"tf32": np.float32, "s8": np.int8, "s32": np.int32}


def wmma_kernel(number, shape, source, total, row_major):
    shape, source, total = ", ".join(map(str, shape)), C_TYPES[source], C_TYPES[total]
    a, b, c = ("row_major" if is_row else "col_major" for is_row in row_major)
    return f"""
    __global__ void wmma{number}(const {source}* a, const {source}* b, {total}* c) {{
        __shared__ __align__(32) {source} staged[32 * {STRIDE}];
        for (int i = threadIdx.x; i < 32 * {STRIDE}; i += 32) staged[i] = b[i];
        __syncwarp();
        fragment<matrix_a, {shape}, {source}, {a}> left;
        fragment<matrix_b, {shape}, {source}, {b}> right;
        fragment<accumulator, {shape}, {total}> sum;
        load_matrix_sync(left, a, {STRIDE});
        load_matrix_sync(right, staged, {STRIDE});
        load_matrix_sync(sum, c, {STRIDE}, mem_{c});
        mma_sync(sum, left, right, sum);
        for (int i = 0; i < sum.num_elements; i++) sum.x[i] += sum.x[i];
        store_matrix_sync(c, sum, {STRIDE}, mem_{c});
    }}"""


def registers(name, count):
    return "{" + ", ".join(f"{name}{i}" for i in range(count)) + "}"


def register_kernel(name, counts, code):
    """Each lane loads a0.., b0.. and c0.. from its row of three arrays, and stores c0.. back."""
    lines = [".reg .b32 a<4>, b<4>, c<8>;"]
    for slot, (operand, count) in enumerate(zip("abc", counts, strict=True)):
        lines += [f"ld.b32 {operand}{i}, [%{slot}+{4 * i}];" for i in range(count)]
    lines += [code, *(f"st.b32 [%2+{4 * i}], c{i};" for i in range(counts[2]))]
    rows = ", ".join(f'"l"({x} + {n} * threadIdx.x)' for x, n in zip("abc", counts, strict=True))
    return f"""
    __global__ void {name}(const unsigned* a, const unsigned* b, unsigned* c) {{
        __shared__ uint4 tile[32];
        asm volatile("{{ {" ".join(lines)} }}" :: {rows},
            "r"((unsigned)__cvta_generic_to_shared(tile + (threadIdx.x ^ 5))) : "memory");
    }}"""


def mma_kernel(number, depth, source, total):
    row = depth * np.dtype(DTYPES[source]).itemsize
    counts = row // 8, row // 16, np.dtype(DTYPES[total]).itemsize
    a, b, c = map(registers, "abc", counts)
    opcode = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{source}.{source}.{total}"
    return register_kernel(f"mma{number}", counts, f"{opcode} {c}, {a}, {b}, {c};")


def quad_pair_kernel(number, a_layout, b_layout, total):
    counts = 2, 2, 2 * np.dtype(DTYPES[total]).itemsize
    a, b, c = map(registers, "abc", counts)
    opcode = f"mma.sync.aligned.m8n8k4.{a_layout}.{b_layout}.{total}.f16.f16.{total}"
    return register_kernel(f"quad_pairs{number}", counts, f"{opcode} {c}, {a}, {b}, {c};")


def ldmatrix_kernel(number, count, transposed):
    form = f"sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    store_row = f"st.shared.v4.b32 [%3], {registers('a', 4)}; bar.warp.sync -1;"
    code = f"{store_row} ldmatrix.{form} {registers('c', count)}, [%3];"
    return register_kernel(f"ldmatrix{number}", (4, 0, count), code)


module = module_of(
    "#include <cuda_bf16.h>\n#include <mma.h>\nusing namespace nvcuda::wmma;\n"
    + "".join(wmma_kernel(number, *case) for number, case in enumerate(WMMA))
    + "".join(mma_kernel(number, *case) for number, case in enumerate(MMA))
    + "".join(ldmatrix_kernel(number, *case) for number, case in enumerate(LDMATRIX))
    + "".join(quad_pair_kernel(number, *case) for number, case in enumerate(QUAD_PAIRS))
    + register_kernel("transpose", (1, 0, 1), "movmatrix.sync.aligned.m8n8.trans.b16 c0, a0;")
    + register_kernel(
        "stmatrix",
        (4, 0, 4),
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%3], {a0, a1, a2, a3};"
        "bar.warp.sync -1; ld.shared.v4.b32 {c0, c1, c2, c3}, [%3];",
    ),
    arch=90,
)


def matrices(m, n, k):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape) for shape in ((m, k), (k, n), (m, n))]


def padded(matrix, row_major, dtype):
    matrix = matrix if row_major else matrix.T
    memory = np.full((32, STRIDE), 99, dtype)
    memory[: matrix.shape[0], : matrix.shape[1]] = matrix
    return memory


def fragments(matrix, run=2):
    """The ISA's layout: tiles of 8 rows, downward first; 4 lanes have a `run` of each row."""
    height, width = matrix.shape
    corners = [(r, c) for c in range(0, width, 4 * run) for r in range(0, height, 8)]
    return np.hstack([matrix[r : r + 8, c : c + 4 * run].reshape(32, run) for r, c in corners])


@pytest.mark.parametrize("number", range(len(WMMA)))
def test_wmma(module, number):
    shape, source, total, row_major = WMMA[number]
    a, b, c = matrices(*shape)
    arrays = list(map(padded, (a, b, c), row_major, (source, source, total)))
    module.run(f"wmma{number}", *arrays)
    np.testing.assert_array_equal(arrays[2], padded(2 * (a @ b + c), row_major[2], total))


@pytest.mark.parametrize("number", range(len(MMA)))
def test_mma(module, number):
    depth, source, total = MMA[number]
    a, b, c = matrices(16, 8, depth)
    sums = fragments(c).astype(DTYPES[total])
    dtype = np.dtype(DTYPES[source])
    factors = (fragments(x, 4 // dtype.itemsize).astype(dtype) for x in (a, b.T))
    module.run(f"mma{number}", *factors, sums)
    np.testing.assert_array_equal(sums, fragments(a @ b + c))


@pytest.mark.parametrize("number", range(len(QUAD_PAIRS)))
def test_mma_of_four_products(module, number):
    a_layout, b_layout, total = QUAD_PAIRS[number]
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-4, 5, (4, *shape)) for shape in ((8, 4), (4, 8), (8, 8)))
    lane = np.arange(32)[:, None]
    product, quad, upper, i, j = lane % 16 // 4, lane % 4, lane // 16 * 4, *map(np.arange, (4, 8))
    left = a[product, quad + upper, i] if a_layout == "row" else a[product, i + upper, quad]
    right = b[product, quad, i + upper] if b_layout == "row" else b[product, i, quad + upper]
    row, column = (quad, j) if total == "f16" else ((lane & 1) + (j & 2), (j & 5) + (lane & 2))
    sums = c[product, row + upper, column].astype(DTYPES[total])
    module.run(f"quad_pairs{number}", left.astype(np.float16), right.astype(np.float16), sums)
    np.testing.assert_array_equal(sums, (a @ b + c)[product, row + upper, column])


@pytest.mark.parametrize("number", range(len(LDMATRIX)))
def test_ldmatrix(module, number):
    count, transposed = LDMATRIX[number]
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    out = np.zeros((32, 2 * count), np.uint16)
    module.run(f"ldmatrix{number}", rows, np.uint64(0), out)
    tiles = [tile.T if transposed else tile for tile in rows.reshape(4, 8, 8)[:count]]
    np.testing.assert_array_equal(out, fragments(np.vstack(tiles)))


def test_stmatrix(module):
    tiles = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    rows = np.zeros_like(tiles)
    module.run("stmatrix", fragments(np.vstack(tiles)), np.uint64(0), rows)
    np.testing.assert_array_equal(rows, tiles.transpose(0, 2, 1))


def test_movmatrix(module):
    tile = np.arange(64, dtype=np.uint16).reshape(8, 8)
    out = np.zeros_like(tile)
    module.run("transpose", tile, np.uint64(0), out)
    np.testing.assert_array_equal(out, tile.T)
