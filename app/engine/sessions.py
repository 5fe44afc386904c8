"""What requests do with a pipeline's state: replay, read, set, reset and restore a session."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import copy
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from app.engine.open_sessions import OpenSessions
from app.engine.pipeline import Pipeline
from app.engine.replay import Replay
from app.engine.session import Session, write_state
from app.scheduler.core import Scheduler
from app.scheduler.jobs import Completion, Job
from app.scheduler.tasks import spawn
from app.settings import Settings
from app.store.ownership import Elsewhere, Ownership
from app.store.sessions import REDECLARED, Claim, StoredState
from app.store.state_files import StateFiles
from app.store.state_schema import dropped, relabelling
from app.wire.replay import unknown_name
from gpu.errors import Code, Failure
from gpu.pipeline.program import Program
from gpu.pipeline.types import Array, brief, misfit

Arrays = dict[str, Array]

_AFTER_LAUNCH = ("launch", "sync", "upload", "download")


class SessionInfo(NamedTuple):
    name: str
    state_version: int
    sequence: bool
    lost: bool


class _Turn(NamedTuple):
    """One request's sole use of a session."""

    claim: Claim
    pipeline: Pipeline
    schema: str
    name: str
    found: Session | StoredState

    @property
    def exists(self) -> bool:
        return isinstance(self.found, Session) or self.found.schema is not None


class Sessions:
    """Belongs to a pipeline's name, so it outlasts a replace. Sessions run side by side."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        ownership: Ownership,
        scheduler: Scheduler,
        files: StateFiles,
    ) -> None:
        self.newest = 0
        """The handle of the current generation."""
        self._name = name
        self._settings = settings
        self._ownership = ownership
        self._scheduler = scheduler
        self._open = OpenSessions(settings, scheduler, files)
        self._backlogs: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._claim: Claim | None = None
        self._closed: Failure | None = None
        self._discarded = False

    async def replay(self, replay: Replay, job: Job) -> tuple[Completion, int]:
        """Runs a job on its session. Returns what it gave, and the session's version after it."""
        request, name = replay.request, replay.request.options.session
        sequence = request.sequence
        # The backlog waits apart, so that a read or a reset waits only for the running replay.
        backlog = self._backlogs.get(name) or self._backlogs.setdefault(name, asyncio.Lock())
        async with backlog, self._turn(replay.pipeline, name, request.options.if_version) as turn:
            if sequence and not (sequence.starts or turn.exists):
                raise self._never_started(name)
            if turn.exists and not (sequence and sequence.starts):
                return await self._step(turn, await self._opened(turn), replay, job)
            # Only success puts a session that starts afresh in the place of the old one.
            used = time.time() if sequence else None
            draft = await self._open.draft(*turn[:2], name, {}, turn.found.version, used)
            try:
                return await self._step(turn, draft, replay, job)
            finally:
                if self._open.by_name.get(name) is not draft:
                    await draft.free()

    async def _step(
        self, turn: _Turn, session: Session, replay: Replay, job: Job
    ) -> tuple[Completion, int]:
        is_draft = self._open.by_name.get(turn.name) is not session
        job = await session.prepare(turn.pipeline, job)
        if not job.is_dry_run:
            await self._open.mark_dirty(session)
        try:
            completion = await replay.run(self._scheduler, job, self._settings.replay_timeout)
            if not (turn.claim.held() or self._discarded):
                detail = "this replica's lease on the state ran out; the state did not advance"
                raise Failure(Code.WorkerLost, detail, hint="Try again.")
        except Failure as failure:
            if not job.repeatable:
                session.lost |= failure.code is Code.StateLost or failure.stage in _AFTER_LAUNCH
                if failure.code is Code.StateLost:
                    session.require()
            raise
        finally:
            session.used = session.used and time.time()
        if job.is_dry_run:
            return completion, session.version
        sequence = replay.request.sequence
        if self._discarded or (sequence and sequence.ends and not turn.exists):
            return completion, session.version + 1
        if sequence and sequence.ends:
            return completion, await self._open.end(turn.claim, turn.name)
        await session.commit(job.move)
        if is_draft:
            await self._open.adopt(session, turn.found)
        if turn.pipeline.status.isolated:  # Perhaps only since `prepare`, so with no commit.
            await session.sync_to_host()
        return completion, session.version

    async def read(self, pipeline: Pipeline, name: str) -> tuple[Arrays, int]:
        """A session's state and its version. Reading does not start a session."""
        async with self._turn(pipeline, name) as turn:
            arrays = await self._open.read(turn.claim, turn.schema, name, turn.found)
            version = turn.found.version
        program, spec = pipeline.program, pipeline.state
        assert spec
        if arrays.keys() != program.state.keys():
            data = np.zeros(spec.layout.size, np.uint8)
            await asyncio.to_thread(write_state, program, spec, arrays, data)
            arrays = {tensor: region.view(data) for tensor, region in spec.layout.regions.items()}
        return {tensor: arrays[tensor] for tensor in program.state}, version

    async def write(
        self, pipeline: Pipeline, name: str, arrays: Arrays, if_version: int | None
    ) -> int:
        """Sets a session's state, lost or not. Returns its new version."""
        _check_arrays(pipeline.program, arrays)
        async with self._turn(pipeline, name, if_version) as turn:
            found = turn.found
            if isinstance(found, Session) and found.spec == pipeline.state:
                await self._open.overwrite(found, pipeline, arrays)
                return found.version
            return (await self._replace(turn, arrays, found.version + 1)).version

    async def reset(self, pipeline: Pipeline, name: str, if_version: int | None) -> int:
        """Returns a session to its first values, and frees its memory. Returns its new version."""
        async with self._turn(pipeline, name, if_version) as turn:
            return await self._open.end(turn.claim, name)

    async def restore(self, pipeline: Pipeline, name: str) -> int:
        """Takes a lost session back to its last checkpoint. Returns its new version."""
        async with self._turn(pipeline, name) as turn:
            found = turn.found
            if not found.lost:
                detail = f"the state of session '{name}' is not lost"
                hint = "Go on from `state_version`."
                raise Failure(Code.Conflict, detail, hint=hint, state_version=found.version)
            if isinstance(found, Session) or found.saved_version is None:
                detail = f"session '{name}' has no saved state to go back to"
                raise Failure(Code.Conflict, detail, hint=Code.StateLost.value.hint)
            await turn.claim.restore(name, found.version)
            return found.version

    async def page(
        self, pipeline: Pipeline, limit: int, cursor: str | None
    ) -> tuple[list[SessionInfo], str | None]:
        """Sessions by name, and the next cursor."""
        assert pipeline.state
        claim = await self._owned(pipeline)
        rows = await claim.page(pipeline.state.schema, limit + 1, cursor)
        page = []
        for name, stored in rows[:limit]:
            session = self._open.by_name.get(name)
            it = session if session and session.claim is claim else stored
            page.append(SessionInfo(name, it.version, it.used is not None, bool(it.lost)))
        return page, page[-1].name if len(rows) > limit else None

    async def save(self) -> None:
        """Saves every session, at a shutdown."""
        self._closed = Failure(Code.WorkerLost, "the server is shutting down")
        await self._open.save_all()

    def discard(self, reason: Failure) -> None:
        """Frees every session, since the store has dropped them. Waiting requests get `reason`."""
        self._closed, self._discarded = reason, True
        spawn(self._open.discard())

    @asynccontextmanager
    async def _turn(
        self, pipeline: Pipeline, name: str, if_version: int | None = None
    ) -> AsyncIterator[_Turn]:
        assert pipeline.state
        async with self._open.turn(name):
            claim, schema = await self._owned(pipeline), pipeline.state.schema
            is_old, session = pipeline.handle < self.newest, self._open.by_name.get(name)
            # `find` would close a session that a newer generation has given more tensors.
            if is_old and session and dropped(session.spec.schema, schema):
                raise _redeclared()
            found = await self._open.find(claim, schema, name)
            if is_old and found.lost == REDECLARED:
                raise _redeclared()
            if if_version not in (None, found.version):
                if found.lost:
                    await self._open.read(claim, schema, name, found)  # Raises the loss.
                detail = f"the state is at version {found.version}, not {if_version}"
                hint = "If this was a retry, the first try took effect. Go on from `state_version`."
                raise Failure(Code.Conflict, detail, hint=hint, state_version=found.version)
            yield _Turn(claim, pipeline, schema, name, found)

    async def _owned(self, pipeline: Pipeline) -> Claim:
        if self._closed:
            raise copy(self._closed)
        if self._claim and self._claim.held():
            return self._claim
        try:
            claim = await self._ownership.claim(self._name)
        except Elsewhere:
            self._open.watch(None)
            raise
        if claim is not self._claim:
            await claim.relabel(relabelling(pipeline.stored.document, pipeline.program.state))
            self._claim = claim
            self._open.watch(claim)
        return claim

    async def _opened(self, turn: _Turn) -> Session:
        """The session in memory, laid out for the generation of the request."""
        found = turn.found
        if isinstance(found, Session) and found.spec == turn.pipeline.state:
            return found
        arrays = await self._open.read(turn.claim, turn.schema, turn.name, found)
        return await self._replace(turn, arrays, found.version)

    async def _replace(self, turn: _Turn, arrays: Arrays, version: int) -> Session:
        draft = await self._open.draft(*turn[:2], turn.name, arrays, version, turn.found.used)
        try:
            await self._open.adopt(draft, turn.found)
        except BaseException:
            await draft.free()
            raise
        return draft

    def _never_started(self, name: str) -> Failure:
        timeout = self._settings.sequence_timeout
        return Failure(
            Code.InvalidParameter,
            f"sequence {brief(name)} has not started, has ended, or was idle for {timeout:g} s",
            hint="Send its first request with `sequence_start`.",
            status=400,
            field="sequence_start",
        )


def _redeclared() -> Failure:
    detail = "a replace changed the state's declarations while the request waited"
    return Failure(Code.Conflict, detail)


def _check_arrays(program: Program, arrays: Arrays) -> None:
    for name in arrays.keys() - program.state.keys():
        raise unknown_name("state", name, program.state)
    for name, region in program.state.items():
        array = arrays.get(name)
        if array is None or (array.dtype, array.shape) != (region.dtype, region.shape):
            got = "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
            raise misfit(name, f"{region.dtype}{list(region.shape)}", got)
