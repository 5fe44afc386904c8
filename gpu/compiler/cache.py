"""Compiled code on disk, by digest. Any file may be missing or damaged, and any write may fail."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

_CHECKSUM_SIZE = hashlib.sha256().digest_size


class DiskCache:
    """Past its limit, it drops what was least recently used. Processes may share the folder."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._lock = threading.Lock()
        self._room = 0
        """How much may be written before the folder is measured again."""

    def get(self, digest: str) -> bytes | None:
        path = self._folder / digest
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            path.touch()
        checksum, content = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
        return content if hashlib.sha256(content).digest() == checksum else None

    def put(self, digest: str, content: bytes) -> None:
        size = _CHECKSUM_SIZE + len(content)
        if size > self._limit:
            return
        with self._lock, suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if size > self._room:
                self._make_room(size)
            self._room -= size
            descriptor, draft = tempfile.mkstemp(dir=self._folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(hashlib.sha256(content).digest() + content)
                os.replace(draft, self._folder / digest)
            except OSError:
                os.unlink(draft)

    def _make_room(self, size: int) -> None:
        """Frees a tenth of the limit at least, so that most writes need not list the folder."""
        self._room = max(size, self._limit // 10)
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, file_size, path in sorted(files, reverse=True):
            kept += file_size
            if kept > self._limit - self._room:
                path.unlink(missing_ok=True)
