"""Turns the driver's errors into the catalogue's failures."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpu.driver.interface import DriverError
from gpu.driver.status import DEVICE_FAULTS, KERNEL_FAULTS, STICKY, Status, meaning_of, name_of
from gpu.errors import Code, Failure, lacks_descriptors

_LAUNCHES = (Code.GraphLaunch, Code.KernelLaunch)
_LAUNCH_HINTS: dict[int, str] = {
    Status.COOPERATIVE_LAUNCH_TOO_LARGE: "All blocks of a grid that synchronizes must fit on the "
    "device at once: launch fewer, and let each loop over the work.",
    Status.INVALID_CLUSTER_SIZE: "Use clusters of at most 8 blocks, and a grid that they divide.",
}
_DEVICE_HINT = "The device or its driver failed, not the pipeline. Try again, and check nvidia-smi."
_AT_STAGE: dict[tuple[str | None, int], Code] = {
    ("load", Status.INVALID_PTX): Code.PtxLoad,
    ("load", Status.UNSUPPORTED_PTX_VERSION): Code.InvalidPtxVersion,
    ("load", Status.NO_BINARY_FOR_GPU): Code.InvalidTarget,
    ("load", Status.NOT_SUPPORTED): Code.NotSupported,
    ("capture", Status.LAUNCH_OUT_OF_RESOURCES): Code.RegisterAllocation,
    ("launch", Status.LAUNCH_OUT_OF_RESOURCES): Code.RegisterAllocation,
}


def translate(
    error: DriverError, code: Code, *, faulted: Code | None = None, **members: Any
) -> Failure:
    """`code` is that of the stage, and `faulted` replaces it if a kernel killed the context."""
    status = error.status
    if faulted and status in STICKY:
        code = faulted
    stage = members.pop("stage", code.value.stage)
    if status == Status.OUT_OF_MEMORY:
        code = Code.OutOfMemory
    elif status in _LAUNCH_HINTS:
        code, members["hint"] = Code.InvalidLaunchConfig, _LAUNCH_HINTS[status]
    elif status in DEVICE_FAULTS:
        code, members["hint"] = Code.CudaDriver if code in _LAUNCHES else code, _DEVICE_HINT
    failure = Failure(
        _AT_STAGE.get((stage, status), code),
        error.detail or f"{error.call} returned {name_of(status)}: {meaning_of(status)}",
        stage=stage,
        cuda={"code": int(status), "name": name_of(status), "call": error.call},
        **(error.report | members),
    )
    if failure.code in _LAUNCHES:
        if status not in KERNEL_FAULTS:
            failure.hint = Code.CudaDriver.value.hint
            return failure
        failure.status = 422
        if error.report.get("line"):
            failure.hint = "Fix the kernel at `line`, or the sizes that its step passes."
    return failure


@contextmanager
def failing_as(code: Code, **members: Any) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        raise translate(error, code, **members) from error


def out_of_resources(error: Exception) -> Failure:
    """For what the operating system refused a worker: memory, a thread or a descriptor."""
    reason = getattr(error, "strerror", None) or str(error) or "out of memory"
    if lacks_descriptors(error):
        hint = "Raise the limit on open files (ulimit -n)."
    elif getattr(error, "errno", None) == errno.EFBIG:
        hint = "Raise the limit on the size of files (ulimit -f)."
    else:
        hint = "Raise the limits on address space (ulimit -v) and threads (ulimit -u)."
    return Failure(Code.DeviceInit, f"the system refused a worker: {reason}", hint=hint)


def is_device_fault(failure: Failure) -> bool:
    """Whether the hardware or its driver failed, so that no pipeline is to blame."""
    return failure.cuda is not None and failure.cuda["code"] in DEVICE_FAULTS


def poisons_context(failure: Failure) -> bool:
    return failure.cuda is not None and failure.cuda["code"] in STICKY
