"""One ASGI request, held to its limit, its share of the budget and its time."""

from __future__ import annotations

import asyncio

import numpy as np
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from app.api.codings import inflate
from app.api.context import Context
from app.api.gate import Admission
from app.api.head import Head
from app.api.limits import PROGRESS, too_slow
from app.wire.documents import Bytes

WATCHES_WRITES = "graphreel.watches_writes"
"""An extension of the scope: `send` returns once all has left, or has cut a stalled client off."""

_SMALL_REPLY = 64 << 10
"""Sent whatever the budget says, so that an overloaded server can still be watched."""
_SLICE = 256 << 10


class AsgiExchange:
    """Routes find it in `request.state.exchange`."""

    admission: Admission

    def __init__(self, context: Context, scope: Scope, receive: Receive, send: Send) -> None:
        self.head = Head.of(scope)
        self.body: Bytes = b""
        """Whole and inflated, unless the route streams it."""
        self.hung_up = False
        self.started = False
        """Whether the reply has begun."""
        self.unread = self.head.length != 0
        """Whether some of the body has yet to come."""
        self._budget = context.budget
        self._timeout = context.settings.client_timeout
        self._receive, self._send = receive, send
        self._watched = WATCHES_WRITES in scope.get("extensions", {})
        self._held = self._received = self._progress = 0
        self._deadline = asyncio.get_running_loop().time() + self._timeout
        self._reply: asyncio.Future[Response] | None = None

    def hold(self, size: int) -> None:
        self._budget.take(size, self._held)
        self._held += size

    def close(self) -> None:
        """The scope refers to us, and the server keeps that until long after the request."""
        self._budget.used -= self._held
        self.body, self._reply = b"", None

    # The request

    async def admit(self, admission: Admission) -> None:
        """Pays for the body, and reads it unless the route will."""
        self.admission = admission
        self.hold(admission.reserve)
        if self.unread and not admission.streamed:
            self.body = await self._read_whole()
        if admission.coding:
            self.body = await inflate(self.body, admission.coding, admission.limit, self.hold)

    async def receive(self) -> Message:
        if not self.unread:
            return await self._receive()
        piece = await self._read_piece()
        return {"type": "http.request", "body": piece, "more_body": self.unread}

    async def _read_whole(self) -> Bytes:
        piece = await self._read_piece()
        if self.head.length is None:
            grown = bytearray()
            while True:
                self.hold(len(piece))
                grown += piece
                if not self.unread:
                    return memoryview(grown)
                piece = await self._read_piece()
        if not self.unread:
            return piece
        whole = np.empty(self.head.length, np.uint8).data
        while True:
            whole[self._received - len(piece) : self._received] = piece
            if not self.unread:
                return whole
            piece = await self._read_piece()

    async def _read_piece(self) -> bytes:
        if self._received - self._progress >= PROGRESS:
            self._progress = self._received
            self._deadline = asyncio.get_running_loop().time() + self._timeout
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            raise too_slow(self._timeout) from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        piece: bytes = message.get("body", b"")
        self.unread = message.get("more_body", False)
        self._received += len(piece)
        self.admission.limit.check(self._received)
        return piece

    # The reply

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            length = int(dict(message.get("headers", ())).get(b"content-length", 0))
            if self.head.method == "GET" and length > _SMALL_REPLY:
                self.hold(length)
            self.started = True
        body = message.get("body", b"")
        if self._watched or len(body) <= _SMALL_REPLY:
            await self._send(message)
            return
        # A server takes any amount at once, and waits for the client only before the next.
        slices = (body[start : start + _SLICE] for start in range(0, len(body), _SLICE))
        try:
            for piece in slices:
                async with asyncio.timeout(self._timeout):
                    await self._send({**message, "body": piece, "more_body": True})
            await self._send({**message, "body": b""})
        except TimeoutError:
            raise ClientDisconnect from None

    async def replay(self) -> Response:
        """Serves a replay, as the fast path would."""
        assert self.admission.endpoint
        self._reply = asyncio.get_running_loop().create_future()
        watcher = asyncio.create_task(self._watch_client())
        try:
            self.admission.endpoint.handle(self, self.body)
            return await self._reply
        finally:
            watcher.cancel()

    def respond(self, status: int, headers: bytes, parts: list[Bytes]) -> None:
        if self._reply and not self._reply.cancelled():
            self._reply.set_result(response_of(status, headers, parts))

    def fail(self, error: Exception, pipeline: str | None = None) -> None:
        if self._reply and not self._reply.cancelled():
            self._reply.set_exception(error)

    async def _watch_client(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.hung_up = True


def response_of(status: int, headers: bytes, parts: list[Bytes]) -> Response:
    """`headers` are whole lines."""
    fields = (line.split(": ", 1) for line in headers.decode("latin-1").splitlines())
    return Response(b"".join(parts), status, dict(fields))
