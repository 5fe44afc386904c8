"""A claim on one pipeline's state, and its sessions' checkpoints.

The owner keeps state in memory. The store only knows whether its copy is the latest:

    no row ──open──▶ dirty ──save──▶ clean ──open──▶ dirty ──(the owner dies)──▶ lost

Every write checks the claim's epoch in its own transaction, so a deposed owner changes nothing.
"""

from __future__ import annotations

import time
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Table,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from app.store.database import Database, T, Work
from app.store.tables import owners, sessions, state_chunks
from gpu.errors import Code, Failure

CHUNK = 8 << 20
"""Bytes of state in one row and one transaction, so that no lock is held for long."""
MAX_NAME = 200

UNSAVED = "the server that held it stopped without saving it"
REDECLARED = "the state's declarations changed"


class Holds(StrEnum):
    INITIAL = "initial"
    CHECKPOINT = "checkpoint"
    LOST = "lost"
    RESET = "reset"
    """As INITIAL, but only there to remember the version: it does not count as a session."""


class StoredState(NamedTuple):
    version: int
    """Where to count on from. After a loss, above every version that the session has had."""
    data: bytearray | None = None
    """None for the declared first values."""
    lost: str | None = None
    """Why the state is gone, as a clause for a `StateLost` message."""


class Claim:
    """Calls for one session must not overlap. A write on a void claim raises `WorkerLost`."""

    def __init__(self, database: Database, pipeline: str, epoch: int, max_sessions: int) -> None:
        self.pipeline = pipeline
        self.epoch = epoch
        self.expires = 0.0
        """On the clock of `now`. The ownership renews it."""
        self.void = False
        """For good: the claim was released or taken over, or the pipeline was deleted."""
        self._database = database
        self._max_sessions = max_sessions
        self._opened: set[str] = set()

    def held(self) -> bool:
        """Whether no other replica can have taken over. Check before a launch and its commit."""
        return not self.void and now() < self.expires

    async def peek(self, session: str, schema: str) -> StoredState:
        """What `open` would return, without marking or counting the session."""
        return await self._load(session, schema, with_data=True)

    async def open(self, session: str, schema: str, *, resetting: bool = False) -> StoredState:
        """Loads a session and marks it dirty: from now on only the caller's memory is right.

        `schema` is a digest of the state's declarations. A lost session stays lost, unless the
        caller is `resetting`, about to overwrite it: then only the version is returned.
        """
        state = await self._load(session, schema, with_data=not resetting)
        if state.lost and not resetting:
            return state

        def mark(connection: Connection) -> None:
            row = self._row(connection, session)
            if row is None or row.holds == Holds.RESET:
                self._check_room(connection)
            changes: dict[str, object] = {"version": state.version, "opened_by": self.epoch}
            if state.lost:
                changes.update(holds=Holds.LOST, schema=schema)
            elif row is None or row.holds != Holds.CHECKPOINT:
                changes.update(holds=Holds.INITIAL, schema=schema, size=0)
            self._put(connection, session, changes)

        await self._fenced(mark)
        self._opened.add(session)
        return state._replace(lost=None)

    async def save(
        self, session: str, schema: str, version: int, data: bytes | bytearray | memoryview | None
    ) -> None:
        """Checkpoints an open session and marks it clean; `open` it again before changing it.

        None stands for the declared first values. State that is lost needs no call, and a void
        claim has nothing worth saving, so then this does nothing.
        """
        view = memoryview(b"" if data is None else data).cast("B")

        def write(connection: Connection, start: int) -> None:
            if start < len(view):
                key = {"pipeline": self.pipeline, "session": session, "start": start}
                chunk = bytes(view[start : start + CHUNK])
                connection.execute(delete(state_chunks).filter_by(**key))
                connection.execute(insert(state_chunks).values(**key, data=chunk))
            if start + CHUNK >= len(view):
                holds = Holds.INITIAL if data is None else Holds.CHECKPOINT
                clean = {"version": version, "schema": schema, "holds": holds, "size": len(view)}
                self._put(connection, session, {**clean, "opened_by": None})

        try:
            for start in range(0, len(view) or 1, CHUNK):
                await self._fenced(partial(write, start=start), vital=True)
        except Failure:
            if not self.void:
                raise
        self._opened.discard(session)

    async def forget(self, session: str, version: int | None = None) -> int:
        """Resets a session, lost or not, and frees its place. Returns its new version.

        `version` is the one in the caller's memory, if the session is open.
        """

        def reset(connection: Connection) -> int:
            old = self._state(connection, session, None)[0].version if version is None else version
            blank = {"holds": Holds.RESET, "schema": "", "size": 0, "opened_by": self.epoch}
            self._put(connection, session, {"version": old + 1, **blank})
            self._drop_old_resets(connection)
            return old + 1

        def mark_clean(connection: Connection) -> None:
            unopened = self._of(sessions, session) & (sessions.c.holds == Holds.RESET)
            connection.execute(update(sessions).where(unopened).values(opened_by=None))

        # A commit can succeed and still raise `Io`. The caller then goes on with its memory,
        # so the dirty mark only comes off once we know that the caller will not.
        _check_name(session)
        new_version = await self._fenced(reset)
        self._opened.discard(session)
        with suppress(Failure):
            await self._fenced(mark_clean)
            while await self._fenced(partial(_drop_a_chunk, of=self._of(state_chunks, session))):
                pass
        return new_version

    async def release(self) -> None:
        """Lets another replica take over at once. Open sessions that were not saved are lost."""
        self.void = True
        free = update(owners).where(owners.c.epoch == self.epoch).values(replica=None, url=None)
        await self._database.write(lambda connection: connection.execute(free).rowcount)

    async def _load(self, session: str, schema: str, with_data: bool) -> StoredState:
        _check_name(session)
        state, size = await self._database.read(lambda db: self._state(db, session, schema))
        if size is None or not with_data:
            return state
        data = bytearray()

        def read_chunk(connection: Connection) -> None:
            here = self._of(state_chunks, session) & (state_chunks.c.start == len(data))
            if not (chunk := connection.scalar(select(state_chunks.c.data).where(here))):
                raise Failure(Code.Io, f"a part of the checkpoint of session '{session}' is gone")
            data.extend(chunk)

        while len(data) < size:
            await self._database.read(read_chunk)
        return state._replace(data=data)

    def _state(
        self, connection: Connection, session: str, schema: str | None
    ) -> tuple[StoredState, int | None]:
        """The session without its data, and the size of its checkpoint if it has one."""
        row = self._row(connection, session)
        if row is None:
            first = select(owners.c.first_version).where(owners.c.pipeline == self.pipeline)
            return StoredState(connection.scalar(first) or 0), None
        # Our own mark on a session that we never handed out is a commit whose reply was lost.
        mine = row.opened_by == self.epoch
        dirty = session in self._opened if mine else row.opened_by is not None
        redeclared = row.holds != Holds.RESET and schema not in (None, row.schema)
        if dirty or row.holds == Holds.LOST:
            # The last version went with the memory that held it. Nothing steps a million times
            # a second, so the time in microseconds is above it.
            version = max(row.version + 1, time.time_ns() // 1000)
            return StoredState(version, lost=REDECLARED if redeclared else UNSAVED), None
        if redeclared:
            return StoredState(row.version + 1, lost=REDECLARED), None
        return StoredState(row.version), row.size if row.holds == Holds.CHECKPOINT else None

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

    def _check_room(self, connection: Connection) -> None:
        live = (sessions.c.pipeline == self.pipeline) & (sessions.c.holds != Holds.RESET)
        if connection.execute(select(func.count()).where(live)).scalar_one() >= self._max_sessions:
            raise Failure(
                Code.Overloaded,
                f"pipeline '{self.pipeline}' has {self._max_sessions} sessions, which is the limit",
                hint="End a session with DELETE on the state route, or raise --max-sessions.",
                pipeline=self.pipeline,
                limit=self._max_sessions,
            )

    def _drop_old_resets(self, connection: Connection) -> None:
        """Bounds the rows of ended sessions. New sessions then start above their versions."""
        resets = (sessions.c.pipeline == self.pipeline) & (sessions.c.holds == Holds.RESET)
        resets &= sessions.c.opened_by.is_(None)
        tally = select(func.count(), func.max(sessions.c.version)).where(resets)
        count, highest = connection.execute(tally).one()
        if count >= self._max_sessions:
            connection.execute(delete(sessions).where(resets))
            lower = (owners.c.pipeline == self.pipeline) & (owners.c.first_version < highest)
            connection.execute(update(owners).where(lower).values(first_version=highest))

    def _row(self, connection: Connection, session: str) -> Row[Any] | None:
        return connection.execute(select(sessions).where(self._of(sessions, session))).first()

    def _put(self, connection: Connection, session: str, columns: dict[str, object]) -> None:
        change = update(sessions).where(self._of(sessions, session)).values(columns)
        if not connection.execute(change).rowcount:
            key = {"pipeline": self.pipeline, "session": session}
            connection.execute(insert(sessions).values(key | columns))

    def _of(self, table: Table, session: str) -> ColumnElement[bool]:
        return (table.c.pipeline == self.pipeline) & (table.c.session == session)


async def drop_orphaned_chunks(database: Database) -> None:
    """Frees the checkpoints of deleted pipelines. What a failure leaves, the next call takes."""
    chunk = state_chunks.c
    its_session = (sessions.c.pipeline == chunk.pipeline) & (sessions.c.session == chunk.session)
    with suppress(Failure):
        while await database.write(partial(_drop_a_chunk, of=~exists().where(its_session))):
            pass


def _drop_a_chunk(connection: Connection, of: ColumnElement[bool]) -> bool:
    key = connection.execute(select(*state_chunks.primary_key).where(of).limit(1)).first()
    if key:
        connection.execute(delete(state_chunks).filter_by(**key._mapping).where(of))
    return key is not None


def now() -> float:
    """A monotonic clock that also runs while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _check_name(session: str) -> None:
    if len(session) > MAX_NAME:
        raise Failure(
            Code.InvalidParameter,
            f"a session's name may have at most {MAX_NAME} characters",
            field="session",
            expected=f"at most {MAX_NAME} characters",
            got=f"{len(session)} characters",
        )
