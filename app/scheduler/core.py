"""The scheduler's interface: handles of programs, jobs of plain data, and slots of host memory.

It knows no pipeline, session or request. Everything here runs on the event loop.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import perf_counter_ns
from typing import Any

from app.scheduler.attempt import Attempt
from app.scheduler.batcher import Batcher
from app.scheduler.command_channel import WorkerGone
from app.scheduler.device import Device
from app.scheduler.fork_server import ForkServerClient
from app.scheduler.graph_cache import GraphCache
from app.scheduler.host_memory import HostMemory
from app.scheduler.jobs import (
    DeviceStatus,
    Environment,
    GraphVariant,
    Job,
    ProgramSpec,
    ProgramStatus,
    Ticket,
    target_of,
)
from app.scheduler.programs import ProgramRecord
from app.settings import Settings
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Values
from gpu.runtime.messages import Discover


class Scheduler:
    def __init__(self, host: HostMemory, settings: Settings) -> None:
        self._host = host
        self._settings = settings
        self._devices: list[Device] = []
        self._programs: dict[int, ProgramRecord] = {}
        self._batchers: dict[ProgramRecord, Batcher] = {}
        self._handles = itertools.count(1)

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, environment: Environment) -> AsyncIterator[Scheduler]:
        """Finds the devices that the settings name, and starts a worker on each."""
        async with AsyncExitStack() as resources:
            host = HostMemory(int(settings.pinned_limit), settings.replay_timeout)
            resources.callback(host.close)
            forks = ForkServerClient(host.descriptor, settings.compile_timeout)
            resources.callback(forks.close)
            scheduler = cls(host, settings)
            resources.push_async_callback(scheduler.stop)
            for position, info in enumerate(await forks.ask(Discover(tuple(settings.device)))):
                device = Device(
                    position, info, forks, host, settings, scheduler._route, environment
                )
                scheduler._devices.append(device)
            await asyncio.gather(*(device.main.start() for device in scheduler._devices))
            yield scheduler

    async def stop(self) -> None:
        """Ends every worker, which fails the jobs that are left. State slots stay readable."""
        await asyncio.gather(*(device.stop() for device in self._devices))

    # Jobs

    def submit(self, job: Job, ticket: Ticket) -> None:
        """Runs a job, and finishes its ticket later."""
        program = self._programs[job.variant.program]
        devices = program.spec.devices
        attempt = Attempt(job, ticket, program, perf_counter_ns(), devices)
        if job.ladder:
            if program not in self._batchers:
                self._batchers[program] = Batcher(
                    program, self._route, self._settings.replay_timeout
                )
            self._batchers[program].submit(attempt, job.ladder)
        elif len(devices) == 1:
            self._devices[devices[0]].submit(attempt)
        else:
            self._route(attempt)

    def _route(self, attempt: Attempt) -> None:
        devices = (self._devices[at] for at in attempt.devices)
        min(devices, key=lambda device: device.load(attempt.job)).submit(attempt)

    # Programs

    def register(self, spec: ProgramSpec) -> int:
        """Returns the program's handle. A later one is higher."""
        handle = next(self._handles)
        self._programs[handle] = ProgramRecord(handle, spec)
        return handle

    async def unregister(self, handle: int) -> None:
        """Frees all that a program holds. None of its jobs may be left."""
        program = self._programs.pop(handle)
        program.unregistered = True
        self._batchers.pop(program, None)
        await asyncio.gather(*(cache.forget(program) for cache in self._caches()))

    def has_code(self, handle: int, device: DeviceInfo) -> bool:
        return target_of(device) in self._programs[handle].code

    def add_code(self, handle: int, device: DeviceInfo, pickled: bytes) -> None:
        """Adds a build of a program, such as the one that `CHECKER` needs."""
        self._programs[handle].code[target_of(device)] = pickled

    def program_status(self, handle: int) -> ProgramStatus:
        """The program's counters, which stay current."""
        return self._programs[handle].status

    async def warm(self, handle: int, graphs: Sequence[tuple[GraphVariant, Values]]) -> None:
        """Loads a program and captures graphs, on the first of its devices that has room."""
        program = self._programs[handle]

        async def warm_in(cache: GraphCache) -> None:
            await cache.load(program)
            for variant, values in graphs:
                await cache.capture(program, variant, values)

        *first, last = (self._devices[at] for at in program.spec.devices)
        for device in first:
            try:
                return await device.main.command(warm_in)
            except Failure as failure:
                if failure.code is not Code.OutOfMemory:
                    raise
                await asyncio.gather(*(cache.forget(program) for cache in device.caches()))
        return await last.main.command(warm_in)

    async def describe(self, variant: GraphVariant, values: Values) -> dict[str, Any]:
        """Reads a graph back from the driver, and captures it first if no device has it."""
        program = self._programs[variant.program]
        mains = [self._devices[at].main for at in program.spec.devices]
        main = next((m for m in mains if m.cache and variant.key in m.cache.pools), mains[0])
        return dict(await main.command(lambda c: c.capture(program, variant, values, True)))

    # State

    async def allocate_state(self, size: int) -> int:
        """Sets zeroed host memory aside as the slot of a `StateMove`, and returns its offset."""
        since = time.monotonic()
        while True:
            try:
                return self._host.allocate("state", size, lasting=True)
            except Failure as failure:
                if not await self._host.relieve(failure.members["requested"], since):
                    raise

    def free_state(self, slot: int) -> None:
        """Frees what `allocate_state` gave, once no worker can touch it."""
        forgetting = (cache.states.forget_slot(slot) for cache in self._caches())
        self._host.free_after(asyncio.gather(*forgetting, return_exceptions=True), slot)

    def bytes_at(self, start: int, size: int) -> memoryview:
        return self._host.bytes_at(start, size)

    async def save_state(self, slot: int) -> None:
        """Brings a slot up to date after jobs that did not commit. Its stamp tells if it could."""
        for cache in self._caches():
            with suppress(WorkerGone):
                await cache.states.save(slot)

    # Devices

    @property
    def devices(self) -> list[DeviceInfo]:
        return [device.info for device in self._devices]

    @property
    def ready(self) -> bool:
        return any(device.main.cache for device in self._devices)

    @property
    def pinned(self) -> int:
        """Bytes of host memory in staging and state."""
        return self._host.used

    def free_memory(self, position: int) -> int:
        return self._devices[position].free_memory()

    def device_status(self) -> list[DeviceStatus]:
        return [device.status() for device in self._devices]

    def inject(self, stage: str, status: int, times: int) -> None:
        """Makes a stage's next driver calls fail, in any worker."""
        self._host.arena.inject(stage, status, times)

    def _caches(self) -> list[GraphCache]:
        return [cache for device in self._devices for cache in device.caches()]
