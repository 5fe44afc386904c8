"""The store: opens the database, and keeps the pipelines' documents."""

from __future__ import annotations

import asyncio
import fcntl
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from sqlalchemy import Connection, Row, delete, insert, select, update

from app.settings import Settings
from app.store.database import Database, advance, file_errors
from app.store.sessions import drop_orphaned_chunks
from app.store.tables import blob_uses, blobs, pipelines
from app.store.watch import OnChange, Stamp, Watcher
from gpu.errors import Code, Failure

_PAGE_BYTES = 16 << 20


class StoredPipeline(NamedTuple):
    name: str
    digest: str
    document: dict[str, Any]
    dims: tuple[str, ...]


class Store:
    """Every method raises `Io` if storage fails. A write is durable before it returns."""

    def __init__(self, database: Database, resources: ExitStack) -> None:
        self.database = database
        self._resources = resources
        self._watcher = Watcher(database)

    @classmethod
    async def open(cls, settings: Settings) -> Store:
        """Locks the data directory if anything is kept there, and migrates the database."""
        with ExitStack() as resources:
            if not (settings.database and settings.blob_dir):
                resources.enter_context(_lock(settings.data_dir))
            if settings.database:
                database = Database.postgres(settings.database.get_secret_value())
            else:
                database = Database.sqlite(settings.data_dir / "graphreel.db")
            resources.callback(database.close)
            await database.migrate()
            return cls(database, resources.pop_all())

    async def close(self) -> None:
        await self._watcher.close()
        await asyncio.to_thread(self._resources.close)

    def watch(self, on_change: OnChange) -> None:
        """Calls `on_change(name, deleted)` within a second of another replica's write.

        It covers the pipelines that this store has returned from `get` or has written. `deleted`
        is also true where the name was deleted and then submitted again. A `get` that is in
        progress at the call may still return the old document.
        """
        self._watcher.listeners.append(on_change)

    async def create(self, pipeline: StoredPipeline, blobs: Collection[str] = ()) -> bool:
        """True if it is new, false if the name already has this digest, else `Conflict`."""
        return await self._put(pipeline, blobs, replace=False)

    async def replace(self, pipeline: StoredPipeline, blobs: Collection[str] = ()) -> bool:
        """Creates or replaces, keeping the state. True if the name is new."""
        return await self._put(pipeline, blobs, replace=True)

    async def get(self, name: str) -> StoredPipeline | None:
        def read(connection: Connection) -> tuple[StoredPipeline, Stamp] | None:
            row = connection.execute(select(pipelines).where(pipelines.c.name == name)).first()
            return None if row is None else (_decode(row), Stamp(row.created, row.replaced))

        if (found := await self.database.read(read)) is None:
            return None
        self._watcher.note_read(name, found[1])
        return found[0]

    async def page(self, limit: int, cursor: str | None) -> tuple[list[StoredPipeline], str | None]:
        """Pipelines by name, and the next cursor. Large documents make for a shorter page."""

        def read(connection: Connection) -> tuple[list[StoredPipeline], str | None]:
            name = pipelines.c.name
            sizes = select(name, pipelines.c.size).where(name > (cursor or "")).order_by(name)
            rows = connection.execute(sizes.limit(limit + 1)).all()
            names: list[str] = []
            total = 0
            for row in rows[:limit]:
                total += row.size
                if names and total > _PAGE_BYTES:
                    break
                names.append(row.name)
            found = connection.execute(select(pipelines).where(name.in_(names)).order_by(name))
            return [_decode(row) for row in found], names[-1] if len(rows) > len(names) else None

        return await self.database.read(read)

    async def delete(self, name: str) -> bool:
        """Deletes the pipeline with its state. False if there was none."""

        def write(connection: Connection) -> bool:
            advance(connection, "catalogue")
            return (
                connection.execute(delete(pipelines).where(pipelines.c.name == name)).rowcount > 0
            )

        with self._watcher.writing(name):
            existed = await self.database.write(write, vital=True)
            self._watcher.note_written(name, None)
        await drop_orphaned_chunks(self.database)
        return existed

    async def _put(self, pipeline: StoredPipeline, uses: Collection[str], replace: bool) -> bool:
        name = pipeline.name

        def write(connection: Connection) -> tuple[Stamp, bool]:
            columns = _encode(pipeline)
            now = advance(connection, "catalogue")
            named = pipelines.c.name == name
            head = select(pipelines.c.digest, pipelines.c.created, pipelines.c.replaced)
            old = connection.execute(head.where(named)).first()
            if old is None:
                connection.execute(insert(pipelines).values(created=now, replaced=now, **columns))
            elif old.digest == pipeline.digest:
                return Stamp(old.created, old.replaced), False
            elif replace:
                connection.execute(update(pipelines).where(named).values(replaced=now, **columns))
            else:
                raise Failure(
                    Code.Conflict,
                    f"pipeline '{name}' already has another document",
                    hint=f"Replace it with PUT /v1/pipelines/{name}, or choose another name.",
                    pipeline=name,
                    digest=old.digest,
                )
            _record_uses(connection, name, sorted(uses))
            return Stamp(now if old is None else old.created, now), old is None

        with self._watcher.writing(name):
            stamp, created = await self.database.write(write)
            self._watcher.note_written(name, stamp)
        return created


def _record_uses(connection: Connection, name: str, digests: Sequence[str]) -> None:
    connection.execute(delete(blob_uses).where(blob_uses.c.pipeline == name))
    if not digests:
        return
    present = connection.scalars(select(blobs.c.digest).where(blobs.c.digest.in_(digests)))
    if missing := set(digests).difference(present):
        raise Failure(
            Code.Conflict,
            f"blob {min(missing)} is no longer stored",
            hint="Upload it again with POST /v1/blobs, then submit the pipeline again.",
            pipeline=name,
            digest=min(missing),
        )
    connection.execute(insert(blob_uses), [{"pipeline": name, "digest": d} for d in digests])


def _encode(pipeline: StoredPipeline) -> Mapping[str, object]:
    # Not a JSON column: the order of keys matters, and so do NaN and integers of any size.
    document = json.dumps(pipeline.document, separators=(",", ":"))
    return {
        "name": pipeline.name,
        "digest": pipeline.digest,
        "dims": json.dumps(pipeline.dims),
        "size": len(document),
        "document": document,
    }


def _decode(row: Row[Any]) -> StoredPipeline:
    return StoredPipeline(row.name, row.digest, json.loads(row.document), (*json.loads(row.dims),))


def _lock(folder: Path) -> IO[bytes]:
    with file_errors(f"use the data directory {folder}"), ExitStack() as undo:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = undo.enter_context((folder / "lock").open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure(
                Code.Io,
                f"another server is using the data directory {folder}",
                hint="Stop that server, or give this one its own --data-dir.",
            ) from None
        undo.pop_all()
        return file
