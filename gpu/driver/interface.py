"""What the runtime asks of a device, in the CUDA driver's own terms.

Handles and addresses are plain integers. A call that fails raises `DriverError`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

Dim3: TypeAlias = tuple[int, int, int]
NodeKind: TypeAlias = Literal["kernel", "memcpy", "memset", "conditional", "empty"]


@dataclass(frozen=True)
class LaunchLimits:
    """The defaults are an H100's."""

    block_threads: int = 1024
    block: Dim3 = (1024, 1024, 64)
    grid: Dim3 = (2**31 - 1, 65535, 65535)
    block_registers: int = 65536
    shared: int = 49152
    shared_opt_in: int = 232448
    multiprocessor_threads: int = 2048
    multiprocessor_blocks: int = 32
    multiprocessor_shared: int = 233472


@dataclass(frozen=True)
class DeviceInfo:
    kind: Literal["cuda", "software"]
    ordinal: int
    """Its number among the devices of its kind."""
    name: str
    uuid: str
    pci: str | None
    memory: int
    arch: int = 90
    limits: LaunchLimits = field(default_factory=LaunchLimits)
    multiprocessors: int = 132
    """The default is an H100's, so that the software device runs the kernels that one would."""
    small_copy: int = 0
    """Up to this many elements, a kernel copies or fills sooner than a node of that kind does."""


class DriverError(Exception):
    """A CUresult other than success, and the call that returned it."""

    def __init__(
        self, status: int, call: str, detail: str = "", *, node: int | None = None, **report: Any
    ) -> None:
        super().__init__(status, call, detail)
        self.status = status
        self.call = call
        self.detail = detail
        self.node = node
        """The graph node at fault, where the driver names one."""
        self.report = report
        """What else the device knows. A load gives `log`, `feature`, `line`, `major`, `minor` or
        `target`. A fault on the software device gives `file`, `line`, `block`, `thread`, and
        `allocation`: the address of the one that was misused."""


class Kernel(NamedTuple):
    function: int
    grid: Dim3
    block: Dim3
    shared: int
    args: tuple[bytes, ...]
    """One entry a parameter, of exactly its size."""
    read_only: tuple[int, ...] = ()
    """Which arguments point to memory that must not be written. Hardware cannot enforce it."""


class Memcpy(NamedTuple):
    """Either end is device or host memory, told apart by address. A graph needs it pinned."""

    target: int
    source: int
    size: int


class Memset(NamedTuple):
    target: int
    value: int
    width: int
    """Bytes an element: 1, 2 or 4."""
    elements: int


Work: TypeAlias = Kernel | Memcpy | Memset


class Finding(NamedTuple):
    """A flaw that does not stop a kernel."""

    code: Literal["BankConflict", "SharedMemoryRace"]
    file: str | None
    line: int | None
    detail: str


class Driver(Protocol):
    """One context on one device.

    Two threads share it: one builds and frees while the other launches and polls. They never
    use the same stream, graph or exec at once. `free`, `unpin`, `load_module`, `unload_module`
    and `function` wait for all running work, and may keep the other thread from launching.
    """

    info: DeviceInfo

    def attach_thread(self) -> None:
        """Makes the context current on the calling thread."""

    # Memory

    def free_memory(self) -> int: ...
    def alloc(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def pin(self, address: int, size: int) -> int:
        """Registers whole pages of host memory; returns the address that kernels know them by."""

    def unpin(self, address: int) -> None: ...

    # Modules

    def load_module(self, cubin: bytes, ptx: str) -> int:
        """Hardware loads the cubin, or the PTX where the cubin is empty."""

    def unload_module(self, module: int) -> None: ...
    def function(self, module: int, name: str) -> int:
        """The kernel of that mangled name, fully loaded, so that a capture may launch it."""

    def allow_shared(self, function: int, size: int) -> None:
        """Opts in to `size` bytes of dynamic shared memory."""

    def variable(self, module: int, name: str) -> int:
        """The address of a `__device__` or `__constant__` variable."""

    # Streams and events

    def create_stream(self) -> int:
        """A non-blocking stream."""

    def destroy_stream(self, stream: int) -> None: ...
    def enqueue(self, stream: int, work: Work) -> None: ...
    def is_idle(self, stream: int) -> bool: ...
    def synchronize(self, stream: int) -> None: ...
    def create_event(self) -> int: ...
    def destroy_event(self, event: int) -> None: ...
    def record_event(self, event: int, stream: int) -> None: ...
    def wait_event(self, stream: int, event: int) -> None: ...

    # Graphs

    def create_graph(self) -> int: ...
    def destroy_graph(self, graph: int) -> None: ...
    def begin_capture(self, stream: int, graph: int) -> None:
        """Captures into `graph`, in thread-local mode."""

    def end_capture(self, stream: int) -> None:
        """If this fails the graph is gone, and must not be destroyed."""

    def capture_tail(self, stream: int) -> list[int]:
        """The nodes that the stream's next captured work would wait for."""

    def set_capture_tail(self, stream: int, nodes: Sequence[int]) -> None: ...
    def add_node(self, graph: int, after: Sequence[int], work: Work) -> int: ...
    def set_node(self, node: int, work: Work) -> None:
        """Changes a node in its graph, which no exec sees until `update`."""

    def create_condition(self, graph: int) -> int:
        """A handle for a conditional node that `graph` will hold. It starts each launch at 0."""

    def add_conditional(
        self, graph: int, after: Sequence[int], condition: int, *, loop: bool, bodies: int
    ) -> tuple[int, list[int]]:
        """Adds a WHILE or IF node; returns it and its empty bodies, which it owns."""

    def nodes(self, graph: int) -> dict[int, NodeKind]: ...
    def edges(self, graph: int) -> list[tuple[int, int]]: ...

    # Executable graphs

    def instantiate(self, graph: int) -> int: ...
    def destroy_exec(self, executable: int) -> None: ...
    def upload(self, executable: int, stream: int) -> None: ...
    def launch(self, executable: int, stream: int) -> None: ...
    def patch(self, executable: int, node: int, work: Work) -> None:
        """Changes later launches. `node` is of the graph that the exec was instantiated from."""

    def update(self, executable: int, graph: int) -> bool:
        """Takes every parameter from `graph`; False, changing nothing, if it does not fit."""

    # Diagnostics

    def take_stdout(self) -> str:
        """What finished kernels have printed since the last call, up to a fixed size."""

    def take_findings(self) -> list[Finding]:
        """Likewise for findings. Only a software device opened for checking has any."""
