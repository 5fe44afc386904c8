"""A claim on one pipeline's state, and the rows of its sessions.

The owner has the state in memory and in a state file. The store knows whether its own copy is the
latest:

    no row ────────▶ dirty ◀─────mark_dirty─────  clean
                       │ └───save, mark_clean───────▲
                       └─(the owner and its file are gone)──▶ lost ──restore──▶ clean

Every write checks the claim's epoch in its own transaction, so a deposed owner changes nothing.
"""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, delete, func, insert, select, update

from app.settings import Settings
from app.store import checkpoints
from app.store.checkpoints import Checkpoint, Holds, SessionKey
from app.store.database import Database, T, Work
from app.store.state_schema import DIGEST_PREFIX, Relabelling, dropped
from app.store.tables import owners, sessions, state_chunks
from gpu.errors import Code, Failure

UNSAVED = "the server that held it stopped without saving it"
REDECLARED = "the state's declarations changed"

_BLANK = {"holds": Holds.RESET, "schema": "", "size": 0, "used": None}


class StoredState(NamedTuple):
    version: int
    """Where to count on from. After a loss, above every version that the session has had."""
    data: bytearray | None = None
    """None for the declared first values."""
    lost: str | None = None
    """Why the state is gone, as a clause for a `StateLost` message."""
    schema: str | None = None
    """That of `data`. None if there is no such session."""
    saved_version: int | None = None
    """After a loss, that of the state which `restore` would bring back."""
    used: float | None = None
    """For a sequence, the time of its last request."""


class SessionRow(NamedTuple):
    name: str
    state: StoredState


class Claim:
    """But for `save`, calls for one session must not overlap. A write on a void claim raises."""

    def __init__(self, database: Database, pipeline: str, epoch: int, settings: Settings) -> None:
        self.pipeline = pipeline
        self.epoch = epoch
        self.expires = 0.0
        """On the clock of `now`. The ownership renews it."""
        self.void = False
        """For good: the claim was released or taken over, or the state was deleted."""
        self._database = database
        self._max_sessions = settings.max_sessions
        self._sequence_timeout = settings.sequence_timeout
        self._opened: set[str] = set()
        self._ours = sessions.c.pipeline == pipeline
        self._not_reset = self._ours & (sessions.c.holds != Holds.RESET)

    def held(self) -> bool:
        """Whether no other replica can have taken over. Check before a launch and its commit."""
        return not self.void and now() < self.expires

    # Reading

    async def peek(self, session: str, schema: str, *, with_data: bool = True) -> StoredState:
        """Reads a session, without marking or counting it."""

        def read(connection: Connection) -> tuple[Row[Any] | None, StoredState]:
            return (row := self._row(connection, session)), self._state(connection, row, schema)

        row, state = await self._database.read(read)
        if row and with_data and state.schema and not state.lost and row.holds == Holds.CHECKPOINT:
            key = SessionKey(self.pipeline, session)
            data = await checkpoints.load(self._database, key, row.base or 0, row.size)
            return state._replace(data=data)
        return state

    async def page(self, schema: str, limit: int, cursor: str | None) -> list[SessionRow]:
        """The sessions after `cursor`, by name, without their data."""
        query = select(sessions).where(self._live(), sessions.c.session > (cursor or ""))

        def read(connection: Connection) -> list[SessionRow]:
            rows = connection.execute(query.order_by(sessions.c.session).limit(limit)).all()
            return [SessionRow(row.session, self._state(connection, row, schema)) for row in rows]

        return await self._database.read(read)

    # Writing

    async def mark_dirty(self, session: str, schema: str, found: StoredState | None = None) -> None:
        """Marks a session before it changes: from now on only the caller's copy is right.

        `found` is what `peek` gave, unless it is open already. If that was lost, the caller is
        overwriting it.
        """

        def mark(connection: Connection) -> None:
            columns: dict[str, object] = {"opened_by": self.epoch}
            if found and found.schema is None:
                self._check_room(connection)
                first = {"holds": Holds.INITIAL, "schema": schema, "size": 0, "used": found.used}
                columns |= {"version": found.version, **first}
            elif found and found.lost:
                columns |= {"version": found.version, "holds": Holds.LOST, "schema": schema}
            self._put(connection, session, columns)

        await self._fenced(mark, vital=found is None)
        self._opened.add(session)

    async def save(self, session: str, checkpoint: Checkpoint, *, clean: bool = True) -> None:
        """Checkpoints an open session, unless the claim is void."""
        write = partial(self._fenced, vital=True)
        key = SessionKey(self.pipeline, session)
        try:
            await checkpoints.save(write, key, self.epoch, checkpoint, clean=clean)
        except Failure:
            if not self.void:
                raise

    async def mark_clean(self, session: str, version: int, used: float | None) -> None:
        """Says that the checkpoint is the latest, if it has that version."""
        saved = self._row_of(session) & (sessions.c.version == version)
        mark = update(sessions).where(saved).values(opened_by=None, used=used)
        await self._fenced(lambda connection: connection.execute(mark).rowcount, vital=True)

    async def forget(self, session: str, version: int | None = None) -> int:
        """Resets a session, lost or not, and frees its place. Returns its new version.

        `version` is the one in the caller's memory, if the session is open.
        """

        def reset(connection: Connection) -> tuple[int, bool]:
            row = self._row(connection, session)
            old = self._state(connection, row, None).version if version is None else version
            self._put(connection, session, {"version": old + 1, "opened_by": mark, **_BLANK})
            self._drop_old_resets(connection)
            return old + 1, bool(row and row.size)

        # A commit can succeed and still raise `Io`. The caller then goes on with its memory,
        # so the dirty mark only comes off once we know that the caller will not.
        mark = None if version is None else self.epoch
        new_version, had_chunks = await self._fenced(reset, vital=True)
        self._opened.discard(session)
        with suppress(Failure):
            if mark is not None:
                await self.mark_clean(session, new_version, None)
            if had_chunks:
                chunks = SessionKey(self.pipeline, session).within(state_chunks)
                await checkpoints.drop(self._fenced, chunks)
        return new_version

    async def restore(self, session: str, version: int) -> None:
        """Makes a lost session's last checkpoint its state again, as `version`."""
        restored = {"version": version, "opened_by": None}
        await self._fenced(lambda connection: self._put(connection, session, restored))
        self._opened.discard(session)

    async def end_idle_sequences(self) -> bool:
        """Forgets those that have timed out in the store. Says whether any sequence is left."""
        query = select(sessions.c.session, self._live()).where(self._ours, sessions.c.used > 0)
        rows = await self._database.read(lambda connection: connection.execute(query).all())
        if not all(live for _, live in rows):
            await self._fenced(self._end_idle_sequences)
            await checkpoints.drop_orphans(self._database)
        return any(live for _, live in rows)

    async def relabel(self, old: Relabelling) -> None:
        """Gives their schema to the sessions that were saved under a digest."""
        if await self._database.read(partial(has_digests, pipeline=self.pipeline)):
            await self._fenced(partial(relabel, pipeline=self.pipeline, old=old), vital=True)

    async def release(self) -> None:
        """Lets another replica take over at once. Open sessions that were not saved are lost."""
        self.void = True
        free = update(owners).where(owners.c.epoch == self.epoch).values(replica=None, url=None)
        await self._database.write(lambda connection: connection.execute(free).rowcount)

    def _state(
        self, connection: Connection, row: Row[Any] | None, schema: str | None
    ) -> StoredState:
        """The session without its data."""
        if row is None:
            first = select(owners.c.first_version).where(owners.c.pipeline == self.pipeline)
            return StoredState(connection.scalar(first) or 0)
        # Our own mark on a session that we never handed out is a commit whose reply was lost.
        mine = row.opened_by == self.epoch
        dirty = row.session in self._opened if mine else row.opened_by is not None
        gone = dirty or row.holds == Holds.LOST
        version = _above(row.version) if gone else row.version
        if self._timed_out(row):
            return StoredState(version + 1)
        if row.holds == Holds.RESET:
            return StoredState(version, None, UNSAVED, "") if dirty else StoredState(version)
        state = StoredState(version, schema=row.schema, used=row.used)
        if schema is not None and dropped(row.schema, schema):
            return state._replace(version=version + (not gone), lost=REDECLARED)
        saved_version = None if row.holds == Holds.LOST else row.version
        return state._replace(lost=UNSAVED, saved_version=saved_version) if gone else state

    async def _fenced(self, work: Work[T], vital: bool = False) -> T:
        def fence(connection: Connection) -> T:
            mine = (owners.c.epoch == self.epoch) & owners.c.replica.is_not(None)
            lock = update(owners).where(mine).values(beat=owners.c.beat + 1)
            if not connection.execute(lock).rowcount:
                self.void = True
                raise Failure(
                    Code.WorkerLost,
                    f"this replica no longer owns the state of pipeline '{self.pipeline}'",
                    hint="Try again; the request will reach the new owner.",
                    pipeline=self.pipeline,
                )
            return work(connection)

        return await self._database.write(fence, vital=vital)

    def _timed_out(self, row: Row[Any]) -> bool:
        idle = row.used is not None and row.used < time.time() - self._sequence_timeout
        return idle and row.session not in self._opened

    def _idle(self) -> ColumnElement[bool]:
        """`_timed_out` as a clause."""
        idle = func.coalesce(sessions.c.used, time.time()) < time.time() - self._sequence_timeout
        return idle & sessions.c.session.not_in(list(self._opened))

    def _live(self) -> ColumnElement[bool]:
        return self._not_reset & ~self._idle()

    def _end_idle_sequences(self, connection: Connection) -> None:
        ended = {"version": _above(0), "opened_by": None, **_BLANK}
        connection.execute(update(sessions).where(self._ours, self._idle()).values(ended))
        self._drop_old_resets(connection)

    def _check_room(self, connection: Connection) -> None:
        def are_too_many(rows: ColumnElement[bool]) -> bool:
            count = connection.execute(select(func.count()).where(rows)).scalar_one()
            return count >= self._max_sessions

        # The first is quick, where the second names every open session.
        if are_too_many(self._not_reset) and are_too_many(self._live()):
            raise Failure(
                Code.Overloaded,
                f"pipeline '{self.pipeline}' has {self._max_sessions} sessions, which is the limit",
                hint="End a session with DELETE on the state route, or raise --max-sessions.",
                pipeline=self.pipeline,
                limit=self._max_sessions,
            )

    def _drop_old_resets(self, connection: Connection) -> None:
        """Bounds the rows of ended sessions. New sessions then start above their versions."""
        resets = self._ours & (sessions.c.holds == Holds.RESET) & sessions.c.opened_by.is_(None)
        tally = select(func.count(), func.max(sessions.c.version)).where(resets)
        count, highest = connection.execute(tally).one()
        if count >= self._max_sessions:
            connection.execute(delete(sessions).where(resets))
            lower = (owners.c.pipeline == self.pipeline) & (owners.c.first_version < highest)
            connection.execute(update(owners).where(lower).values(first_version=highest))

    def _row_of(self, session: str) -> ColumnElement[bool]:
        return SessionKey(self.pipeline, session).within(sessions)

    def _row(self, connection: Connection, session: str) -> Row[Any] | None:
        return connection.execute(select(sessions).where(self._row_of(session))).first()

    def _put(self, connection: Connection, session: str, columns: dict[str, Any]) -> None:
        change = update(sessions).where(self._row_of(session)).values(columns)
        if not connection.execute(change).rowcount:
            key = {"pipeline": self.pipeline, "session": session}
            connection.execute(insert(sessions).values(key | columns))


def has_digests(connection: Connection, pipeline: str) -> bool:
    old = sessions.c.schema.startswith(DIGEST_PREFIX) & (sessions.c.holds != Holds.LOST)
    return bool(connection.scalar(select(func.count()).where(sessions.c.pipeline == pipeline, old)))


def relabel(connection: Connection, pipeline: str, old: Relabelling) -> None:
    rows = update(sessions).where(sessions.c.pipeline == pipeline, sessions.c.schema == old.digest)
    # That version saved in place, so the checkpoint of a session that it left dirty may be torn.
    connection.execute(rows.where(sessions.c.opened_by.is_not(None)).values(holds=Holds.LOST))
    connection.execute(rows.values(schema=old.schema, base=0))


def check_carries_over(connection: Connection, pipeline: str, schema: str) -> None:
    """Raises `Conflict` if some session has a tensor for which `schema` has no place."""
    live = (sessions.c.pipeline == pipeline) & sessions.c.holds.not_in([Holds.RESET, Holds.LOST])
    live &= ~sessions.c.schema.startswith(DIGEST_PREFIX)  # Those were lost already.
    tally = select(sessions.c.schema, func.count()).where(live).group_by(sessions.c.schema)
    losses = [(dropped(old, schema), count) for old, count in connection.execute(tally)]
    if names := sorted({name for names, _ in losses for name in names}):
        count = sum(count for names, count in losses if names)
        raise Failure(
            Code.Conflict,
            f"the new document has no state of the same name, type and shape as "
            f"'{names[0]}', which {count} {'session has' if count == 1 else 'sessions have'}",
            hint="Keep that declaration, or add ?reset_state=true to reset every session.",
            pipeline=pipeline,
        )


def reset_all(connection: Connection, pipeline: str, epoch: int) -> None:
    """Ends every session, and voids the owner's claim. `epoch` is one that no claim has had."""
    unowned = {"epoch": epoch, "replica": None, "url": None, "first_version": _above(0)}
    connection.execute(update(owners).where(owners.c.pipeline == pipeline).values(unowned))
    connection.execute(delete(sessions).where(sessions.c.pipeline == pipeline))


def _above(version: int) -> int:
    """Above any that a session had in memory, since nothing steps a million times a second."""
    return max(version + 1, time.time_ns() // 1000)


def now() -> float:
    """A monotonic clock that also runs while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
