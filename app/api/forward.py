"""Passes a request on to the replica that owns the pipeline's state.

A request that may have stepped the state is never sent twice. To know which have not, it goes
out with `Expect: 100-continue`: the body is held back until the owner has taken the request up,
so a connection that an owner drops as it shuts down has carried nothing that could run.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from app.settings import Settings
from app.store.ownership import Elsewhere
from gpu.errors import Code, Failure

if TYPE_CHECKING:
    from aiohttp import ClientSession

MARK = "graphreel-forwarded"
"""The header of a forwarded request. It is never forwarded again, so there are no loops."""
_MISDIRECTED = 421
_REQUEST_HEADERS = ("accept", "authorization", "content-type", "inference-header-content-length")
_REPLY_HEADERS = ("content-type", "inference-header-content-length", "retry-after")
_PAUSE = 0.1
_SLICE = 1 << 20


class Reply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    """Without Content-Length."""
    body: bytes


@dataclass
class _Request:
    method: str
    url: str
    headers: dict[str, str]
    body: memoryview
    may_have_run: bool = False

    async def release_body(self) -> AsyncIterator[bytes]:
        self.may_have_run = self.method != "GET"
        for start in range(0, len(self.body), _SLICE):
            yield bytes(self.body[start : start + _SLICE])


class Forwarder:
    def __init__(self, settings: Settings) -> None:
        self.forwarded = 0
        """Requests that an owner has answered."""
        self._settings = settings
        self._session: ClientSession | None = None

    async def forward(
        self,
        owner: Elsewhere,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | bytearray | memoryview,
    ) -> Reply | None:
        """The owner's reply, or None if it has gone and nothing ran: then ask the engine again.

        `target` is the path and query as they came, the names in `headers` are in lower case, and
        `body` is inflated. Raises `WorkerLost` if no reply can be had.
        """
        if MARK in headers:
            return Reply(_MISDIRECTED, [], b"")
        passed = {name: headers[name] for name in _REQUEST_HEADERS if name in headers}
        request = _Request(method, owner.url + target, {**passed, MARK: "1"}, memoryview(body))
        # An owner that refuses connections is draining or dead, and either ends in `gone`.
        deadline = time.monotonic() + self._settings.drain_timeout + 3 * self._settings.lease
        while not owner.gone.is_set():
            if reply := await self._send_unless_gone(request, owner.gone):
                self.forwarded += 1
                return reply
            if request.may_have_run:
                raise Failure(
                    Code.WorkerLost,
                    "the replica that owns the state took the request, and gave no reply",
                    hint="It may have run. Read the state, or send it again with `if_version`.",
                    pipeline=owner.pipeline,
                )
            if time.monotonic() > deadline:
                raise Failure(
                    Code.WorkerLost,
                    f"the replica that owns the state cannot be reached at {owner.url}",
                    hint="Nothing ran. Check that replica's --advertise and the network to it.",
                    pipeline=owner.pipeline,
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(owner.gone.wait(), _PAUSE)
        return None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _send_unless_gone(self, request: _Request, gone: asyncio.Event) -> Reply | None:
        sending = asyncio.create_task(self._send(request))
        leaving = asyncio.create_task(gone.wait())
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if request.may_have_run:  # an owner's last replies may still be on their way
                await asyncio.wait([sending], timeout=self._settings.lease)
            return sending.result() if sending.done() else None
        finally:
            leaving.cancel()
            sending.cancel()
            await asyncio.wait([sending])

    async def _send(self, request: _Request) -> Reply | None:
        from aiohttp import ClientError
        from yarl import URL

        try:
            async with self._client().request(
                request.method,
                URL(request.url, encoded=True),
                headers=request.headers,
                data=request.release_body(),  # chunked, so even an empty one has to be finished
                expect100=True,
                allow_redirects=False,
            ) as response:
                body = await response.read()
        except (ClientError, OSError):
            return None
        if response.status == _MISDIRECTED:
            request.may_have_run = False
            return None
        kept = [
            (name, response.headers[name]) for name in _REPLY_HEADERS if name in response.headers
        ]
        return Reply(response.status, kept, body)

    def _client(self) -> ClientSession:
        if self._session is None:
            import aiohttp  # slow to import, and only replicas need it

            settings = self._settings
            longest = settings.compile_timeout + 3 * settings.replay_timeout
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # the server's own limits come first
                timeout=aiohttp.ClientTimeout(total=longest + settings.client_timeout, connect=3),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("accept", "accept-encoding", "content-type"),
            )
        return self._session
