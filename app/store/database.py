"""Transactions off the event loop, and all that differs between SQLite and PostgreSQL."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event, select, update
from sqlalchemy.exc import DBAPIError

from app.store import migrations
from app.store.reserve import Reserve
from app.store.tables import counters
from gpu.errors import Code, Failure, as_failure, lacks_descriptors

T = TypeVar("T")
Work = Callable[[Connection], T]
Counter = Literal["catalogue", "failures", "checkpoints", "identity"]

POLL_INTERVAL = 0.25
"""Seconds between looks at what other replicas wrote."""
DEADLINE = 10.0
"""Seconds that a caller waits for PostgreSQL, and for SQLite's write lock."""
_THREADS = 4

_SQLITE_SETUP = (
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = FULL",
    "PRAGMA foreign_keys = ON",
    f"PRAGMA journal_size_limit = {16 << 20}",
)
_POSTGRES_SETUP = (
    # A replica that is paused inside a transaction must not keep its locks from the others.
    "SET idle_in_transaction_session_timeout = '5s'",
    "SET lock_timeout = '8s'",
)
_NEEDS_SCHEMA = "Let the user create tables: GRANT USAGE, CREATE ON SCHEMA public TO its name."
_HINTS = {"42501": _NEEDS_SCHEMA, "3F000": _NEEDS_SCHEMA}
"""By SQLSTATE: insufficient_privilege, and invalid_schema_name."""
_LIBPQ_DEFAULTS = {
    "application_name": "graphreel",
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "tcp_user_timeout": "8000",
}


class Database:
    """Runs functions of a connection, each as one transaction. Storage errors become `Io`."""

    def __init__(
        self,
        engine: Engine,
        setup: tuple[str, ...],
        reserve: Reserve | None,
        password: str | None = None,
    ) -> None:
        self.shared = engine.dialect.name == "postgresql"
        """Whether other replicas may be writing too."""
        self._engine = engine
        self._reserve = reserve
        self._password = password
        self._threads = ThreadPoolExecutor(_THREADS, "store")
        self._urgent_thread = ThreadPoolExecutor(1, "store-urgent")

        @event.listens_for(engine, "connect")
        def set_up(connection: Any, _record: object) -> None:
            for statement in setup:
                connection.execute(statement)
            connection.commit()

    @classmethod
    def sqlite(cls, path: Path) -> Database:
        engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": DEADLINE, "isolation_level": None},  # we say BEGIN ourselves
        )
        return cls(engine, _SQLITE_SETUP, Reserve(path.with_name("reserve")))

    @classmethod
    def postgres(cls, address: str) -> Database:
        try:
            engine = create_engine(
                "postgresql+psycopg://",
                connect_args=(options := _libpq_options(address)),
                isolation_level="READ COMMITTED",
                pool_size=_THREADS + 1,
                pool_pre_ping=True,
            )
        except ImportError as error:
            raise Failure(
                Code.Io,
                f"the PostgreSQL driver cannot be loaded: {error}",
                hint='Install it with `pip install ".[postgres]"` in graphreel\'s folder.',
            ) from None
        return cls(engine, _POSTGRES_SETUP, None, options.get("password"))

    async def migrate(self) -> None:
        if not await self.read(migrations.is_current):
            await asyncio.to_thread(self._write, migrations.upgrade, vital=False)

    async def read(self, work: Work[T]) -> T:
        return await self._run(self._threads, partial(self._transact, work, "BEGIN"))

    async def write(self, work: Work[T], *, urgent: bool = False, vital: bool = False) -> T:
        """Returns once the commit is durable. After `Io` it may or may not have happened.

        `urgent` work does not queue behind the rest. `vital` work frees space or saves state, and
        may run a second time, on the reserve, if the disk is full.
        """
        threads = self._urgent_thread if urgent else self._threads
        return await self._run(threads, partial(self._write, work, vital))

    def close(self) -> None:
        """Blocks until the transactions in progress have ended."""
        for threads in (self._threads, self._urgent_thread):
            threads.shutdown(cancel_futures=True)
        self._engine.dispose()

    async def _run(self, threads: ThreadPoolExecutor, call: Callable[[], T]) -> T:
        running = asyncio.get_running_loop().run_in_executor(threads, call)
        try:
            return await asyncio.wait_for(running, DEADLINE if self.shared else None)
        except TimeoutError:
            raise Failure(Code.Io, f"the database gave no answer in {DEADLINE:g} s") from None

    def _write(self, work: Work[T], vital: bool) -> T:
        transact = partial(self._transact, work, "BEGIN IMMEDIATE")
        try:
            result = transact()
        except Failure as failure:
            if not (vital and self._reserve and failure.code is Code.Io):
                raise
            with self._reserve.spent():
                return transact()
        if self._reserve:
            self._reserve.refill()
        return result

    def _transact(self, work: Work[T], sqlite_begin: str) -> T:
        try:
            with self._engine.begin() as connection:
                if not self.shared:
                    connection.exec_driver_sql(sqlite_begin)
                return work(connection)
        except DBAPIError as error:
            # Only the driver's first line: the rest quotes the statement and its values.
            reason = str(error.orig).partition("\n")[0]
            if self._password:
                reason = reason.replace(self._password, "***")
            hint = _HINTS.get(getattr(error.orig, "sqlstate", None) or "")
            raise Failure(Code.Io, f"the database failed: {reason}", hint=hint) from None


def _libpq_options(address: str) -> dict[str, Any]:
    """libpq reads the URL itself, so all its forms work, such as one with several hosts."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    malformed = Failure(
        Code.Io,
        "--database is not a PostgreSQL URL",
        hint="Write postgresql://user:password@host:5432/name, with the password percent-encoded.",
    )
    if not (url := re.fullmatch(r"postgres(?:ql)?(?:\+\w+)?(://.*)", address, re.DOTALL)):
        raise malformed
    try:
        options = conninfo_to_dict(f"postgresql{url[1]}")
    except ProgrammingError:  # Its message quotes the URL.
        raise malformed from None
    # Else the rest of a password was taken for one of these, and an error would quote it.
    if "@" in str(options.get("host")) or not re.fullmatch("[0-9,]*", str(options.get("port", ""))):
        raise malformed
    # With no encoding named, a SQL_ASCII database gives bytes for text.
    return {**_LIBPQ_DEFAULTS, **options, "client_encoding": "utf8"}


def advance(connection: Connection, counter: Counter, by: int = 1) -> int:
    """Adds to a counter and returns it.

    Its row stays locked until the commit, so transactions that start with this run one at a
    time across all replicas, and commit in the order of their values.
    """
    row = counters.c.name == counter
    connection.execute(update(counters).where(row).values(value=counters.c.value + by))
    return current(connection, counter)


def current(connection: Connection, counter: Counter) -> int:
    query = select(counters.c.value).where(counters.c.name == counter)
    return int(connection.execute(query).scalar_one())


@contextmanager
def file_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if lacks_descriptors(error):
            raise as_failure(error) from error
        raise Failure(Code.Io, f"could not {action}: {error.strerror or error}") from error
