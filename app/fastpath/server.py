"""uvicorn's server, with our protocol class, and an end that always saves state."""

from __future__ import annotations

import asyncio
import errno
import gc
import signal
import socket
from contextlib import AsyncExitStack, suppress
from functools import partial
from ipaddress import ip_address
from types import FrameType
from typing import Any, cast

import uvicorn
from fastapi import FastAPI

from app.api.banner import banner
from app.fastpath import heap
from app.fastpath.connection import Connection
from app.fastpath.routes import Routes
from app.settings import Settings
from gpu.errors import Code, Failure

_TICKS_PER_TRIM = 75


class Server(uvicorn.Server):
    """It runs the lifespan itself: uvicorn would hide a Failure, and skip the end when hurried."""

    def __init__(self, app: FastAPI, settings: Settings) -> None:
        config = uvicorn.Config(
            app,
            http=cast(Any, self._connect),
            ws="none",
            loop="uvloop",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            server_header=False,
            backlog=settings.max_connections,
            timeout_graceful_shutdown=cast(int, settings.drain_timeout),
        )
        super().__init__(config)
        self._app = app
        self._settings = settings
        self._lifespan = AsyncExitStack()

    def run_until_drained(self) -> None:
        """Takes the port first, so that a clash shows before the slow part of a start."""
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Under nohup it stays ignored.
            signal.signal(signal.SIGHUP, self.handle_exit)
        with self._bind() as self._socket:
            self._settings.port = self._socket.getsockname()[1]
            self.run([self._socket.dup()])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        async with AsyncExitStack() as lifespan:
            await lifespan.enter_async_context(self._app.router.lifespan_context(self._app))
            self._routes = Routes(gate := self._app.state.gate)
            await self.on_tick(0)  # For the first reply's date.
            gc.freeze()  # What start-up made lives for good, and would lengthen each collection.
            try:
                await super().startup(sockets)
            except OSError as error:
                raise self._cannot_listen(error) from None
            print(banner(self._settings, gate.context.engine, gate.access.needs_token), flush=True)
            self._lifespan = lifespan.pop_all()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_TRIM == 0 and not self._routes.gate.context.budget.used:
            heap.return_free_blocks()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._lifespan:
            for server in self.servers:
                server.close()
            connect = partial(self._connect, config=self.config, server_state=self.server_state)
            for client in self._last_in_line():
                await asyncio.get_running_loop().connect_accepted_socket(connect, client)
            await super().shutdown(sockets)
            for connection in list(self.server_state.connections):
                cast(Connection, connection).abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again: a drain ends with status 0."""
        self.force_exit |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    def _connect(self, **from_uvicorn: Any) -> Connection:
        return Connection(self._routes, **from_uvicorn)

    def _bind(self) -> socket.socket:
        try:
            found = socket.getaddrinfo(
                self._settings.host, self._settings.port, 0, socket.SOCK_STREAM
            )
            family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            with socket.socket(family, kind) as server:
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                server.bind(address)
                if ip_address(address[0]).is_loopback:
                    # Nothing there can be congested, but BBR would pace a reply with timers.
                    with suppress(OSError):
                        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
                return server.dup()
        except OSError as error:
            raise self._cannot_listen(error) from None

    def _cannot_listen(self, error: OSError) -> Failure:
        where = f"{self._settings.host} port {self._settings.port}"
        hint = "Check --host and --port."
        if error.errno == errno.EADDRINUSE:
            hint = "Stop what is using it, or pass another --port."
        return Failure(Code.Io, f"cannot listen on {where}: {error.strerror}", hint=hint)

    def _last_in_line(self) -> list[socket.socket]:
        """Closes the port. Clients that the kernel has accepted already would get a reset."""
        clients = []
        with self._socket, suppress(OSError):
            self._socket.setblocking(False)
            while True:
                clients.append(self._socket.accept()[0])
        return clients
