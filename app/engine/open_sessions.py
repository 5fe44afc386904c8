"""The sessions of one pipeline that are in memory, and their way to and from the store."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakValueDictionary

from app.engine.pipeline import Pipeline
from app.engine.session import Mark, Session, state_lost
from app.scheduler.core import Scheduler
from app.settings import Settings
from app.store.background import Chore
from app.store.checkpoints import SessionKey
from app.store.sessions import UNSAVED, Claim, StoredState
from app.store.state_files import StateFiles
from app.store.state_schema import dropped, regions_of
from gpu.errors import Failure
from gpu.pipeline.types import Array

_TEND_SECONDS = 0.5
_IDLE_SECONDS = 3
"""A session that has not changed for this long is saved, and marked clean."""
_BUSY_SECONDS = 30
_BUSY_BYTES_A_SECOND = 1 << 20
"""One that keeps changing is saved this often, or less if it is large."""
_RETRY_SECONDS = 0.1


class OpenSessions:
    """Whoever calls a method with a session's name holds its `turn`."""

    def __init__(self, settings: Settings, scheduler: Scheduler, files: StateFiles) -> None:
        self.by_name: dict[str, Session] = {}
        self._settings = settings
        self._scheduler = scheduler
        self._files = files
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unswept: Claim | None = None
        """One whose sequences in the store have yet to time out."""
        self._next_sweep = 0.0
        self._chore = Chore(self._tend, _TEND_SECONDS, self._needs_tending)

    def turn(self, name: str) -> asyncio.Lock:
        return self._turns.get(name) or self._turns.setdefault(name, asyncio.Lock())

    def watch(self, claim: Claim | None) -> None:
        """Takes note of a new claim, or with None, that the old one has been lost."""
        self._unswept = claim
        self._chore.wake()

    async def find(self, claim: Claim, schema: str, name: str) -> Session | StoredState:
        """The session if it is open, and else what the store knows of it, without its data."""
        if session := self.by_name.get(name):
            if session.claim is not claim or dropped(session.spec.schema, schema):
                await self._close(session)
            elif self._has_timed_out(session):
                await self.end(claim, name)
            else:
                return session
        state = await claim.peek(name, schema, with_data=False)
        if state.lost == UNSAVED and await self._files.recover(SessionKey(claim.pipeline, name)):
            state = await claim.peek(name, schema, with_data=False)
        return state

    async def read(
        self, claim: Claim, schema: str, name: str, found: Session | StoredState
    ) -> dict[str, Array]:
        """A copy of the tensors that it has. Raises if they are lost."""
        data: bytearray | memoryview | None
        if isinstance(found, Session):
            await found.sync_to_host()
            found.require()
            its_schema, _, data, _ = await found.snapshot()
        else:
            stored = await claim.peek(name, schema) if found.schema and not found.lost else found
            if stored.lost:
                raise state_lost(name, stored.lost, stored.saved_version)
            its_schema, data = stored.schema or "", stored.data
        return {} if data is None else {n: r.view(data) for n, r in regions_of(its_schema).items()}

    async def draft(
        self,
        claim: Claim,
        pipeline: Pipeline,
        name: str,
        arrays: Mapping[str, Array],
        version: int,
        used: float | None,
    ) -> Session:
        """Makes a session that nobody knows of. The caller must `adopt` or free it."""
        spec = pipeline.state
        assert spec
        if spec.checkpoint:
            unsaved = (s for s in self.by_name.values() if s.saved_version is None)
            self._files.check_room(spec.layout.size, sum(s.spec.layout.size for s in unsaved))
        start = await self._scheduler.allocate_state(spec.layout.slot_size)
        session = Session(name, claim, spec, start, self._scheduler)
        session.used = used
        try:
            await session.fill(pipeline.program, arrays, version, self._files)
        except BaseException:
            await session.free()
            raise
        return session

    async def adopt(self, draft: Session, found: Session | StoredState) -> None:
        """Puts a draft in the place of what `find` gave."""
        schema = draft.spec.schema
        draft.publish()  # First, so that at no moment is the session dirty and without a file.
        if isinstance(found, Session):
            await self.mark_dirty(found)
            self.by_name[draft.name] = draft  # Or the chore could save `found` once it is freed.
            await found.free()
        else:
            await draft.claim.mark_dirty(draft.name, schema, found._replace(used=draft.used))
        self.by_name[draft.name] = draft
        self._chore.wake()
        before = found.spec.schema if isinstance(found, Session) else found.schema
        if before not in (None, schema) and draft.is_on_host:
            with suppress(Failure):  # Its row tells a replace which tensors it would drop.
                await self._save(draft)

    async def overwrite(
        self, session: Session, pipeline: Pipeline, arrays: Mapping[str, Array]
    ) -> None:
        await self.mark_dirty(session)
        await session.fill(pipeline.program, arrays, session.version + 1, self._files)

    async def mark_dirty(self, session: Session) -> None:
        if session.mark is not Mark.DIRTY:
            session.mark = Mark.UNSURE
            self._chore.wake()
            await session.claim.mark_dirty(session.name, session.spec.schema)
            session.mark, session.saved_at = Mark.DIRTY, time.monotonic()

    async def end(self, claim: Claim, name: str) -> int:
        """Resets a session and frees it. Returns its new version."""
        session = self.by_name.get(name)
        if session:
            await self.mark_dirty(session)
        version = await claim.forget(name, session.version if session else None)
        if session:
            await self.by_name.pop(name).free()
        return version

    async def discard(self) -> None:
        """Frees every session, each after its running replay."""
        await self._chore.close()

        async def free(name: str) -> None:
            async with self.turn(name):
                if session := self.by_name.pop(name, None):
                    await session.free()

        await asyncio.gather(*map(free, {*self.by_name, *self._turns}))

    async def save_all(self) -> None:
        """Saves every session at a shutdown, trying for the drain time. Files outlast a failure."""
        await self._chore.close()
        deadline = time.monotonic() + self._settings.drain_timeout
        error: Failure | None = None
        for name in {*self.by_name, *self._turns}:
            async with self.turn(name):
                while (session := self.by_name.get(name)) and not error and _is_unsaved(session):
                    try:
                        await self._save_and_mark_clean(session)
                    except Failure as failure:
                        error = failure if time.monotonic() > deadline else None
                        await asyncio.sleep(_RETRY_SECONDS)
                if session:
                    await self._close(session)
        if error:
            error.hint = "The state is safe in the data directory. Start a server on it again."
            raise error

    # In the background

    def _needs_tending(self) -> bool:
        return self._unswept is not None or any(
            _is_unsaved(session) or session.used is not None or session.claim.void
            for session in self.by_name.values()
        )

    async def _tend(self) -> None:
        for name in list(self.by_name):
            if (session := self.by_name.get(name)) is None:
                continue
            if not self.turn(name).locked():
                await self._tend_idle(session)
            interval = max(_BUSY_SECONDS, session.spec.layout.size / _BUSY_BYTES_A_SECOND)
            if self._is_due(session, session.saved_at + interval):
                await self._save(session)
        if (claim := self._unswept) and time.monotonic() > self._next_sweep:
            self._next_sweep = time.monotonic() + self._settings.sequence_timeout / 2
            if claim.void or not await claim.end_idle_sequences():
                self._unswept = None

    async def _tend_idle(self, session: Session) -> None:
        name, claim = session.name, session.claim
        if claim.void or self._has_timed_out(session):
            async with self.turn(name):
                if self.by_name.get(name) is not session:
                    return
                if claim.void:  # Its file has what the next owner lacks.
                    await self._close(session)
                    await self._files.recover(SessionKey(claim.pipeline, name))
                elif self._has_timed_out(session):
                    await self.end(claim, name)
        elif self._is_due(session, session.changed_at + _IDLE_SECONDS):
            await self._save(session)  # Outside its turn, so that no request waits for that.
            if not self.turn(name).locked() and session.version == session.saved_version:
                async with self.turn(name):
                    if self.by_name.get(name) is session:
                        await self._save_and_mark_clean(session)

    def _is_due(self, session: Session, when: float) -> bool:
        is_open = self.by_name.get(session.name) is session
        return is_open and _is_unsaved(session) and time.monotonic() > when

    def _has_timed_out(self, session: Session) -> bool:
        timeout = self._settings.sequence_timeout
        return session.used is not None and time.time() > session.used + timeout

    async def _save(self, session: Session) -> None:
        session.saved_at = time.monotonic()
        if session.saved_version != session.version:
            checkpoint = await session.snapshot()
            await session.claim.save(session.name, checkpoint, clean=False)
            session.saved_version = checkpoint.version

    async def _save_and_mark_clean(self, session: Session) -> None:
        await self._save(session)
        session.mark = Mark.UNSURE  # A commit can succeed and still raise.
        await session.claim.mark_clean(session.name, session.version, session.used)
        session.mark = Mark.CLEAN

    async def _close(self, session: Session) -> None:
        del self.by_name[session.name]
        await session.free(leave_file=session.mark is not Mark.CLEAN)


def _is_unsaved(session: Session) -> bool:
    return session.spec.checkpoint and not (session.mark is Mark.CLEAN or session.claim.void)
