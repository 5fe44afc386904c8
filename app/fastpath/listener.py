"""The listening sockets and their connections, from the first accept to the end of a drain."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress

from app.api.head import Head, parse_head
from app.api.limits import Budget
from app.fastpath import heap
from app.fastpath.connection import CHECKS_PER_TIMEOUT, Connection, Route
from app.settings import Settings
from app.store.failure_log import FailureLog
from gpu.errors import Code, Failure

_SCRATCH = 64 << 10
_HEADS_REMEMBERED = 2048
_LONGEST_REMEMBERED = 2048
_GRACE = 0.2
"""Seconds that a drain leaves an idle connection open, since a request may be on its way."""


def bind(host: str, port: int) -> socket.socket:
    """Takes the port, so that a clash shows before the slow part of a start. It refuses for now."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, _, _, address = min(addresses, key=lambda a: a[0] != socket.AF_INET)
        server = socket.socket(family, kind)
        try:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            server.bind(address)
        except OSError:
            server.close()
            raise
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return server


def _cannot_listen(host: str, port: int, error: OSError) -> Failure:
    taken = error.errno == errno.EADDRINUSE
    hint = "Stop what is using it, or pass another --port." if taken else "Check --host and --port."
    return Failure(Code.Io, f"cannot listen on {host} port {port}: {error.strerror}", hint=hint)


class Listener:
    def __init__(
        self, settings: Settings, failures: FailureLog, route: Callable[[Head], Route]
    ) -> None:
        self.failures = failures
        self.client_timeout = settings.client_timeout
        self.budget = Budget(int(settings.max_in_flight))
        self.scratch = memoryview(bytearray(_SCRATCH))
        """Where every connection reads to, and copies out of at once."""
        self.routes: dict[bytes, Route] = {}
        """Heads that were accepted, by their exact bytes. A client mostly repeats one."""
        self._settings = settings
        self._route = route
        self._connections: set[Connection] = set()
        self._draining = False
        self._loop = asyncio.get_running_loop()
        self._next_check: asyncio.TimerHandle | None = None

    async def listen(self, bound: socket.socket) -> None:
        self._socket = bound
        try:
            self._server = await self._loop.create_server(
                self._connection, sock=bound.dup(), backlog=self._settings.max_connections
            )
        except OSError as error:
            raise _cannot_listen(self._settings.host, self._settings.port, error) from None

    def admit(self, connection: Connection) -> Failure | None:
        self._connections.add(connection)
        connection.closing = self._draining
        if self._next_check is None:
            self._check_later()
        if len(self._connections) <= (limit := self._settings.max_connections):
            return None
        detail = f"the server has {limit} connections open (--max-connections)"
        return Failure(Code.Overloaded, detail, limit=limit)

    def forget(self, connection: Connection) -> None:
        self._connections.discard(connection)

    def route(self, text: bytes, connection: Connection) -> Route:
        connection.head = parse_head(text)  # A refusal takes its form from the path.
        route = self._route(connection.head)
        if len(text) <= _LONGEST_REMEMBERED:
            if len(self.routes) == _HEADS_REMEMBERED:
                self.routes.clear()
            self.routes[text] = route
        return route

    async def drain(self, hurry: asyncio.Event) -> None:
        """Takes no new connection, and answers every request that has begun, if there is time."""
        self._draining = True
        for connection in self._connections:
            connection.closing = True
        self._server.close()
        for client in self._last_in_line():
            await self._loop.connect_accepted_socket(self._connection, client)
        deadline = self._loop.time() + self._settings.drain_timeout
        grace = self._loop.time() + _GRACE
        while self._connections and self._loop.time() < deadline and not hurry.is_set():
            await asyncio.sleep(0.01)
            if self._loop.time() > grace:
                for connection in self._connections:
                    connection.close_if_idle()
        for connection in self._connections:
            connection.abort()

    def _last_in_line(self) -> list[socket.socket]:
        """Closes the port. Clients that the kernel has accepted already would get a reset."""
        clients = []
        with self._socket, suppress(OSError):
            self._socket.setblocking(False)
            while True:
                clients.append(self._socket.accept()[0])
        return clients

    def _connection(self) -> Connection:
        return Connection(self)

    def _check_later(self) -> None:
        self._next_check = self._loop.call_later(
            self.client_timeout / CHECKS_PER_TIMEOUT, self._check
        )

    def _check(self) -> None:
        self._next_check = None
        if self._connections:
            self._check_later()
        for connection in list(self._connections):
            connection.check_progress()
        if not self.budget.used:
            heap.return_free_blocks()
