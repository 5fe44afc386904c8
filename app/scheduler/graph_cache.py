"""Gives each job a lane in one worker: opens lanes on demand, and evicts to make room."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from copy import copy
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from app.scheduler.attempt import Attempt
from app.scheduler.command_channel import WorkerGone
from app.scheduler.inventory import WorkerInventory
from app.scheduler.jobs import GraphVariant
from app.scheduler.lanes import Lane, Pool, pool_key
from app.scheduler.programs import ProgramRecord
from app.scheduler.resources import Resources
from app.scheduler.state_buffers import StateBuffer, StateBuffers
from app.scheduler.tasks import spawn
from app.scheduler.watchdog import MOST_LONG
from app.scheduler.worker_client import WorkerClient
from gpu.errors import Code, Failure, as_failure, in_bytes
from gpu.pipeline.plan import Values
from gpu.runtime import messages
from gpu.runtime.messages import STATELESS

T = TypeVar("T")

_GROWTH_PAUSE = 1.0
_LONG_SECONDS = 0.1


class Owner(Protocol):
    evictions: int

    def refuse(self, attempt: Attempt, failure: Failure) -> None:
        """Takes back an attempt that cannot start in this worker."""


class GraphCache:
    def __init__(self, worker: WorkerClient, resources: Resources, owner: Owner) -> None:
        host, settings = resources.host, resources.settings
        self.worker = worker
        self.pools: dict[str, Pool] = {}
        self.inventory = WorkerInventory(worker, host, resources.environment)
        self.states = StateBuffers(worker, self.inventory, self._submit_on, owner.refuse)
        self._replays = worker.replays
        self._host = host
        self._settings = settings
        self._owner = owner
        self._relieve_device = resources.relieve
        self._long_ns = min(_LONG_SECONDS, settings.replay_timeout / 64) * 1e9
        self._held_back: dict[Pool, None] = {}
        """Those whose next replay waits for a long one to end, in the order of their turns."""
        self._buffer_of: dict[Pool, StateBuffer] = {}
        """For each pool that has a job with state. No two jobs use a buffer at once."""
        self._builder = asyncio.Lock()
        """Held to make room and to use it, so that two builds never count on the same."""
        self._turns: WeakValueDictionary[ProgramRecord, asyncio.Lock] = WeakValueDictionary()
        self._reclaiming: asyncio.Future[Lane | None] | None = None
        worker.replays.on_free = self._release
        worker.watchdog.on_tick = self._drop_abandoned

    # Launching

    def submit(self, attempt: Attempt) -> None:
        job = attempt.job
        if job.move is not STATELESS:
            self.states.assign(attempt)
            return
        pool = self.pools.get(job.variant.key) or self._pool(attempt.program, job.variant)
        pool.last_used = attempt.arrived
        if pool.idle and not pool.long:
            self._replays.launch(pool.idle.pop(), attempt)
        else:
            pool.waiting.append(attempt)
            self._serve(pool)

    def _submit_on(self, attempt: Attempt, buffer: StateBuffer) -> None:
        pool = self._pool(attempt.program, attempt.job.variant, buffer.number)
        pool.last_used = attempt.arrived
        self._buffer_of[pool] = buffer
        pool.waiting.append(attempt)
        self._serve(pool)

    def _release_state(self, pool: Pool, *, ran: bool = False) -> None:
        if buffer := self._buffer_of.pop(pool, None):
            self.states.release(buffer, ran=ran)

    def _release(self, lane: Lane, run_ns: int | None) -> None:
        pool = lane.pool
        lane.captured = False
        if run_ns is not None:
            pool.long = run_ns > self._long_ns
        pool.turned_over = True
        if self._reclaiming:
            self._reclaim(lane)
        else:
            pool.idle.append(lane)
        if self._buffer_of:
            self._release_state(pool, ran=run_ns is not None)
        if self._held_back:
            held_back, self._held_back = self._held_back, {}
            for other in held_back:
                self._serve(other)
        if pool.waiting:
            self._serve(pool)

    def _serve(self, pool: Pool) -> None:
        """Launches what waits in a pool, and opens another lane if that would help."""
        while pool.waiting and not self._replays.closed:
            if pool.long and not self._has_room_for_long(pool):
                self._held_back[pool] = None
                return
            if not pool.idle:
                break
            self._replays.launch(pool.idle.pop(), pool.waiting.popleft())
        if not pool.growing and self._wants_lane(pool):
            pool.growing = True
            spawn(self._grow(pool))

    def _has_room_for_long(self, pool: Pool) -> bool:
        """Long replays take turns, but no graph's wait for another's, which may be endless."""
        running = [lane.pool for lane, _, _ in self._replays.running.values()]
        most = 1 if pool.program.struck_lately() else MOST_LONG
        has_company = any(each.variant.key == pool.variant.key for each in running)
        return not has_company or sum(each.long for each in running) < most

    def _drop_abandoned(self) -> None:
        patience = self._settings.replay_timeout
        for pool in {
            *self._held_back,
            *(lane.pool for lane, _, _ in self._replays.running.values()),
        }:
            for attempt in list(pool.waiting):
                if attempt.drop_if_abandoned(patience):
                    pool.waiting.remove(attempt)
                    self._release_state(pool)

    # Commands

    async def load(self, program: ProgramRecord) -> None:
        if (size := program.spec.state_size) > (limit := self.worker.memory_limit):
            detail = f"a session needs {in_bytes(size)}; the limit is {in_bytes(limit)}"
            sizes: dict[str, Any] = {"requested": size, "available": limit}
            raise Failure(Code.OutOfMemory, detail, stage="allocate", field="state", **sizes)
        async with self._building(program):
            await self._with_room(lambda: self._load(program))

    async def capture(
        self, program: ProgramRecord, variant: GraphVariant, values: Values, describe: bool = False
    ) -> Any:
        """Captures the variant's graph if there is none, and may read it back."""
        async with self._building(program):
            pool = self._pool(program, variant)
            try:
                if not pool.size:
                    pool.idle.append(await self._with_room(lambda: self._open_first(pool, values)))
                if describe:
                    lane = next(lane for lane in self.inventory.lanes if lane.pool is pool)
                    return await self.worker.call(messages.DescribeGraph(lane.number))
            finally:
                self._tidy(pool)

    async def forget(self, program: ProgramRecord) -> None:
        """Frees what the program is not using."""
        if program in self.inventory.programs:
            with suppress(WorkerGone):
                await self._close_idle([p for p in self.pools.values() if p.program is program])
                await self.inventory.unload(program)
        if program.unregistered and program not in self.inventory.programs:
            self.states.forget_program(program)

    async def evict_lanes(self) -> None:
        evicted = await self._close_idle(list(self.pools.values()))
        self._owner.evictions += evicted

    async def evict_all_idle(self) -> None:
        await self.evict_lanes()
        with suppress(WorkerGone):
            while await self.inventory.unload_one():
                pass

    async def abandon(self) -> list[Attempt]:
        """Frees all, once the worker has been reaped. Returns the attempts that still waited."""
        self._reclaim(None)
        for turn in list(self._turns.values()):
            async with turn:  # Its builds fail first.
                pass
        waiting = [attempt for pool in self.pools.values() for attempt in pool.waiting]
        for pool in self.pools.values():
            pool.waiting.clear()
            pool.idle.clear()
        self.pools.clear()
        self.inventory.clear()
        return waiting + self.states.abandon()

    # Growing

    def _pool(self, program: ProgramRecord, variant: GraphVariant, state: int = 0) -> Pool:
        if (key := pool_key(variant, state)) not in self.pools:
            self.pools[key] = Pool(program, variant, state)
        return self.pools[key]

    def _tidy(self, pool: Pool) -> None:
        self._serve(pool)
        in_use = pool.size or pool.waiting or pool.growing
        if not in_use and self.pools.get(pool.key) is pool:
            del self.pools[pool.key]

    def _wants_lane(self, pool: Pool) -> bool:
        """Only a variant's first lane may evict: a second one is a luxury."""
        if self._replays.closed or not pool.waiting or pool.idle:
            return False
        return not pool.size or (
            pool.size < pool.most
            and time.monotonic() > pool.grows_after
            and not self._crowded(pool.variant)
            # Unless lanes come back, and soon, more of them would only share the device.
            and (pool.size < MOST_LONG or (pool.turned_over and not pool.long))
        )

    @asynccontextmanager
    async def _building(self, program: ProgramRecord) -> AsyncIterator[None]:
        async with self._turns.setdefault(program, asyncio.Lock()), self._builder:
            self.inventory.needed.add(program)
            try:
                yield
            finally:
                self.inventory.needed.remove(program)
                if program.unregistered:
                    spawn(self.forget(program))

    async def _letting_others_build(self, command: Awaitable[T]) -> T:
        """For a command that loads code, and so may have to wait for a long replay."""
        self._builder.release()
        try:
            return await command
        finally:
            await self._builder.acquire()

    async def _grow(self, pool: Pool) -> None:
        try:
            async with self._building(pool.program):
                if self._wants_lane(pool):
                    await self._add_lane(pool, pool.waiting[0])
        finally:
            pool.growing = False
            self._tidy(pool)

    async def _add_lane(self, pool: Pool, first: Attempt) -> None:
        try:
            if pool.size:
                lane = await self.inventory.open(pool, first.values())
            else:
                lane = await self._with_room(lambda: self._open_first(pool, first.values()))
        except WorkerGone:
            if pool.waiting and pool.waiting[0] is first and not self.worker.has_culprit:
                pool.waiting[0] = first.after_lost_worker()
        except Exception as error:
            pool.grows_after = time.monotonic() + _GROWTH_PAUSE
            self._refuse_waiting(pool, first, as_failure(error))
        else:
            lane.captured = bool(pool.waiting)
            pool.idle.append(lane)
            pool.turned_over = False

    def _refuse_waiting(self, pool: Pool, first: Attempt, failure: Failure) -> None:
        if failure.code is Code.Timeout:  # It cost a worker, and so would each further try.
            pool.program.strike(failure)
            while pool.waiting:
                self._refuse_first(pool, copy(failure))
        elif not pool.size and pool.waiting and pool.waiting[0] is first:
            # It may be this request's own scalars that failed, so the next one tries afresh.
            self._refuse_first(pool, failure)

    def _refuse_first(self, pool: Pool, failure: Failure) -> None:
        self._owner.refuse(pool.waiting.popleft(), failure)
        self._release_state(pool)

    async def _open_first(self, pool: Pool, values: Values) -> Lane:
        variant = pool.variant
        await self._load(pool.program)
        while variant.layout.device_size <= self.worker.memory_limit and self._crowded(variant):
            if (spare := await self._evict()) is None:
                break
            # Patches go by an exec's first graph, whose modules must stay loaded.
            if spare.pool.program is pool.program and not self._crowded(variant, spare):
                return await self._open(pool, values, spare)
            await self.inventory.close(spare)
        return await self._open(pool, values)

    def _open(self, pool: Pool, values: Values, spare: Lane | None = None) -> Awaitable[Lane]:
        opening = self.inventory.open(pool, values, spare)
        loads = pool.program.spec.loads_at_capture
        return self._letting_others_build(opening) if loads else opening

    async def _load(self, program: ProgramRecord) -> None:
        loading = self.inventory.load(program)
        await (
            loading if program in self.inventory.programs else self._letting_others_build(loading)
        )
        # Modules are in no other budget.
        if len(self.inventory.programs) > self._settings.max_graphs:
            await self.inventory.unload_one()

    # Evicting

    def _crowded(self, variant: GraphVariant, leaving: Lane | None = None) -> bool:
        layout, worker = variant.layout, self.worker
        freed = leaving.pool.variant.layout.device_size if leaving else 0
        return (
            len(self.inventory.lanes) >= self._settings.max_graphs
            or self.inventory.nodes + layout.nodes > self._settings.max_cached_nodes
            or worker.memory_used - freed + layout.device_size > worker.memory_limit
        )

    async def _with_room(self, allocate: Callable[[], Awaitable[T]]) -> T:
        """Tries again after `OutOfMemory` for as long as evicting can help."""
        since, relieved = time.monotonic(), False
        while True:
            try:
                return await allocate()
            except Failure as failure:
                on_host = failure.cuda is None
                requested = failure.members.get("requested", 0)
                limit = self._host.limit if on_host else self.worker.memory_limit
                if failure.code is not Code.OutOfMemory or requested > limit:
                    raise
                if self.worker.doomed:  # All that this worker holds is about to be free.
                    raise WorkerGone from None
                if requested > failure.members.get("available", 0):
                    if not on_host and await self.inventory.unload_one():
                        continue
                    if lane := await self._evict():
                        await self.inventory.close(lane)
                        continue
                if on_host and await self._host.relieve(requested, since):
                    continue
                if on_host or relieved:
                    raise
                relieved = True
                await self._relieve_device()

    async def _evict(self) -> Lane | None:
        """Removes the least recently used idle lane; if all are busy, the next to finish."""
        idle = (pool for pool in self.pools.values() if pool.idle)
        if pool := min(idle, key=lambda pool: pool.last_used, default=None):
            lane = self._remove(pool.idle.pop(0))
        elif self._replays.running and not self.worker.doomed:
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
                closing.append(self.inventory.close(self._remove(pool.idle.pop())))
        await asyncio.gather(*closing)
        return len(closing)

    def _remove(self, lane: Lane) -> Lane:
        self.inventory.remove(lane)
        self._tidy(lane.pool)
        return lane
