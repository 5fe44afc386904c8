"""The one catalogue of failures, and the exception that carries one to the client."""

from __future__ import annotations

import errno
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypedDict


@dataclass(frozen=True)
class Entry:
    status: int
    stage: str | None
    """None where the failure can arise at any stage."""
    title: str
    hint: str
    members: tuple[str, ...] = ()
    """What the problem document may hold beside the common members."""
    aliases: tuple[str, ...] = ()
    """Other names for the same failure in the Rust GPU crates."""
    retryable: bool = False
    recorded: bool = True
    """False for refusals that are only counted in metrics."""


_DRIVER_HINT = "Try again. If it persists, check `cuda.name` and the driver's health (nvidia-smi)."
_KERNEL_HINT = 'Replay with "mode": "check" to find the source line, and fix the kernel.'
_FAULT_MEMBERS = ("kernel", "round", "file", "line", "block", "thread", "field")


class Code(Enum):
    GraphCreate = Entry(500, "create", "Could not create the graph", _DRIVER_HINT, retryable=True)
    GraphCapture = Entry(
        500, "capture", "Could not capture the graph", _DRIVER_HINT, retryable=True
    )
    GraphInstantiate = Entry(
        500, "instantiate", "Could not instantiate the graph", _DRIVER_HINT, retryable=True
    )
    GraphLaunch = Entry(500, "launch", "The graph launch failed", _KERNEL_HINT, _FAULT_MEMBERS)
    KernelLaunch = Entry(
        500, "launch", "A kernel launch failed", _KERNEL_HINT, (*_FAULT_MEMBERS, "stdout")
    )
    OutOfMemory = Entry(
        507,
        None,
        "Out of device memory",
        "Delete a pipeline or use smaller tensors.",
        ("requested", "available", "field"),
    )
    MemoryAllocation = Entry(
        500,
        "allocate",
        "Could not allocate or pin memory",
        "Try again. If it persists, check the locked-memory limit (ulimit -l) and `cuda.name`.",
        ("field",),
        ("GpuAlloc",),
        retryable=True,
    )
    HostToDevice = Entry(
        500, "upload", "A copy to the device failed", _DRIVER_HINT, ("field",), ("Transfer",), True
    )
    DeviceToHost = Entry(
        500, "download", "A copy to the host failed", _DRIVER_HINT, ("field",), ("Transfer",), True
    )
    StreamCreate = Entry(500, "stream", "Could not create a stream", _DRIVER_HINT, retryable=True)
    StreamSync = Entry(
        500, "sync", "Could not wait for a stream", _DRIVER_HINT, (), ("GpuSync",), True
    )
    Validation = Entry(
        422,
        "validate",
        "The document is not valid",
        "Correct each entry of `errors`; its pointer says where it is.",
        ("errors",),
    )
    InvalidParameter = Entry(
        422,
        "validate",
        "An argument or input does not fit",
        "Send what `expected` describes for `field`.",
        ("field", "expected", "got", "module"),
    )
    InvalidLaunchConfig = Entry(
        422,
        "validate",
        "The launch is past the device's limits",
        "Bring the grid, the block or the shared memory down to `limit`.",
        ("kernel", "field", "limit", "got"),
    )
    RegisterAllocation = Entry(
        422,
        "validate",
        "The block needs too many registers",
        "Use a smaller block, or give the kernel __launch_bounds__.",
        ("kernel", "registers", "limit", "got"),
    )
    NvrtcCompilation = Entry(
        422,
        "compile",
        "The source does not compile",
        "Fix the lines that `diagnostics` names.",
        ("diagnostics", "log", "module"),
    )
    CodeGen = Entry(
        422,
        "compile",
        "A compute step cannot be lowered",
        "Rewrite the expression, or write this step as a kernel.",
    )
    PtxGeneration = Entry(
        500,
        "compile",
        "The compiler died or gave no code",
        "Try again. If it persists, simplify the source or raise --compile-memory.",
        aliases=("ProgramInfoNotAvailable",),
        retryable=True,
    )
    KernelNotFound = Entry(
        422,
        "compile",
        "No such kernel",
        "Name one of `kernels`, with its namespace and template arguments.",
        ("kernel", "kernels", "module"),
        ("FunctionNotFound",),
    )
    InvalidPtxVersion = Entry(
        422,
        "load",
        "The PTX version is not supported",
        "Generate older PTX, or upgrade the server's nvidia-nvjitlink package.",
        ("major", "minor", "module"),
    )
    InvalidTarget = Entry(
        422,
        "load",
        "The code targets another GPU",
        "Set `.target` to this device's architecture or an older one.",
        ("target", "module"),
    )
    PtxLoad = Entry(422, "load", "The PTX is malformed", "Fix what `log` names.", ("log", "module"))
    ModuleLoad = Entry(500, "load", "Could not load the module", _DRIVER_HINT, retryable=True)
    NotSupported = Entry(
        422,
        None,
        "Not supported here",
        "Do without the named feature, or use a device that has it.",
        ("feature", "file", "line", "kernel", "module", "operators"),
        ("Opencl3",),
    )
    DeviceNotFound = Entry(
        422,
        "device",
        "No such device",
        "Pick one of those that `graphreel devices` lists.",
        ("index", "count"),
    )
    InvalidId = Entry(
        422,
        "device",
        "The device id is malformed",
        "Give auto, cuda, software, an index, a UUID, or a PCI id such as e3:00.",
    )
    UnsupportedVendor = Entry(
        422,
        "device",
        "The card is not NVIDIA's",
        "Pick one of those that `graphreel devices` lists.",
        ("vendor",),
    )
    CudaNotAvailable = Entry(
        503,
        "device",
        "CUDA is not available",
        "Install NVIDIA driver 580 or later, or use --device software.",
        aliases=("CudaUnavailable",),
    )
    DeviceInit = Entry(
        503,
        "device",
        "Could not open the device",
        "Check the device with nvidia-smi, and that no other process holds it exclusively.",
        aliases=("DeviceCreation", "DeviceInfoNotAvailable"),
        retryable=True,
    )
    CudaDriver = Entry(500, None, "A driver call failed", _DRIVER_HINT, (), ("Cuda",), True)
    Io = Entry(
        500,
        None,
        "Storage failed",
        "Check the free space of the data directory and that the database is up, then try again.",
        retryable=True,
    )
    Internal = Entry(
        500,
        None,
        "A bug in graphreel",
        "Report it with the server's log line for this failure id.",
        aliases=("Generic",),
    )
    LoopLimit = Entry(
        422,
        "launch",
        "A loop passed its limit",
        "Make the loop clear its flag, or raise its `max`.",
        ("limit",),
    )
    Timeout = Entry(
        504,
        "launch",
        "The work took too long and was stopped",
        "Look for an endless loop, send less work, or raise the server's timeout.",
        ("limit", "kernel", "round"),
    )
    WorkerLost = Entry(
        503,
        "launch",
        "The worker died",
        "Try again; a new worker is starting.",
        retryable=True,
    )
    Conflict = Entry(
        409,
        None,
        "The request conflicts with what the server holds",
        "Read the current pipeline or state, then send the request again.",
        ("state_version",),
    )
    StateLost = Entry(
        409,
        None,
        "The session's state is lost",
        "Reset the state with DELETE, or set it with PUT, on the pipeline's state route.",
        ("session", "saved_version"),
    )
    PreconditionFailed = Entry(
        412,
        None,
        "The pipeline is not the one that If-Match names",
        "Read the pipeline again, and send its current ETag.",
    )
    TooLarge = Entry(
        413,
        "validate",
        "Too large",
        "Stay under `limit`, or raise that setting on the server.",
        ("limit",),
    )
    Unauthorized = Entry(
        401,
        None,
        "The token is missing or wrong",
        "Send `Authorization: Bearer` with the server's token.",
        recorded=False,
    )
    Forbidden = Entry(
        403,
        None,
        "Forbidden",
        "Call the server by its loopback address, or start it with a token.",
        recorded=False,
    )
    NotFound = Entry(
        404, None, "Not found", "Check the name; /docs lists the routes.", recorded=False
    )
    MethodNotAllowed = Entry(
        405, None, "Method not allowed", "Use a method from the Allow header.", recorded=False
    )
    Overloaded = Entry(
        429,
        None,
        "The server is at capacity",
        "Wait for the time in Retry-After, then try again.",
        ("limit",),
        retryable=True,
        recorded=False,
    )


class CudaStatus(TypedDict):
    code: int
    name: str
    call: str


class Failure(Exception):
    """What went wrong, where, and what to do about it. Survives pickling between processes."""

    def __init__(
        self,
        code: Code,
        detail: str,
        *,
        hint: str | None = None,
        status: int | None = None,
        stage: str | None = None,
        step: str | None = None,
        pipeline: str | None = None,
        digest: str | None = None,
        cuda: CudaStatus | None = None,
        **members: Any,
    ) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.hint = hint or code.value.hint
        self.status = status or code.value.status
        self.stage = stage or code.value.stage
        self.step = step
        self.pipeline = pipeline
        self.digest = digest
        """That of the document concerned."""
        self.recorded = code.value.recorded
        self.cuda = cuda
        self.members = members
        self.failure_id: str | None = None
        """Given by the failure log."""

    def __str__(self) -> str:
        return f"{self.code.name}: {self.detail}"

    def problem(self) -> dict[str, Any]:
        """The RFC 9457 problem document."""
        return {
            "type": f"/v1/errors/{self.code.name}",
            "title": self.code.value.title,
            "status": self.status,
            "code": self.code.name,
            "detail": self.detail,
            "hint": self.hint,
            "failure_id": self.failure_id,
            "pipeline": self.pipeline,
            "digest": self.digest,
            "stage": self.stage,
            "step": self.step,
            "retryable": self.code.value.retryable,
            "cuda": self.cuda,
            **self.members,
        }


def as_failure(error: Exception) -> Failure:
    """The error itself if it is a Failure. Else it is the cause of one, most likely `Internal`."""
    if isinstance(error, Failure):
        return error
    failure = Failure(Code.Internal, f"unexpected {type(error).__name__}")
    if lacks_descriptors(error):
        hint = "Try again. If it persists, raise the server's limit on open files (ulimit -n)."
        failure = Failure(Code.Overloaded, "the server has run out of descriptors", hint=hint)
    elif isinstance(error, MemoryError) or "can't start new thread" in str(error):
        hint = "Send less, or raise the server's limits on memory and threads (ulimit -v, -u)."
        failure = Failure(Code.OutOfMemory, "the server has run out of host memory", hint=hint)
    failure.__cause__ = error
    return failure


def lacks_descriptors(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def in_bytes(size: int) -> str:
    """A size as messages spell it, such as `1.2 GiB`."""
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"
