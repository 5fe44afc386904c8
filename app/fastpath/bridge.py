"""Runs a request through the ASGI application, on one of our connections."""

from __future__ import annotations

import asyncio
from typing import Protocol

from starlette.types import ASGIApp, Message, Scope

from app.api.exchange import WATCHES_WRITES
from app.fastpath.parser import ParsedHead
from app.fastpath.upload import Upload


class Wire(Protocol):
    """The connection, as a request in the application sees it."""

    closing: bool
    stalled: bool
    hung_up: bool
    on_change: asyncio.Event | None

    def reply_head(self, status: int, headers: bytes) -> bytes: ...
    def write(self, data: bytes) -> None: ...
    def finish(self) -> None: ...
    def abort(self) -> None: ...


class Bridge:
    def __init__(self, wire: Wire, head: ParsedHead, body: Upload, *, asked: bool) -> None:
        """`asked` says that the client needs no `100 Continue`."""
        self._wire = wire
        self._head = head
        self._body: Upload | None = body
        self._must_ask = head.expects_continue and not asked
        self._pending = b""
        self._chunked = self._complete = False
        self._changed = wire.on_change = asyncio.Event()

    async def run(self, app: ASGIApp, server: object, client: object) -> None:
        head = self._head
        scope: Scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": head.version,
            "scheme": "http",
            "server": server,
            "client": client,
            "method": head.method,
            "path": head.path,
            "raw_path": head.raw_path,
            "root_path": "",
            "query_string": head.query.encode(),
            "headers": [
                (k.encode("latin-1"), v.encode("latin-1")) for k, v in head.headers.items()
            ],
            "extensions": {WATCHES_WRITES: {}},
        }
        try:
            await app(scope, self._receive, self._send)
        finally:
            if not self._complete:
                self._wire.abort()
            self._wire.finish()

    async def _receive(self) -> Message:
        if self._body:
            if self._must_ask:
                self._must_ask = False
                self._wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            piece, more = await self._body.take()
            self._body = self._body if more else None
            return {"type": "http.request", "body": piece, "more_body": more}
        while not self._wire.hung_up:
            await self._next_change()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start(message["status"], message.get("headers", []))
            return
        data = b"" if self._head.method == "HEAD" else message.get("body", b"")
        self._complete = not message.get("more_body", False)
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            data += b"0\r\n\r\n" * self._complete
        self._wire.write(self._pending + data)
        self._pending = b""
        while self._wire.stalled:
            await self._next_change()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._must_ask = False
        fields = dict(headers)
        if fields.pop(b"connection", None):
            self._wire.closing = True
        has_body = status not in (204, 304) and self._head.method != "HEAD"
        if has_body and b"content-length" not in fields:
            if self._head.version == "1.1":
                self._chunked = True
                fields[b"transfer-encoding"] = b"chunked"
            else:
                self._wire.closing = True
        lines = b"".join(b"%b: %b\r\n" % field for field in fields.items())
        self._pending = self._wire.reply_head(status, lines)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
