"""Disk space set aside, since on a full disk SQLite cannot even delete."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SIZE = 4 << 20
_STEP = 128 << 10


class Reserve:
    """Takes what room there is, up to its size."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._whole = False

    def refill(self) -> None:
        with self._lock, suppress(OSError):
            if not self._whole:
                with self._path.open("ab") as file:
                    for start in range(0, _SIZE, _STEP):
                        os.posix_fallocate(file.fileno(), start, _STEP)
                self._whole = True

    @contextmanager
    def spent(self) -> Iterator[None]:
        with self._lock:
            self._whole = False
            with suppress(OSError):
                self._path.unlink()
            try:
                yield
            finally:
                self.refill()
