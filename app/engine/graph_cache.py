"""What one worker holds: programs, and lanes by shape. Makes room by evicting the idle."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

from app.engine.host_memory import HostMemory
from app.engine.lanes import Lane, Pool
from app.engine.link import Link, WorkerGone
from app.engine.pipeline import Pipeline, Shape
from app.engine.replay import Replay
from app.engine.tasks import spawn
from app.settings import Settings
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Values
from gpu.runtime import messages

_GROWTH_PAUSE = 1.0


class Owner(Protocol):
    evictions: int

    def refuse(self, replay: Replay, failure: Failure) -> None: ...
    async def relieve(self) -> None:
        """Evicts all that is idle in every worker of this device."""


class GraphCache:
    def __init__(
        self, link: Link, arch: int, host: HostMemory, settings: Settings, owner: Owner
    ) -> None:
        self.link = link
        self.pools: dict[Shape, Pool] = {}
        self.lanes: set[Lane] = set()
        self._arch = arch
        self._host = host
        self._settings = settings
        self._owner = owner
        self._programs: dict[Pipeline, None] = {}
        """Least recently needed first."""
        self._nodes = 0
        self._building = asyncio.Lock()
        self._needed: Pipeline | None = None
        self._reclaiming: asyncio.Future[Lane | None] | None = None
        link.on_free = self._release

    def submit(self, replay: Replay) -> None:
        pool = self.pools.get(replay.shape) or self._pool(replay.shape)
        pool.last_used = replay.arrived
        if pool.idle:
            self.link.launch(pool.idle.pop(), replay)
        else:
            pool.waiting.append(replay)
            self._consider_growing(pool)

    def _release(self, lane: Lane) -> None:
        pool = lane.pool
        if self._reclaiming:
            reclaiming, self._reclaiming = self._reclaiming, None
            reclaiming.set_result(lane)
        elif pool.waiting and not self.link.doomed:
            self.link.launch(lane, pool.waiting.popleft())
        else:
            pool.idle.append(lane)

    def holds(self, pipeline: Pipeline) -> bool:
        return pipeline in self._programs

    async def load(self, pipeline: Pipeline) -> None:
        async with self._building:
            await self._with_room(pipeline, lambda: self._load(pipeline))

    async def warm(self, shape: Shape, values: Values, describe: bool = False) -> Any:
        """Captures the shape's graph if there is none, and may read it back."""
        async with self._building:
            pool = self._pool(shape)
            try:
                if not pool.size:
                    self._release(await self._open_first(pool, values))
                if describe:
                    lane = next(lane for lane in self.lanes if lane.pool is pool)
                    return await self.link.call(messages.DescribeGraph(lane.number))
            finally:
                self._tidy(pool)

    async def forget(self, pipeline: Pipeline) -> None:
        """Frees a pipeline that nothing uses any more."""
        pools = [pool for shape, pool in self.pools.items() if shape.pipeline is pipeline]
        with suppress(WorkerGone):
            await self._close_idle(pools)
            await self._unload(pipeline)

    async def unpin(self, slots: tuple[int, ...]) -> None:
        with suppress(Failure, WorkerGone):
            await self.link.call(messages.UnpinSlots(slots))

    async def evict_idle(self) -> None:
        with suppress(WorkerGone):
            self._owner.evictions += await self._close_idle(list(self.pools.values()))
            while unused := self._unused_program():
                await self._unload(unused)

    async def abandon(self) -> list[Replay]:
        """Once the worker has been reaped. Returns the replays that were still waiting."""
        if self._reclaiming:
            self._reclaiming.set_result(None)
        async with self._building:
            waiting = [replay for pool in self.pools.values() for replay in pool.waiting]
            for pool in self.pools.values():
                pool.waiting.clear()
                pool.idle.clear()
            for lane in list(self.lanes):
                self._remove(lane)
                self._host.free(lane.staging)
            self._programs.clear()
        return waiting

    # Growing

    def _pool(self, shape: Shape) -> Pool:
        if shape not in self.pools:
            self.pools[shape] = Pool(shape)
            self.pools[shape].last_used = time.perf_counter_ns()
        return self.pools[shape]

    def _tidy(self, pool: Pool) -> None:
        self._consider_growing(pool)
        if not (pool.size or pool.waiting or pool.growing) and self.pools.get(pool.shape) is pool:
            del self.pools[pool.shape]

    def _consider_growing(self, pool: Pool) -> None:
        if not pool.growing and self._wants_lane(pool):
            pool.growing = True
            pool.shape.pipeline.references += 1
            spawn(self._grow(pool))

    def _wants_lane(self, pool: Pool) -> bool:
        """Only a shape's first lane may evict: a second one is a luxury."""
        if self.link.doomed or not pool.waiting:
            return False
        return not pool.size or (
            pool.size < pool.most
            and time.monotonic() > pool.grows_after
            and not self._crowded(pool.shape)
        )

    async def _grow(self, pool: Pool) -> None:
        try:
            async with self._building:
                if self._wants_lane(pool):
                    await self._add_lane(pool, pool.waiting[0])
        finally:
            pool.growing = False
            self._tidy(pool)
            pool.shape.pipeline.release()

    async def _add_lane(self, pool: Pool, first: Replay) -> None:
        try:
            if pool.size:
                lane = await self._open(pool, first.values(), None)
            else:
                lane = await self._open_first(pool, first.values())
        except WorkerGone:
            first.workers_lost += 1
        except Failure as failure:
            pool.grows_after = time.monotonic() + _GROWTH_PAUSE
            # It may be this request's own scalars that failed, so the next one tries afresh.
            if not pool.size and pool.waiting and pool.waiting[0] is first:
                self._owner.refuse(pool.waiting.popleft(), failure)
        else:
            if pool.waiting:
                pool.waiting[0].captured = not pool.shape.eager
            self._release(lane)

    async def _open_first(self, pool: Pool, values: Values) -> Lane:
        shape = pool.shape

        async def attempt() -> Lane:
            await self._load(shape.pipeline)
            spare = None
            while shape.layout.device_size <= self.link.memory_limit and self._crowded(shape):
                if spare:
                    await self._close(spare)
                spare = await self._evict()
                if spare is None or not self._crowded(shape, spare):
                    break
            if spare and spare.pool.shape.pipeline is not shape.pipeline:
                # Patches go by an exec's first graph, whose modules must stay loaded.
                await self._close(spare)
                spare = None
            return await self._open(pool, values, spare)

        lane: Lane = await self._with_room(shape.pipeline, attempt)
        return lane

    async def _load(self, pipeline: Pipeline) -> None:
        if pipeline not in self._programs:
            pickled = pipeline.pickled[self._arch]
            await self.link.call(messages.LoadProgram(pipeline.number, pickled))
        self._programs.pop(pipeline, None)
        self._programs[pipeline] = None

    async def _open(self, pool: Pool, values: Values, spare: Lane | None) -> Lane:
        shape, pipeline = pool.shape, pool.shape.pipeline
        try:
            lane = Lane(pool, self._host)
        except Failure:
            if spare:
                await self._close(spare)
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
            lane.only_kernel, updated = await self.link.call(command)
        except BaseException:
            self._host.free(lane.staging)
            raise
        finally:
            if spare:
                self._host.free(spare.staging)
        self.lanes.add(lane)
        pool.size += 1
        self._nodes += shape.layout.nodes
        if not shape.eager:
            pipeline.stats.graphs += 1
            pipeline.stats.captures += 1
            pipeline.stats.updates += updated
            pipeline.last = values
        return lane

    # Evicting

    def _crowded(self, shape: Shape, leaving: Lane | None = None) -> bool:
        freed = leaving.pool.shape.layout.device_size if leaving else 0
        return (
            len(self.lanes) >= self._settings.max_graphs
            or self._nodes + shape.layout.nodes > self._settings.max_cached_nodes
            or self.link.memory_used - freed + shape.layout.device_size > self.link.memory_limit
        )

    async def _with_room(self, pipeline: Pipeline, attempt: Callable[[], Awaitable[Any]]) -> Any:
        """Tries again after `OutOfMemory` for as long as evicting can help."""
        self._needed, relieved = pipeline, False
        try:
            while True:
                try:
                    return await attempt()
                except Failure as failure:
                    if failure.code is not Code.OutOfMemory or self._is_hopeless(failure):
                        raise
                    sizes = failure.members
                    measured = sizes.get("requested", 0) > sizes.get("available", 0)
                    if measured and await self._free_something():
                        continue
                    if relieved:
                        raise
                    relieved = True
                    await self._owner.relieve()
        finally:
            self._needed = None

    def _is_hopeless(self, failure: Failure) -> bool:
        """Then the other pipelines keep their graphs."""
        on_host = failure.cuda is None
        limit = self._host.limit if on_host else self.link.memory_limit
        return bool(failure.members.get("requested", 0) > limit)

    async def _free_something(self) -> bool:
        if unused := self._unused_program():
            await self._unload(unused)
        elif lane := await self._evict():
            await self._close(lane)
        else:
            return False
        return True

    async def _evict(self) -> Lane | None:
        """Takes the least recently used idle lane; if all are busy, the next to finish."""
        idle = (pool for pool in self.pools.values() if pool.idle)
        if pool := min(idle, key=lambda pool: pool.last_used, default=None):
            lane = pool.idle.pop(0)
        elif self.link.running and not self.link.doomed:
            self._reclaiming = asyncio.get_running_loop().create_future()
            if (finished := await self._reclaiming) is None or self.link.doomed:
                raise WorkerGone
            lane = finished
        else:
            return None
        self._owner.evictions += 1
        self._remove(lane)
        return lane

    async def _close_idle(self, pools: list[Pool]) -> int:
        lanes = [lane for pool in pools for lane in pool.idle]
        for lane in lanes:
            lane.pool.idle.remove(lane)
            self._remove(lane)
        await asyncio.gather(*map(self._close, lanes))
        return len(lanes)

    def _remove(self, lane: Lane) -> None:
        pool = lane.pool
        self.lanes.remove(lane)
        pool.size -= 1
        self._nodes -= pool.shape.layout.nodes
        pool.shape.pipeline.stats.graphs -= not pool.shape.eager
        self._tidy(pool)

    async def _close(self, lane: Lane) -> None:
        with suppress(Failure, WorkerGone):  # Either way, the worker has let go of it.
            await self.link.call(messages.CloseLane(lane.number))
        self._host.free(lane.staging)

    def _unused_program(self) -> Pipeline | None:
        used = {lane.pool.shape.pipeline for lane in self.lanes} | {self._needed}
        unused = (p for p in self._programs if p not in used and not p.holds_state)
        return next(unused, None)

    async def _unload(self, pipeline: Pipeline) -> None:
        if pipeline in self._programs:
            del self._programs[pipeline]
            with suppress(Failure):
                await self.link.call(messages.UnloadProgram(pipeline.number))
