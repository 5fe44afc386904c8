"""The engine, as routes and commands see it. Everything here runs on the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from time import perf_counter_ns
from typing import Any, NamedTuple

from msgspec.structs import replace

from app.engine.admission import Queue
from app.engine.builder import Builder
from app.engine.pipeline import Pipeline
from app.engine.registry import Registry
from app.engine.replay import Caller, Outcome, Replay
from app.engine.sessions import Sessions
from app.engine.shapes import ShapeEntry, ShapeKey
from app.scheduler.core import Scheduler
from app.scheduler.jobs import Job
from app.scheduler.tasks import shielded, spawn
from app.settings import Settings
from app.store.blobs import Blobs
from app.store.core import Store
from app.store.failure_log import FailureLog
from app.store.ownership import Elsewhere
from app.wire.replay import OutputSpec, ReplayRequest, Result
from gpu.errors import Failure, as_failure
from gpu.pipeline.plan import Values
from gpu.pipeline.types import Array, misfit


class Engine:
    def __init__(
        self, settings: Settings, scheduler: Scheduler, builder: Builder, registry: Registry
    ) -> None:
        self.scheduler = scheduler
        self.registry = registry
        self.queue = Queue(settings.max_queue)
        self._settings = settings
        self._builder = builder
        self._measurer = ThreadPoolExecutor(1, "shapes")

    @classmethod
    @asynccontextmanager
    async def open(
        cls, settings: Settings, store: Store, blobs: Blobs, failures: FailureLog
    ) -> AsyncIterator[Engine]:
        """At the end it stops the workers, so that no replay can hold it up, then saves state."""
        async with AsyncExitStack() as resources:
            scheduler = await resources.enter_async_context(
                Scheduler.open(settings, _Environment(blobs, failures))
            )
            builder = Builder(settings, blobs, scheduler)
            resources.callback(builder.close)
            registry = Registry(settings, store, builder, scheduler)
            resources.push_async_callback(registry.close)
            resources.push_async_callback(scheduler.stop)
            engine = cls(settings, scheduler, builder, registry)
            resources.callback(engine._measurer.shutdown, wait=False, cancel_futures=True)
            yield engine

    # Replays

    def replay(self, pipeline: Pipeline, request: ReplayRequest, caller: Caller) -> None:
        """Admits a request, checks it, and gives its job to the scheduler.

        The inputs must not change until the caller has the outcome.
        """
        if request.outputs and request.options.mode != "graph":
            shown = pipeline.program.temporaries.intersection(request.outputs) - pipeline.shown
            if shown and request.options.mode != "profile":
                spawn(self._replay_showing(pipeline, shown, request, caller))
                return
        replay = Replay(pipeline, request, caller, self.queue, perf_counter_ns())
        try:
            self.queue.admit(replay, pipeline)
        except Exception as error:
            pipeline.blame(failure := as_failure(error))
            caller.finish(failure)
            return
        try:
            shapes, options = pipeline.shapes, request.options
            key, arrays, scalars = shapes.read(request)
            if options.if_version is not None and not pipeline.state:
                raise misfit("if_version", "left out, since the pipeline has no state", "given")
            entry = shapes.known.get(key)
            if entry is None or pipeline.state or pipeline.turn or options.mode != "graph":
                sessions = self.registry.sessions(pipeline) if pipeline.state else None
                spawn(self._replay_slowly(replay, sessions, key, arrays, scalars))
                return
            caller.expect(entry.outputs)
        except Exception as error:
            replay.finish(as_failure(error))
        else:
            ladder = entry.ladder if options.launches == 1 else None
            self.scheduler.submit(
                Job(entry.variant, arrays, scalars, options.launches, ladder), replay
            )

    async def _replay_slowly(
        self,
        replay: Replay,
        sessions: Sessions | None,
        key: ShapeKey,
        arrays: list[Array],
        scalars: bytes,
    ) -> None:
        """For a request that may have to wait: for its shapes to be worked out, or for its turn."""
        pipeline, options = replay.pipeline, replay.request.options
        try:
            entry = pipeline.shapes.known.get(key) or await self._measure(pipeline, key)
            replay.caller.expect(entry.outputs)
            ladder = entry.ladder if options.launches == 1 else None
            check = options.mode == "check"
            job = Job(entry.variant, arrays, scalars, options.launches, ladder, check)
            if check:
                await self._builder.prepare_check(pipeline)
            if sessions:
                replay.finish(*await sessions.replay(replay, job))
            elif pipeline.turn:
                replay.finish(await replay.run(self.scheduler, job, self._settings.replay_timeout))
            else:
                self.scheduler.submit(job, replay)
        except Elsewhere as elsewhere:
            replay.finish(elsewhere)
        except Exception as error:
            replay.finish(as_failure(error))

    async def _replay_showing(
        self, pipeline: Pipeline, shown: frozenset[str], request: ReplayRequest, caller: Caller
    ) -> None:
        """Fusion leaves no trace of a temporary, so a request for one runs a build of its own."""
        try:
            async with self.registry.rebuilt(pipeline.stored, shown) as variant:
                variant.counters = pipeline.counters
                self.replay(variant, request, caller)
        except Exception as error:
            pipeline.blame(failure := as_failure(error))
            caller.finish(failure)

    async def _measure(self, pipeline: Pipeline, key: ShapeKey) -> ShapeEntry:
        shapes = pipeline.shapes
        if not pipeline.program.slow_layout:
            return shapes.remember(key, shapes.measure(key))
        measuring = self._measurer.submit(shapes.measure, key)
        return shapes.remember(key, await asyncio.wrap_future(measuring))

    async def run(self, pipeline: Pipeline, request: ReplayRequest) -> Result:
        """Replays for a caller that can wait, and needs outputs that last."""
        waiter = _Waiter()
        self.replay(pipeline, request, waiter)
        return await waiter.result

    async def graph(self, pipeline: Pipeline, given: Values) -> dict[str, Any]:
        """The nodes and edges of a graph; with no values, of the one that was captured last."""

        async def read_back(user: object) -> dict[str, Any]:
            try:
                values = pipeline.program.placeholders(given or pipeline.status.last_captured or {})
                variant = await pipeline.shapes.variant_for(values)
                graph = await self.scheduler.describe(variant, values)
                return graph | pipeline.shapes.request_for(values)
            finally:
                pipeline.release(user)

        pipeline.users.add(user := object())
        return await shielded(read_back(user))


class _Environment(NamedTuple):
    blobs: Blobs
    failures: FailureLog

    def report(self, failure: Failure) -> None:
        self.failures.record(failure)

    async def verify(self, blobs: frozenset[str]) -> None:
        await self.blobs.verify(blobs)


class _Waiter:
    def __init__(self) -> None:
        self.result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

    def expect(self, outputs: OutputSpec) -> None:
        self._names = outputs.regions

    def finish(self, outcome: Outcome) -> None:
        if self.result.cancelled():
            return
        if isinstance(outcome, Result):
            outputs = {name: outcome.outputs[name].copy() for name in self._names}
            self.result.set_result(replace(outcome, outputs=outputs))
        else:
            self.result.set_exception(outcome)

    def has_left(self) -> bool:
        return self.result.cancelled()
