"""Commands to a worker, such as loads and captures, and their deadline."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from app.scheduler.fork_server import Started
from gpu.runtime import messages


class WorkerGone(Exception):
    """The worker ended, for a reason that may have nothing to do with this command."""


class CommandChannel:
    """A worker does one command at a time, so one timer, which each answer restarts, serves all."""

    def __init__(self, started: Started, limit: float, on_overdue: Callable[[int], None]) -> None:
        """`on_overdue` gets the time at which the command's turn came."""
        self._process = started.process
        self._writer = started.writer
        self._limit = limit
        self._on_overdue = on_overdue
        self._answers: dict[int, asyncio.Future[Any]] = {}
        """By the number of the command. One that waits for a quiet device is answered late."""
        self._numbers = itertools.count(1)
        self._timer: asyncio.TimerHandle | None = None

    async def call(self, command: messages.Command) -> Any:
        self.send(command)
        answer = self._answers[next(self._numbers)] = asyncio.get_running_loop().create_future()
        if len(self._answers) == 1:
            self.restart_timer()
        return await answer

    def send(self, message: messages.Command | messages.Locate) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.frame(message))

    def answer(self, command: int, value: Any) -> None:
        if answer := self._answers.pop(command, None):
            _resolve(answer, value)
            self.restart_timer()

    def fail_all(self, first: Exception | None = None) -> None:
        """Fails the oldest command with `first`, and the others with `WorkerGone`.

        Not before the worker is reaped: callers go on to free host memory that a command named.
        """
        answers, self._answers = list(self._answers.values()), {}
        self.restart_timer()

        def deliver(_: object) -> None:
            for answer in answers:
                _resolve(answer, first if first and answer is answers[0] else WorkerGone())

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
