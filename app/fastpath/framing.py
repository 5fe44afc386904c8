"""Where a body ends and the next request begins, for a body that is read piece by piece."""

from __future__ import annotations

from typing import Protocol

import httptools

from app.api.head import malformed

BLANK_LINE = b"\r\n\r\n"


class Framing(Protocol):
    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        """The body's part of `data` and, once the body is complete, what follows it."""


class Sized:
    def __init__(self, length: int) -> None:
        self._missing = length

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        piece = data[: self._missing]
        self._missing -= len(piece)
        return piece, None if self._missing else data[len(piece) :]


class Chunked:
    def __init__(self) -> None:
        self._events = _Events()
        self._parser = httptools.HttpRequestParser(self._events)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked" + BLANK_LINE)

    def feed(self, data: bytes) -> tuple[bytes, bytes | None]:
        # The parser does not say where a message ended, but it is always at a blank line. So stop
        # at each, and at each of the first bytes, which may finish one that the last read began.
        position = 0
        while position < len(data) and not self._events.complete:
            if position < len(BLANK_LINE) - 1:
                end = position + 1
            else:
                found = data.find(BLANK_LINE, position - len(BLANK_LINE) + 1)
                end = len(data) if found < 0 else found + len(BLANK_LINE)
            try:
                self._parser.feed_data(data[position:end])
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                raise malformed(str(error)) from None
            position = end
        piece = b"".join(self._events.pieces)
        self._events.pieces.clear()
        return piece, data[position:] if self._events.complete else None


class _Events:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.complete = False

    def on_message_complete(self) -> None:
        self.complete = True
