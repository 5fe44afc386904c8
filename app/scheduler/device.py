"""One device, and which of its workers gets a job.

main        every ordinary replay, many at once
triage      after a fault, those that were in flight, then the search for the guilty step
isolation   programs that keep faulting
eager       eager replays and profiles, so that what is printed or timed is one request's alone
checker     check mode, on the software device whatever this device is
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from app.scheduler.attempt import Attempt
from app.scheduler.fork_server import ForkServerClient
from app.scheduler.graph_cache import GraphCache
from app.scheduler.host_memory import HostMemory
from app.scheduler.jobs import CHECKER, DeviceStatus, Environment, Job, Memory, WorkerStatus
from app.scheduler.resources import Resources
from app.scheduler.supervisor import MainSupervisor, SoloSupervisor
from app.scheduler.tasks import spawn
from app.scheduler.triage import Triage
from app.settings import Settings
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure
from gpu.runtime.messages import STATELESS, WorkerSettings

_ELSEWHERE = (Code.OutOfMemory, Code.DeviceInit, Code.WorkerLost)
"""After these, another device may have the room, or a worker."""
_AVOID_SECONDS = 60
"""After a fault of its own, a device gets only the jobs that have no other."""


class Device:
    def __init__(
        self,
        position: int,
        info: DeviceInfo,
        forks: ForkServerClient,
        host: HostMemory,
        settings: Settings,
        route: Callable[[Attempt], None],
        environment: Environment,
    ) -> None:
        """`route` picks a device for an attempt anew."""
        self.info = info
        self._position = position
        self._settings = settings
        self._route = route
        self._environment = environment
        self._faults = 0
        self._avoided_until = 0.0
        resources = Resources(
            settings, environment, forks, host, self._evict_all_idle, self._note_fault
        )
        worker = WorkerSettings(
            info,
            settings.cache_dir.absolute(),
            settings.memory_limit and int(settings.memory_limit),
            settings.allow_faults,
            settings.shake,
            checking=False,
        )
        checking = replace(worker, device=CHECKER, checking=True)
        triage = SoloSupervisor(worker, resources)
        self._triage = Triage(triage, settings.replay_timeout, route, self._refuse)
        self.main = MainSupervisor(worker, resources, route, self._refuse, self._triage.recover)
        self._isolation = SoloSupervisor(worker, resources)
        self._eager = SoloSupervisor(worker, resources)
        self._checker = SoloSupervisor(checking, resources)
        self._supervisors = (self.main, triage, self._isolation, self._eager, self._checker)
        host.evictors.append(self._evict_lanes)

    async def stop(self) -> None:
        await asyncio.gather(*(supervisor.stop() for supervisor in self._supervisors))

    def submit(self, attempt: Attempt) -> None:
        job = attempt.job
        if job.variant.eager:
            if job.variant.profile:  # It launches once more, to warm up.
                attempt = structs.replace(attempt, time_limit=2 * self._settings.replay_timeout)
            spawn(self._triage.run_alone(self._checker if job.check else self._eager, attempt))
        elif attempt.program.status.isolated:
            spawn(self._triage.run_alone(self._isolation, attempt))
        elif cache := self.main.cache:
            cache.submit(attempt)
        else:
            self.main.submit(attempt)

    def _refuse(self, attempt: Attempt, failure: Failure) -> None:
        attempt = attempt.without(self._position)
        if failure.code in _ELSEWHERE and attempt.devices:
            self._route(attempt)
        else:
            attempt.ticket.finish(failure)

    def _note_fault(self, failure: Failure) -> None:
        self._faults += 1
        self._avoided_until = time.monotonic() + _AVOID_SECONDS
        failure.detail = f"device {self.info.ordinal} ({self.info.name}) failed: {failure.detail}"
        self._environment.report(failure)

    def caches(self) -> list[GraphCache]:
        return [supervisor.cache for supervisor in self._supervisors if supervisor.cache]

    def load(self, job: Job) -> tuple[float, ...]:
        """How unfit it is for a job. A session stays where it is; an idle lane breaks a tie."""
        cache, avoided = self.main.cache, time.monotonic() < self._avoided_until
        if cache is None:
            return avoided, math.inf
        running = len(cache.worker.replays.running)
        if job.move is not STATELESS:
            if buffer := cache.states.by_slot.get(job.move.slot):
                return (-math.inf,) if buffer.unsaved else (avoided, -1)
            return avoided, running + len(cache.states.by_slot) + cache.states.arriving
        pool = cache.pools.get(job.variant.key)
        return avoided, running + (len(pool.waiting) if pool else 0), not (pool and pool.idle)

    def free_memory(self) -> int:
        cache = self.main.cache
        return cache.worker.memory_limit - cache.worker.memory_used if cache else 0

    def status(self) -> DeviceStatus:
        info, main = self.info, self.main.cache
        lanes = [lane for cache in self.caches() for lane in cache.inventory.lanes]
        total = min(info.memory, self._settings.memory_limit or info.memory)
        return DeviceStatus(
            index=info.ordinal,
            kind=info.kind,
            name=info.name,
            uuid=info.uuid,
            pci=info.pci,
            memory=Memory(int(total), main.worker.memory_used if main else 0),
            worker=WorkerStatus(main.worker.process.pid if main else None, self.main.restarts),
            pinned=sum(lane.pool.variant.layout.size for lane in lanes),
            graphs=len(main.inventory.lanes) if main else 0,
            evictions=sum(supervisor.evictions for supervisor in self._supervisors),
            faults=self._faults,
        )

    async def _evict_all_idle(self) -> None:
        await asyncio.gather(*(cache.evict_all_idle() for cache in self.caches()))

    async def _evict_lanes(self) -> None:
        await asyncio.gather(*(cache.evict_lanes() for cache in self.caches()))
