"""Keeps one worker: starts it, replaces it when it ends, and holds jobs meanwhile."""

from __future__ import annotations

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from app.scheduler.attempt import MAX_WORKERS_LOST, Attempt, Crash
from app.scheduler.command_channel import WorkerGone
from app.scheduler.graph_cache import GraphCache
from app.scheduler.jobs import Completion, Ticket
from app.scheduler.programs import ProgramRecord
from app.scheduler.resources import Resources
from app.scheduler.tasks import spawn
from app.scheduler.worker_client import WorkerClient
from gpu.errors import Code, Failure
from gpu.runtime.messages import WorkerSettings
from gpu.runtime.translate import is_device_fault

T = TypeVar("T")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_SHORT_LIFE = 0.25
_IDLE_SECONDS = 20.0


class Supervisor(ABC):
    def __init__(self, worker: WorkerSettings, resources: Resources) -> None:
        self.cache: GraphCache | None = None
        """None while there is no worker to launch on."""
        self.evictions = 0
        self._worker = worker
        self._resources = resources
        self._settings = resources.settings
        self._changed = asyncio.Event()
        self._trouble: Failure | None = None
        """Why the last worker did not start."""
        self._task: asyncio.Task[None] | None = None
        self._stopping = False

    @abstractmethod
    def refuse(self, attempt: Attempt, failure: Failure) -> None:
        """Takes back an attempt that cannot start here."""

    @abstractmethod
    def _resume(self, attempt: Attempt) -> None:
        """Goes on with an attempt that had to wait for a worker."""

    @abstractmethod
    def _recover(self, crash: Crash) -> None: ...

    @abstractmethod
    def _summon(self) -> None:
        """Sees that a worker is on its way."""

    async def stop(self) -> None:
        self._stopping = True
        if self.cache:
            self.cache.worker.process.kill()
        self._announce()
        if self._task:
            await self._task

    def submit(self, attempt: Attempt) -> None:
        if self.cache:
            self.cache.submit(attempt)
        else:
            spawn(self._submit_when_up(attempt))

    async def command(self, work: Callable[[GraphCache], Awaitable[T]]) -> T:
        """Does `work` on the worker, and again on the next one if that one ends first."""
        lost = 0
        while lost < MAX_WORKERS_LOST:
            cache = await self._up()
            with suppress(WorkerGone):
                return await work(cache)
            lost += not cache.worker.has_culprit
        raise _kills_workers()

    async def _submit_when_up(self, attempt: Attempt) -> None:
        try:
            await self._up()
        except Failure as failure:
            self.refuse(attempt, failure)
        else:
            self._resume(attempt)

    async def _up(self) -> GraphCache:
        limit = max(self._settings.replay_timeout, self._settings.compile_timeout / 6)
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while not (self.cache or self._stopping):
                    self._summon()
                    await self._changed.wait()
        if self.cache and not self._stopping:
            return self.cache
        raise copy(self._trouble) or Failure(Code.WorkerLost, "no worker is running")

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _live(self) -> Code | None:
        """One worker, from its start to its end. Returns why it ended; None if it never started."""
        resources, info = self._resources, self._worker.device
        try:
            started = await resources.forks.start(self._worker)
        except Failure as failure:
            self._trouble = failure
            self._announce()
            return None
        worker = WorkerClient(started, info, resources, self._go_down)
        await worker.connect()
        cache = GraphCache(worker, resources, self)
        self.cache, self._trouble = None if worker.doomed else cache, None
        if self._stopping:
            worker.process.kill()
        self._announce()
        crash = await worker.serve()
        if is_device_fault(crash.failure):
            resources.on_device_fault(copy(crash.failure))
        waiting = await cache.abandon()
        worker.forget_attempts()
        self._recover(crash)
        for attempt in waiting:
            if attempt.workers_lost < MAX_WORKERS_LOST:
                self._resume(attempt)
            else:
                attempt.ticket.finish(_kills_workers())
        return crash.failure.code

    def _go_down(self) -> None:
        self.cache = None


class MainSupervisor(Supervisor):
    """Keeps a device's main worker, which is always wanted."""

    def __init__(
        self,
        worker: WorkerSettings,
        resources: Resources,
        route: Callable[[Attempt], None],
        refuse: Callable[[Attempt, Failure], None],
        recover: Callable[[Crash], None],
    ) -> None:
        super().__init__(worker, resources)
        self.restarts = 0
        self._route, self._on_refusal, self._on_crash = route, refuse, recover

    async def start(self) -> None:
        """Starts the first worker, and raises if that fails."""
        self._summon()
        await self._changed.wait()
        if self._trouble:
            raise self._trouble

    def refuse(self, attempt: Attempt, failure: Failure) -> None:
        self._on_refusal(attempt, failure)

    def _resume(self, attempt: Attempt) -> None:
        self._route(attempt)  # Its program may have been isolated, or another device be free.

    def _recover(self, crash: Crash) -> None:
        self._on_crash(crash)

    def _summon(self) -> None:
        self._task = self._task or spawn(self._supervise())

    async def _supervise(self) -> None:
        pause = 0.0
        while not self._stopping:
            born = time.monotonic()
            reason = await self._live()
            if reason is None and self.restarts:
                logging.getLogger("graphreel").error("a worker did not start: %s", self._trouble)
            # A client's faulty kernel is no reason to keep the other clients waiting.
            short_lived = (
                reason in (Code.WorkerLost, Code.CudaDriver)
                and time.monotonic() - born < _SHORT_LIFE
            )
            if reason is None or short_lived:
                pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            else:
                pause = 0
            self.restarts += 1
            if pause and not self._stopping:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), pause)


class Death(Struct, frozen=True):
    """A solo worker's end. It names no attempt, since the cycle would keep the request's body."""

    failure: Failure
    guilty: bool


class SoloSupervisor(Supervisor):
    """Keeps a worker that runs one job at a time, so that it is certain who faulted.

    It starts when it is needed and ends when it has been idle, since a context is expensive.
    """

    def __init__(self, worker: WorkerSettings, resources: Resources) -> None:
        super().__init__(worker, resources)
        self._turn = asyncio.Lock()
        self._lines: WeakValueDictionary[ProgramRecord, asyncio.Lock] = WeakValueDictionary()
        self._idle: asyncio.TimerHandle | None = None
        self._departure: asyncio.Future[Death | Failure | None]

    async def run(self, attempt: Attempt) -> Death | Failure | None:
        """Runs an attempt. Returns None if it finished, else a death or why it cannot start."""
        # Programs take turns, so that one's backlog does not hold up another.
        async with self._lines.setdefault(attempt.program, asyncio.Lock()), self._turn:
            if attempt.drop_if_abandoned(self._settings.replay_timeout):
                return None
            if self._idle:
                self._idle.cancel()
            loop = asyncio.get_running_loop()
            self._departure = loop.create_future()
            self.submit(replace(attempt, ticket=_Watched(attempt.ticket, self._departure)))
            departure = await self._departure
            self._idle = loop.call_later(_IDLE_SECONDS, self._retire)
            return departure

    def refuse(self, attempt: Attempt, failure: Failure) -> None:
        self._departure.set_result(failure)

    def _resume(self, attempt: Attempt) -> None:
        self.submit(attempt)

    def _recover(self, crash: Crash) -> None:
        if crash.guilty or crash.suspects or crash.bystanders:
            self._departure.set_result(Death(crash.failure, guilty=crash.guilty is not None))

    def _summon(self) -> None:
        if self._trouble:
            trouble, self._trouble = self._trouble, None
            raise trouble
        self._task = self._task or spawn(self._supervise())

    async def _supervise(self) -> None:
        await self._live()
        self._task = None
        self._announce()

    def _retire(self) -> None:
        if self.cache:
            self.cache.worker.process.kill()
            self._go_down()


class _Watched(Struct, frozen=True):
    ticket: Ticket
    departure: asyncio.Future[Death | Failure | None]

    def finish(self, outcome: Completion | Failure) -> None:
        self.departure.set_result(None)
        self.ticket.finish(outcome)

    def has_left(self) -> bool:
        return self.ticket.has_left()


def _kills_workers() -> Failure:
    return Failure(Code.WorkerLost, "the worker died each time it loaded the pipeline")
