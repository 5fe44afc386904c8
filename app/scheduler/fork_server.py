"""The fork server's client: starts processes, kills them, and learns when they are gone."""

from __future__ import annotations

import asyncio
import pickle
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from app.scheduler.tasks import spawn
from gpu.errors import Code, Failure
from gpu.process import child
from gpu.runtime.messages import LENGTH, LIFE, Answer, Discover, WorkerSettings
from gpu.runtime.translate import out_of_resources


class Process:
    def __init__(self, lifeline: socket.socket) -> None:
        self.pid: int | None = None
        self._lifeline = lifeline
        self._lifeline.setblocking(False)
        self.end = spawn(self._watch())
        """Says how it ended, once it has been reaped and so can touch no memory."""

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    async def _watch(self) -> str:
        with self._lifeline:
            self.pid = await self._next_number()
            code = await self._next_number()
        if code is None:
            return "was lost with the process that started it"
        if code < 0:
            return f"ended on signal {-code} ({signal.strsignal(-code)})"
        return f"exited with {code}"

    async def _next_number(self) -> int | None:
        with suppress(OSError):
            if packed := await asyncio.get_running_loop().sock_recv(self._lifeline, LIFE.size):
                return int(*LIFE.unpack(packed))
        return None


class Started(NamedTuple):
    process: Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    records: socket.socket
    answer: Answer


class ForkServerClient:
    def __init__(self, arena: int, timeout: float) -> None:
        self._arena = arena
        self._timeout = timeout
        self._open()

    def _open(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            fds = (theirs.fileno(), self._arena)
            self._process: subprocess.Popen[bytes] = child.spawn(
                "gpu.runtime.fork_server", *map(str, fds), fds=fds
            )

    def close(self) -> None:
        """Its children die with it."""
        self._requests.close()
        self._process.kill()
        self._process.wait()

    async def start(self, request: Discover | WorkerSettings) -> Started:
        """Returns once the child has given its first answer, and raises that if it failed."""
        try:
            lifeline, control, records = self._send(request)
        except OSError as error:
            raise out_of_resources(error) from error
        process = Process(lifeline)
        reader, writer = await asyncio.open_unix_connection(sock=control)
        try:
            async with asyncio.timeout(self._timeout):
                answer = await read_message(reader)
            if answer is None:
                raise Failure(Code.DeviceInit, f"the worker {await process.end} as it started")
            if isinstance(answer.value, Failure):
                raise answer.value
        except BaseException as error:
            process.kill()
            writer.close()
            records.close()
            if isinstance(error, TimeoutError):
                detail = f"the device did not open within {self._timeout:g} s"
                raise Failure(Code.DeviceInit, detail) from None
            raise
        return Started(process, reader, writer, records, answer)

    async def ask(self, request: Discover) -> Any:
        process, _, writer, records, answer = await self.start(request)
        process.kill()
        writer.close()
        records.close()
        return answer.value

    def _send(self, request: object) -> list[socket.socket]:
        if self._process.poll() is not None:
            self.close()
            self._open()
        with ExitStack() as theirs, ExitStack() as undo:
            ours, descriptors = [], []
            for _ in range(3):
                near, far = socket.socketpair()
                ours.append(undo.enter_context(near))
                descriptors.append(theirs.enter_context(far).fileno())
            socket.send_fds(self._requests, [pickle.dumps(request)], descriptors)
            undo.pop_all()
        return ours


async def read_message(reader: asyncio.StreamReader) -> Any:
    """None once the other end is gone."""
    try:
        (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
