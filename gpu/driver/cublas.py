"""Matrix products through cuBLAS. The library is large, so only a worker that needs it imports."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nvmath.bindings import cublas

from gpu.driver.interface import GEMM_CALL, DriverError, Gemm
from gpu.driver.status import Status

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
"""`cudaDataType`, from library_types.h."""
_STATUSES = {
    cublas.Status.ALLOC_FAILED: Status.OUT_OF_MEMORY,
    cublas.Status.INVALID_VALUE: Status.INVALID_VALUE,
    cublas.Status.ARCH_MISMATCH: Status.NOT_SUPPORTED,
    cublas.Status.NOT_SUPPORTED: Status.NOT_SUPPORTED,
}


@contextmanager
def _calling(call: str) -> Iterator[None]:
    """cuBLAS's own failure never counts as losing the context: the next driver call would say."""
    try:
        yield
    except cublas.cuBLASError as error:
        status = _STATUSES.get(error.status, Status.ILLEGAL_STATE)
        name = cublas.Status(error.status).name
        raise DriverError(status, call, f"{call} returned CUBLAS_STATUS_{name}") from error
    except RuntimeError as error:  # From the bindings, for a library that is missing.
        detail = f"cuBLAS does not load: {error}"
        raise DriverError(Status.SHARED_OBJECT_INIT_FAILED, call, detail) from error


class Cublas:
    """One handle in the current context. It lasts until the process ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # The stream and the workspace are settings of the handle.
        with _calling("cublasCreate"):
            self._handle = cublas.create()
            # Else the parts of a long sum of halves may be added up in half precision.
            cublas.set_math_mode(self._handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)

    def enqueue(self, stream: int, work: Gemm) -> None:
        """cuBLAS is column-major, so it sees each matrix transposed, and (AB)' is B'A'."""
        target, left, right = work.target, work.left, work.right
        dtype, types = _DATA_TYPES[work.dtype], cublas.ComputeType
        scalar: type[ctypes.c_float | ctypes.c_double] = ctypes.c_float
        if work.dtype == "float64":
            scalar, compute = ctypes.c_double, types.COMPUTE_64F
        elif work.dtype == "float32" and work.tf32:
            compute = types.COMPUTE_32F_FAST_TF32
        else:
            compute = types.COMPUTE_32F
        alpha, beta = scalar(1), scalar(0)
        with self._lock, _calling(GEMM_CALL):
            cublas.set_stream(self._handle, stream)  # It resets the workspace, so it goes first.
            cublas.set_workspace(self._handle, work.workspace, work.workspace_size)
            cublas.gemm_strided_batched_ex(
                self._handle,
                cublas.Operation.T if right.transposed else cublas.Operation.N,
                cublas.Operation.T if left.transposed else cublas.Operation.N,
                work.n,
                work.m,
                work.k,
                ctypes.addressof(alpha),
                *(right.address, dtype, right.leading, right.stride),
                *(left.address, dtype, left.leading, left.stride),
                ctypes.addressof(beta),
                *(target.address, _DATA_TYPES[work.result], target.leading, target.stride),
                work.batch,
                compute,
                cublas.GemmAlgo.DEFAULT,
            )
