"""A child process for large JSON.

The parsers hold the GIL from the first byte to the last, so a thread would stall the event loop
as surely as a plain call. The child starts at the first need and ends when it has been idle.
"""

from __future__ import annotations

import asyncio
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from app.wire.documents import Bytes
from gpu.errors import Code, Failure
from gpu.process.child import spawn

Answer = TypeVar("Answer")

LARGE_JSON = 256 << 10
"""Plain numbers of this size take well under a millisecond, and stay on the loop."""

_IDLE_SECONDS = 30
_LENGTH = struct.Struct("<Q")


class JsonProcess:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "json")
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._dismissal: asyncio.TimerHandle | None = None

    async def read(self, reader: Callable[..., Answer], declared: object, body: Bytes) -> Answer:
        """`reader(declared, body)`, in the child."""
        return await self.call(reader, declared, pickle.PickleBuffer(body))

    async def call(self, function: Callable[..., Answer], *args: object) -> Answer:
        loop = asyncio.get_running_loop()
        if self._dismissal:
            self._dismissal.cancel()
        self._dismissal = loop.call_later(_IDLE_SECONDS, self._thread.submit, self._dismiss)
        answer: Answer | Exception = await loop.run_in_executor(
            self._thread, self._exchange, (function, args)
        )
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._dismissal:
            self._dismissal.cancel()
        self._thread.shutdown(cancel_futures=True)
        self._dismiss()

    def _exchange(self, job: object) -> Any:
        if self._child is None or self._child[0].poll() is not None:
            self._dismiss()
            ours, theirs = socket.socketpair()
            with theirs:
                self._child = spawn(__name__, str(theirs.fileno()), fds=[theirs.fileno()]), ours
        try:
            _send(self._child[1], job)
            return _receive(self._child[1])
        except (OSError, EOFError):
            self._dismiss()
            hint = "Try again, or use a binary form, which needs far less memory."
            return Failure(Code.WorkerLost, "the process that converts large JSON died", hint=hint)

    def _dismiss(self) -> None:
        if self._child:
            (process, channel), self._child = self._child, None
            channel.close()
            process.kill()
            process.wait()


def _send(channel: socket.socket, message: object) -> None:
    """Buffers go beside the pickle, so that the socket copies them with the GIL released."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, 5, buffer_callback=buffers.append)
    channel.sendall(_LENGTH.pack(1 + len(buffers)))
    for part in (memoryview(pickled), *(buffer.raw() for buffer in buffers)):
        channel.sendall(_LENGTH.pack(part.nbytes))
        channel.sendall(part)


def _receive(channel: socket.socket) -> Any:
    def take(size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            if not (count := channel.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return whole

    def take_length() -> int:
        return int.from_bytes(take(_LENGTH.size), "little")

    pickled, *buffers = (take(take_length()) for _ in range(take_length()))
    return pickle.loads(pickled, buffers=buffers)


def _serve(channel: socket.socket) -> None:
    while True:
        function, args = _receive(channel)
        try:
            answer = function(*args)
        except Exception as error:
            answer = error
        _send(channel, pickle.PickleBuffer(answer) if type(answer) is bytes else answer)


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
