"""The functions of cuBLAS and NVML that graphreel calls, by the rules of their own manuals."""

import ctypes
from ctypes import c_char_p, c_double, c_float, c_int, c_int64, c_uint
from types import SimpleNamespace

from gpu.driver.interface import DriverError, Gemm, Matrix
from tests.standin import functions
from tests.standin.functions import device, machine, put

TYPES = {0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
FULL_PRECISION_SUMS = 16
INVALID_VALUE = 7
NVML_NOT_FOUND, NVML_NOT_LOADED = 6, 9

handles = []


def install(**settings):
    functions.others.update(globals())
    functions.install(**settings)
    ctypes.CDLL("libcublas.so.13", ctypes.RTLD_GLOBAL)  # The bindings prefer one that is loaded.


def cublasCreate_v2(out):
    device().load_cublas()
    handles.append(SimpleNamespace(math=0, stream=None, workspace=None))
    put(out, len(handles))


def cublasSetMathMode(handle, mode: c_int):
    handles[handle - 1].math = mode


def cublasSetStream_v2(handle, stream):
    vars(handles[handle - 1]).update(stream=stream, workspace=None)


def cublasSetWorkspace_v2(handle, address, size):
    if address % 256:
        return INVALID_VALUE
    handles[handle - 1].workspace = address, size
    return 0


def cublasGemmStridedBatchedEx(
    handle, transa: c_int, transb: c_int, m: c_int, n: c_int, k: c_int, alpha,
    a, a_type: c_int, lda: c_int, stride_a: c_int64,
    b, b_type: c_int, ldb: c_int, stride_b: c_int64, beta,
    c, c_type: c_int, ldc: c_int, stride_c: c_int64,
    batch: c_int, compute: c_int, algorithm: c_int,
):  # fmt: skip
    """C = op(A) op(B), where element (i, j) of a matrix is at i + j * ld."""
    state, dtype = handles[handle - 1], TYPES[a_type]
    allowed = {"float64": [COMPUTE_64F], "float32": [COMPUTE_32F, COMPUTE_32F_FAST_TF32]}
    assert compute in allowed.get(dtype, [COMPUTE_32F]) and a_type == b_type
    assert (state.math, algorithm) == (FULL_PRECISION_SUMS, -1)
    scalar = c_double if compute == COMPUTE_64F else c_float
    assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)
    target = Matrix(c, ldc, stride_c, transposed=True)
    left, right = Matrix(a, lda, stride_a, not transa), Matrix(b, ldb, stride_b, not transb)
    types = dtype, TYPES[c_type], compute == COMPUTE_32F_FAST_TF32
    work = Gemm(target, left, right, m, n, k, batch, *types, *state.workspace)
    try:
        device().enqueue(state.stream, work)
    except DriverError:
        return INVALID_VALUE
    return 0


def nvmlInit_v2():
    return 0 if machine.nvml else NVML_NOT_LOADED


def nvmlShutdown():
    return 0


def nvmlDeviceGetHandleByPciBusId_v2(pci: c_char_p, out):
    for card in machine.gpus:
        if card.pci == pci.decode().upper():
            return put(out, 1 + card.index)
    return NVML_NOT_FOUND


def nvmlDeviceGetIndex(card, out):
    put(out, card - 1, c_uint)
