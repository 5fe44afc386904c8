"""The names that errors give for the driver calls behind a piece of work."""

from __future__ import annotations

from gpu.driver.interface import GEMM_CALL, Gemm, Kernel, Memcpy, Work


def enqueue_call(work: Work | Gemm) -> str:
    if isinstance(work, Gemm):
        return GEMM_CALL
    if isinstance(work, Kernel):
        return "cuLaunchKernelEx" if work.has_attributes else "cuLaunchKernel"
    return "cuMemcpyAsync" if isinstance(work, Memcpy) else f"cuMemsetD{8 * work.width}Async"
