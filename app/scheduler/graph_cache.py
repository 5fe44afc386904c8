"""Gives each replay a lane in one worker: opens lanes on demand, and evicts to make room."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from copy import copy
from typing import Any, Protocol, TypeVar

from app.engine.pipeline import Pipeline, Shape
from app.engine.replay import Replay, as_failure
from app.scheduler.host_memory import HostMemory
from app.scheduler.inventory import Holdings
from app.scheduler.lanes import Lane, Pool
from app.scheduler.tasks import spawn
from app.scheduler.worker_client import Link, WorkerGone
from app.settings import Settings
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Values
from gpu.runtime import messages

T = TypeVar("T")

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
        self.held = Holdings(link, arch, host)
        self._host = host
        self._settings = settings
        self._owner = owner
        self._builder = asyncio.Lock()
        self._reclaiming: asyncio.Future[Lane | None] | None = None
        link.on_free = self._release
        link.on_tick = self._drop_abandoned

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
            self._reclaim(lane)
        elif pool.waiting and not self.link.doomed:
            self.link.launch(lane, pool.waiting.popleft())
        else:
            pool.idle.append(lane)

    def _drop_abandoned(self) -> None:
        for pool in {lane.pool for lane, _ in self.link.running.values()}:
            for replay in [each for each in pool.waiting if each.is_abandoned(self._settings)]:
                pool.waiting.remove(replay)
                replay.drop()

    async def load(self, pipeline: Pipeline) -> None:
        async with self._building(pipeline):
            await self._with_room(lambda: self._load(pipeline))

    async def warm(self, shape: Shape, values: Values, describe: bool = False) -> Any:
        """Captures the shape's graph if there is none, and may read it back."""
        async with self._building(shape.pipeline):
            pool = self._pool(shape)
            try:
                if not pool.size:
                    self._release(await self._with_room(lambda: self._open_first(pool, values)))
                if describe:
                    lane = next(lane for lane in self.held.lanes if lane.pool is pool)
                    return await self.link.call(messages.DescribeGraph(lane.number))
            finally:
                self._tidy(pool)

    async def forget(self, pipeline: Pipeline) -> None:
        """Frees what the pipeline is not using."""
        if pipeline in self.held.programs:
            pools = [pool for shape, pool in self.pools.items() if shape.pipeline is pipeline]
            with suppress(WorkerGone):
                await self._close_idle(pools)
                await self.held.unload(pipeline)

    async def unpin(self, slots: tuple[int, ...]) -> None:
        with suppress(Failure, WorkerGone):
            await self.link.call(messages.UnpinSlots(slots))

    async def evict_lanes(self) -> None:
        evicted = await self._close_idle(list(self.pools.values()))
        self._owner.evictions += evicted

    async def evict_all_idle(self) -> None:
        await self.evict_lanes()
        with suppress(WorkerGone):
            while await self.held.unload_one():
                pass

    async def abandon(self) -> list[Replay]:
        """Once the worker has been reaped. Returns the replays that were still waiting."""
        self._reclaim(None)
        async with self._builder:
            waiting = [replay for pool in self.pools.values() for replay in pool.waiting]
            for pool in self.pools.values():
                pool.waiting.clear()
                pool.idle.clear()
            self.pools.clear()
            self.held.clear()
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

    @asynccontextmanager
    async def _building(self, pipeline: Pipeline) -> AsyncIterator[None]:
        async with self._builder:
            self.held.needed = pipeline
            try:
                yield
            finally:
                self.held.needed = None

    async def _grow(self, pool: Pool) -> None:
        try:
            async with self._building(pool.shape.pipeline):
                if self._wants_lane(pool):
                    await self._add_lane(pool, pool.waiting[0])
        finally:
            pool.growing = False
            self._tidy(pool)
            pool.shape.pipeline.release()

    async def _add_lane(self, pool: Pool, first: Replay) -> None:
        try:
            if pool.size:
                lane = await self.held.open(pool, first.values())
            else:
                lane = await self._with_room(lambda: self._open_first(pool, first.values()))
        except WorkerGone:
            first.workers_lost += not self.link.has_culprit
        except Exception as error:
            pool.grows_after = time.monotonic() + _GROWTH_PAUSE
            self._refuse_waiting(pool, first, as_failure(error))
        else:
            if pool.waiting:
                pool.waiting[0].captured = not pool.shape.eager
            self._release(lane)

    def _refuse_waiting(self, pool: Pool, first: Replay, failure: Failure) -> None:
        if failure.code is Code.Timeout:  # It cost a worker, and so would each further try.
            pool.shape.pipeline.strike(failure)
            while pool.waiting:
                self._owner.refuse(pool.waiting.popleft(), copy(failure))
        elif not pool.size and pool.waiting and pool.waiting[0] is first:
            # It may be this request's own scalars that failed, so the next one tries afresh.
            self._owner.refuse(pool.waiting.popleft(), failure)

    async def _open_first(self, pool: Pool, values: Values) -> Lane:
        shape = pool.shape
        await self._load(shape.pipeline)
        while shape.layout.device_size <= self.link.memory_limit and self._crowded(shape):
            if (spare := await self._evict()) is None:
                break
            # Patches go by an exec's first graph, whose modules must stay loaded.
            if spare.pool.shape.pipeline is shape.pipeline and not self._crowded(shape, spare):
                return await self.held.open(pool, values, spare)
            await self.held.close(spare)
        return await self.held.open(pool, values)

    async def _load(self, pipeline: Pipeline) -> None:
        await self.held.load(pipeline)
        if len(self.held.programs) > self._settings.max_graphs:  # Modules are in no other budget.
            await self.held.unload_one()

    # Evicting

    def _crowded(self, shape: Shape, leaving: Lane | None = None) -> bool:
        freed = leaving.pool.shape.layout.device_size if leaving else 0
        return (
            len(self.held.lanes) >= self._settings.max_graphs
            or self.held.nodes + shape.layout.nodes > self._settings.max_cached_nodes
            or self.link.memory_used - freed + shape.layout.device_size > self.link.memory_limit
        )

    async def _with_room(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Tries again after `OutOfMemory` for as long as evicting can help."""
        since, relieved = time.monotonic(), False
        while True:
            try:
                return await attempt()
            except Failure as failure:
                on_host = failure.cuda is None
                requested = failure.members.get("requested", 0)
                limit = self._host.limit if on_host else self.link.memory_limit
                if failure.code is not Code.OutOfMemory or requested > limit:
                    raise
                if self.link.doomed:  # All that this worker holds is about to be free.
                    raise WorkerGone from None
                if requested > failure.members.get("available", 0):
                    if not on_host and await self.held.unload_one():
                        continue
                    if lane := await self._evict():
                        await self.held.close(lane)
                        continue
                if on_host and await self._host.relieve(requested, since):
                    continue
                if on_host or relieved:
                    raise
                relieved = True
                await self._owner.relieve()

    async def _evict(self) -> Lane | None:
        """Removes the least recently used idle lane; if all are busy, the next to finish."""
        idle = (pool for pool in self.pools.values() if pool.idle)
        if pool := min(idle, key=lambda pool: pool.last_used, default=None):
            lane = self._remove(pool.idle.pop(0))
        elif self.link.running and not self.link.doomed:
            self._reclaiming = asyncio.get_running_loop().create_future()
            if (finished := await self._reclaiming) is None:
                raise WorkerGone
            lane = finished
        else:
            return None
        self._owner.evictions += 1
        return lane

    def _reclaim(self, lane: Lane | None) -> None:
        if reclaiming := self._reclaiming:
            self._reclaiming = None
            reclaiming.set_result(lane and self._remove(lane))

    async def _close_idle(self, pools: list[Pool]) -> int:
        closing = []
        for pool in pools:
            while pool.idle:
                closing.append(self.held.close(self._remove(pool.idle.pop())))
        await asyncio.gather(*closing)
        return len(closing)

    def _remove(self, lane: Lane) -> Lane:
        self.held.remove(lane)
        self._tidy(lane.pool)
        return lane
