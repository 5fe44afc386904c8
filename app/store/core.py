"""The store: opens the database, and keeps the pipelines' documents."""

from __future__ import annotations

import asyncio
import fcntl
import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from sqlalchemy import Connection, Row, delete, insert, select, update

from app.settings import Settings
from app.store import checkpoints, sessions, versions
from app.store.database import Database, advance, file_errors
from app.store.state_files import StateFiles
from app.store.state_schema import Relabelling
from app.store.tables import blob_uses, blobs, pipelines
from app.store.tables import versions as earlier
from app.store.watch import OnChange, Stamp, Watcher
from gpu.errors import Code, Failure
from gpu.pipeline.schema import DIGEST
from gpu.process.json_text import dump_json, parse_json

_PAGE_BYTES = 16 << 20


class StoredPipeline(NamedTuple):
    name: str
    digest: str
    document: dict[str, Any]
    dims: tuple[str, ...]


class Change(NamedTuple):
    """The terms on which a document is stored."""

    replace: bool = False
    if_match: Collection[str] | None = None
    """The digests that the current document may have; "*" is any."""
    schema: str = "{}"
    """That of the new document's state, in which all live state must find a place."""
    relabelling: Relabelling | None = None
    reset_state: bool = False
    from_file: bool = False


_CREATE = Change()


class Store:
    """Every method raises `Io` if storage fails. A write is durable before it returns."""

    def __init__(self, database: Database, files: StateFiles, resources: ExitStack) -> None:
        self.database = database
        self.state_files = files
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
            files = await StateFiles.open(settings.data_dir.absolute() / "state", database)
            with suppress(Failure):  # Then each session's first use tries again.
                await files.recover()
            return cls(database, files, resources.pop_all())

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

    async def get(self, name: str) -> StoredPipeline | None:
        def read(connection: Connection) -> tuple[StoredPipeline, Stamp] | None:
            row = connection.execute(select(pipelines).where(pipelines.c.name == name)).first()
            return None if row is None else (_decode(row), Stamp(row.created, row.replaced))

        if (found := await self.database.read(read)) is None:
            return None
        self._watcher.note_read(name, found[1])
        return found[0]

    async def versions(self, name: str) -> list[versions.Version]:
        return await self.database.read(lambda connection: versions.listing(connection, name))

    async def version(self, name: str, digest: str) -> StoredPipeline | None:
        """The current document or an earlier one, by its digest."""

        def read(connection: Connection) -> StoredPipeline | None:
            for table, key in (pipelines, pipelines.c.name), (earlier, earlier.c.pipeline):
                query = select(key.label("name"), *table.c["digest", "dims", "document"])
                query = query.where(key == name, table.c.digest == digest)
                if row := connection.execute(query).first():
                    return _decode(row)
            return None

        return await self.database.read(read) if re.fullmatch(DIGEST, digest) else None

    async def file_digest(self, name: str) -> str | None:
        """That of the document which a file had when it was last served under this name."""
        query = select(pipelines.c.file_digest).where(pipelines.c.name == name)
        digest: str | None = await self.database.read(lambda connection: connection.scalar(query))
        return digest

    async def has_old_sessions(self, name: str) -> bool:
        """Whether a replace needs a `Relabelling` to tell what they hold."""
        return await self.database.read(lambda connection: sessions.has_digests(connection, name))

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

    async def delete(self, name: str, if_match: Collection[str] | None = None) -> bool:
        """Deletes the pipeline with its state. False if there was none."""

        def write(connection: Connection) -> bool:
            advance(connection, "catalogue")
            if digest := connection.scalar(
                select(pipelines.c.digest).where(pipelines.c.name == name)
            ):
                check_precondition(name, digest, if_match)
            return (
                connection.execute(delete(pipelines).where(pipelines.c.name == name)).rowcount > 0
            )

        with self._watcher.writing(name):
            existed = await self.database.write(write, vital=True)
            self._watcher.note_written(name, None)
        await checkpoints.drop_orphans(self.database)
        return existed

    async def put(
        self, pipeline: StoredPipeline, uses: Collection[str] = (), change: Change = _CREATE
    ) -> bool:
        """Stores a document that uses some blobs. True if its name is new."""
        with self._watcher.writing(pipeline.name):
            stamp, created = await self.database.write(partial(_put, pipeline, uses, change))
            self._watcher.note_written(pipeline.name, stamp)
        if change.reset_state:
            await checkpoints.drop_orphans(self.database)
        return created


def check_precondition(name: str, digest: str | None, if_match: Collection[str] | None) -> None:
    if if_match is not None and not (digest and {digest, "*"}.intersection(if_match)):
        now = f"is at {digest}" if digest else "does not exist"
        detail = f"pipeline '{name}' {now}, which If-Match does not name"
        raise Failure(Code.PreconditionFailed, detail, pipeline=name, digest=digest)


def _put(
    pipeline: StoredPipeline, uses: Collection[str], change: Change, connection: Connection
) -> tuple[Stamp, bool]:
    name, digest = pipeline.name, pipeline.digest
    encoded = _encode(pipeline)
    now = advance(connection, "catalogue")
    named = pipelines.c.name == name
    head = select(pipelines.c.digest, pipelines.c.created, pipelines.c.replaced)
    old = connection.execute(head.where(named)).first()
    check_precondition(name, old.digest if old else None, change.if_match)
    columns: dict[str, object] = {"file_digest": digest} if change.from_file else {}
    if old is None:
        connection.execute(
            insert(pipelines).values(created=now, replaced=now, **encoded, **columns)
        )
        _record_uses(connection, name, sorted(uses))
        return Stamp(now, now), True
    stamp = Stamp(old.created, old.replaced)
    if old.digest != digest:
        if not change.replace:
            raise Failure(
                Code.Conflict,
                f"pipeline '{name}' already has another document",
                hint=f"Replace it with PUT /v1/pipelines/{name}, or choose another name.",
                pipeline=name,
                digest=old.digest,
            )
        if change.relabelling:
            sessions.relabel(connection, name, change.relabelling)
        if not change.reset_state:
            sessions.check_carries_over(connection, name, change.schema)
        versions.retire_current(connection, name, digest)
        _record_uses(connection, name, sorted(uses))
        stamp, columns = stamp._replace(replaced=now), {**columns, **encoded}
    if change.reset_state:
        sessions.reset_all(connection, name, now)
        stamp = Stamp(now, now)  # To other replicas it is as if it had been deleted first.
    connection.execute(update(pipelines).where(named).values(**columns, **stamp._asdict()))
    return stamp, False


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
    document = dump_json(pipeline.document)
    return {
        "name": pipeline.name,
        "digest": pipeline.digest,
        "dims": json.dumps(pipeline.dims),
        "size": len(document),
        "document": document,
        "time": time.time(),
    }


def _decode(row: Row[Any]) -> StoredPipeline:
    document = parse_json(row.document, constant=float)
    return StoredPipeline(row.name, row.digest, document, (*json.loads(row.dims),))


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
