"""Requests to one server: addressing, errors, and the rule for what may be sent twice."""

from __future__ import annotations

import json
import os
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlencode

import httpx
import numpy as np

from graphreel.errors import ConnectionFailed, Error, Overloaded, ServerError, error_from
from graphreel.waiting import IO

_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_CONNECT_TIMEOUT = 10
_LONGEST_PAUSE = 10
_ONE_PACKET = 64 << 10


def server_url(url: str | None) -> httpx.URL:
    url = url or os.environ.get("GRAPHREEL_URL") or "127.0.0.1:8000"
    return httpx.URL(url if "://" in url else f"http://{url}")


@dataclass(frozen=True)
class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A request's body, which can be sent again."""

    media_type: str
    size: int
    pieces: Callable[[], Iterable[Any]]

    @classmethod
    def of(cls, media_type: str, pieces: list[bytes | memoryview]) -> Body:
        size = sum(map(len, pieces))
        return cls(media_type, size, lambda: [b"".join(pieces)] if size < _ONE_PACKET else pieces)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.pieces())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self.pieces():
            yield piece


class Reply(NamedTuple):
    headers: httpx.Headers
    body: memoryview

    def json(self) -> Any:
        return json.loads(bytes(self.body))


class Connection:
    def __init__(
        self, io: IO, url: httpx.URL, token: str | None, timeout: float | None, retries: int
    ) -> None:
        self.io = io
        self.url = url
        self._retries = retries
        self._timeout = httpx.Timeout(timeout, connect=_CONNECT_TIMEOUT).as_dict()
        self._headers = {"Host": url.netloc.decode()}
        if token := token or os.environ.get("GRAPHREEL_TOKEN"):
            self._headers["Authorization"] = f"Bearer {token.strip()}"

    async def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Body | None = None,
        *,
        accept: str = "application/json",
        repeatable: bool = True,
    ) -> Reply:
        """`repeatable` says that no harm is done if the server carries the request out twice."""
        request = self._build(method, path, query, body, {"Accept": accept})
        attempt = 0
        while True:
            response = None
            try:
                with self._reaching():
                    response = await self.io.send(request)
                    return await self._receive(request, response)
            except Error as error:
                if attempt == self._retries or not _may_retry(error, repeatable):
                    raise
            await self._pause(attempt, response)
            attempt += 1

    async def events(self, path: str, query: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        """The JSON data of server-sent events. A broken stream resumes where it stopped."""
        headers = {"Accept": "text/event-stream"}
        attempt = 0
        while True:
            request = self._build("GET", path, query, None, headers)
            request.extensions["timeout"] = self._timeout | {"read": None}
            response = None
            try:
                with self._reaching():
                    response = await self.io.send(request)
                    if not response.is_success:
                        await self._receive(request, response)
                    attempt = 0
                    async with aclosing(self.io.read(response)) as chunks:
                        parser = _EventParser()
                        async for chunk in chunks:
                            for event in parser.feed(chunk):
                                if "id" in event:
                                    headers["Last-Event-ID"] = event["id"]
                                if "data" in event:
                                    yield json.loads(event["data"])
            except Error as error:
                if attempt >= self._retries or not _may_retry(error, repeatable=True):
                    raise
            await self._pause(attempt, response)
            attempt += 1

    def _build(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None,
        body: Body | None,
        headers: dict[str, str],
    ) -> httpx.Request:
        headers = self._headers | headers
        if body:
            headers |= {"Content-Type": body.media_type, "Content-Length": str(body.size)}
        given = tuple((key, value) for key, value in (query or {}).items() if value is not None)
        return httpx.Request(
            method,
            _address(self.url, path, given),
            headers=headers,
            stream=body or httpx.ByteStream(b""),
            extensions={"timeout": self._timeout},
        )

    async def _receive(self, request: httpx.Request, response: httpx.Response) -> Reply:
        size = response.headers.get("Content-Length") if request.method != "HEAD" else 0
        async with aclosing(self.io.read(response)) as chunks:
            if size is None:
                body = memoryview(bytearray().join([chunk async for chunk in chunks]))
            else:
                body, filled = np.empty(int(size), np.uint8).data, 0
                async for chunk in chunks:
                    body[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
        reply = Reply(response.headers, body)
        if response.is_success:
            return reply
        if body and response.headers.get("Content-Type") == "application/problem+json":
            raise error_from(reply.json())
        # A proxy's reply, or one to HEAD.
        status, title = response.status_code, response.reason_phrase
        detail = f"{request.method} {request.url} gave {status} {title}"
        code = title.replace(" ", "")
        raise error_from({"code": code, "status": status, "title": title, "detail": detail})

    async def _pause(self, attempt: int, refusal: httpx.Response | None) -> None:
        asked = refusal.headers.get("Retry-After", "") if refusal else ""
        seconds = int(asked) if asked.isdigit() else 0.1 * 2**attempt
        # The jitter keeps clients that were refused together from coming back together.
        await self.io.sleep(min(seconds, _LONGEST_PAUSE) * random.uniform(1, 1.5))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            reason = str(error) or type(error).__name__
            raise ConnectionFailed(f"no reply from {self.url}: {reason}") from error


def _may_retry(error: Error, repeatable: bool) -> bool:
    if isinstance(error, Overloaded) or isinstance(error.__cause__, _NEVER_SENT):
        return True  # Nothing ran.
    if isinstance(error, ServerError):
        return repeatable and error.status in (502, 503)
    return repeatable and not isinstance(error.__cause__, httpx.TimeoutException)


@lru_cache(256)
def _address(base: httpx.URL, path: str, query: tuple[tuple[str, Any], ...]) -> httpx.URL:
    """Cached, since parsing a URL costs as much as a small replay."""
    return httpx.URL(str(base).rstrip("/") + path + (f"?{urlencode(query)}" if query else ""))


class _EventParser:
    def __init__(self) -> None:
        self._unfinished = b""
        self._event: dict[str, str] = {}

    def feed(self, chunk: bytes) -> Iterator[dict[str, str]]:
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        for line in lines:
            if text := line.decode().rstrip("\r"):
                field, _, value = text.partition(":")
                self._event[field] = value.removeprefix(" ")
            else:
                event, self._event = self._event, {}
                yield event
