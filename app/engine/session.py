"""One session's state in host memory, and the commit that makes running a replay again safe.

A replay starts from the slot's data and leaves only what changed beside it. Its success applies
that, to the state file first.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from app.engine.pipeline import Pipeline, StateSpec
from app.scheduler.core import Scheduler
from app.scheduler.jobs import Job
from app.store.checkpoints import Checkpoint, SessionKey
from app.store.sessions import Claim
from app.store.state_files import StateFile, StateFiles
from gpu.errors import Code, Failure
from gpu.pipeline.program import Program
from gpu.pipeline.types import Array
from gpu.runtime.contents import chunks
from gpu.runtime.messages import StateMove
from gpu.runtime.state_slot import StateSlot

T = TypeVar("T")

_QUICK_COPY = 512 << 10
"""More bytes than this are copied in a thread, so that other requests go on."""
_stamps = itertools.count(1)


class Mark(Enum):
    """Whether the store takes its own copy for the latest."""

    CLEAN = auto()
    DIRTY = auto()
    UNSURE = auto()


class Session:
    """Its owner lets one request at a time use it. Only `snapshot` may come in between."""

    def __init__(
        self, name: str, claim: Claim, spec: StateSpec, start: int, scheduler: Scheduler
    ) -> None:
        self.name = name
        self.claim = claim
        self.spec = spec
        self.version = 0
        self.used: float | None = None
        """For a sequence, the time of its last request."""
        self.lost = False
        self.mark = Mark.DIRTY
        self.changed_at = self.saved_at = time.monotonic()
        self.saved_version: int | None = None
        self._scheduler = scheduler
        self._start = start
        self._slot = StateSlot(spec.layout, scheduler.bytes_at(start, spec.layout.slot_size), 0)
        self._stamp = 0
        self._program = 0
        """The handle of the one that it ran on last."""
        self._file: StateFile | None = None
        self._copying = asyncio.Lock()

    async def fill(
        self, program: Program, arrays: Mapping[str, Array], version: int, files: StateFiles
    ) -> None:
        """Sets it to `arrays`, and to their first values for tensors that are not among them."""
        spec, file = self.spec, None
        await self.sync_to_host()  # Or a later eviction would write the old state over the new.
        if spec.checkpoint:
            key = SessionKey(self.claim.pipeline, self.name)
            create = partial(files.create, key, self.claim.epoch, spec.schema, spec.layout)
            file = await asyncio.to_thread(create, sequence=self.used is not None)

        def write() -> None:
            write_state(program, spec, arrays, self._slot.data)
            if file:
                file.fill(self._slot.data)

        async with self._copying:
            try:
                await _copy(write, spec.layout.size)
            except BaseException:
                await _delete(file)
                raise
            self._slot.stamp = self._stamp = next(_stamps)
            self._advance(version)
            old, self._file = self._file, file
            if old:
                self.publish()
        await _delete(old)

    def publish(self) -> None:
        """Makes its file count. Until then, a kill leaves the session as it was before `fill`."""
        if self._file:
            self._file.set_version(self.version)

    async def prepare(self, pipeline: Pipeline, job: Job) -> Job:
        """Tells a job where its state is, and what to do with its changes."""
        # Only the main worker keeps state: the others come and go.
        commits = self.spec.checkpoint or job.variant.eager or pipeline.status.isolated
        if commits or pipeline.handle != self._program:
            await self.sync_to_host()
        self.require()
        self._program = pipeline.handle
        next_stamp = 0 if job.is_dry_run else next(_stamps)
        move = StateMove(self._start, commits and not job.is_dry_run, self._stamp, next_stamp)
        return replace(job, move=move, repeatable=self.spec.checkpoint or job.is_dry_run)

    async def commit(self, move: StateMove) -> None:
        slot, version = self._slot, self.version + 1

        def apply() -> None:
            if self._file:
                self._file.commit(version, *changes)
            slot.apply(move.next_stamp)

        async with self._copying:
            if move.commit:
                changes = slot.changes()
                await _copy(apply, changes[1].nbytes)
            self._stamp = move.next_stamp
            self._advance(version)

    @property
    def is_on_host(self) -> bool:
        return self._slot.stamp == self._stamp

    async def sync_to_host(self) -> None:
        """Has the slot hold the state, if only a device does."""
        if not (self.is_on_host or self.lost):
            await self._scheduler.save_state(self._start)
            self.lost = not self.is_on_host

    async def snapshot(self) -> Checkpoint:
        """A copy of what the slot holds."""
        async with self._copying:
            data = await _copy(self._slot.data.copy, self.spec.layout.size)
            return Checkpoint(self.spec.schema, self.version, data.data, self.used)

    def require(self) -> None:
        if self.lost:
            why = "it has no checkpoint, and a launch failed or its worker restarted"
            raise state_lost(self.name, why)

    async def free(self, *, leave_file: bool = False) -> None:
        """Frees its memory. A file that is left is for `StateFiles.recover`."""
        async with self._copying:
            self._scheduler.free_state(self._start)
            file, self._file = self._file, None
        await (asyncio.to_thread(file.leave) if file and leave_file else _delete(file))

    def _advance(self, version: int) -> None:
        self.version, self.lost, self.changed_at = version, False, time.monotonic()


def write_state(program: Program, spec: StateSpec, arrays: Mapping[str, Array], to: Array) -> None:
    for name, region in spec.layout.regions.items():
        if name in arrays:
            region.view(to)[...] = arrays[name]
            continue
        at = region.offset
        for chunk in chunks(program.state_contents[name]):
            to[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
            at += len(chunk)


def state_lost(session: str, why: str, saved_version: int | None = None) -> Failure:
    detail = f"the state of session '{session}' is lost: {why}"
    failure = Failure(Code.StateLost, detail, session=session, saved_version=saved_version)
    if saved_version is not None:
        failure.hint = (
            "Go back to `saved_version` with POST on the state route's /restore, "
            "or reset the state with DELETE, or set it with PUT."
        )
    return failure


async def _copy(work: Callable[[], T], size: int) -> T:
    return work() if size <= _QUICK_COPY else await asyncio.to_thread(work)


async def _delete(file: StateFile | None) -> None:
    if file:
        await _copy(file.delete, file.label.size)
