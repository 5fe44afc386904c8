"""Has the kernel put the rest of a body straight into the buffer that its tensors will view."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import numpy as np


class BodyReader(asyncio.BufferedProtocol):
    """Stands in for a connection's protocol meanwhile. For small reads a plain one is quicker."""

    def __init__(
        self, owner: asyncio.Protocol, first: bytes, length: int, on_read: Callable[[int], None]
    ) -> None:
        self._body = np.empty(length, np.uint8).data
        self._body[: len(first)] = first
        self.missing = self._body[len(first) :]
        self._owner = owner
        self._on_read = on_read

    def detach(self) -> memoryview:
        """Gives the body up: uvloop keeps a buffered protocol until the connection has another."""
        body = self._body
        self._body = self.missing = memoryview(b"")
        return body

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.missing

    def buffer_updated(self, nbytes: int) -> None:
        self.missing = self.missing[nbytes:]
        self._on_read(nbytes)

    def eof_received(self) -> bool | None:
        return self._owner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._owner.pause_writing()

    def resume_writing(self) -> None:
        self._owner.resume_writing()
