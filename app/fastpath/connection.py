"""One client's socket: uvicorn's protocol class.

A connection serves one request at a time, and reads no further until that one's reply has left.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import sys
import termios
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

from starlette.requests import ClientDisconnect
from uvicorn import Config
from uvicorn.server import ServerState

from app.api.head import malformed
from app.api.limits import PROGRESS, too_slow
from app.api.problems import report
from app.fastpath.body_reader import BodyReader
from app.fastpath.bridge import Bridge
from app.fastpath.framing import BLANK_LINE, Chunked, Framing, Sized
from app.fastpath.parser import ParsedHead, check_beginning
from app.fastpath.routes import Route, Routes
from app.fastpath.upload import Upload
from app.store.ownership import Elsewhere
from app.wire.documents import Bytes
from gpu.errors import Code, Failure

_CHECKS_PER_TIMEOUT = 4
_GRACE = 0.2
"""Seconds that a drain leaves an idle connection open, since a request may be on its way."""
_MAX_HEAD = 32 << 10
_ONE_WRITE = 64 << 10
_MAX_IOVEC = 1024
_STATUS_LINES = {s.value: b"HTTP/1.1 %d %b\r\n" % (s, s.phrase.encode()) for s in HTTPStatus}

# The phases. Plain integers, since looking up an enum's member shows at this rate.
_HEAD, _BODY, _UPLOAD, _ANSWERING, _FLUSHING, _LINGERING = range(6)


class Connection(asyncio.Protocol):
    def __init__(self, routes: Routes, config: Config, server_state: ServerState, **_: Any) -> None:
        self.closing = False
        """This request is the last."""
        self.stalled = False
        """Some of what was written waits for the client to read."""
        self.hung_up = False
        self.on_change: asyncio.Event | None = None
        """Tells the application that the client has caught up, or has left."""
        self._app = config.loaded_app
        self._server = server_state
        self._context = routes.gate.context
        self._routes = routes
        self._budget = self._context.budget
        self._loop = asyncio.get_running_loop()
        self._phase = _HEAD
        self._head: ParsedHead | None = None
        self._route: Route
        self._body: Bytes = b""
        """Of the replay in progress."""
        self._reader: BodyReader | None = None
        self._upload: Upload
        self._framing: Framing
        self._unread = b""
        self._held = 0
        self._reading = True
        self._lost = False
        self._moved = self._unsent = self._quiet_checks = 0
        self._default_fields: object = None
        self._default_lines = b""

    # Reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # So `stalled` is exact after every write.
        self._socket: int = transport.get_extra_info("socket").fileno()
        self._server.connections.add(cast(Any, self))
        self._check_later()
        if len(self._server.connections) > (limit := self._context.settings.max_connections):
            detail = f"the server has {limit} connections open (--max-connections)"
            self._refuse(Failure(Code.Overloaded, detail, limit=limit))
            self._quiet_checks = _CHECKS_PER_TIMEOUT

    def data_received(self, data: bytes) -> None:
        if self._phase != _HEAD:
            self._read_beyond_head(data)
            return
        data = self._unread + data
        text, blank_line, body = data.partition(BLANK_LINE)
        route = self._routes.known.get(text)
        if route is None or not blank_line:
            if not blank_line or len(text) + len(blank_line) > _MAX_HEAD or data[0] in b"\r\n":
                self._await_head(data)
                return
            try:
                route = self._routes.find(text)
            except Failure as refusal:
                self._refuse(refusal)
                return
        head, endpoint, length = route.head, route.endpoint, route.length
        self._route, self._head, self._quiet_checks = route, head, 0
        if not head.keep_alive:
            self.closing = True
        budget = self._budget
        if endpoint is None or budget.used + length > budget.size:
            self._stream(head, body)
            return
        budget.used += length
        self._held = length
        if len(body) < length:
            self._await_body(head, length, body)
            return
        self._phase, self._unread = _ANSWERING, b""
        if len(body) > length:
            body, self._unread = body[:length], body[length:]
            self._pause()
        self._body = body
        endpoint.handle(self, body)

    def _read_beyond_head(self, data: bytes) -> None:
        if self._phase == _UPLOAD:
            self._read_piece(data)
        elif self._phase != _LINGERING:
            self._unread += data
            self._pause()

    def _await_head(self, data: bytes) -> None:
        if data.startswith((b"\r", b"\n")):  # Some clients send a blank line after a body.
            self._unread = b""
            self.data_received(data.lstrip(b"\r\n"))
            return
        try:
            if len(data) >= _MAX_HEAD:
                raise malformed(f"its head is over {_MAX_HEAD} bytes", 431)
            if data and not self._unread:
                check_beginning(data)
                self._quiet_checks = 0
            self._unread = data
        except Failure as refusal:
            self._refuse(refusal)

    def _await_body(self, head: ParsedHead, length: int, first: bytes) -> None:
        self._phase, self._unread, self._moved = _BODY, b"", 0
        if head.expects_continue:
            self.write(_STATUS_LINES[100] + b"\r\n")
        self._reader = BodyReader(self, first, length, self._body_grew)
        self._transport.set_protocol(self._reader)

    def _body_grew(self, size: int) -> None:
        assert self._reader and self._route.endpoint
        self._moved += size
        if not self._reader.missing:
            self._body = self._reader.detach()
            self._stop_reading(b"")
            self._route.endpoint.handle(self, self._body)

    def _stream(self, head: ParsedHead, first: bytes) -> None:
        """Gives a request to the application, and its body as that comes."""
        self._phase, self._unread = _UPLOAD, b""
        self._framing = Chunked() if head.length is None else Sized(head.length)
        self._upload = Upload(self._pause, self._resume)
        self._run(Bridge(self, head, self._upload, asked=False))
        self._read_piece(first)

    def _run(self, bridge: Bridge) -> None:
        addresses = (self._transport.get_extra_info(end) for end in ("sockname", "peername"))
        server, client = (address and address[:2] for address in addresses)
        task = self._loop.create_task(bridge.run(self._app, server, client))
        self._server.tasks.add(task)
        task.add_done_callback(self._server.tasks.discard)

    def _read_piece(self, data: bytes) -> None:
        try:
            piece, rest = self._framing.feed(data)
        except Failure as refusal:
            self._give_up_on_body()
            self._upload.fail(refusal)
            return
        self._upload.put(piece, last=rest is not None)
        if rest is not None:
            self._stop_reading(rest)

    def _stop_reading(self, rest: bytes) -> None:
        self._phase, self._unread = _ANSWERING, rest
        if self._reader:
            self._reader = None
            self._transport.set_protocol(self)
        if rest:
            self._pause()

    def _give_up_on_body(self) -> None:
        self.closing = True
        self._stop_reading(b"")

    def _refuse(self, refusal: Failure) -> None:
        """Answers a request whose end will never be known."""
        self._give_up_on_body()
        self.fail(refusal)

    def _pause(self) -> None:
        if self._reading and not self._transport.is_closing():
            self._reading = False
            self._transport.pause_reading()

    def _resume(self) -> None:
        if not self._reading and not self.hung_up:
            self._reading = True
            self._transport.resume_reading()

    # Answering

    def hold(self, size: int) -> None:
        self._budget.take(size, self._held)
        self._held += size

    def fail(self, error: Exception, pipeline: str | None = None) -> None:
        if not isinstance(error, Elsewhere):
            path = self._head.path if self._head else ""
            self.respond(*report(self._context.failures, error, path, pipeline))
            return
        # Nothing has run, and the application knows how to forward it.
        self._budget.used -= self._held
        upload, self._held = Upload(self._pause, self._resume), 0
        upload.put(bytes(self._body), last=True)
        self._run(Bridge(self, self._route.head, upload, asked=True))

    def respond(self, status: int, headers: bytes, parts: list[Bytes]) -> None:
        size = 0
        for part in parts:
            size += len(part)
        parts.insert(0, self.reply_head(status, b"%bcontent-length: %d\r\n" % (headers, size)))
        if size >= _ONE_WRITE:
            self._write_views(parts)
        elif not self._transport.is_closing():
            self._transport.write(b"".join(parts))
        self.finish()

    def reply_head(self, status: int, headers: bytes) -> bytes:
        if self._phase == _UPLOAD:  # The application has answered early.
            self._give_up_on_body()
        if self.closing:
            headers += b"connection: close\r\n"
        elif self._head and self._head.version == "1.0":
            headers += b"connection: keep-alive\r\n"
        if (fields := self._server.default_headers) is not self._default_fields:
            self._default_fields = fields  # uvicorn makes a new list, with the date, each second.
            self._default_lines = b"".join(b"%b: %b\r\n" % field for field in fields)
        return b"%b%b%b\r\n" % (_STATUS_LINES[status], self._default_lines, headers)

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _write_views(self, parts: list[Bytes]) -> None:
        """The transport would keep a view for later, so it gets a copy of what does not go now."""
        sent = 0
        if not self.stalled and not self._transport.is_closing():
            with suppress(OSError):  # The transport will meet the same error, and handle it.
                sent = os.writev(self._socket, parts[:_MAX_IOVEC])
        rest = []
        for part in parts:
            rest.append(memoryview(part)[sent:])
            sent = max(0, sent - len(part))
        self.write(b"".join(rest))

    def finish(self) -> None:
        """Ends the request, and goes on to the next once the reply has left."""
        self.on_change, self._body = None, b""
        if self.stalled:
            self._phase = _FLUSHING
            return
        self._head = None
        self._budget.used -= self._held
        self._held = self._quiet_checks = self._moved = 0
        if self.closing:
            self._linger()
        elif self._reading:
            self._phase = _HEAD
        else:  # Not at once: a long run of pipelined requests must not starve the others.
            self._phase = _ANSWERING
            self._loop.call_soon(self._read_on)

    def _read_on(self) -> None:
        if self._lost:
            self._linger()
            return
        data, self._unread, self._phase = self._unread, b"", _HEAD
        self._resume()
        self.data_received(data)

    def pause_writing(self) -> None:
        self.stalled = True
        self._quiet_checks = self._moved = 0
        self._unsent = self._count_unsent()

    def resume_writing(self) -> None:
        self.stalled = False
        if self._phase == _FLUSHING:
            self.finish()
        elif self.on_change:
            self.on_change.set()

    # Ending

    def _linger(self) -> None:
        """Closing with input unread would reset the connection, and could lose the reply."""
        self._phase, self._unread, self._reader = _LINGERING, b"", None
        if self._lost:
            self._server.connections.discard(cast(Any, self))
        elif self.hung_up or self._transport.is_closing():
            self._transport.close()
        else:
            self._resume()
            self._transport.write_eof()

    def eof_received(self) -> bool:
        """A client may stop sending and still wait for its reply."""
        self.hung_up = self.closing = True
        if self._phase in (_BODY, _UPLOAD):
            self._transport.abort()
        elif self.on_change:
            self.on_change.set()
        return self._phase in (_ANSWERING, _FLUSHING)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = self.hung_up = self.closing = True
        self.stalled = False
        self._next_check.cancel()
        if self._phase == _UPLOAD:
            self._give_up_on_body()
            self._upload.fail(ClientDisconnect())
        if self._phase != _ANSWERING:
            self.finish()
        elif self.on_change:
            self.on_change.set()

    def abort(self) -> None:
        self.closing = True
        self._transport.abort()

    def shutdown(self) -> None:
        """uvicorn's word that the server drains: a request that has begun is the last."""
        self.closing = True
        self._loop.call_later(_GRACE, self._close_when_idle)

    def _close_when_idle(self) -> None:
        if self._phase == _LINGERING or (self._phase == _HEAD and not self._unread):
            self._transport.close()
        elif not self._lost:
            self.shutdown()

    # Stalling

    def _check_later(self) -> None:
        """A few times a timeout, so that no request needs a timer."""
        delay = self._context.settings.client_timeout / _CHECKS_PER_TIMEOUT
        self._next_check = self._loop.call_later(delay, self._check_progress)

    def _check_progress(self) -> None:
        if self._transport.is_closing():
            return
        self._check_later()
        if self.stalled:
            unsent = self._count_unsent()
            self._moved += self._unsent - unsent
            self._unsent = unsent
        elif self._phase in (_UPLOAD, _ANSWERING) or not self._reading:
            return  # It is the client who waits, or the application that keeps the time.
        if self._moved >= PROGRESS:
            self._quiet_checks = self._moved = 0
        self._quiet_checks += 1
        if self._quiet_checks <= _CHECKS_PER_TIMEOUT:
            return
        if self._phase == _BODY or (self._phase == _HEAD and self._unread):
            self._refuse(too_slow(self._context.settings.client_timeout))
        else:
            self.abort()

    def _count_unsent(self) -> int:
        """With the kernel's queue, which takes megabytes from us at a time."""
        queued = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        return self._transport.get_write_buffer_size() + int.from_bytes(queued, sys.byteorder)
