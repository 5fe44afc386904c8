"""The programs and lanes that one worker holds, and the commands that open and close them."""

from __future__ import annotations

import asyncio
from collections import Counter
from contextlib import suppress

from app.scheduler.command_channel import WorkerGone
from app.scheduler.host_memory import HostMemory
from app.scheduler.jobs import Environment
from app.scheduler.lanes import Lane, Pool
from app.scheduler.programs import ProgramRecord
from app.scheduler.worker_client import WorkerClient
from gpu.errors import Failure
from gpu.pipeline.plan import Values
from gpu.runtime import messages


class WorkerInventory:
    """A lane leaves in two steps: `remove` hides it at once, then `close` or `open` frees it."""

    def __init__(self, worker: WorkerClient, host: HostMemory, environment: Environment) -> None:
        self.lanes: set[Lane] = set()
        self.nodes = 0
        self.programs: dict[ProgramRecord, None] = {}
        """Least recently needed first."""
        self.needed: set[ProgramRecord] = set()
        """Those that are being built for. They stay loaded, even with no lane."""
        self._worker = worker

        self._host = host
        self._environment = environment
        self._lanes_of: Counter[ProgramRecord] = Counter()

    async def load(self, program: ProgramRecord) -> None:
        if program not in self.programs:
            await self._environment.verify(program.spec.blobs)
            pickled = program.code[self._worker.target]
            await self._worker.call(messages.LoadProgram(program.handle, pickled))
        self.programs.pop(program, None)
        self.programs[program] = None

    async def unload(self, program: ProgramRecord) -> None:
        """Unloads a program, unless it is in use."""
        if program in self.programs and self._is_unused(program):
            del self.programs[program]
            with suppress(Failure):
                await self._worker.call(messages.UnloadProgram(program.handle))

    async def unload_one(self) -> bool:
        """Unloads the unused program that was needed longest ago. False if there is none."""
        if unused := next(filter(self._is_unused, self.programs), None):
            await self.unload(unused)
        return unused is not None

    def _is_unused(self, program: ProgramRecord) -> bool:
        return not (program in self._lanes_of or program in self.needed)

    async def open(self, pool: Pool, values: Values, spare: Lane | None = None) -> Lane:
        """Opens a lane, and frees `spare` whatever happens."""
        variant = pool.variant
        try:
            lane = Lane(pool, self._host)
        except Exception:
            if spare:
                await self.close(spare)
            raise
        command = messages.OpenLane(
            lane.number,
            variant.program,
            values,
            variant.layout,
            lane.staging,
            variant.eager,
            spare.number if spare else None,
            pool.state,
            profile=variant.profile,
        )
        try:
            lane.only_kernel, updated = await self._worker.call(command)
        except BaseException:
            self._host.free(lane.staging)
            raise
        finally:
            if spare:
                self._host.free(spare.staging)
        self.lanes.add(lane)
        self._count(pool, 1)
        if not variant.eager:
            status = pool.program.status
            status.captures += 1
            status.updates += updated
            status.last_captured = values
        return lane

    def remove(self, lane: Lane) -> None:
        self.lanes.remove(lane)
        self._count(lane.pool, -1)

    def close(self, lane: Lane) -> asyncio.Task[None]:
        return self._host.free_after(self._ask_to_close(lane), lane.staging)

    async def _ask_to_close(self, lane: Lane) -> None:
        with suppress(Failure, WorkerGone):  # Either way, the worker has let go of it.
            await self._worker.call(messages.CloseLane(lane.number))

    def clear(self) -> None:
        """Forgets everything, once the worker has been reaped."""
        for lane in list(self.lanes):
            self.remove(lane)
            self._host.free(lane.staging)
        self.programs.clear()

    def _count(self, pool: Pool, change: int) -> None:
        variant, program = pool.variant, pool.program
        pool.size += change
        self.nodes += change * variant.layout.nodes
        program.status.graphs += 0 if variant.eager else change
        self._lanes_of[program] += change
        if not self._lanes_of[program]:
            del self._lanes_of[program]
