"""What the runtime asks of a device, in the CUDA driver's own terms.

Handles and addresses are plain integers. A call that fails raises `DriverError`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

Dim3: TypeAlias = tuple[int, int, int]
NodeKind: TypeAlias = Literal["kernel", "memcpy", "memset", "conditional", "child", "empty"]
EdgeKind: TypeAlias = Literal["ordinary", "programmatic"]

PAGE = 2 << 20
"""What device memory is mapped in."""
ALIGNMENT = 256
"""That of a tensor, as cudaMalloc gives it and so as kernels and cuBLAS may expect it."""
DEFAULT_STACK = 1024
"""The bytes of stack that a context gives each thread at first."""
GEMM_CALL = "cublasGemmStridedBatchedEx"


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
    """Its number among the devices of its kind. A GPU's is nvidia-smi's, not CUDA's."""
    name: str
    uuid: str
    pci: str | None
    memory: int
    arch: int = 90
    limits: LaunchLimits = field(default_factory=LaunchLimits)
    multiprocessors: int = 132
    """The default is an H100's, so that the software device runs the kernels that one would."""
    resident_threads: int = 132 * 2048
    """How many threads it can hold at once. It keeps a stack for every one."""
    small_copy: int = 0
    """Up to this many elements, a kernel copies or fills sooner than a node of that kind does."""
    checks_bounds: bool = False
    """Whether an access outside a tensor faults even where memory is mapped."""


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
    read_only_members: tuple[tuple[int, int], ...] = ()
    """The same for pointers inside arguments: which argument, and the offset in it."""
    programmatic: bool = False
    """It may start before the kernels that it follows have ended, and waits for them itself.

    This and what follows are attributes of a node, which a patch leaves as they were.
    """
    cooperative: bool = False
    cluster: Dim3 | None = None

    @property
    def has_attributes(self) -> bool:
        return self.programmatic or self.cooperative or self.cluster is not None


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
"""What one node does."""


class Matrix(NamedTuple):
    """A batch of row-major matrices, with distances in elements."""

    address: int
    leading: int
    stride: int
    transposed: bool = False


class Gemm(NamedTuple):
    """`target = left @ right`, of [m, k] by [k, n], `batch` times. It may become several nodes."""

    target: Matrix
    left: Matrix
    right: Matrix
    m: int
    n: int
    k: int
    batch: int
    dtype: str
    """The NumPy name of the elements of `left` and `right`. Halves are summed in float32."""
    result: str
    tf32: bool
    workspace: int
    """Device memory that nothing else uses while the product runs."""
    workspace_size: int

    @property
    def form(self) -> Hashable:
        """All that cuBLAS's choice of kernels can depend on."""
        matrices = self.target, self.left, self.right
        aligned = [each._replace(address=each.address % ALIGNMENT) for each in matrices]
        return self._replace(target=aligned[0], left=aligned[1], right=aligned[2], workspace=0)


class Finding(NamedTuple):
    """A flaw that does not stop a kernel."""

    code: Literal["BankConflict", "SharedMemoryRace", "GlobalMemoryRace", "NotANumber"]
    file: str | None
    line: int | None
    detail: str


class Driver(Protocol):
    """One context on one device.

    Two threads at a time share it: one builds and frees while the other launches and polls. They
    never use the same stream, graph or exec at once. These wait for all running work, and may keep
    the other thread from launching: `unpin`, `set_stack`, `load_module`, `unload_module`,
    `function`, `load_cublas`, and the first `enqueue` of a product of any one form.
    """

    info: DeviceInfo

    def attach_thread(self) -> None:
        """Makes the context current on the calling thread."""

    # Memory

    def free_memory(self) -> int: ...
    def reserve(self, size: int) -> int:
        """Addresses with no memory behind them. Here and below, sizes are multiples of `PAGE`."""

    def unreserve(self, address: int, size: int) -> None: ...
    def map(self, address: int, size: int) -> None:
        """Puts new pages behind reserved addresses."""

    def unmap(self, address: int, size: int) -> None:
        """Frees one whole mapping, without waiting for kernels."""

    def protect(self, address: int, size: int) -> None:
        """Makes one whole mapping read-only."""

    def carve(self, address: int, size: int) -> int:
        """Makes a tensor of any bytes of one mapping, and returns the address for work to use.

        On hardware that is `address`. The software device takes the bounds that it checks from it.
        """

    def discard(self, tensor: int) -> None:
        """Undoes `carve`."""

    def set_stack(self, size: int) -> None:
        """Gives each thread so many bytes of local memory, and frees what it had beyond that."""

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

    def load_cublas(self) -> None:
        """Comes before any product, and outside any capture."""

    def variable(self, module: int, name: str) -> int:
        """The address of a `__device__` or `__constant__` variable."""

    # Streams and events

    def create_stream(self) -> int:
        """A non-blocking stream."""

    def destroy_stream(self, stream: int) -> None: ...
    def enqueue(self, stream: int, work: Work | Gemm) -> None: ...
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
    def add_node(self, graph: int, after: Sequence[int], work: Work) -> int:
        """A programmatic kernel can be added only after kernels."""

    def add_child(self, graph: int, after: Sequence[int], child: int) -> int:
        """Adds a node that runs a copy of the graph `child`."""

    def set_node(self, node: int, work: Work) -> None:
        """Changes a node in its graph, which no exec sees until `update`."""

    def create_condition(self, graph: int) -> int:
        """A handle for a conditional node that `graph` will hold. It starts each launch at 0."""

    def add_conditional(
        self, graph: int, after: Sequence[int], condition: int, *, loop: bool, bodies: int
    ) -> tuple[int, list[int]]:
        """Adds a WHILE or IF node; returns it and its empty bodies, which it owns."""

    def nodes(self, graph: int) -> dict[int, NodeKind]: ...
    def edges(self, graph: int) -> dict[tuple[int, int], EdgeKind]: ...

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
