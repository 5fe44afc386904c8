"""Blobs: files named by their digest, each with a row that is written after the file is safe."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import secrets
import time
from collections.abc import AsyncIterable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from app.settings import Settings
from app.store.core import Store
from app.store.database import advance, file_errors
from app.store.tables import blob_uses, blobs
from gpu.errors import Code, Failure, in_bytes

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_BATCH = 1 << 20
_ABANDONED_AFTER = 3600
"""Seconds without a write after which another replica's upload counts as dead."""


class Blob(NamedTuple):
    digest: str
    size: int


class Blobs:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._database = store.database
        self._folder = (settings.blob_dir or settings.data_dir / "blobs").absolute()
        self._uploads = self._folder / "uploads"
        self._limit = int(settings.max_blob)
        self._intact: dict[str, tuple[int, ...]] = {}
        """For each blob whose file matched its digest, that file's `_fingerprint`."""
        with file_errors(f"use the blob directory {self._folder}"):
            self._uploads.mkdir(parents=True, exist_ok=True)
            self._sweep(_ABANDONED_AFTER if settings.blob_dir else 0)

    def path(self, digest: str) -> Path | None:
        """The blob's file, if it has one. Raises `Io` if that is damaged. Blocks, in any thread."""
        if not _DIGEST.fullmatch(digest):
            return None
        if (intact := self._is_intact(digest)) is False:
            hint = "Upload the same bytes again with POST /v1/blobs, which mends it."
            raise Failure(Code.Io, f"the file of blob {digest} is damaged", hint=hint)
        return self._file(digest) if intact else None

    async def verify(self, digests: Collection[str]) -> None:
        """Raises `Io` if the file of one is damaged. A file is read again only once it changes."""
        for digest in digests:
            await asyncio.to_thread(self.path, digest)

    def _is_intact(self, digest: str) -> bool | None:
        """None if there is no file."""
        with file_errors(f"read blob {digest}"), suppress(FileNotFoundError):
            with self._file(digest).open("rb") as file:
                fingerprint = _fingerprint(os.fstat(file.fileno()))
                if self._intact.get(digest) != fingerprint:
                    if f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}" != digest:
                        return False
                    self._intact[digest] = fingerprint
            return True
        return None

    async def put(self, chunks: AsyncIterable[bytes], size: int | None = None) -> tuple[Blob, bool]:
        """Stores a stream, and says whether it is new. A known `size` is refused before reading."""
        self._check_size(size or 0)
        with file_errors("store the blob"):
            upload = await asyncio.to_thread(_Upload, self._uploads)
        try:
            batch = bytearray()
            async for chunk in chunks:
                self._check_size(upload.size + len(batch) + len(chunk))
                batch += chunk
                if len(batch) >= _BATCH:
                    await asyncio.to_thread(upload.write, batch)
                    batch = bytearray()
            await asyncio.to_thread(upload.write, batch)
            blob = await asyncio.to_thread(upload.finish)
            return blob, await self._database.write(lambda db: self._publish(db, upload, blob))
        finally:
            await asyncio.to_thread(upload.discard)

    async def stat(self, digest: str) -> Blob:
        """Raises `NotFound`, also for a lost or damaged file, so that a client sends it again."""
        blob = await self._database.read(lambda connection: _find(connection, digest))
        intact = await asyncio.to_thread(self._is_intact, digest) if blob else False
        if blob and intact:
            return blob
        raise _not_found(digest)

    async def delete(self, digest: str) -> None:
        """Raises `NotFound`, or `Conflict` if a pipeline uses the blob."""

        def drop_row(connection: Connection) -> None:
            advance(connection, "catalogue")
            users = select(blob_uses.c.pipeline).where(blob_uses.c.digest == digest)
            if (user := connection.scalar(users.limit(1))) is not None:
                raise Failure(
                    Code.Conflict,
                    f"blob {digest} is in use by pipeline '{user}'",
                    hint="Delete or replace the pipelines that use it first.",
                    pipeline=user,
                    digest=digest,
                )
            if not connection.execute(delete(blobs).where(blobs.c.digest == digest)).rowcount:
                raise _not_found(digest)

        def retire_file(connection: Connection) -> None:
            advance(connection, "catalogue")
            if not _find(connection, digest):  # else it was uploaded again just now
                with file_errors(f"delete blob {digest}"), suppress(FileNotFoundError):
                    self._file(digest).rename(retired)

        # In this order a crash can leave a file without a row, but never a row without a file.
        # Freeing gigabytes is slow, so only the rename holds the lock.
        self._intact.pop(digest, None)
        retired = self._uploads / secrets.token_hex(16)
        await self._database.write(drop_row, vital=True)
        await self._database.write(retire_file, vital=True)
        with file_errors(f"delete blob {digest}"):
            await asyncio.to_thread(retired.unlink, missing_ok=True)

    async def page(self, limit: int, cursor: str | None) -> tuple[list[Blob], str | None]:
        """Blobs by digest, and the next cursor."""
        query = select(blobs).where(blobs.c.digest > (cursor or "")).order_by(blobs.c.digest)
        rows = await self._database.read(lambda db: db.execute(query.limit(limit + 1)).all())
        found = [Blob(row.digest, row.size) for row in rows[:limit]]
        return found, found[-1].digest if len(rows) > limit else None

    def _publish(self, connection: Connection, upload: _Upload, blob: Blob) -> bool:
        advance(connection, "catalogue")
        with file_errors("store the blob"):
            file = upload.path.replace(self._file(blob.digest))  # The old one may be damaged.
            self._intact[blob.digest] = _fingerprint(file.stat())
            folder = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        if _find(connection, blob.digest):
            return False
        connection.execute(insert(blobs).values(blob._asdict()))
        return True

    def _file(self, digest: str) -> Path:
        return self._folder / digest.replace(":", "-")

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise Failure(
                Code.TooLarge,
                f"a blob may have at most {in_bytes(self._limit)}",
                hint="Split it into several blobs, or raise --max-blob.",
                limit=self._limit,
            )

    def _sweep(self, age: float) -> None:
        """Removes what a killed server left half written."""
        for path in self._uploads.iterdir():
            with suppress(FileNotFoundError):
                if not age or time.time() - path.stat().st_mtime > age:
                    path.unlink()


class _Upload:
    """A file being written and hashed under a temporary name. Every method blocks."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / secrets.token_hex(16)
        self.size = 0
        self._file = self.path.open("xb")
        self._hash = hashlib.sha256()

    def write(self, data: bytearray) -> None:
        self._hash.update(data)
        self.size += len(data)
        with file_errors("store the blob"):
            self._file.write(data)

    def finish(self) -> Blob:
        with file_errors("store the blob"):
            self._file.flush()
            os.fsync(self._file.fileno())
        return Blob(f"sha256:{self._hash.hexdigest()}", self.size)

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self.path.unlink()


def _fingerprint(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _find(connection: Connection, digest: str) -> Blob | None:
    size = connection.scalar(select(blobs.c.size).where(blobs.c.digest == digest))
    return None if size is None else Blob(digest, size)


def _not_found(digest: str) -> Failure:
    hint = "GET /v1/blobs lists the digests; POST /v1/blobs uploads one."
    return Failure(Code.NotFound, f"there is no blob {digest[:80]}", hint=hint)
