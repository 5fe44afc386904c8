"""Requests to one server: addressing, errors, and the rule for what may be sent twice."""

from __future__ import annotations

import http.client
import json
import math
import os
import random
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import urlencode

import pycurl

from graphreel.arguments import invalid, require
from graphreel.errors import ConnectionFailed, Error, Overloaded, ServerError, error_from
from graphreel.transfer import Head, Request, Stream, Transfer
from graphreel.waiting import IO, Pool

JSON = "application/json"

_URL = re.compile(r"https?://[^/?#\s]+(/[^?#\s]*)?", re.I)
_LONGEST_PAUSE = 10
_IDLE_TRANSFERS = 256
_CHECKS = 10  # How often a waiting transfer is looked at within its timeout.


class Connection:
    def __init__(
        self,
        io: IO,
        url: str | None,
        token: str | None,
        timeout: float | None,
        retries: int,
        options: Mapping[int, Any],
    ) -> None:
        require(timeout is None or timeout > 0, "timeout", "a positive number, or None")
        require(retries >= 0, "retries", "0 or more")
        self.io = io
        self._url = _server_url(url)
        self._timeout = timeout or math.inf
        self._interval = min(self._timeout / _CHECKS, 60)
        self._retries = retries
        self._options = options
        self._idle: list[Transfer] = []
        self._headers = ["Expect:"]  # Or libcurl waits for leave to send a large body.
        if token := (token or os.environ.get("GRAPHREEL_TOKEN", "")).strip():
            require(token.isascii() and token.isprintable(), "token", "printable ASCII")
            self._headers.append(f"Authorization: Bearer {token}")

    def head(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str | None] | None = None,
    ) -> Head:
        """A request's line and headers, without the parameters and headers that are None."""
        given = {key: value for key, value in (query or {}).items() if value is not None}
        url = self._url + path + (f"?{urlencode(given, errors='surrogatepass')}" if given else "")
        lines = [f"{name}: {value}" for name, value in (headers or {}).items() if value is not None]
        return Head(method, url, self._headers + lines)

    async def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: bytes | Stream | None = None,
        *,
        headers: Mapping[str, str | None] | None = None,
        repeatable: bool = True,
    ) -> Any:
        """Sends a request, and returns its reply's JSON, if it has any."""
        typed = {"Content-Type": None if body is None else JSON, **(headers or {})}
        reply = await self.send(Request(self.head(method, path, query, typed), body, repeatable))
        try:
            return json.loads(reply) if reply else None
        except ValueError:
            raise ConnectionFailed(f"{self._shown_url} does not answer like graphreel") from None

    async def pages(
        self, path: str, member: str, query: Mapping[str, Any]
    ) -> AsyncGenerator[Any, None]:
        """The entries of a list, page after page."""
        while True:
            page = await self.request("GET", path, query)
            for entry in page[member]:
                yield entry
            if not page["next"]:
                return
            query = {**query, "cursor": page["next"]}

    async def send(self, request: Request) -> bytearray:
        """Sends a request, and returns its reply's body."""
        pool = self.io.acquire()
        if pool.turns:
            await pool.turns.acquire()
        try:
            return await self._finish(pool, request, self._start(pool, request))
        finally:
            if pool.turns:
                pool.turns.release()
            self.io.release(pool)

    async def send_all(
        self, requests: Iterable[Request | Error], window: int
    ) -> AsyncGenerator[bytearray | Error, None]:
        """Keeps `window` requests in flight, and yields each one's body or error, in order."""
        requests = iter(requests)
        started: deque[tuple[Request, Transfer] | Error] = deque()
        pool = self.io.acquire()
        start = partial(self._start, pool)
        try:
            while True:
                for each in islice(requests, window - len(started)):
                    started.append(each if isinstance(each, Error) else (each, start(each)))
                if not started:
                    return
                first = started.popleft()
                try:
                    reply = first if isinstance(first, Error) else await self._finish(pool, *first)
                except Error as error:
                    yield error
                else:
                    yield reply
        finally:
            for left in started:
                if not isinstance(left, Error):
                    self._retire(pool, left[1])
            self.io.release(pool)

    async def events(self, path: str, query: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        """The JSON data of server-sent events. A broken stream resumes where it stopped."""
        headers = {"Accept": "text/event-stream"}
        attempt = 0
        while True:
            request = Request(self.head("GET", path, query, headers), None, repeatable=True)
            parser = _EventParser()
            pool = self.io.acquire()
            transfer = self._start(pool, request)
            transfer.streaming = True
            try:
                while not transfer.done or (transfer.received and _succeeds(transfer)):
                    await pool.wait(transfer, self._interval)
                    if not transfer.received:
                        continue
                    if not _succeeds(transfer):
                        transfer.streaming = False  # A refusal is read whole.
                        continue
                    attempt = 0
                    for event in parser.feed(transfer.take()):
                        if "id" in event:
                            headers["Last-Event-ID"] = event["id"]
                        if "data" in event:
                            yield json.loads(event["data"])
                pause = self._pause_after(request, transfer, attempt)
            finally:
                self._retire(pool, transfer)
                self.io.release(pool)
            await self.io.sleep(pause)
            attempt += 1

    def _start(self, pool: Pool, request: Request) -> Transfer:
        try:
            transfer = self._idle.pop()
        except IndexError:
            transfer = Transfer(self._options)
        transfer.prepare(request)
        try:
            pool.start(transfer)
        except BaseException:
            pool.abandon(transfer)
            raise
        return transfer

    async def _finish(self, pool: Pool, request: Request, transfer: Transfer) -> bytearray:
        attempt = 0
        while True:
            try:
                await pool.wait(transfer, self._interval)
                if not transfer.done:
                    await self._wait_while_it_moves(pool, transfer)
                if not transfer.error and _succeeds(transfer):
                    return transfer.received
                pause = self._pause_after(request, transfer, attempt)
            finally:
                self._retire(pool, transfer)
            await self.io.sleep(pause)
            transfer = self._start(pool, request)
            attempt += 1

    async def _wait_while_it_moves(self, pool: Pool, transfer: Transfer) -> None:
        """libcurl's own check counts whole seconds, and averages over five of them."""
        moved, silence = transfer.bytes_moved(), 0.0
        while not transfer.done:
            if silence >= self._timeout:
                reason = f"nothing came for {self._timeout:g} s"
                transfer.error = pycurl.error(pycurl.E_OPERATION_TIMEDOUT, reason)
                return
            await pool.wait(transfer, self._interval)
            before, moved = moved, transfer.bytes_moved()
            silence = silence + self._interval if moved == before else 0

    def _retire(self, pool: Pool, transfer: Transfer) -> None:
        if not transfer.done:
            pool.abandon(transfer)
        elif len(self._idle) < _IDLE_TRANSFERS:
            transfer.clear()
            self._idle.append(transfer)

    def _pause_after(self, request: Request, transfer: Transfer, attempt: int) -> float:
        """How long to wait before the next attempt. Raises the error if there is to be none."""
        error = self._error_of(request, transfer)
        if attempt >= self._retries or not _may_retry(error, transfer.sent, request.repeatable):
            raise error
        seconds: float = transfer.curl.getinfo(pycurl.RETRY_AFTER) or 0.1 * 2 ** min(attempt, 10)
        # The jitter keeps clients that were refused together from coming back together.
        return min(seconds, _LONGEST_PAUSE) * random.uniform(1, 1.5)

    def _error_of(self, request: Request, transfer: Transfer) -> Error:
        if transfer.error and not isinstance(transfer.error, pycurl.error):
            raise transfer.error  # From the caller's file or progress function.
        if transfer.error or _succeeds(transfer):
            reason = transfer.error.args[1] if transfer.error else "the stream ended"
            error = ConnectionFailed(f"no reply from {self._shown_url}: {reason}")
            error.__cause__ = transfer.error
            return error
        media_type = transfer.curl.getinfo(pycurl.CONTENT_TYPE)
        if transfer.received and media_type == "application/problem+json":
            return error_from(json.loads(transfer.received))
        # A proxy's reply, or one to HEAD.
        status = transfer.curl.getinfo(pycurl.RESPONSE_CODE)
        title = http.client.responses.get(status, "")
        method, url, _ = request.head
        detail = f"{method} {url.replace(self._url, self._shown_url)} gave {status} {title}"
        code = title.replace(" ", "")
        return error_from({"code": code, "status": status, "title": title, "detail": detail})

    @property
    def _shown_url(self) -> str:
        """Without a password."""
        return re.sub("//[^/]*@", "//", self._url, count=1)


def _server_url(url: str | None) -> str:
    url = url or os.environ.get("GRAPHREEL_URL") or "127.0.0.1:8000"
    url = url if "://" in url else f"http://{url}"
    require(url.isprintable() and _URL.fullmatch(url), "url", "like http://host:8000/prefix")
    try:
        parsed = pycurl.CurlUrl()
        parsed.setpart(pycurl.UPART_URL, url.encode(), 0)
        return str(parsed.getpart(pycurl.UPART_URL, pycurl.U_PUNYCODE)).rstrip("/")
    except pycurl.error as error:
        raise invalid("url", f"'url' is malformed: {error.args[-1]}") from None


def _succeeds(transfer: Transfer) -> bool:
    return bool(200 <= transfer.curl.getinfo(pycurl.RESPONSE_CODE) < 300)


def _may_retry(error: Error, sent: bool, repeatable: bool) -> bool:
    if isinstance(error, ServerError):
        nothing_ran = isinstance(error, Overloaded) or error.status == 408
        return nothing_ran or (repeatable and error.status in (502, 503))
    code = error.__cause__.args[0] if error.__cause__ else None
    if code in (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_ABORTED_BY_CALLBACK):
        return False
    return not sent or (repeatable and code != pycurl.E_OPERATION_TIMEDOUT)


class _EventParser:
    def __init__(self) -> None:
        self._unfinished = b""
        self._event: dict[str, str] = {}

    def feed(self, chunk: bytearray) -> Iterator[dict[str, str]]:
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        for line in lines:
            if text := line.decode().rstrip("\r"):
                field, _, value = text.partition(":")
                self._event[field] = value.removeprefix(" ")
            else:
                event, self._event = self._event, {}
                yield event
