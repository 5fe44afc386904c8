"""A job inside the scheduler, and what the end of a worker says of the jobs that it ran."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from time import perf_counter_ns

from msgspec import Struct
from msgspec.structs import replace

from app.scheduler.jobs import Job, Ticket
from app.scheduler.programs import ProgramRecord
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Values

MAX_WORKERS_LOST = 5
"""A job may be what kills workers, once this many have died under it with no culprit."""


class Attempt(Struct, frozen=True, eq=False):
    """One try at a job. The next try is a changed copy."""

    job: Job
    ticket: Ticket
    program: ProgramRecord
    arrived: int
    devices: tuple[int, ...]
    """Those that may still be tried."""
    workers_lost: int = 0
    time_limit: float | None = None
    """In place of the server's replay timeout."""
    blameless: bool = False
    """If it fails, its parts run again apart, and the guilty one is blamed then."""

    @property
    def can_find_step(self) -> bool:
        """Whether an eager run of it, after a fault, could tell more."""
        variant = self.job.variant
        return self.job.repeatable and (variant.profile or not variant.eager) and not self.blameless

    def values(self) -> Values:
        spec = self.program.spec
        scalars = struct.unpack(spec.scalar_format, self.job.scalars)
        return {**self.job.variant.dims, **dict(zip(spec.scalars, scalars, strict=True))}

    def after_lost_worker(self) -> Attempt:
        return replace(self, workers_lost=self.workers_lost + 1)

    def without(self, device: int) -> Attempt:
        return replace(self, devices=tuple(each for each in self.devices if each != device))

    def drop_if_abandoned(self, patience: float) -> bool:
        """Ends it if its client has left, and says whether it did."""
        failure = abandonment(self.ticket, self.arrived, patience)
        if failure:
            self.ticket.finish(failure)
        return failure is not None


def abandonment(ticket: Ticket, arrived: int, patience: float) -> Failure | None:
    """A job gets some time, since a client may stop sending and still wait for its reply."""
    if perf_counter_ns() - arrived > patience * 1e9 and ticket.has_left():
        return Failure(Code.Overloaded, "the client hung up while its replay was waiting")
    return None


@dataclass
class Crash:
    """Why a worker ended, and what that says of the attempts that were in flight."""

    failure: Failure
    guilty: Attempt | None = None
    suspects: list[Attempt] = field(default_factory=list)
    """Only a run of its own can clear each."""
    bystanders: list[Attempt] = field(default_factory=list)
