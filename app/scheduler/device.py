"""One device: its workers, and how a fault in one of them is kept to the request that caused it.

main        every ordinary replay, many at once
inquest     after a fault, those that were in flight, then the search for the guilty step
isolation   pipelines that keep faulting
eager       eager replays, so that what kernels print is one request's alone
checker     check mode, on the software device whatever this device is
"""

from __future__ import annotations

import asyncio
import math
from copy import copy
from dataclasses import replace
from typing import Any

from app.engine.pipeline import Pipeline, Shape
from app.engine.replay import Options, Replay
from app.scheduler.fork_server import ForkServer
from app.scheduler.graph_cache import GraphCache
from app.scheduler.host_memory import HostMemory
from app.scheduler.supervisor import MAX_WORKERS_LOST, SoloStation, Station
from app.scheduler.tasks import spawn
from app.scheduler.worker_client import Crash
from app.settings import Settings
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure
from gpu.runtime.messages import NOWHERE, STATELESS, WorkerSettings
from gpu.software import describe_software_device

_PATIENCE = 1.0
"""Seconds into an eager run at which the step then running is blamed for a timeout."""


class Device:
    def __init__(
        self, info: DeviceInfo, nursery: ForkServer, host: HostMemory, settings: Settings
    ) -> None:
        self.info = info
        self.nursery = nursery
        self.host = host
        self.settings = settings
        self.evictions = 0
        worker = WorkerSettings(
            info,
            settings.cache_dir.absolute(),
            settings.memory_limit and int(settings.memory_limit),
            settings.allow_faults,
            settings.shake,
            checking=False,
        )
        self.main = Station(self, worker)
        self._inquest = SoloStation(self, worker)
        self._isolation = SoloStation(self, worker)
        self._eager = SoloStation(self, worker)
        checking = replace(worker, device=describe_software_device(0), checking=True)
        self._checker = SoloStation(self, checking)
        self._stations = (self.main, self._inquest, self._isolation, self._eager, self._checker)
        host.evictors.append(self._evict_lanes)

    async def stop(self) -> None:
        await asyncio.gather(*(station.stop() for station in self._stations))

    def caches(self) -> list[GraphCache]:
        return [station.cache for station in self._stations if station.cache]

    def describe(self) -> dict[str, Any]:
        info, caches, main = self.info, self.caches(), self.main.cache
        return {
            "index": info.ordinal,
            "kind": info.kind,
            "name": info.name,
            "uuid": info.uuid,
            "pci": info.pci,
            "memory": {
                "total": min(info.memory, self.settings.memory_limit or info.memory),
                "used": main.link.memory_used if main else 0,
            },
            "worker": {"pid": main and main.link.process.pid, "restarts": self.main.restarts},
            "pinned": sum(lane.pool.shape.layout.size for c in caches for lane in c.held.lanes),
            "graphs": len(main.held.lanes) if main else 0,
            "evictions": self.evictions,
        }

    def load(self, shape: Shape) -> tuple[float, bool]:
        """A device with no worker is busiest; of two as busy, one with an idle lane wins."""
        cache = self.main.cache
        if cache is None:
            return math.inf, True
        pool = cache.pools.get(shape)
        waiting = len(pool.waiting) if pool else 0
        return len(cache.link.running) + waiting, not (pool and pool.idle)

    def submit(self, replay: Replay) -> None:
        if replay.shape.eager:
            station = self._checker if replay.options.mode == "check" else self._eager
            spawn(self._run_alone(station, replay))
        elif replay.pipeline.isolated:
            spawn(self._run_alone(self._isolation, replay))
        else:
            self.main.submit(replay)

    def refuse(self, replay: Replay, failure: Failure) -> None:
        """It cannot start here. Another device may have the room, or a worker."""
        replay.devices = tuple(device for device in replay.devices if device is not self)
        elsewhere = failure.code in (Code.OutOfMemory, Code.DeviceInit, Code.WorkerLost)
        if elsewhere and replay.devices:
            replay.leave_worker()
            replay.route()
        else:
            replay.end(failure)

    async def relieve(self) -> None:
        await asyncio.gather(*(cache.evict_all_idle() for cache in self.caches()))

    async def _evict_lanes(self) -> None:
        await asyncio.gather(*(cache.evict_lanes() for cache in self.caches()))

    async def forget(self, pipeline: Pipeline) -> None:
        await asyncio.gather(*(cache.forget(pipeline) for cache in self.caches()))

    # After a worker's end

    def recover(self, crash: Crash) -> None:
        # Newest first: one that has been running for long may well be endless.
        for replay in reversed(crash.suspects):
            if self._may_repeat(replay):
                spawn(self._run_alone(self._inquest, replay))
        for replay in crash.bystanders:
            if self._may_repeat(replay):
                replay.route()
        if crash.guilty:
            self._convict(crash.guilty, crash.failure)

    @staticmethod
    def _may_repeat(replay: Replay) -> bool:
        if not replay.repeatable:
            detail = "the worker ended during the replay, whose state has no checkpoint"
            hint = "Reset or set the session's state, then try again."
            replay.end(Failure(Code.WorkerLost, detail, hint=hint))
        return replay.repeatable

    async def _run_alone(self, station: SoloStation, replay: Replay) -> None:
        while crash := await station.run(replay):
            replay.workers_lost += 1
            if crash.guilty:
                return self._convict(replay, crash.failure)
            if not self._may_repeat(replay):
                return None
            if replay.workers_lost >= MAX_WORKERS_LOST:
                replay.pipeline.strike(crash.failure)
                return replay.end(copy(crash.failure))
        if station is self._isolation:
            replay.pipeline.note_clean_replay()
        return None

    def _convict(self, replay: Replay, failure: Failure) -> None:
        if not replay.shape.eager:
            replay.pipeline.strike(failure)
        if failure.step is None and replay.repeatable and not replay.shape.eager:
            spawn(self._name_step(replay, failure))
        else:
            replay.end(failure)

    async def _name_step(self, replay: Replay, failure: Failure) -> None:
        """An eager run, with a sync after each step. It commits nothing and supplies no result."""
        rehearsal = _Rehearsal(replay)
        if failure.code is Code.Timeout:
            rehearsal.time_limit = min(self.settings.replay_timeout, _PATIENCE)
        crash = await self._inquest.run(rehearsal)
        if crash and crash.guilty:
            found = crash.failure
            if (found.code is Code.Timeout) == (failure.code is Code.Timeout):
                failure.step = found.step
                found.members.pop("stdout", None)
                failure.members = found.members | failure.members
        replay.end(failure)


class _Rehearsal(Replay):
    def __init__(self, replay: Replay) -> None:
        shape = replay.pipeline.intern(replace(replay.shape, eager=True))
        options = Options("eager", launches=replay.options.launches)
        super().__init__(shape, replay.arrays, replay.scalars, options, lambda outcome: None)
        self.devices = ()
        if replay.move is not STATELESS:
            self.move = replay.move._replace(target=NOWHERE, next_stamp=0)

    def settle(self, outcome: object) -> None:
        pass
