"""One exception for each code of the server's catalogue.

Error
├── ServerError       a reply that reports a failure; each code below is a subclass
└── ConnectionFailed  no reply came
"""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """What the client raises when a request does not succeed."""


class ConnectionFailed(Error, ConnectionError):
    """The server could not be reached, or the connection broke before the reply was complete."""


class ServerError(Error):
    """A problem document. Each member is an attribute, which is None if the server left it out."""

    code: str
    status: int
    title: str
    detail: str
    hint: str | None = None
    failure_id: str | None = None
    pipeline: str | None = None
    digest: str | None = None
    stage: str | None = None
    step: str | None = None
    retryable: bool = False
    cuda: dict[str, Any] | None = None
    time: str | None = None
    """Only on entries of the failure log."""

    def __init__(self, problem: dict[str, Any]) -> None:
        super().__init__(problem)
        vars(self).update(problem)
        self.problem = problem

    def __str__(self) -> str:
        lines = [f"{self.detail} (step {self.step})" if self.step else self.detail]
        lines += [f"  {line}" for line in self._particulars() if line not in self.detail]
        return "\n".join([*lines, f"hint: {self.hint}"] if self.hint else lines)

    def _particulars(self) -> list[str]:
        return [
            *("{pointer}: {detail}".format_map(each) for each in self.problem.get("errors", ())),
            *(
                "{file}:{line}: {message}".format_map(each)
                for each in self.problem.get("diagnostics", ())
            ),
        ]


def error_from(problem: dict[str, Any]) -> ServerError:
    """A code that is newer than this client gives a plain ServerError."""
    return _BY_CODE.get(problem["code"], ServerError)(problem)


class GraphCreate(ServerError):
    """Could not create the graph."""


class GraphCapture(ServerError):
    """Could not capture the graph."""


class GraphInstantiate(ServerError):
    """Could not instantiate the graph."""


class GraphLaunch(ServerError):
    """The graph launch failed."""

    kernel: str | None = None
    round: list[int] | None = None
    file: str | None = None
    line: int | None = None
    block: list[int] | None = None
    thread: list[int] | None = None
    field: str | None = None


class KernelLaunch(ServerError):
    """A kernel launch failed."""

    kernel: str | None = None
    round: list[int] | None = None
    file: str | None = None
    line: int | None = None
    block: list[int] | None = None
    thread: list[int] | None = None
    field: str | None = None
    stdout: str | None = None


class OutOfMemory(ServerError):
    """Out of device memory."""

    requested: int | None = None
    available: int | None = None
    field: str | None = None


class MemoryAllocation(ServerError):
    """Could not allocate or pin memory."""

    field: str | None = None


class HostToDevice(ServerError):
    """A copy to the device failed."""

    field: str | None = None


class DeviceToHost(ServerError):
    """A copy to the host failed."""

    field: str | None = None


class StreamCreate(ServerError):
    """Could not create a stream."""


class StreamSync(ServerError):
    """Could not wait for a stream."""


class Validation(ServerError):
    """The document is not valid."""

    errors: list[dict[str, str]] | None = None


class InvalidParameter(ServerError):
    """An argument or input does not fit."""

    field: str | None = None
    expected: Any = None
    got: Any = None
    module: str | None = None


class InvalidLaunchConfig(ServerError):
    """The launch is past the device's limits."""

    kernel: str | None = None
    field: str | None = None
    limit: Any = None
    got: Any = None


class RegisterAllocation(ServerError):
    """The block needs too many registers."""

    kernel: str | None = None
    registers: int | None = None
    limit: Any = None
    got: Any = None


class NvrtcCompilation(ServerError):
    """The source does not compile."""

    diagnostics: list[dict[str, Any]] | None = None
    log: str | None = None
    module: str | None = None


class CodeGen(ServerError):
    """A compute step cannot be lowered."""


class PtxGeneration(ServerError):
    """The compiler died or gave no code."""


class KernelNotFound(ServerError):
    """No such kernel."""

    kernel: str | None = None
    kernels: list[str] | None = None
    module: str | None = None


class InvalidPtxVersion(ServerError):
    """The PTX version is not supported."""

    major: int | None = None
    minor: int | None = None
    module: str | None = None


class InvalidTarget(ServerError):
    """The code targets another GPU."""

    target: str | None = None
    module: str | None = None


class PtxLoad(ServerError):
    """The PTX is malformed."""

    log: str | None = None
    module: str | None = None


class ModuleLoad(ServerError):
    """Could not load the module."""


class NotSupported(ServerError):
    """Not supported here."""

    feature: str | None = None
    line: int | None = None
    file: str | None = None
    kernel: str | None = None
    module: str | None = None
    operators: list[dict[str, Any]] | None = None


class DeviceNotFound(ServerError):
    """No such device."""

    index: int | None = None
    count: int | None = None


class InvalidId(ServerError):
    """The device id is malformed."""


class UnsupportedVendor(ServerError):
    """The card is not NVIDIA's."""

    vendor: str | None = None


class CudaNotAvailable(ServerError):
    """CUDA is not available."""


class DeviceInit(ServerError):
    """Could not open the device."""


class CudaDriver(ServerError):
    """A driver call failed."""


class Io(ServerError):
    """Storage failed."""


class Internal(ServerError):
    """A bug in graphreel."""


class LoopLimit(ServerError):
    """A loop passed its limit."""

    limit: Any = None


class Timeout(ServerError):
    """The work took too long and was stopped."""

    limit: Any = None
    kernel: str | None = None
    round: list[int] | None = None


class WorkerLost(ServerError):
    """The worker died."""


class Conflict(ServerError):
    """The request conflicts with what the server holds."""

    state_version: int | None = None


class StateLost(ServerError):
    """The session's state is lost."""

    session: str | None = None
    saved_version: int | None = None


class PreconditionFailed(ServerError):
    """The pipeline is not the one that If-Match names."""


class TooLarge(ServerError):
    """Too large."""

    limit: Any = None


class Unauthorized(ServerError):
    """The token is missing or wrong."""


class Forbidden(ServerError):
    """Forbidden."""


class NotFound(ServerError):
    """Not found."""


class MethodNotAllowed(ServerError):
    """Method not allowed."""


class Overloaded(ServerError):
    """The server is at capacity."""

    limit: Any = None


_BY_CODE = {kind.__name__: kind for kind in ServerError.__subclasses__()}
