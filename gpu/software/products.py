"""What stands in for cuBLAS: NumPy, called from a command buffer as a kernel of one block."""

from __future__ import annotations

import ctypes
import os
import pickle
import traceback
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray

from gpu.driver.interface import Gemm, Matrix
from gpu.software.handles import invalid

_RESULTS = {
    "float16": ("float16", "float32"),
    "bfloat16": ("bfloat16", "float32"),
    "float32": ("float32",),
    "float64": ("float64",),
}
_LENGTH = ctypes.sizeof(ctypes.c_uint64)
_TF32_DROPPED = 13
"""The low bits of a float32 that a tensor core does not read."""


def operands(work: Gemm) -> list[tuple[Matrix, int, int, np.dtype[Any]]]:
    """The target, then the left and the right, each with its rows, columns and type."""
    if work.result not in _RESULTS.get(work.dtype, ()):
        raise invalid(f"cuBLAS has no product of {work.dtype} that gives {work.result}")
    dtype, result = np.dtype(work.dtype), np.dtype(work.result)
    m, n, k = work.m, work.n, work.k
    return [(work.target, m, n, result), (work.left, m, k, dtype), (work.right, k, n, dtype)]


def span(matrix: Matrix, rows: int, columns: int, dtype: np.dtype[Any], batch: int) -> int:
    """The bytes from a batch's first element to the end of its last."""
    lines, length = (columns, rows) if matrix.transposed else (rows, columns)
    sizes = lines, length, matrix.leading, batch
    if min(sizes) < 1 or max(sizes) >= 2**31 or matrix.leading < length or matrix.stride < 0:
        raise invalid(f"cuBLAS refuses lines of {length} that are {matrix.leading} apart")
    if matrix.address % dtype.itemsize:
        raise invalid(f"{matrix.address:#x} is misaligned for {dtype}")
    return ((batch - 1) * matrix.stride + (lines - 1) * matrix.leading + length) * dtype.itemsize


def record(work: Gemm) -> bytes:
    """The launch record for `ENTRY`. The addresses in `work` are the host's."""
    pickled = pickle.dumps(work)
    return bytes(ctypes.c_uint64(len(pickled))) + pickled


def _view(
    matrix: Matrix, rows: int, columns: int, dtype: np.dtype[Any], batch: int
) -> NDArray[Any]:
    memory = (ctypes.c_char * span(matrix, rows, columns, dtype, batch)).from_address(
        matrix.address
    )
    steps = (1, matrix.leading) if matrix.transposed else (matrix.leading, 1)
    strides = [step * dtype.itemsize for step in (matrix.stride, *steps)]
    return np.ndarray((batch, rows, columns), dtype, memoryview(memory), strides=strides)


def _as_multiplied(matrix: NDArray[Any], tf32: bool) -> NDArray[Any]:
    if matrix.itemsize < 4:
        return matrix.astype(np.float32)
    if not tf32 or matrix.itemsize > 4:
        return matrix
    bits = matrix.view(np.uint32) + (1 << _TF32_DROPPED - 1) >> _TF32_DROPPED << _TF32_DROPPED
    return np.where(np.isnan(matrix), matrix, bits.view(np.float32))


def _multiply(launch: int, *_: int) -> int:
    try:
        length = ctypes.c_uint64.from_address(launch).value
        work: Gemm = pickle.loads(ctypes.string_at(launch + _LENGTH, length))
        target, left, right = (_view(*operand, work.batch) for operand in operands(work))
        # Whole matrices of a batch at a time, a few million elements of them.
        together = max(1, (1 << 22) // (left[0].size + right[0].size + target[0].size))
        with np.errstate(all="ignore"):
            for first in range(0, work.batch, together):
                part = slice(first, first + together)
                factors = (_as_multiplied(each[part], work.tf32) for each in (left, right))
                target[part] = np.matmul(*factors)
    except BaseException:  # ctypes would swallow it, and the replay would seem to succeed.
        traceback.print_exc()
        os._exit(1)
    return 0


_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)(_multiply)
ENTRY = ctypes.cast(_CALLBACK, ctypes.c_void_p).value or 0
