"""One generation of a pipeline: a document, its program, and who is using it."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from app.engine.shapes import Shapes
from app.scheduler.core import Scheduler
from app.scheduler.jobs import ProgramSpec
from app.scheduler.tasks import spawn
from app.store.core import StoredPipeline
from app.store.state_schema import schema_of
from gpu.errors import Failure
from gpu.pipeline.program import Program
from gpu.runtime.state_slot import StateLayout


@dataclass(slots=True)
class Counters:
    replays: int = 0
    failures: int = 0
    queue_ns: int = 0
    run_ns: int = 0
    total_ns: int = 0
    """With the way back from the worker, and the commit."""
    latency: list[int] = field(default_factory=lambda: [0] * 64)
    """Replays by the bit length of their nanoseconds."""


@dataclass(frozen=True)
class StateSpec:
    """Equal for generations that can use the same session as it lies."""

    schema: str
    slot_size: int
    checkpoint: bool
    layout: StateLayout = field(compare=False)

    @classmethod
    def of(cls, program: Program) -> StateSpec | None:
        if not program.state:
            return None
        layout = StateLayout(program)
        return cls(schema_of(layout.regions), layout.slot_size, program.checkpoint, layout)


class Pipeline:
    """It is registered with the scheduler until it has been retired and its last user has gone."""

    def __init__(
        self,
        stored: StoredPipeline,
        program: Program,
        spec: ProgramSpec,
        scheduler: Scheduler,
        shown: frozenset[str],
    ) -> None:
        self.stored = stored
        self.name = stored.name
        self.program = program
        self.shown = shown
        """The temporaries that this build keeps, if it is not the one that is served."""
        self.handle = scheduler.register(spec)
        self.status = scheduler.program_status(self.handle)
        self.shapes = Shapes(program, self.handle)
        self.state = StateSpec.of(program)
        self.counters = Counters()
        self.users: set[object] = set()
        """Replays and whatever else needs it. Leave by `release`."""
        self.turn = asyncio.Lock() if program.exclusive else None
        """Held by its one running replay, if replays change its modules' variables."""
        self._scheduler = scheduler
        self._retired = False

    def blame(self, failure: Failure) -> None:
        """Names the pipeline in a failure, and counts it."""
        failure.pipeline, failure.digest = self.name, self.stored.digest
        self.counters.failures += failure.recorded

    def release(self, user: object) -> None:
        self.users.remove(user)
        if self._retired and not self.users:
            spawn(self._scheduler.unregister(self.handle))

    async def retire(self) -> None:
        """Frees it now if nothing is using it, and else once its last user has gone."""
        self._retired = True
        if not self.users:
            await self._scheduler.unregister(self.handle)
