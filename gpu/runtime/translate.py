"""Turns the driver's errors into the catalogue's failures."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpu.driver.interface import DriverError
from gpu.driver.status import STICKY, Status, meaning_of, name_of
from gpu.errors import Code, Failure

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
    failure = Failure(
        _AT_STAGE.get((stage, status), code),
        error.detail or f"{error.call} returned {name_of(status)}: {meaning_of(status)}",
        stage=stage,
        cuda={"code": int(status), "name": name_of(status), "call": error.call},
        **(error.report | members),
    )
    if failure.code in (Code.GraphLaunch, Code.KernelLaunch):
        if status not in STICKY:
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


def poisons_context(failure: Failure) -> bool:
    return failure.cuda is not None and failure.cuda["code"] in STICKY
