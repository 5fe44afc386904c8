"""Runs a request through an ASGI application, on one of our connections."""

from __future__ import annotations

import asyncio
from email.utils import formatdate

from starlette.types import ASGIApp, Message, Scope

from app.api.forward import Forwarder
from app.api.relay import relay
from app.fastpath.connection import Connection
from app.fastpath.upload import Upload
from app.store.ownership import Elsewhere
from app.wire.documents import Bytes

_SMALL_REPLY = 64 << 10
"""Sent whatever the budget says, so that an overloaded server can still be watched."""


class Bridge:
    """Routes find the parsed head in `request.state.head`, and a whole body in `.body`.

    What the application raises becomes the reply, by the same code as on the replay path.
    """

    def __init__(self, app: ASGIApp, forwarder: Forwarder) -> None:
        self._app = app
        self._forwarder = forwarder

    def handle(self, connection: Connection, body: Bytes | Upload) -> None:
        connection.run(self._serve(connection, body))

    async def _serve(self, connection: Connection, body: Bytes | Upload) -> None:
        exchange = _Exchange(connection, body)
        try:
            await self._app(exchange.scope, exchange.receive, exchange.send)
        except Elsewhere as owner:
            assert not isinstance(body, Upload)
            if not await relay(self._forwarder, owner, connection, body):
                self.handle(connection, body)
            return
        except Exception as error:
            if not exchange.started:
                connection.fail(error, exchange.scope.get("path_params", {}).get("name"))
                return
            connection.record(error)
        if not exchange.complete:
            connection.abort()
        connection.finish()


class _Exchange:
    def __init__(self, connection: Connection, body: Bytes | Upload) -> None:
        head = connection.head
        assert head
        self.started = self.complete = False
        self.scope: Scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": head.version,
            "scheme": "http",
            "method": head.method,
            "path": head.path,
            "raw_path": head.raw_path,
            "root_path": "",
            "query_string": head.query,
            "headers": [
                (k.encode("latin-1"), v.encode("latin-1")) for k, v in head.headers.items()
            ],
            "state": {"head": head, "body": body},
        }
        self._head = head
        self._connection = connection
        self._body: Bytes | Upload | None = body
        self._pending = b""
        self._chunked = False
        self._changed = asyncio.Event()
        connection.on_change = self._changed.set

    async def receive(self) -> Message:
        if isinstance(self._body, Upload):
            piece, more = await self._body.take()
            self._body = self._body if more else None
            return {"type": "http.request", "body": piece, "more_body": more}
        if self._body is not None:
            whole, self._body = bytes(self._body), None
            return {"type": "http.request", "body": whole}
        while not self._connection.hung_up:
            await self._next_change()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start(message["status"], message.get("headers", []))
            return
        data = b"" if self._head.method == "HEAD" else message.get("body", b"")
        self.complete = not message.get("more_body", False)
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            data += b"0\r\n\r\n" * self.complete
        self._connection.write(self._pending + data)
        self._pending = b""
        while self._connection.stalled and not self.complete:
            await self._next_change()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        lines = [*headers, (b"date", formatdate(usegmt=True).encode())]
        length = dict(headers).get(b"content-length")
        if length is None and status not in (204, 304) and self._head.method != "HEAD":
            if self._head.version == "1.1":
                self._chunked = True
                lines.append((b"transfer-encoding", b"chunked"))
            else:
                self._connection.closing = True
        elif self._head.method == "GET" and int(length or 0) > _SMALL_REPLY:
            self._connection.hold(int(length or 0))
        self._pending = self._connection.reply_head(
            status, b"".join(b"%b: %b\r\n" % line for line in lines)
        )
        self.started = True

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
