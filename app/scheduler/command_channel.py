"""Commands to a worker, such as loads and captures, and their deadline."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from app.scheduler.fork_server import Started
from gpu.runtime import messages


class WorkerGone(Exception):
    """The worker ended, for a reason that may have nothing to do with this command."""


class CommandChannel:
    """A worker answers in order, so one timer, for the oldest command, serves all."""

    def __init__(self, started: Started, limit: float, on_overdue: Callable[[int], None]) -> None:
        """`on_overdue` gets the time at which the command's turn came."""
        self._process = started.process
        self._writer = started.writer
        self._limit = limit
        self._on_overdue = on_overdue
        self._answers: deque[asyncio.Future[Any]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def pending(self) -> bool:
        return bool(self._answers)

    async def call(self, command: messages.Command) -> Any:
        self.send(command)
        self._answers.append(asyncio.get_running_loop().create_future())
        if len(self._answers) == 1:
            self.restart_timer()
        return await self._answers[-1]

    def send(self, message: messages.Command | messages.Locate) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.frame(message))

    def answer(self, value: Any) -> None:
        _resolve(self._answers.popleft(), value)
        self.restart_timer()

    def fail_all(self, first: Exception | None = None) -> None:
        """Fails the oldest command with `first`, and the others with `WorkerGone`.

        Not before the worker is reaped: callers go on to free host memory that a command named.
        """
        failed = {answer: WorkerGone() for answer in self._answers}
        errors = failed | ({self._answers[0]: first} if first and failed else {})
        self._answers.clear()  # A late answer must not be taken for another command's.
        self.restart_timer()

        def deliver(_: object) -> None:
            for answer, error in errors.items():
                _resolve(answer, error)

        self._process.end.add_done_callback(deliver)

    def restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._answers:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._limit, self._on_overdue, perf_counter_ns())


def _resolve(answer: asyncio.Future[Any], value: Any) -> None:
    if answer.done():
        return
    if isinstance(value, Exception):
        answer.set_exception(value)
    else:
        answer.set_result(value)
