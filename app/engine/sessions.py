"""A pipeline's sessions: whose turn it is, who owns them, and their way to and from the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from copy import copy
from functools import partial

from app.engine.pipeline import Pipeline
from app.engine.replay import Replay
from app.engine.session import Session, state_lost, stays_on_device, write_first_values
from app.scheduler.core import Scheduler
from app.scheduler.jobs import Completion, Job
from app.store.ownership import Claim, Elsewhere, Ownership
from app.wire.replay import unknown_name
from gpu.errors import Code, Failure
from gpu.pipeline.document import digest_of
from gpu.pipeline.program import Program
from gpu.pipeline.types import Array, misfit

Arrays = dict[str, Array]

_AFTER_LAUNCH = ("launch", "sync", "upload", "download")


class Sessions:
    """Belongs to a pipeline's name, so it outlasts a replace. It does one thing at a time.

    A session that is dropped from memory is lost, since the store has it marked as dirty.
    """

    def __init__(self, name: str, ownership: Ownership, scheduler: Scheduler) -> None:
        self.turn = asyncio.Lock()
        self._name = name
        self._ownership = ownership
        self._scheduler = scheduler
        self._claim: Claim | None = None
        self._open: dict[str, Session] = {}
        self._last: Session | None = None
        """The one that was replayed last, and so the only one that may have a holder."""
        self._generation = 0
        self._schema = ""
        """That of the newest generation, and of every open session."""
        self._checkpoint = True
        self._closed: Failure | None = None

    @asynccontextmanager
    async def _owned(self, pipeline: Pipeline) -> AsyncIterator[Claim]:
        async with self.turn:
            if self._closed:
                raise copy(self._closed)
            self._follow(pipeline)
            if pipeline.handle != self._generation and _schema_of(pipeline) != self._schema:
                detail = "a replace changed the state's declarations while the request waited"
                raise Failure(Code.Conflict, detail)
            if not (self._claim and self._claim.held()):
                try:
                    claim = await self._ownership.claim(self._name)
                except Elsewhere:
                    self._drop_all()
                    raise
                if claim is not self._claim:
                    self._drop_all()
                self._claim = claim
            yield self._claim

    def _follow(self, pipeline: Pipeline) -> None:
        if pipeline.handle > self._generation:
            if _schema_of(pipeline) != self._schema:
                self._drop_all()
            self._generation, self._schema = pipeline.handle, _schema_of(pipeline)
            self._checkpoint = pipeline.program.checkpoint

    async def replay(self, replay: Replay, job: Job) -> None:
        """Raises if the replay cannot start, and else returns once it has ended."""
        pipeline, options = replay.pipeline, replay.request.options
        if_version = options.if_version
        if replay.request.restarts:
            await self.write(pipeline, options.session, None, if_version)
            if_version = None
        async with self._owned(pipeline) as claim:
            session = await self._session(claim, pipeline.program, options.session)
            if not (session.holder is pipeline and stays_on_device(pipeline, job)):
                await self._sync_to_host()
            session.require()
            _check_version(session.version, if_version)
            job = await session.prepare(pipeline, job)
            self._last = session
            await replay.run(self._scheduler, job, partial(_conclude, claim, session, replay, job))

    async def read(self, pipeline: Pipeline, name: str) -> tuple[Arrays, int]:
        """Reading does not start a session."""
        program = pipeline.program
        async with self._owned(pipeline) as claim:
            if session := self._open.get(name):
                await session.sync_to_host()
                session.require()
                version, slot = session.version, session.data
                data = None if slot is None else bytearray(slot)
            else:
                version, data, lost = await claim.peek(name, self._schema)
                if lost:
                    raise state_lost(name, lost)
        if data is None:
            data = bytearray(program.state_size)
            await asyncio.to_thread(write_first_values, program, memoryview(data))
        return {name: region.view(data) for name, region in program.state.items()}, version

    async def write(
        self, pipeline: Pipeline, name: str, arrays: Arrays | None, if_version: int | None
    ) -> int:
        """None resets the session, and frees its memory."""
        if arrays is not None:
            _check_arrays(pipeline.program, arrays)
        async with self._owned(pipeline) as claim:
            session = self._open.get(name)
            if if_version is not None:
                stored = session or await claim.peek(name, self._schema)
                _check_version(stored.version, if_version)
            if arrays is None:
                version = await claim.forget(name, session.version if session else None)
                if session:
                    self._open.pop(name).free()
                return version
            session = await self._session(claim, pipeline.program, name, resetting=True)
            session.overwrite(pipeline.program, arrays)
            return session.version

    async def adopt(self, pipeline: Pipeline) -> None:
        """After a replace. Frees the sessions that the new generation cannot use."""
        async with self.turn:
            self._follow(pipeline)

    async def release(self, retired: Pipeline) -> None:
        """Lets an old generation go after its last replay, if state is all that keeps it."""
        async with retired.turn or nullcontext(), self.turn:
            if self._last and self._last.holder is retired:
                with suppress(Failure):  # Then the next replay tries again.
                    await self._sync_to_host()

    async def save(self) -> None:
        """At shutdown. What is not saved here is lost, and the store knows that."""
        self._closed = Failure(Code.WorkerLost, "the server is shutting down")
        async with self.turn:
            for name, session in self._open.items():
                if self._claim and self._checkpoint and not (session.lost or session.holder):
                    await self._claim.save(name, self._schema, session.version, session.data)

    def discard(self) -> None:
        """The pipeline has been deleted. The caller holds `turn`."""
        self._closed = Failure(Code.NotFound, f"pipeline '{self._name}' has been deleted")
        self._drop_all()
        if self._claim:
            self._claim.expires = 0  # Its next use asks the store.

    async def _session(
        self, claim: Claim, program: Program, name: str, resetting: bool = False
    ) -> Session:
        if name in self._open:
            return self._open[name]
        # Memory comes first: a session that is opened and then dropped would be lost.
        session = await Session.allocate(name, program.state_size, self._scheduler)
        try:
            session.version, data, lost = await claim.open(name, self._schema, resetting=resetting)
            if lost:
                raise state_lost(name, lost)
        except BaseException:
            session.free()
            raise
        if data is not None:
            session.restore(data)
        self._open[name] = session
        return session

    async def _sync_to_host(self) -> None:
        """The device has room for one session's state."""
        if self._last:
            await self._last.sync_to_host()

    def _drop_all(self) -> None:
        while self._open:
            self._open.popitem()[1].free()


def _schema_of(pipeline: Pipeline) -> str:
    """Equal for generations that can take over each other's state."""
    offsets = {name: region.offset for name, region in pipeline.program.state.items()}
    return digest_of({"state": pipeline.stored.document.get("state"), "offsets": offsets})


def _conclude(
    claim: Claim, session: Session, replay: Replay, job: Job, outcome: Completion | Failure
) -> None:
    if isinstance(outcome, Completion):
        if claim.held():
            if not job.check:
                session.commit(replay.pipeline, job)
            return replay.finish(outcome, session.version)
        detail = "this replica's lease on the state ran out; the state did not advance"
        outcome = Failure(Code.WorkerLost, detail, hint="Try again.")
    if not job.repeatable:
        if outcome.code is Code.StateLost:
            outcome = session.loss()
        if outcome.code is Code.StateLost or outcome.stage in _AFTER_LAUNCH:
            session.lose()
    return replay.finish(outcome)


def _check_arrays(program: Program, arrays: Arrays) -> None:
    for name in arrays.keys() - program.state.keys():
        raise unknown_name("state", name, program.state)
    for name, region in program.state.items():
        array = arrays.get(name)
        if array is None or (array.dtype, array.shape) != (region.dtype, region.shape):
            got = "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
            raise misfit(name, f"{region.dtype}{list(region.shape)}", got)


def _check_version(version: int, wanted: int | None) -> None:
    if wanted not in (None, version):
        detail = f"the state is at version {version}, not {wanted}"
        hint = "If this was a retry, the first try took effect. Go on from `state_version`."
        raise Failure(Code.Conflict, detail, hint=hint, state_version=version)
