"""The server's end of one worker: its commands, its replays in flight, and their deadlines."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

from app.engine.replay import Replay
from app.scheduler.busy_poll import BusyPoll
from app.scheduler.fork_server import Started, read_message
from app.scheduler.lanes import Lane
from app.settings import Settings
from gpu.errors import Code, Failure
from gpu.runtime import messages
from gpu.runtime.messages import FINISHED, START, STATELESS, Site

_LOCATE_SECONDS = 1
_LONG_REPLAY_NS = 1_000_000_000
_FULL_OUTBOX = 12 * START.size
"""Past this the worker would sit idle for longer than the write takes."""


class WorkerGone(Exception):
    """The worker ended, for a reason that may have nothing to do with this command."""


@dataclass
class Crash:
    """Why a worker ended, and what that says of the replays that were in flight."""

    failure: Failure
    guilty: Replay | None = None
    suspects: list[Replay] = field(default_factory=list)
    bystanders: list[Replay] = field(default_factory=list)


class Link(asyncio.Protocol):
    """Only the worker's record, or its reaped death, takes a replay out of `running`."""

    def __init__(self, started: Started, device: str, settings: Settings) -> None:
        self.process = started.process
        self.memory_used = started.answer.memory_used
        self.memory_limit = started.answer.memory_limit
        self.running: dict[int, tuple[Lane, Replay]] = {}
        """Oldest first."""
        self.doomed = False
        self.on_free: Callable[[Lane], None] = lambda lane: None
        self.on_doomed: Callable[[], None] = lambda: None
        self.on_tick: Callable[[], None] = lambda: None
        """A few times a second, while replays are running."""
        self._started = started
        self._device = device
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._vigil = BusyPoll()
        self._unread = self._outbox = b""
        self._crash: Crash | None = None
        self._answers: deque[asyncio.Future[Any]] = deque()
        self._replay_timer: asyncio.TimerHandle | None = None
        self._command_timer: asyncio.TimerHandle | None = None

    async def connect(self) -> None:
        self._records, _ = await self._loop.create_unix_connection(
            lambda: self, sock=self._started.records
        )

    # Replays

    def launch(self, lane: Lane, replay: Replay) -> None:
        lane.scalars[:] = replay.scalars
        for staged, array in zip(lane.inputs, replay.arrays, strict=False):
            staged[...] = array
        launches = replay.options.launches
        if launches == 1 and replay.move is STATELESS:
            record = lane.plain_record
        else:
            record = START.pack(lane.number, launches, *replay.move)
        if not self.running or lane.is_large:
            self._records.write(record)
            if not lane.is_large:
                self._vigil.keep()
        else:  # A write costs more than a small replay, so those of one turn of the loop share it.
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox += record
            if len(self._outbox) >= _FULL_OUTBOX:
                self._flush()
        replay.launched = perf_counter_ns()
        self.running[lane.number] = lane, replay
        if self._replay_timer is None:
            self._watch_oldest()

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, b""
        if outbox and not self.doomed:
            self._records.write(outbox)

    def data_received(self, data: bytes) -> None:
        if self._unread or len(data) % FINISHED.size:
            data = self._unread + data
            whole = len(data) - len(data) % FINISHED.size
            data, self._unread = data[:whole], data[whole:]
        for number, run_ns in FINISHED.iter_unpack(data):
            if self.doomed:
                return
            lane, replay = self.running.pop(number)
            replay.succeed(lane.outputs, self._device, run_ns)
            self.on_free(lane)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_launching()

    def _tick(self) -> None:
        self.on_tick()
        self._watch_oldest()

    def _watch_oldest(self) -> None:
        """One timer serves all, so a replay that ends in time costs nothing."""
        self._replay_timer = None
        if self.doomed or not self.running:
            return
        lane, oldest = next(iter(self.running.values()))
        limit = oldest.time_limit or self._settings.replay_timeout
        left = limit - (perf_counter_ns() - oldest.launched) / 1e9
        if left > 0:
            # The next replay may have a shorter limit than this one.
            self._replay_timer = self._loop.call_later(min(left, 0.25), self._tick)
            return
        launches = oldest.options.launches
        what = "the replay" if launches == 1 else f"the replay's {launches} launches together"
        failure = Failure(Code.Timeout, f"{what} ran for more than {limit:g} s", limit=limit)
        _name_site(failure, lane.only_kernel)
        others = [replay for _, replay in self.running.values() if replay is not oldest]
        self._crash = Crash(failure, guilty=oldest, bystanders=others)
        self._stop_launching()
        if lane.pool.shape.eager:
            self._write(messages.Locate(lane.number))
            self._loop.call_later(_LOCATE_SECONDS, self.process.kill)
        else:
            self.process.kill()

    # Commands

    async def call(self, command: messages.Command) -> Any:
        if self.doomed:
            await asyncio.shield(self.process.end)
            raise WorkerGone
        self._write(command)
        self._answers.append(self._loop.create_future())
        if len(self._answers) == 1:
            self._watch_command()
        return await self._answers[-1]

    def _write(self, message: messages.Command | messages.Locate) -> None:
        if not self._started.writer.is_closing():
            self._started.writer.write(messages.frame(message))

    def _watch_command(self) -> None:
        if self._command_timer:
            self._command_timer.cancel()
        if self._answers:
            self._command_timer = self._loop.call_later(
                self._settings.compile_timeout, self._command_overdue, perf_counter_ns()
            )

    def _command_overdue(self, began: int) -> None:
        long_ago = max(began, perf_counter_ns() - _LONG_REPLAY_NS)
        if any(replay.launched < long_ago for replay in self._in_flight()):
            # Loading and freeing wait for long replays, which have a deadline of their own.
            self._watch_command()
            return
        limit = self._settings.compile_timeout
        detail = f"loading or capturing the pipeline took more than {limit:g} s"
        hint = "Make the pipeline smaller, or raise --compile-timeout."
        failure = Failure(Code.Timeout, detail, hint=hint, stage="load", limit=limit)
        self._end(Crash(failure, bystanders=self._in_flight()))
        self._answer(failure, after_death=True)
        while self._answers:  # A late answer must not be taken for the next command's.
            self._answer(WorkerGone(), after_death=True)

    def _answer(self, value: Any, after_death: bool = False) -> None:
        answer = self._answers.popleft()
        self._watch_command()
        if after_death:  # The caller is about to free host memory that the command named.
            self.process.end.add_done_callback(lambda _: _resolve(answer, value))
        else:
            _resolve(answer, value)

    # The end

    @property
    def has_culprit(self) -> bool:
        """Whether it ended over a kernel or a deadline, for which somebody is being blamed."""
        failure = self._crash.failure if self._crash else None
        return failure is not None and (failure.stage == "launch" or failure.code is Code.Timeout)

    async def serve(self) -> Crash:
        """Listens for as long as the worker lives."""
        try:
            while (message := await read_message(self._started.reader)) is not None:
                self._hear(message)
        except Exception:  # The device must get a new worker all the same.
            logging.getLogger("graphreel").exception("could not make sense of a worker")
        finally:
            self._stop_launching()
            self.process.kill()
            self._started.writer.close()
            self._records.abort()
            if self._replay_timer:
                self._replay_timer.cancel()
        how = await asyncio.shield(self.process.end)
        while self._answers:
            self._answer(WorkerGone())
        died = Failure(Code.WorkerLost, f"the worker {how}")
        return self._crash or Crash(died, suspects=self._in_flight())

    def close(self) -> None:
        """After `serve`. The cycle through the callbacks would keep the requests' bodies."""
        self.running.clear()
        self._crash = None
        del self.on_free, self.on_tick

    def _hear(self, message: object) -> None:
        match message:
            case messages.Answer(value, used, _) if self._answers:
                self.memory_used = used
                self._answer(value)
            case messages.Failed(number, failure) if not self._crash:
                lane, replay = self.running.pop(number)
                replay.end(failure)
                self.on_free(lane)
            case messages.FinishedEagerly(number, run_ns, stdout, findings) if not self._crash:
                lane, replay = self.running.pop(number)
                checked = findings if replay.options.mode == "check" else None
                replay.succeed(lane.outputs, self._device, run_ns, stdout, checked)
                self.on_free(lane)
            case messages.Located(site) if self._crash:
                _name_site(self._crash.failure, site)
                self.process.kill()
            case messages.Poisoned(failure) if not self._crash:
                self._end(self._attribute(failure))

    def _attribute(self, failure: Failure) -> Crash:
        """The driver does not say whose kernel faulted: that is certain only if one was running."""
        if not self.running and self._answers:
            self._answer(failure, after_death=True)
        if len(self.running) == 1 and failure.stage == "launch":
            [(lane, replay)] = self.running.values()
            _name_site(failure, lane.only_kernel)
            return Crash(failure, guilty=replay)
        return Crash(failure, suspects=self._in_flight())

    def _in_flight(self) -> list[Replay]:
        return [replay for _, replay in self.running.values()]

    def _end(self, crash: Crash) -> None:
        self._crash = self._crash or crash
        self._stop_launching()
        self.process.kill()

    def _stop_launching(self) -> None:
        if not self.doomed:
            self.doomed = True
            self.on_doomed()


def _name_site(failure: Failure, site: Site | None) -> None:
    if site and failure.step is None:
        failure.step, failure.members["kernel"] = site


def _resolve(answer: asyncio.Future[Any], value: Any) -> None:
    if answer.done():
        return
    if isinstance(value, Exception):
        answer.set_exception(value)
    else:
        answer.set_result(value)
