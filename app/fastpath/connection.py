"""One client's socket. Every request passes here: its limits, its budget and its time.

A connection serves one request at a time, and reads no further until that one's reply has left.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from app.api.head import Head, check_beginning, malformed
from app.api.limits import Limit
from app.api.problems import as_failure, report
from app.fastpath.framing import BLANK_LINE, Chunked, Framing, Sized
from app.fastpath.upload import Upload
from app.scheduler.tasks import spawn
from app.wire.documents import Bytes
from gpu.errors import Code, Failure

if TYPE_CHECKING:
    from app.fastpath.listener import Listener

CHECKS_PER_TIMEOUT = 4
_MAX_HEAD = 32 << 10
_PROGRESS = 16 << 10
"""A client that moves less than this in one timeout has stalled, however steadily it drips."""
_ONE_WRITE = 64 << 10
_MAX_IOVEC = 1024

_STATUS_LINES = {s.value: b"HTTP/1.1 %d %b\r\n" % (s, s.phrase.encode()) for s in HTTPStatus}

# The phases. Plain integers, since looking up an enum's member shows at this rate.
_HEAD, _BODY, _ANSWERING, _FLUSHING, _LINGERING = range(5)


@dataclass(frozen=True, slots=True)
class Route:
    """All that follows from a head alone, so one serves every request that repeats it."""

    head: Head
    limit: Limit
    handle: Callable[[Connection, Any], None]
    """Gets the body, and must end in `respond`, `fail` or `finish`, even if the client leaves."""
    reserve: int
    """Bytes taken from the budget before the body is read."""
    streamed: bool = False
    """The body is an `Upload`, handed over before it has come."""


class Connection(asyncio.BufferedProtocol):
    def __init__(self, listener: Listener) -> None:
        self.head: Head | None = None
        """Of the request in progress."""
        self.closing = False
        """This request is the last."""
        self.on_change: Callable[[], None] | None = None
        """Tells a handler that the client has caught up, or has left."""
        self.stalled = False
        """Some of what was written waits for the client to read."""
        self.hung_up = False

        self._listener = listener
        self._budget = listener.budget
        self._scratch = self._window = listener.scratch
        self._phase = _HEAD
        self._unread = b""
        self._held = 0
        self._route: Route
        self._body: memoryview | bytearray | Upload | None = None
        self._framing: Framing
        self._received = 0
        self._reading = True
        self._lost = False
        self._moved = self._unsent = self._quiet_checks = 0

    # Reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # So `stalled` is exact after every write.
        self._socket: int = transport.get_extra_info("socket").fileno()
        if refusal := self._listener.admit(self):
            self._refuse(refusal)
            self._quiet_checks = CHECKS_PER_TIMEOUT

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._window

    def buffer_updated(self, nbytes: int) -> None:
        if self._window is not self._scratch:
            self._moved += nbytes
            self._window = self._window[nbytes:]
            if not self._window:
                self._hand_over(self._body, b"")
            return
        data = self._scratch[:nbytes].tobytes()
        if self._phase == _HEAD:
            self._read_head(self._unread + data)
        elif self._phase == _BODY:
            self._read_piece(data)
        elif self._phase != _LINGERING:
            self._unread += data
            self._pause()

    def _read_head(self, data: bytes) -> None:
        start = data.find(BLANK_LINE, 0, _MAX_HEAD) + len(BLANK_LINE)
        if start < len(BLANK_LINE) or data[0] in b"\r\n":
            self._await_head(data)
            return
        text = data[:start]
        try:
            route = self._listener.routes.get(text) or self._listener.route(text, self)
            self._route = route
            self.head = head = route.head
            if not head.keep_alive:
                self.closing = True
            self.hold(route.reserve)
        except Failure as refusal:
            self._refuse(refusal, data[start:])
            return
        self._quiet_checks = 0
        if head.length is None or route.streamed or len(data) < (end := start + head.length):
            self._await_body(head, data[start:])
        else:
            self._hand_over(data[start:end], data[end:])

    def _await_head(self, data: bytes) -> None:
        if data.startswith((b"\r", b"\n")):  # Some clients send a blank line after a body.
            self._unread = b""
            self._read_head(data.lstrip(b"\r\n"))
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

    def _await_body(self, head: Head, first: bytes) -> None:
        self._phase = _BODY
        self._unread = b""
        self._received = self._moved = 0
        if head.expects_continue:
            self.write(_STATUS_LINES[100] + b"\r\n")
        if head.length is not None and not self._route.streamed:
            # The kernel puts the rest straight into the buffer that the tensors will view.
            self._body = np.empty(head.length, np.uint8).data
            self._body[: len(first)] = first
            self._window = self._body[len(first) :]
            return
        self._framing = Chunked() if head.length is None else Sized(head.length)
        self._body = Upload(self._pause, self._resume) if self._route.streamed else bytearray()
        if self._route.streamed:
            self._route.handle(self, self._body)
        self._read_piece(first)

    def _read_piece(self, data: bytes) -> None:
        body = self._body
        try:
            piece, rest = self._framing.feed(data)
            self._moved += len(piece)
            self._received += len(piece)
            self._route.limit.check(self._received)
            if isinstance(body, bytearray):
                self.hold(len(piece))
        except Failure as refusal:
            self._give_up_on_body(refusal)
            return
        if isinstance(body, bytearray):
            body += piece
            if rest is not None:
                self._hand_over(memoryview(body), rest)
        elif isinstance(body, Upload):
            body.put(piece, last=rest is not None)
            if rest is not None:
                self._stop_reading(rest)

    def _hand_over(self, body: object, rest: bytes) -> None:
        self._stop_reading(rest)
        self._route.handle(self, body)

    def _stop_reading(self, rest: bytes) -> None:
        self._phase = _ANSWERING
        self._window = self._scratch
        self._body = None
        self._unread = rest
        if rest:
            self._pause()

    def _refuse(self, refusal: Failure, following: bytes = b"") -> None:
        """Answers before the body. The connection survives only if all of the body is here."""
        length = self.head.length if self.head else None
        if length is None or length > len(following):
            self.closing = True
        self._stop_reading(b"" if self.closing else following[length:])
        self.fail(refusal)

    def _give_up_on_body(self, failure: Failure) -> None:
        body, self.closing = self._body, True
        self._stop_reading(b"")
        if isinstance(body, Upload):
            body.fail(failure)
        elif self._lost:
            self.finish()
        else:
            self.fail(failure)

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
        """Takes bytes from the server's budget until this request's reply has left."""
        budget = self._budget
        if budget.used + size > budget.size:
            raise budget.refusal(self._held + size)
        budget.used += size
        self._held += size

    def run(self, work: Coroutine[Any, Any, None], pipeline: str | None = None) -> None:
        """Goes on with the request in a task. What the task raises is the reply."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self.fail(error, pipeline)

        spawn(guarded())

    def record(self, error: Exception) -> None:
        """For an error that comes too late to be the reply."""
        self._listener.failures.record(as_failure(error))

    def fail(self, error: Exception, pipeline: str | None = None) -> None:
        failure = as_failure(error)
        if failure.pipeline is None and failure.code is not Code.NotFound:
            failure.pipeline = pipeline
        headers, body = report(self._listener.failures, failure, getattr(self.head, "path", ""))
        self.respond(failure.status, headers, [body])

    def respond(self, status: int, headers: bytes, parts: list[Bytes]) -> None:
        """Sends a whole reply. No part is looked at again once this returns."""
        size = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        parts.insert(0, self.reply_head(status, b"%bcontent-length: %d\r\n" % (headers, size)))
        if self.head and self.head.method == "HEAD":
            del parts[1:]
        if size < _ONE_WRITE:
            self.write(b"".join(parts))
        else:
            self._write_views(parts)
        self.finish()

    def reply_head(self, status: int, headers: bytes) -> bytes:
        if self._phase == _BODY:  # The handler of an upload has answered early.
            self.closing = True
            self._stop_reading(b"")
        if self.closing:
            headers += b"connection: close\r\n"
        elif self.head and self.head.version == "1.0":
            headers += b"connection: keep-alive\r\n"
        return b"%b%b\r\n" % (_STATUS_LINES[status], headers)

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
        self.on_change = None
        if self.stalled:
            self._phase = _FLUSHING
            return
        self.head = None
        self._budget.used -= self._held
        self._held = self._quiet_checks = self._moved = 0
        if self.closing:
            self._linger()
        elif self._reading:
            self._phase = _HEAD
        else:  # Not at once: a long run of pipelined requests must not starve the others.
            self._phase = _ANSWERING
            asyncio.get_running_loop().call_soon(self._read_on)

    def _read_on(self) -> None:
        if self._lost:
            self._linger()
            return
        data, self._unread, self._phase = self._unread, b"", _HEAD
        self._resume()
        self._read_head(data)

    def pause_writing(self) -> None:
        self.stalled = True
        self._quiet_checks = self._moved = 0
        self._unsent = self._count_unsent()

    def resume_writing(self) -> None:
        self.stalled = False
        if self._phase == _FLUSHING:
            self.finish()
        elif self.on_change:
            self.on_change()

    # Ending

    def _linger(self) -> None:
        """Closing with input unread would reset the connection, and could lose the reply."""
        self._phase, self._unread = _LINGERING, b""
        if self._lost:
            self._listener.forget(self)
        elif self.hung_up or self._transport.is_closing():
            self._transport.close()
        else:
            self._resume()
            self._transport.write_eof()

    def eof_received(self) -> bool:
        """A client may stop sending and still wait for its reply."""
        self.hung_up = self.closing = True
        if self._phase == _BODY:
            self._transport.abort()
        elif self.on_change:
            self.on_change()
        return self._phase in (_ANSWERING, _FLUSHING)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = self.hung_up = self.closing = True
        self.stalled = False
        if self._phase == _BODY:
            self._give_up_on_body(malformed("the client left before the end of its body"))
        elif self._phase != _ANSWERING:
            self.finish()
        elif self.on_change:
            self.on_change()

    def abort(self) -> None:
        self.closing = True
        self._transport.abort()

    def close_if_idle(self) -> None:
        if self._phase == _LINGERING or (self._phase == _HEAD and not self._unread):
            self._transport.close()

    def check_progress(self) -> None:
        """Called CHECKS_PER_TIMEOUT times a timeout, so that no request needs a timer."""
        if self._transport.is_closing():
            return
        if self.stalled:
            unsent = self._count_unsent()
            self._moved += self._unsent - unsent
            self._unsent = unsent
        elif self._phase == _ANSWERING or not self._reading:
            return  # It is the client who waits.
        if self._moved >= _PROGRESS:
            self._quiet_checks = self._moved = 0
        self._quiet_checks += 1
        if self._quiet_checks <= CHECKS_PER_TIMEOUT:
            return
        if self._phase == _BODY:
            self._give_up_on_body(self._too_slow())
        elif self._phase == _HEAD and self._unread:
            self._refuse(self._too_slow())
        else:
            self.abort()

    def _count_unsent(self) -> int:
        """With the kernel's queue, which takes megabytes from us at a time."""
        queued = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        return self._transport.get_write_buffer_size() + int.from_bytes(queued, sys.byteorder)

    def _too_slow(self) -> Failure:
        seconds = self._listener.client_timeout
        return Failure(
            Code.Timeout,
            f"the request stalled for {seconds:g} s before it was complete",
            hint="Send it without pauses, or raise --client-timeout.",
            status=408,
            stage="validate",
            limit=seconds,
        )
