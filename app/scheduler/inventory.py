"""The programs and lanes that one worker holds, and the commands that open and close them."""

from __future__ import annotations

import asyncio
from collections import Counter
from contextlib import suppress

from app.engine.pipeline import Pipeline
from app.scheduler.host_memory import HostMemory
from app.scheduler.lanes import Lane, Pool
from app.scheduler.worker_client import Link, WorkerGone
from gpu.errors import Failure
from gpu.pipeline.plan import Values
from gpu.runtime import messages


class Holdings:
    """A lane leaves in two steps: `remove` hides it at once, then `close` or `open` frees it."""

    def __init__(self, link: Link, arch: int, host: HostMemory) -> None:
        self.lanes: set[Lane] = set()
        self.nodes = 0
        self.programs: dict[Pipeline, None] = {}
        """Least recently needed first."""
        self.needed: Pipeline | None = None
        """The one that is being built for. Its program stays, even with no lane."""
        self._link = link
        self._arch = arch
        self._host = host
        self._lanes_of: Counter[Pipeline] = Counter()

    async def load(self, pipeline: Pipeline) -> None:
        if pipeline not in self.programs:
            pickled = pipeline.pickled[self._arch]
            await self._link.call(messages.LoadProgram(pipeline.number, pickled))
        self.programs.pop(pipeline, None)
        self.programs[pipeline] = None

    async def unload(self, pipeline: Pipeline) -> None:
        """Does nothing while the program is in use."""
        if pipeline in self.programs and self._is_unused(pipeline):
            del self.programs[pipeline]
            with suppress(Failure):
                await self._link.call(messages.UnloadProgram(pipeline.number))

    async def unload_one(self) -> bool:
        """Whether there was an unused program."""
        if unused := next(filter(self._is_unused, self.programs), None):
            await self.unload(unused)
        return unused is not None

    def _is_unused(self, pipeline: Pipeline) -> bool:
        return not (pipeline in self._lanes_of or pipeline is self.needed or pipeline.holds_state)

    async def open(self, pool: Pool, values: Values, spare: Lane | None = None) -> Lane:
        """Frees `spare`, whatever happens."""
        shape, pipeline = pool.shape, pool.shape.pipeline
        try:
            lane = Lane(pool, self._host)
        except Exception:
            if spare:
                await self.close(spare)
            raise
        command = messages.OpenLane(
            lane.number,
            pipeline.number,
            values,
            shape.layout,
            lane.staging,
            shape.eager,
            spare.number if spare else None,
        )
        try:
            lane.only_kernel, updated = await self._link.call(command)
        except BaseException:
            self._host.free(lane.staging)
            raise
        finally:
            if spare:
                self._host.free(spare.staging)
        self.lanes.add(lane)
        self._count(pool, 1)
        if not shape.eager:
            pipeline.stats.captures += 1
            pipeline.stats.updates += updated
            pipeline.last = values
        return lane

    def remove(self, lane: Lane) -> None:
        self.lanes.remove(lane)
        self._count(lane.pool, -1)

    def close(self, lane: Lane) -> asyncio.Task[None]:
        return self._host.free_after(self._ask_to_close(lane), lane.staging)

    async def _ask_to_close(self, lane: Lane) -> None:
        with suppress(Failure, WorkerGone):  # Either way, the worker has let go of it.
            await self._link.call(messages.CloseLane(lane.number))

    def clear(self) -> None:
        """Once the worker has been reaped."""
        for lane in list(self.lanes):
            self.remove(lane)
            self._host.free(lane.staging)
        self.programs.clear()

    def _count(self, pool: Pool, change: int) -> None:
        shape, pipeline = pool.shape, pool.shape.pipeline
        pool.size += change
        self.nodes += change * shape.layout.nodes
        pipeline.stats.graphs += 0 if shape.eager else change
        self._lanes_of[pipeline] += change
        if not self._lanes_of[pipeline]:
            del self._lanes_of[pipeline]
