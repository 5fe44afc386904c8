"""The names that errors give for the driver calls behind a piece of work."""

from __future__ import annotations

from gpu.driver.interface import Kernel, Memcpy, Work


def enqueue_call(work: Work) -> str:
    if isinstance(work, Kernel):
        return "cuLaunchKernel"
    return "cuMemcpyAsync" if isinstance(work, Memcpy) else f"cuMemsetD{8 * work.width}Async"
