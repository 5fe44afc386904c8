"""The engine, as routes and commands see it. Everything here runs on the event loop."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from typing import Any

from msgspec.structs import replace

from app.engine.pipeline import Pipeline, Signature, Stats, UnknownShape
from app.engine.registry import Registry
from app.engine.replay import Arrays, Done, Options, Outcome, Replay, Result, as_failure
from app.engine.sessions import Sessions
from app.scheduler.device import Device
from app.scheduler.fork_server import ForkServer
from app.scheduler.host_memory import HostMemory
from app.scheduler.tasks import shielded, spawn
from app.settings import Settings
from app.store.blobs import Blobs
from app.store.core import Store, StoredPipeline
from app.store.ownership import Elsewhere
from gpu.compiler.service import Compiler
from gpu.driver.faults import STAGES
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Values
from gpu.runtime.messages import Discover

_ISOLATED_SHARE = 8
"""An isolated pipeline may fill this fraction of the queue, so that it cannot crowd others out."""
_RESERVE = 16
"""The last such fraction of the queue is kept for pipelines that have little in it."""


class Engine:
    def __init__(self, settings: Settings, store: Store, blobs: Blobs) -> None:
        self.notice: str | None = None
        self._settings = settings
        self._store = store
        self._blobs = blobs
        self._nearly_full = settings.max_queue - settings.max_queue // _RESERVE
        self._devices: builtins.list[Device] = []
        self._resources = AsyncExitStack()
        self._surveyor = ThreadPoolExecutor(1, "survey")

    async def start(self) -> None:
        settings = self._settings
        async with AsyncExitStack() as resources:
            self._host = host = HostMemory(int(settings.pinned_limit), settings.replay_timeout)
            resources.callback(host.close)
            resources.callback(self._surveyor.shutdown, wait=False, cancel_futures=True)
            nursery = ForkServer(host.descriptor, settings.compile_timeout)
            resources.callback(nursery.close)
            compiler = Compiler(
                settings.cache_dir.absolute(),
                timeout=settings.compile_timeout,
                memory=int(settings.compile_memory),
                cache_limit=int(settings.cache_limit),
            )
            resources.callback(compiler.close)

            registry = Registry(settings, self._store, self._blobs, compiler, host, self._devices)
            resources.push_async_callback(registry.close)
            resources.push_async_callback(self._stop_devices)

            for info in await nursery.ask(Discover(tuple(settings.device))):
                self._devices.append(Device(info, nursery, host, settings))
            await asyncio.gather(*(device.main.start() for device in self._devices))
            compiler.start()
            if "auto" in settings.device and self._devices[0].info.kind == "software":
                self.notice = "No NVIDIA driver is installed: kernels run on the software device."

            self._registry, self._queue, self.loaded = registry, registry.queue, registry.loaded
            self._resources = resources.pop_all()

    async def stop(self) -> None:
        """Ends the workers, so that no replay can hold it up, then saves every session."""
        await self._resources.aclose()

    async def _stop_devices(self) -> None:
        await asyncio.gather(*(device.stop() for device in self._devices))

    @property
    def ready(self) -> bool:
        return any(device.main.cache for device in self._devices)

    @property
    def queued(self) -> int:
        return self._queue.length

    # Replays

    def replay(
        self, pipeline: Pipeline, inputs: Mapping[str, Any], options: Options, done: Done
    ) -> None:
        """Calls `done` exactly once, maybe at once. The inputs must not change until then."""
        try:
            if self._queue.length >= self._nearly_full or pipeline.isolated:
                self._admit(pipeline)
            replay = pipeline.prepare(inputs, options, done)
        except UnknownShape as unknown:
            self._queue.length += 1
            pipeline.references += 1
            spawn(self._measure_first(unknown.args[0], pipeline, inputs, options, done))
            return None
        except Exception as error:
            return _refuse(pipeline, error, done)
        self._queue.length += 1
        pipeline.references += 1
        if pipeline.takes_turns:
            spawn(self._take_turn(replay))
        else:
            replay.route()
        return None

    async def run(self, pipeline: Pipeline, inputs: Mapping[str, Any], options: Options) -> Result:
        """`replay` for callers that can wait, and need outputs that last."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

        def done(outcome: Outcome) -> None:
            if future.cancelled():
                return
            if isinstance(outcome, Result):
                outputs = {name: view.copy() for name, view in outcome.outputs.items()}
                future.set_result(replace(outcome, outputs=outputs))
            else:
                future.set_exception(outcome)

        self.replay(pipeline, inputs, options, done)
        return await future

    async def _measure_first(
        self,
        signature: Signature,
        pipeline: Pipeline,
        inputs: Mapping[str, Any],
        options: Options,
        done: Done,
    ) -> None:
        try:
            shape = await asyncio.get_running_loop().run_in_executor(
                self._surveyor, pipeline.measure, signature
            )
        except Exception as error:
            self._queue.length -= 1
            _refuse(pipeline, error, done)
        else:
            self._queue.length -= 1
            pipeline.remember(signature, shape)
            self.replay(pipeline, inputs, options, done)
        pipeline.release()

    def _admit(self, pipeline: Pipeline) -> None:
        limit, length = self._settings.max_queue, self._queue.length
        if length >= limit:
            raise Failure(Code.Overloaded, f"{limit} replays are queued already", limit=limit)
        if pipeline.references > (share := max(1, limit // _ISOLATED_SHARE)):
            why = "the pipeline is isolated" if pipeline.isolated else "the queue is nearly full"
            detail = f"{why}, and {share} or more of the pipeline's replays are queued already"
            raise Failure(Code.Overloaded, detail, limit=share if pipeline.isolated else limit)

    async def _take_turn(self, replay: Replay) -> None:
        """The backlog waits here, so a read, a delete or a newer generation can get in between."""
        pipeline = replay.pipeline
        async with pipeline.turn:
            try:
                if replay.is_abandoned(self._settings):
                    replay.drop()
                else:
                    await (pipeline.sessions.replay(replay) if pipeline.sessions else replay.run())
            except Elsewhere as elsewhere:
                replay.end(elsewhere)
            except Exception as error:
                replay.end(as_failure(error))

    # Pipelines

    async def submit(
        self, document: dict[str, Any], *, name: str | None = None, replace: bool = False
    ) -> tuple[Pipeline, bool]:
        """Also says whether the name is new."""
        return await shielded(self._registry.submit(document, name, replace))

    async def pipeline(self, name: str) -> Pipeline:
        return self.loaded.get(name) or await self._registry.get(name)

    async def delete(self, name: str) -> None:
        await shielded(self._registry.delete(name))

    async def describe(self, name: str) -> dict[str, Any]:
        """It need not compile, and for a loaded pipeline needs no database."""
        if pipeline := self.loaded.get(name):
            dims = pipeline.program.dims
            return self._describe(StoredPipeline(name, pipeline.digest, pipeline.document, dims))
        return self._describe(await self._registry.stored(name))

    async def list(
        self, limit: int, cursor: str | None
    ) -> tuple[builtins.list[dict[str, Any]], str | None]:
        page, following = await self._store.page(limit, cursor)
        return [self._describe(stored) for stored in page], following

    def _describe(self, stored: StoredPipeline) -> dict[str, Any]:
        pipeline = self.loaded.get(stored.name)
        stats = pipeline.stats if pipeline else Stats()
        counters = {name: value for name, value in vars(stats).items() if name != "latency"}
        isolated = bool(pipeline and pipeline.isolated)
        return {**stored._asdict(), "isolated": isolated, "stats": counters}

    async def graph(self, pipeline: Pipeline, given: Values) -> dict[str, Any]:
        """With no values, the graph that was captured last."""
        values = pipeline.program.placeholders(given or pipeline.last or {})
        shape = await pipeline.shape_for(values)
        holders = (d for d in pipeline.devices if d.main.cache and shape in d.main.cache.pools)
        station = next(holders, pipeline.devices[0]).main

        async def read_back() -> Any:
            with _using(pipeline):
                return await station.command(lambda cache: cache.warm(shape, values, describe=True))

        return dict(await shielded(read_back()))

    # State

    async def read_state(self, pipeline: Pipeline, session: str) -> tuple[Arrays, int]:
        return await shielded(_sessions(pipeline).read(pipeline, session))

    async def write_state(
        self, pipeline: Pipeline, session: str, arrays: Arrays | None, if_version: int | None = None
    ) -> int:
        """None resets it. Returns the new version."""
        return await shielded(_sessions(pipeline).write(pipeline, session, arrays, if_version))

    # Devices

    def devices(self) -> builtins.list[dict[str, Any]]:
        return [device.describe() for device in self._devices]

    @property
    def pinned(self) -> int:
        """Bytes of host memory in staging and state."""
        return self._host.used

    def inject(self, stage: str, status: int, times: int) -> None:
        self._host.arena.inject(stage, status, times)

    def clear_faults(self) -> None:
        for stage in STAGES:
            self.inject(stage, 0, 0)


@contextmanager
def _using(pipeline: Pipeline) -> Iterator[None]:
    pipeline.references += 1
    try:
        yield
    finally:
        pipeline.release()


def _sessions(pipeline: Pipeline) -> Sessions:
    if not pipeline.sessions:
        hint = 'Only a pipeline with a "state" section has any.'
        raise Failure(Code.NotFound, f"pipeline '{pipeline.name}' has no state", hint=hint)
    return pipeline.sessions


def _refuse(pipeline: Pipeline, error: Exception, done: Done) -> None:
    failure = as_failure(error)
    pipeline.blame(failure)
    done(failure)
