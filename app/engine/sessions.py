"""A pipeline's state: its sessions, and the commit that makes running a replay again safe.

A session has two slots of host memory. A replay reads one and writes the other, and only its
success record flips them.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from app.engine.device import Device
from app.engine.host_memory import HostMemory
from app.engine.link import WorkerGone
from app.engine.pipeline import Pipeline, unknown_name
from app.engine.replay import Arrays, Outcome, Replay, Result
from app.engine.tasks import spawn
from app.ownership import Claim, Ownership
from gpu.errors import Code, Failure
from gpu.pipeline.program import Program
from gpu.pipeline.types import misfit
from gpu.runtime.arena import whole_pages
from gpu.runtime.memory import chunks
from gpu.runtime.messages import NOWHERE, SaveState, StateMove

_AFTER_LAUNCH = ("launch", "sync", "upload", "download")
_NO_CHECKPOINT = "it has no checkpoint, and a launch failed or its worker restarted"

_stamps = itertools.count(1)


@dataclass(eq=False)
class Session:
    name: str
    schema: str
    devices: set[Device]
    """Those whose workers may have pinned its slots."""
    size: int
    memory: int
    current: int
    spare: int
    version: int = 0
    stamp: int = field(default_factory=lambda: next(_stamps))
    blank: bool = True
    """It has its declared first values, which are not in its slot yet."""
    lost: str | None = None

    def flip(self, stamp: int) -> None:
        self.current, self.spare = self.spare, self.current
        self.stamp, self.blank, self.lost = stamp, False, None
        self.version += 1


class Sessions:
    """Belongs to a pipeline's name, so it outlasts a replace. It does one thing at a time."""

    def __init__(self, name: str, ownership: Ownership, host: HostMemory) -> None:
        self.turn = asyncio.Lock()
        self._name = name
        self._ownership = ownership
        self._host = host
        self._claim: Claim | None = None
        self._open: dict[str, Session] = {}
        self._on_device: tuple[Pipeline, Session] | None = None
        """State without a checkpoint that is newer on the device than in its slot."""
        self._keeps: set[str] = set()
        """The schemas of the state that has a checkpoint."""
        self._closed: Failure | None = None

    @asynccontextmanager
    async def _owned(self) -> AsyncIterator[Claim]:
        async with self.turn:
            if self._closed:
                raise Failure(self._closed.code, self._closed.detail)
            if not (self._claim and self._claim.held()):
                claim = await self._ownership.claim(self._name)
                if claim is not self._claim:
                    self._drop_all()
                self._claim = claim
            yield self._claim

    async def replay(self, replay: Replay) -> None:
        """Raises if the replay cannot start, and else returns once it has ended."""
        pipeline, options = replay.pipeline, replay.options
        async with self._owned() as claim:
            session = await self._session(claim, pipeline, options.session)
            stays = not (pipeline.program.checkpoint or replay.shape.eager or pipeline.isolated)
            if not stays or self._on_device != (pipeline, session):
                await self._bring_home()
            self._check(session, options.if_version)
            await self._fill_if_blank(session, pipeline.program)

            source = NOWHERE if self._on_device else session.current
            target = NOWHERE if stays or options.mode == "check" else session.spare
            session.devices.update(replay.devices)
            replay.move = StateMove(source, target, session.stamp, next(_stamps))
            await replay.run(partial(self._commit, claim, session, replay))

    def _commit(self, claim: Claim, session: Session, replay: Replay, outcome: Outcome) -> Outcome:
        pipeline, move = replay.pipeline, replay.move
        if isinstance(outcome, Result) and not claim.held():
            detail = "this replica's lease on the state ran out; the state did not advance"
            outcome = Failure(Code.WorkerLost, detail, hint="Try again.")
        if replay.options.mode == "check":
            pass
        elif isinstance(outcome, Result):
            if move.target == NOWHERE:
                session.stamp, session.version = move.next_stamp, session.version + 1
                self._leave_on_device(pipeline, session)
            else:
                session.flip(move.next_stamp)
        elif isinstance(outcome, Failure) and not pipeline.program.checkpoint:
            if outcome.code is Code.StateLost:
                outcome = _state_lost(session.name, _NO_CHECKPOINT)
            if outcome.code is Code.StateLost or outcome.stage in _AFTER_LAUNCH:
                session.lost = _NO_CHECKPOINT
                self._let_go()
        if isinstance(outcome, Result):
            return outcome._replace(state_version=session.version)
        return outcome

    async def read(self, pipeline: Pipeline, name: str) -> tuple[Arrays, int]:
        """Reading does not start a session."""
        program = pipeline.program
        async with self._owned() as claim:
            await self._bring_home()
            data: bytes | bytearray | None = None
            if (session := self._in_memory(pipeline, name)) is None:
                version, data, lost = await claim.peek(name, pipeline.schema)
            else:
                version, lost = session.version, session.lost
                if not session.blank:
                    data = bytes(self._host.bytes_at(session.current, session.size))
        if lost:
            raise _state_lost(name, lost)
        if data is None:
            data = bytearray(program.state_size)
            await asyncio.to_thread(_write_first_values, program, memoryview(data))
        return {name: region.view(data) for name, region in program.state.items()}, version

    async def write(
        self, pipeline: Pipeline, name: str, arrays: Arrays | None, if_version: int | None
    ) -> int:
        """None resets the session, and frees its memory."""
        if arrays is not None:
            _check_arrays(pipeline.program, arrays)
        async with self._owned() as claim:
            session = self._open.get(name)
            if if_version is not None:
                stored = session or await claim.peek(name, pipeline.schema)
                _check_version(stored.version, if_version)
            if arrays is None:
                version = await claim.forget(name, session.version if session else None)
                self._drop(name)
                return version
            session = await self._session(claim, pipeline, name, resetting=True)
            if self._on_device and self._on_device[1] is session:
                self._let_go()
            for tensor, region in pipeline.program.state.items():
                self._host.array_at(session.spare, region)[...] = arrays[tensor]
            session.flip(next(_stamps))
            return session.version

    async def release_generation(self) -> None:
        """After a replace: lets the old generation go, if state was all that kept it."""
        async with self.turn:
            with suppress(Failure):  # Then the next replay tries again.
                await self._bring_home()

    async def save(self) -> None:
        """At shutdown. What is not saved here is lost, and the store knows that."""
        async with self.turn:
            self._closed = Failure(Code.WorkerLost, "the server is shutting down")
            claim = self._claim
            for session in self._open.values():
                if claim and not session.lost and session.schema in self._keeps:
                    slot = self._host.bytes_at(session.current, session.size)
                    data = None if session.blank else slot
                    await claim.save(session.name, session.schema, session.version, data)

    def discard(self) -> None:
        """The pipeline has been deleted. The caller holds `turn`."""
        self._closed = Failure(Code.NotFound, f"pipeline '{self._name}' has been deleted")
        self._drop_all()
        if self._claim:
            self._claim.expires = 0  # Its next use asks the store.

    # Sessions in memory

    def _in_memory(self, pipeline: Pipeline, name: str) -> Session | None:
        session = self._open.get(name)
        if session and session.schema != pipeline.schema:
            session.lost = "the state's declarations changed"
        return session

    async def _session(
        self, claim: Claim, pipeline: Pipeline, name: str, resetting: bool = False
    ) -> Session:
        old = self._in_memory(pipeline, name)
        if pipeline.program.checkpoint:
            self._keeps.add(pipeline.schema)
        else:
            self._keeps.discard(pipeline.schema)
        if old and (old.schema == pipeline.schema or not resetting):
            return old
        # Memory comes first: a session that is opened and then dropped would be lost.
        session = await self._allocate(pipeline, name)
        try:
            session.version, data, lost = await claim.open(
                name, pipeline.schema, resetting=resetting
            )
            if lost:
                raise _state_lost(name, lost)
        except BaseException:
            self._host.free(session.memory)
            raise
        if data is not None:
            self._host.bytes_at(session.current, session.size)[:] = data
            session.blank = False
        self._drop(name)
        self._open[name] = session
        return session

    async def _allocate(self, pipeline: Pipeline, name: str) -> Session:
        size = pipeline.program.state_size
        slot = whole_pages(size)
        try:
            memory = self._host.allocate("state", 2 * slot)
        except Failure:
            await pipeline.devices[0].relieve()
            memory = self._host.allocate("state", 2 * slot)
        return Session(name, pipeline.schema, set(), size, memory, memory, memory + slot)

    async def _fill_if_blank(self, session: Session, program: Program) -> None:
        if session.blank:
            slot = self._host.bytes_at(session.current, session.size)
            await asyncio.to_thread(_write_first_values, program, slot)
            session.blank = False

    @staticmethod
    def _check(session: Session, if_version: int | None) -> None:
        if session.lost:
            raise _state_lost(session.name, session.lost)
        if if_version is not None:
            _check_version(session.version, if_version)

    def _drop(self, name: str) -> None:
        if session := self._open.pop(name, None):
            if self._on_device and self._on_device[1] is session:
                self._let_go()
            spawn(self._free(session))

    async def _free(self, session: Session) -> None:
        slots = session.current, session.spare
        caches = [cache for device in session.devices for cache in device.caches()]
        await asyncio.gather(*(cache.unpin(slots) for cache in caches))
        self._host.free(session.memory)

    def _drop_all(self) -> None:
        for name in list(self._open):
            self._drop(name)

    # State without a checkpoint

    def _leave_on_device(self, pipeline: Pipeline, session: Session) -> None:
        if not self._on_device:
            self._on_device = pipeline, session
            pipeline.references += 1
            pipeline.holds_state = True

    def _let_go(self) -> None:
        if self._on_device:
            pipeline, self._on_device = self._on_device[0], None
            pipeline.holds_state = False
            pipeline.release()

    async def _bring_home(self) -> None:
        """Copies it to its slot, since the device has room for one session's state."""
        if not self._on_device:
            return
        pipeline, session = self._on_device
        cache = pipeline.devices[0].main.cache
        try:
            if not (cache and cache.holds(pipeline)):
                raise WorkerGone
            await cache.link.call(SaveState(pipeline.number, session.stamp, session.current))
        except WorkerGone:
            session.lost = _NO_CHECKPOINT
        except Failure as failure:
            if failure.code is not Code.StateLost:
                raise
            session.lost = _NO_CHECKPOINT
        self._let_go()


def _write_first_values(program: Program, slot: memoryview) -> None:
    for name, contents in program.state_contents.items():
        at = program.state[name].offset
        for chunk in chunks(contents):
            slot[at : at + len(chunk)] = chunk
            at += len(chunk)


def _check_arrays(program: Program, arrays: Arrays) -> None:
    for name in arrays.keys() - program.state.keys():
        raise unknown_name("state", name, program.state)
    for name, region in program.state.items():
        array = arrays.get(name)
        if array is None or (array.dtype, array.shape) != (region.dtype, region.shape):
            got = "nothing" if array is None else f"{array.dtype}{list(array.shape)}"
            raise misfit(name, f"{region.dtype}{list(region.shape)}", got)


def _check_version(version: int, wanted: int) -> None:
    if version != wanted:
        detail = f"the state is at version {version}, not {wanted}"
        hint = "If this was a retry, the first try took effect. Go on from `state_version`."
        raise Failure(Code.Conflict, detail, hint=hint, state_version=version)


def _state_lost(session: str, why: str) -> Failure:
    return Failure(
        Code.StateLost, f"the state of session '{session}' is lost: {why}", session=session
    )
