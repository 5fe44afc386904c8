"""One session's state, and the commit that makes running a replay again safe.

A session has two slots of host memory. A replay reads one and writes the other, and only its
success record flips them.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Mapping

from msgspec.structs import replace

from app.engine.pipeline import Pipeline
from app.scheduler.core import Scheduler
from app.scheduler.jobs import Job
from gpu.errors import Code, Failure
from gpu.pipeline.program import Program
from gpu.pipeline.types import Array
from gpu.runtime.arena import whole_pages
from gpu.runtime.contents import chunks
from gpu.runtime.messages import NOWHERE, StateMove

_stamps = itertools.count(1)


class Session:
    def __init__(self, name: str, size: int, memory: int, scheduler: Scheduler) -> None:
        self.name = name
        self.version = 0
        self.lost = False
        self.holder: Pipeline | None = None
        """The generation whose device memory has a newer state than the slot does."""
        self._scheduler = scheduler
        self._size = size
        self._memory = memory
        self._current, self._spare = memory, memory + whole_pages(size)
        self._stamp = next(_stamps)
        self._blank = True

    @classmethod
    async def allocate(cls, name: str, size: int, scheduler: Scheduler) -> Session:
        return cls(name, size, await scheduler.allocate_state(2 * whole_pages(size)), scheduler)

    @property
    def data(self) -> memoryview | None:
        """None for the declared first values. Stale while there is a holder."""
        return None if self._blank else self._slot()

    def restore(self, data: bytearray) -> None:
        self._slot()[:] = data
        self._blank = False

    def overwrite(self, program: Program, arrays: Mapping[str, Array]) -> None:
        for name, region in program.state.items():
            region.view(self._slot())[...] = arrays[name]
        self._let_go()
        self._advance(next(_stamps))

    async def prepare(self, pipeline: Pipeline, job: Job) -> Job:
        """Tells a job where its state comes from and goes to."""
        if self._blank:
            await asyncio.to_thread(write_first_values, pipeline.program, self._slot())
            self._blank = False
        source = NOWHERE if self.holder else self._current
        target = NOWHERE if stays_on_device(pipeline, job) or job.check else self._spare
        move = StateMove(source, target, self._stamp, next(_stamps))
        return replace(job, move=move, repeatable=pipeline.program.checkpoint or job.check)

    def commit(self, pipeline: Pipeline, job: Job) -> None:
        if job.move.target != NOWHERE:
            self._current, self._spare = self._spare, self._current
        elif not self.holder:
            self.holder = pipeline
            pipeline.users.add(self)
            self._scheduler.keep_loaded(pipeline.handle, True)
        self._advance(job.move.next_stamp)

    def lose(self) -> None:
        self.lost = True
        self._let_go()

    async def sync_to_host(self) -> None:
        """Copies the state from its holder to the slot."""
        if holder := self.holder:
            if not await self._scheduler.save_state(holder.handle, self._stamp, self._current):
                self.lost = True
            self._let_go()

    def require(self) -> None:
        if self.lost:
            raise self.loss()

    def loss(self) -> Failure:
        why = "it has no checkpoint, and a launch failed or its worker restarted"
        return state_lost(self.name, why)

    def free(self) -> None:
        self._let_go()
        self._scheduler.free_state(self._memory, (self._current, self._spare))

    def _slot(self) -> memoryview:
        return self._scheduler.bytes_at(self._current, self._size)

    def _advance(self, stamp: int) -> None:
        self.version += 1
        self._stamp = stamp
        self._blank = self.lost = False

    def _let_go(self) -> None:
        if holder := self.holder:
            self.holder = None
            self._scheduler.keep_loaded(holder.handle, False)
            holder.release(self)


def stays_on_device(pipeline: Pipeline, job: Job) -> bool:
    """Only the main worker keeps state: the others come and go."""
    return not (pipeline.program.checkpoint or job.variant.eager or pipeline.status.isolated)


def write_first_values(program: Program, slot: memoryview) -> None:
    for name, contents in program.state_contents.items():
        at = program.state[name].offset
        for chunk in chunks(contents):
            slot[at : at + len(chunk)] = chunk
            at += len(chunk)


def state_lost(session: str, why: str) -> Failure:
    return Failure(
        Code.StateLost, f"the state of session '{session}' is lost: {why}", session=session
    )
