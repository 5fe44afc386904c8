"""A file for each open session, changed before each reply, so that state outlives every process.

It is mapped, so a change is a copy into the page cache and waits for no disk. That also means it
can be trusted only until the machine restarts, unless it was synced at a shutdown.

    header   a `_HEADER`, then the JSON of a `Label`
    data     the state
    redo     the last change, written first, so that a kill cannot leave half of it
"""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import mmap
import os
import secrets
import shutil
import time
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from app.store import checkpoints
from app.store.checkpoints import Checkpoint, SessionKey
from app.store.database import Database, current, file_errors
from gpu.errors import Code, Failure, in_bytes
from gpu.pipeline.plan import PIECE
from gpu.pipeline.sizes import round_up
from gpu.runtime.state_slot import StateLayout

# The header's words. A version is stored plus one, so that 0 is none.
_VERSION, _REDO_VERSION, _REDO_COUNT, _SYNCED, _LABEL_SIZE = range(_WORDS := 5)
_HEADER = 8 * _WORDS
_ABANDONED_AFTER = 60
"""Seconds after which a file that has no label yet is not being made any more."""


class Label(msgspec.Struct, frozen=True):
    """All that does not change in a file's life."""

    database: int
    key: SessionKey
    epoch: int
    schema: str
    sequence: bool
    size: int
    piece: int
    most_changes: int
    boot: str


class StateFile:
    """Whoever has one holds its lock. Every method may block, for as long as the bytes are many."""

    def __init__(self, path: Path, file: BinaryIO, label: Label, label_size: int) -> None:
        self.label = label
        self._path = path
        self._map = mmap.mmap(file.fileno(), 0)  # It keeps a descriptor, and with that the lock.
        data, contents, pieces, _ = _offsets(label, label_size)
        self._words = np.ndarray(_WORDS, np.uint64, self._map)
        self._data = np.ndarray((label.size // label.piece, label.piece), np.uint8, self._map, data)
        self._contents = np.ndarray(
            (label.most_changes, label.piece), np.uint8, self._map, contents
        )
        self._pieces = np.ndarray(label.most_changes, np.uint32, self._map, pieces)

    def fill(self, data: NDArray[np.uint8]) -> None:
        """Gives a new file its contents, which count for nothing until a version is set."""
        self._data.reshape(-1)[:] = data

    def set_version(self, version: int) -> None:
        self._words[_VERSION] = version + 1

    def commit(self, version: int, pieces: NDArray[np.uint32], contents: NDArray[np.uint8]) -> None:
        words, count = self._words, len(pieces)
        if count:
            self._pieces[:count], self._contents[:count] = pieces, contents
            words[_REDO_COUNT] = count
            words[_REDO_VERSION] = version + 1
            self._data[pieces] = contents
        words[_VERSION] = version + 1

    def checkpoint(self) -> Checkpoint | None:
        """What it holds, with a change that was cut short made whole. None if untrustworthy."""
        words, label = self._words, self.label
        if words[_REDO_VERSION] > words[_VERSION]:
            count = int(words[_REDO_COUNT])
            self._data[self._pieces[:count]] = self._contents[:count]
            words[_VERSION] = words[_REDO_VERSION]
        if not (words[_VERSION] and (words[_SYNCED] or label.boot == _boot())):
            return None
        used = time.time() if label.sequence else None
        return Checkpoint(label.schema, int(words[_VERSION]) - 1, self._data.reshape(-1).data, used)

    def leave(self) -> None:
        """Puts it on the disk and lets go of it, for `StateFiles.recover` to find."""
        with suppress(OSError):
            self._map.flush()
            self._words[_SYNCED] = 1
            self._map.flush()
        self._unmap()

    def delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        self._unmap()

    def _unmap(self) -> None:
        del self._words, self._data, self._contents, self._pieces, self._map


class StateFiles:
    """The folder of state files. Several servers may share it."""

    def __init__(self, folder: Path, database: Database, identity: int) -> None:
        self._folder = folder
        self._database = database
        self._identity = identity
        self._recovering = asyncio.Lock()

    @classmethod
    async def open(cls, folder: Path, database: Database) -> StateFiles:
        return cls(folder, database, await database.read(partial(current, counter="identity")))

    def check_room(self, size: int, unsaved: int = 0) -> None:
        """Refuses a session for which the disk has no room, beside `unsaved` bytes of others."""
        # A file with its redo part, and in SQLite the last checkpoint and the next.
        needed = 2 * size + (0 if self._database.shared else 2 * size + unsaved)
        with file_errors(f"keep state in {self._folder}"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise Failure(
                Code.Io,
                f"a session needs {in_bytes(needed)} of disk; {in_bytes(free)} is free",
                hint='Make room in the data directory, end sessions, or set "checkpoint": false.',
                status=507,
            )

    def create(
        self, key: SessionKey, epoch: int, schema: str, layout: StateLayout, *, sequence: bool
    ) -> StateFile:
        """Blocks. All of the file's space is taken now, so that no later change can fail."""
        sizes = layout.size, PIECE, layout.most_changes
        label = Label(self._identity, key, epoch, schema, sequence, *sizes, _boot())
        path = self._folder / f"{_prefix(label.key)}-{secrets.token_hex(8)}"
        text = msgspec.json.encode(label)
        with file_errors(f"keep state in {self._folder}"), ExitStack() as undo:
            with path.open("x+b", buffering=0) as file:
                undo.callback(path.unlink)
                fcntl.flock(file, fcntl.LOCK_EX)
                os.posix_fallocate(file.fileno(), 0, _offsets(label, len(text))[-1])
                file.write(bytes(8 * _LABEL_SIZE) + len(text).to_bytes(8, "little") + text)
                created = StateFile(path, file, label, len(text))
            undo.pop_all()
        return created

    async def recover(self, key: SessionKey | None = None) -> bool:
        """Saves what dead servers left of one session, or of all. Says if there was any."""
        async with self._recovering:
            files = await asyncio.to_thread(self._unlocked, f"{_prefix(key) if key else ''}*")
            found = [(file, await asyncio.to_thread(file.checkpoint)) for file in files]
            write, saved = partial(self._database.write, vital=True), False
            # A session may have left two, and the first to be saved makes it clean.
            for file, state in sorted(found, key=lambda each: -each[1].version if each[1] else 0):
                if state:
                    label = file.label
                    saved |= await checkpoints.save(
                        write, label.key, label.epoch, state, clean=True, recovering=True
                    )
                await asyncio.to_thread(file.delete)
            return saved

    def _unlocked(self, pattern: str) -> list[StateFile]:
        files = []
        with file_errors(f"read the state in {self._folder}"):
            for path in self._folder.glob(pattern):
                with suppress(FileNotFoundError, BlockingIOError), path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if (opened := _read(path, file)) is None:
                        if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                            path.unlink()
                    elif opened.label.database == self._identity:
                        files.append(opened)
        return files


def _read(path: Path, file: BinaryIO) -> StateFile | None:
    size = int.from_bytes(file.read(_HEADER)[8 * _LABEL_SIZE :], "little")
    try:
        label = msgspec.json.decode(file.read(min(size, path.stat().st_size)), type=Label)
        return StateFile(path, file, label, size)
    except (ValueError, TypeError, msgspec.DecodeError):  # It was never finished, or is cut short.
        return None


def _offsets(label: Label, label_size: int) -> tuple[int, int, int, int]:
    """Of the data, the redo's contents and its pieces; and the end."""
    data = round_up(_HEADER + label_size, label.piece)
    contents = data + label.size
    pieces = contents + label.most_changes * label.piece
    return data, contents, pieces, pieces + 4 * label.most_changes


def _prefix(key: SessionKey) -> str:
    return hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:16]


@cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
