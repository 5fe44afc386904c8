"""The socket on which a worker's replays start and finish, one fixed record each way."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import perf_counter_ns
from typing import TypeAlias, cast

from app.scheduler.attempt import Attempt
from app.scheduler.busy_poll import BusyPoll
from app.scheduler.jobs import Completion
from app.scheduler.lanes import Lane
from gpu.errors import Failure
from gpu.pipeline.types import Array
from gpu.runtime.messages import FINISHED, START, STATELESS, FinishedEagerly

Running: TypeAlias = tuple[Lane, Attempt, int]
"""With the time of its launch."""

_FULL_OUTBOX = 12 * START.size
"""Past this the worker would sit idle for longer than the write takes."""
_PIECE = 256 << 10


def _copy_in_pieces(target: Array, source: Array) -> None:
    """Out of cache, this is a fifth quicker than one copy (glibc 2.36 on AMD)."""
    step = _PIECE // target.itemsize
    for start in range(0, len(target), step):
        target[start : start + step] = source[start : start + step]


class ReplayChannel(asyncio.Protocol):
    """Only the worker's word, or its reaped death, takes an attempt out of `running`."""

    on_free: Callable[[Lane, int | None], None]
    """Gets each lane back, with the nanoseconds that its replay took, or None if that failed."""
    on_busy: Callable[[], None] | None
    """Called at the next launch, and then cleared."""

    def __init__(self, device: str, on_closed: Callable[[], None]) -> None:
        self.running: dict[int, Running] = {}
        """By lane, oldest first."""
        self.closed = False
        self.run_ns = 0
        """The time that all finished replays took together."""
        self._device = device
        self._on_closed = on_closed
        self._loop = asyncio.get_running_loop()
        self._busy_poll = BusyPoll.if_affordable()
        self._unread = self._outbox = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def launch(self, lane: Lane, attempt: Attempt) -> None:
        job = attempt.job
        lane.scalars[:] = job.scalars
        inputs = job.inputs
        for index, staged in lane.inputs:
            if lane.is_large:
                _copy_in_pieces(staged.reshape(-1), inputs[index].reshape(-1))
            else:
                staged[...] = inputs[index]
        if job.launches == 1 and job.move is STATELESS:
            record = lane.plain_record
        else:
            record = START.pack(lane.number, job.launches, *job.move)
        launched = perf_counter_ns()  # Before the write, after which the worker may take our core.
        if lane.is_large:
            self._transport.write(record)
        elif not self.running:
            self._transport.write(record)
            if self._busy_poll:
                self._busy_poll.keep()
        else:  # A write costs more than a small replay, so those of one turn of the loop share it.
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox += record
            if len(self._outbox) >= _FULL_OUTBOX:
                self._flush()
        self.running[lane.number] = lane, attempt, launched
        if on_busy := self.on_busy:
            self.on_busy = None
            on_busy()

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, b""
        if outbox and not self.closed:
            self._transport.write(outbox)

    def data_received(self, data: bytes) -> None:
        if self._unread or len(data) % FINISHED.size:
            data = self._unread + data
            whole = len(data) - len(data) % FINISHED.size
            data, self._unread = data[:whole], data[whole:]
        for number, run_ns in FINISHED.iter_unpack(data):
            if self.closed:
                return
            lane, attempt, launched = self.running.pop(number)
            self.run_ns += run_ns
            attempt.ticket.finish(
                Completion(lane.outputs, self._device, lane.captured, launched, run_ns)
            )
            self.on_free(lane, run_ns)

    def finish_eagerly(self, message: FinishedEagerly) -> None:
        lane, attempt, launched = self.running.pop(message.lane)
        times = launched, message.nanoseconds
        job = attempt.job
        findings = message.findings if job.check else None
        seen = (
            (None, None, message.profile)
            if job.variant.profile
            else (message.stdout, findings, None)
        )
        attempt.ticket.finish(Completion(lane.outputs, self._device, False, *times, *seen))
        self.on_free(lane, message.nanoseconds)

    def fail(self, number: int, failure: Failure) -> None:
        lane, attempt, _ = self.running.pop(number)
        attempt.ticket.finish(failure)
        self.on_free(lane, None)

    def in_flight(self) -> list[Attempt]:
        return [attempt for _, attempt, _ in self.running.values()]

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def close(self) -> None:
        """Nothing starts or finishes from now on."""
        if not self.closed:
            self.closed = True
            self._on_closed()

    def disconnect(self) -> None:
        self.close()
        self._transport.abort()
