"""Which generation each name means: submits, replaces, deletes, and loading from the store."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from copy import copy
from typing import Any
from weakref import WeakValueDictionary

from app.engine.pipeline import Pipeline, Queue
from app.engine.sessions import Sessions
from app.scheduler.device import Device
from app.scheduler.host_memory import HostMemory
from app.scheduler.tasks import spawn
from app.settings import Settings
from app.store.blobs import Blobs
from app.store.core import Store, StoredPipeline
from app.store.ownership import Ownership
from gpu.build import build
from gpu.compiler.service import Compiler
from gpu.devices import find_device
from gpu.errors import Code, Failure
from gpu.pipeline.document import check_name, digest_of
from gpu.pipeline.plan import Values
from gpu.pipeline.problems import Problems
from gpu.pipeline.program import Program

_BUILDERS = 4
_MAX_SUBMITS = 64


class Registry:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        blobs: Blobs,
        compiler: Compiler,
        host: HostMemory,
        devices: Sequence[Device],
    ) -> None:
        self.loaded: dict[str, Pipeline] = {}
        self.queue = Queue()
        self._settings = settings
        self._store = store
        self._blobs = blobs
        self._compiler = compiler
        self._host = host
        self._devices = devices
        self._ownership = Ownership(store, settings)
        self._sessions: dict[str, Sessions] = {}
        self._loading: dict[str, asyncio.Task[Pipeline | Failure]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._builders = ThreadPoolExecutor(_BUILDERS, "build")
        self._submits = 0
        store.watch(self._changed_elsewhere)

    async def close(self) -> None:
        """Raises `Io` if some state could not be saved."""
        self._builders.shutdown(wait=False, cancel_futures=True)
        saves = [sessions.save() for sessions in self._sessions.values()]
        outcomes = await asyncio.gather(*saves, return_exceptions=True)
        await self._ownership.close()
        for error in filter(None, outcomes):
            raise error

    async def stored(self, name: str) -> StoredPipeline:
        if (stored := await self._store.get(name)) is None:
            raise _not_found(name)
        return stored

    async def get(self, name: str) -> Pipeline:
        """Requests that arrive together share one load, and its failure."""
        if name not in self._loading:
            self._loading[name] = spawn(self._load(name))
        outcome = await asyncio.shield(self._loading[name])
        if isinstance(outcome, Failure):
            raise copy(outcome)
        return outcome

    async def _load(self, name: str) -> Pipeline | Failure:
        try:
            async with self._lock(name):
                if name not in self.loaded:
                    stored = await self.stored(name)
                    self._install(await self._build(name, stored.digest, stored.document))
                return self.loaded[name]
        except Failure as failure:
            return failure
        finally:
            del self._loading[name]

    def _install(self, pipeline: Pipeline) -> None:
        name = pipeline.name
        self.loaded[name] = pipeline
        if sessions := self._sessions.get(name):
            spawn(sessions.adopt(pipeline))
        if pipeline.program.state:
            pipeline.sessions = sessions or Sessions(name, self._ownership, self._host)
            self._sessions[name] = pipeline.sessions

    async def submit(
        self, document: dict[str, Any], name: str | None, replace: bool
    ) -> tuple[Pipeline, bool]:
        async with self._admitted():
            digest = await asyncio.to_thread(digest_of, document)
            name = _choose_name(document, name, digest)
            document = {"name": name, **document}
            try:
                async with self._lock(name):
                    return await self._publish(name, digest, document, replace)
            except Failure as failure:
                failure.pipeline = failure.pipeline or name
                raise

    async def _publish(
        self, name: str, digest: str, document: dict[str, Any], replace: bool
    ) -> tuple[Pipeline, bool]:
        old = self.loaded.get(name)
        unchanged = old if old and old.digest == digest else None
        pipeline = unchanged or await self._build(name, digest, document)
        try:
            if not unchanged:
                await self._warm(pipeline)
            stored = StoredPipeline(name, digest, document, pipeline.program.dims)
            write = self._store.replace if replace else self._store.create
            created = await write(stored, pipeline.program.blobs)
        except BaseException:
            if not unchanged:
                await _retire(pipeline)
            raise
        if not unchanged:
            old = self.loaded.get(name)
            self._install(pipeline)
            await _retire(old)
        return pipeline, created

    async def delete(self, name: str) -> None:
        async with self._lock(name):
            sessions = self._sessions.get(name)
            async with sessions.turn if sessions else nullcontext():
                if not await self._store.delete(name):
                    raise _not_found(name)
                if sessions:
                    self._sessions.pop(name).discard()
            await _retire(self.loaded.pop(name, None))

    def _changed_elsewhere(self, name: str, deleted: bool) -> None:
        async def catch_up() -> None:
            # Under the lock, since a load that is under way may have read the old document.
            async with self._lock(name):
                await _retire(self.loaded.pop(name, None))
                if deleted and (sessions := self._sessions.pop(name, None)):
                    async with sessions.turn:
                        sessions.discard()

        spawn(_retire(self.loaded.pop(name, None)))
        spawn(catch_up())

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    @asynccontextmanager
    async def _admitted(self) -> AsyncIterator[None]:
        if self._submits >= _MAX_SUBMITS:
            detail = f"{_MAX_SUBMITS} pipelines are being submitted already"
            raise Failure(Code.Overloaded, detail, limit=_MAX_SUBMITS)
        self._submits += 1
        try:
            yield
        finally:
            self._submits -= 1

    async def _build(self, name: str, digest: str, document: dict[str, Any]) -> Pipeline:
        devices = tuple(self._devices)
        if isinstance(spec := document.get("device"), str | int):
            positions = find_device(str(spec), [device.info for device in devices])
            devices = tuple(devices[at] for at in positions)

        def compile_for_each_architecture() -> tuple[Program, dict[int, bytes]]:
            programs = {
                arch: build(
                    document,
                    compile=self._compiler.compile,
                    device=info,
                    blob_path=self._blobs.path,
                    max_nodes=self._settings.max_nodes,
                    max_depth=self._settings.max_depth,
                )
                for arch, info in {device.info.arch: device.info for device in devices}.items()
            }
            pickled = {arch: pickle.dumps(program) for arch, program in programs.items()}
            return programs[devices[0].info.arch], pickled

        loop = asyncio.get_running_loop()
        program, pickled = await loop.run_in_executor(self._builders, compile_for_each_architecture)
        devices = tuple(sorted(devices, key=_roomiest_first))
        if program.state:
            devices = devices[:1]
        return Pipeline(name, digest, document, program, pickled, devices, self.queue)

    async def _warm(self, pipeline: Pipeline) -> None:
        """On the first device that has room. The others capture when they are first needed."""
        *first, last = pipeline.devices
        for device in first:
            try:
                return await _warm_on(device, pipeline)
            except Failure as failure:
                if failure.code is not Code.OutOfMemory:
                    raise
                await device.forget(pipeline)
        return await _warm_on(last, pipeline)


async def _warm_on(device: Device, pipeline: Pipeline) -> None:
    program = pipeline.program

    async def capture(given: Values) -> None:
        values = program.placeholders(given)
        shape = await pipeline.shape_for(values)
        await device.main.command(lambda cache: cache.warm(shape, values))

    await device.main.command(lambda cache: cache.load(pipeline))
    for entry in program.warm:
        await capture(entry)
    if not (program.warm or program.dims):
        try:
            await capture({})
        except Failure as failure:
            # Only a request can tell whether scalars that have no default will fit.
            guessed = any(program.inputs[name].default is None for name in program.scalars)
            if not (guessed and failure.code is Code.InvalidParameter):
                raise


async def _retire(pipeline: Pipeline | None) -> None:
    """Frees it now if nothing is using it, and else once its last request has ended."""
    if pipeline is None:
        return
    pipeline.release()
    pipeline.on_unused = lambda unused: spawn(_free(unused))
    if not pipeline.references:
        await _free(pipeline)
    elif pipeline.sessions:
        spawn(pipeline.sessions.release(pipeline))


async def _free(pipeline: Pipeline) -> None:
    pipeline.forget_shapes()
    await asyncio.gather(*(device.forget(pipeline) for device in pipeline.devices))


def _roomiest_first(device: Device) -> int:
    cache = device.main.cache
    return cache.link.memory_used - cache.link.memory_limit if cache else 0


def _choose_name(document: dict[str, Any], in_path: str | None, digest: str) -> str:
    made_up = f"p-{digest.removeprefix('sha256:')[:12]}"
    name = document.get("name", made_up if in_path is None else in_path)
    check_name(name)
    if in_path not in (None, name):
        problems = Problems()
        problems.add("/name", "differs from the name in the path")
        problems.raise_if_any()
    return str(name)


def _not_found(name: str) -> Failure:
    hint = "GET /v1/pipelines lists those that exist."
    return Failure(Code.NotFound, f"there is no pipeline '{name[:200]}'", hint=hint)
