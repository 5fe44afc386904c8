"""What a caller gives the scheduler, and what it gets back. Mostly plain data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from msgspec import Struct

from gpu.driver.interface import DeviceInfo
from gpu.errors import Failure
from gpu.pipeline.plan import Layout, Values
from gpu.pipeline.types import Array
from gpu.runtime.messages import STATELESS, StateMove
from gpu.software import describe_software_device

CHECKER = describe_software_device(0)
"""The device on which a job with `check` runs."""


def target_of(device: DeviceInfo) -> Hashable:
    """Equal for devices that run the same build of a program."""
    return device.arch, device.multiprocessors, device.limits


class ProgramSpec(Struct, frozen=True):
    """A compiled pipeline. The scheduler passes it to workers, and never looks inside."""

    pickled: Mapping[Hashable, bytes]
    """By `target_of`."""
    devices: tuple[int, ...]
    """Where it may run, as positions in `Scheduler.devices`, the preferred one first."""
    scalars: tuple[str, ...]
    scalar_format: str
    loads_at_capture: bool = False
    """Whether a capture may load a library's code, which waits for running replays."""
    blobs: frozenset[str] = frozenset()
    state_size: int = 0
    """What one session takes of a device."""
    slot_size: int = 0
    """What one session takes of host memory."""


class GraphVariant(Struct, frozen=True):
    """All the jobs that one graph serves."""

    program: int
    """The handle that `Scheduler.register` gave."""
    layout: Layout
    dims: Values
    eager: bool
    """It runs in a worker apart, one job at a time."""
    profile: bool
    key: str
    """Equal for equal variants, and quick to hash."""

    @classmethod
    def of(
        cls,
        program: int,
        layout: Layout,
        dims: Values,
        *,
        eager: bool = False,
        profile: bool = False,
    ) -> GraphVariant:
        return cls(
            program, layout, dims, eager, profile, repr((program, layout.key, eager, profile))
        )


class Ladder(Struct, frozen=True):
    """The graphs in which jobs that differ only along one dim can run together."""

    dim: str
    sizes: tuple[int, ...]
    """Rising."""
    variants: tuple[GraphVariant, ...]
    """One for each size."""
    inputs: tuple[int | None, ...]
    """The dim's axis in each. Jobs must agree on an input that lacks it."""
    outputs: Mapping[str, int]


class Job(Struct, frozen=True, gc=False):
    """One replay. Its inputs must not change until it ends, since a fault may run it again."""

    variant: GraphVariant
    inputs: Sequence[Array]
    """In the order of the layout's."""
    scalars: bytes
    launches: int = 1
    ladder: Ladder | None = None
    """Lets it share a launch."""
    check: bool = False
    """Runs it on a software device that collects findings."""
    move: StateMove = STATELESS
    repeatable: bool = True
    """False if a launch that does not finish leaves no state to start from again."""

    @property
    def is_dry_run(self) -> bool:
        """Whether its changes to state are forgotten."""
        return self.check or self.variant.profile


class Completion(Struct, frozen=True, gc=False):
    outputs: Mapping[str, Array]
    """Views of a lane's staging, valid only until `Ticket.finish` returns."""
    device: str
    captured: bool
    launched: int
    """By `perf_counter_ns`, which is one clock for all the processes of a machine."""
    run_ns: int
    stdout: str | None = None
    findings: list[dict[str, Any]] | None = None
    profile: list[dict[str, Any]] | None = None
    batched: int = 1
    """How many jobs shared its launch."""


class Environment(Protocol):
    """What the scheduler needs of the server around it."""

    def report(self, failure: Failure) -> None:
        """Takes a fault of a device itself, after which jobs just run again."""

    async def verify(self, blobs: frozenset[str]) -> None:
        """Raises if a blob that a worker is about to read is damaged."""


class Ticket(Protocol):
    """The way back to whoever submitted a job."""

    def finish(self, outcome: Completion | Failure) -> None:
        """Takes the job's outcome. It is called exactly once, and must not raise."""

    def has_left(self) -> bool:
        """Whether nobody wants the outcome any more."""


@dataclass(slots=True)
class ProgramStatus:
    captures: int = 0
    updates: int = 0
    """Captures that reused an evicted exec."""
    graphs: int = 0
    isolated: bool = False
    batches: list[int] = field(default_factory=lambda: [0] * 18)
    """Launches that jobs could share, by the bit length of how many did."""
    batched_jobs: int = 0
    """The jobs of all those launches."""
    last_captured: Values | None = None


@dataclass(slots=True)
class Memory:
    total: int
    used: int


@dataclass(slots=True)
class WorkerStatus:
    pid: int | None
    restarts: int


@dataclass(slots=True)
class DeviceStatus:
    index: int
    kind: Literal["cuda", "software"]
    name: str
    uuid: str
    pci: str | None
    memory: Memory
    worker: WorkerStatus
    pinned: int
    graphs: int
    evictions: int
    faults: int
    """Errors of the hardware or its driver, for which no kernel is to blame."""
