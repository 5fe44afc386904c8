"""A place for one worker: starts it, replaces it when it ends, and holds requests meanwhile."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakValueDictionary

from app.engine.pipeline import Pipeline
from app.engine.replay import Replay
from app.scheduler.graph_cache import GraphCache
from app.scheduler.tasks import spawn
from app.scheduler.worker_client import Crash, Link, WorkerGone
from gpu.errors import Code, Failure
from gpu.runtime.messages import WorkerSettings

if TYPE_CHECKING:
    from app.scheduler.device import Device

T = TypeVar("T")

MAX_WORKERS_LOST = 5
"""A request may be what kills workers, once this many have died under it with no culprit."""
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_SHORT_LIFE = 0.25
_IDLE_SECONDS = 20.0


class Station:
    """The device's main worker, which is always wanted."""

    def __init__(self, device: Device, worker: WorkerSettings) -> None:
        self.cache: GraphCache | None = None
        """None while there is no worker to launch on."""
        self.restarts = 0
        self._device = device
        self._worker = worker
        self._settings = device.settings
        self._changed = asyncio.Event()
        self._trouble: Failure | None = None
        """Why the last worker did not start."""
        self._supervisor: asyncio.Task[None] | None = None
        self._stopping = False

    async def start(self) -> None:
        """Raises if the first worker does not start."""
        self._supervisor = spawn(self._supervise())
        await self._changed.wait()
        if self._trouble:
            raise self._trouble

    async def stop(self) -> None:
        self._stopping = True
        if self.cache:
            self.cache.link.process.kill()
        self._announce()
        if self._supervisor:
            await self._supervisor

    def submit(self, replay: Replay) -> None:
        if self.cache:
            self.cache.submit(replay)
        else:
            spawn(self._submit_when_up(replay))

    async def command(self, work: Callable[[GraphCache], Awaitable[T]]) -> T:
        """Does `work` on the worker, and again on the next one if that one ends first."""
        lost = 0
        while lost < MAX_WORKERS_LOST:
            cache = await self._up()
            with suppress(WorkerGone):
                return await work(cache)
            lost += not cache.link.has_culprit
        raise _kills_workers()

    async def _submit_when_up(self, replay: Replay) -> None:
        try:
            await self._up()
        except Failure as failure:
            self._device.refuse(replay, failure)
        else:
            self._resume(replay)

    def _resume(self, replay: Replay) -> None:
        replay.route()  # Its pipeline may have been isolated, or another device be free.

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

    def _summon(self) -> None:
        pass

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _supervise(self) -> None:
        pause = 0.0
        while not self._stopping:
            born = time.monotonic()
            reason = await self._live()
            # A client's faulty kernel is no reason to keep the other clients waiting.
            unexplained = reason in (None, Code.WorkerLost)
            if reason is None or (unexplained and time.monotonic() - born < _SHORT_LIFE):
                pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            else:
                pause = 0
            self.restarts += 1
            if pause and not self._stopping:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), pause)

    async def _live(self) -> Code | None:
        """One worker, from its start to its end. Returns why it ended; None if it never started."""
        device, info = self._device, self._worker.device
        try:
            link = Link(await device.nursery.start(self._worker), info.kind, self._settings)
        except Failure as failure:
            self._trouble = failure
            if self.restarts:
                logging.getLogger("graphreel").error("a worker did not start: %s", failure)
            self._announce()
            return None
        await link.connect()
        cache = GraphCache(link, device.info.arch, device.host, self._settings, device)
        link.on_doomed = self._go_down
        self.cache, self._trouble = None if link.doomed else cache, None
        if self._stopping:
            link.process.kill()
        self._announce()

        crash = await link.serve()
        waiting = await cache.abandon()
        link.close()
        self._recover(crash)
        for replay in waiting:
            if replay.workers_lost < MAX_WORKERS_LOST:
                self._resume(replay)
            else:
                replay.end(_kills_workers())
        return crash.failure.code

    def _go_down(self) -> None:
        self.cache = None

    def _recover(self, crash: Crash) -> None:
        self._device.recover(crash)


class SoloStation(Station):
    """A worker that runs one replay at a time, so that it is certain who faulted.

    It starts when it is needed and ends when it has been idle, since a context is expensive.
    """

    def __init__(self, device: Device, worker: WorkerSettings) -> None:
        super().__init__(device, worker)
        self._turn = asyncio.Lock()
        self._lines: WeakValueDictionary[Pipeline, asyncio.Lock] = WeakValueDictionary()
        self._idle: asyncio.TimerHandle | None = None

    async def run(self, replay: Replay) -> Crash | None:
        """Returns once the replay has left this worker: with the crash, if that is why."""
        # Pipelines take turns, so that one's backlog does not hold up another.
        async with self._lines.setdefault(replay.pipeline, asyncio.Lock()), self._turn:
            if replay.is_abandoned(self._settings):
                replay.drop()
                return None
            if self._idle:
                self._idle.cancel()
            loop = asyncio.get_running_loop()
            replay.watcher = loop.create_future()
            self.submit(replay)
            crash = await replay.watcher
            self._idle = loop.call_later(_IDLE_SECONDS, self._retire)
            return crash

    def _retire(self) -> None:
        if self.cache:
            self.cache.link.process.kill()
            self._go_down()

    def _resume(self, replay: Replay) -> None:
        self.submit(replay)

    def _summon(self) -> None:
        if self._trouble:
            trouble, self._trouble = self._trouble, None
            raise trouble
        if self._supervisor is None:
            self._supervisor = spawn(self._supervise())

    async def _supervise(self) -> None:
        await self._live()
        self._supervisor = None
        self._announce()

    def _recover(self, crash: Crash) -> None:
        for replay in (crash.guilty, *crash.suspects, *crash.bystanders):
            if replay:
                replay.leave_worker(crash)


def _kills_workers() -> Failure:
    return Failure(Code.WorkerLost, "the worker died each time it loaded the pipeline")
