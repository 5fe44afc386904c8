"""A session's saved bytes, in chunks. Each checkpoint has a range of `start`s of its own, so the
last one stays whole until the session's row points to the next."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, delete, exists, insert, select, update

from app.store.database import Database, Work, advance
from app.store.tables import sessions, state_chunks
from gpu.errors import Code, Failure

CHUNK = 8 << 20
"""Bytes of state in one row and one transaction, so that no lock is held for long."""


class Holds(StrEnum):
    INITIAL = "initial"
    CHECKPOINT = "checkpoint"
    LOST = "lost"
    RESET = "reset"
    """As INITIAL, but only there to remember the version: it does not count as a session."""


class SessionKey(NamedTuple):
    pipeline: str
    session: str

    def within(self, table: Table) -> ColumnElement[bool]:
        return (table.c.pipeline == self.pipeline) & (table.c.session == self.session)


class Checkpoint(NamedTuple):
    schema: str
    version: int
    data: memoryview | None
    """None for the declared first values."""
    used: float | None = None
    """For a sequence, the time of its last request."""


async def save(
    write: Callable[[Work[Any]], Awaitable[Any]],
    key: SessionKey,
    epoch: int,
    checkpoint: Checkpoint,
    *,
    clean: bool,
    recovering: bool = False,
) -> bool:
    """Saves a session that `epoch` has open. False, with no change, if its row has moved on."""
    schema, version, data, used = checkpoint
    size = 0 if data is None else data.nbytes
    chunks = key.within(state_chunks)
    base, saved = 0, False
    stale: ColumnElement[bool] | None = None

    def write_chunk(connection: Connection, start: int) -> None:
        nonlocal base, saved, stale
        if start == 0:
            base = advance(connection, "checkpoints", size) - size
        if data is not None and start < size:
            chunk = bytes(data[start : start + CHUNK])
            row = {**key._asdict(), "start": base + start, "data": chunk}
            connection.execute(insert(state_chunks).values(row))
        if start + CHUNK >= size:
            behind = sessions.c.version <= version
            if recovering:  # A reset that is still dirty was never acknowledged.
                behind |= sessions.c.holds == Holds.RESET
            behind &= sessions.c.opened_by == epoch
            holds = Holds.INITIAL if data is None else Holds.CHECKPOINT
            columns = {"schema": schema, "version": version, "holds": holds, "size": size}
            columns |= {"base": base, "used": used, "opened_by": None if clean else epoch}
            flip = update(sessions).where(key.within(sessions), behind).values(columns)
            saved = connection.execute(flip).rowcount > 0
            ours = state_chunks.c.start.between(base, base + size - 1)
            unused = chunks & (state_chunks.c.start < base if saved else ours)
            stale = unused if _drop_a_chunk(connection, unused) else None

    for start in range(0, size or 1, CHUNK):
        await write(partial(write_chunk, start=start))
    if stale is not None:
        with suppress(Failure):  # The next save drops what this one leaves.
            await drop(write, stale)
    return saved


async def load(database: Database, key: SessionKey, base: int, size: int) -> bytearray:
    data = bytearray()

    def read_chunk(connection: Connection) -> None:
        here = key.within(state_chunks) & (state_chunks.c.start == base + len(data))
        if not (chunk := connection.scalar(select(state_chunks.c.data).where(here))):
            raise Failure(Code.Io, f"a part of the checkpoint of session '{key.session}' is gone")
        data.extend(chunk)

    while len(data) < size:
        await database.read(read_chunk)
    return data


async def drop(write: Callable[[Work[Any]], Awaitable[Any]], which: ColumnElement[bool]) -> None:
    while await write(partial(_drop_a_chunk, which=which)):
        pass


def _drop_a_chunk(connection: Connection, which: ColumnElement[bool]) -> bool:
    """Returns whether there are more."""
    keys = connection.execute(select(*state_chunks.primary_key).where(which).limit(2)).all()
    if keys:
        connection.execute(delete(state_chunks).filter_by(**keys[0]._mapping).where(which))
    return len(keys) > 1


async def drop_orphans(database: Database) -> None:
    """Frees the checkpoints of ended sessions. What a failure leaves, the next call takes."""
    chunk = state_chunks.c
    its_session = (sessions.c.pipeline == chunk.pipeline) & (sessions.c.session == chunk.session)
    with suppress(Failure):
        await drop(database.write, ~exists().where(its_session, sessions.c.holds != Holds.RESET))
