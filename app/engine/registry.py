"""Which generation each name means: submits, replaces, deletes, and loading from the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from copy import copy
from typing import Any
from weakref import WeakValueDictionary

from app.engine.builder import Builder
from app.engine.pipeline import Pipeline
from app.engine.sessions import Sessions
from app.scheduler.core import Scheduler
from app.scheduler.tasks import shielded, spawn
from app.settings import Settings
from app.store.core import Store, StoredPipeline
from app.store.ownership import Ownership
from gpu.errors import Code, Failure
from gpu.pipeline.document import check_name, digest_of
from gpu.pipeline.problems import Problems

_MAX_SUBMITS = 64


class Registry:
    """A submit or a delete goes to its end even if its caller is cancelled."""

    def __init__(
        self, settings: Settings, store: Store, builder: Builder, scheduler: Scheduler
    ) -> None:
        self.loaded: dict[str, Pipeline] = {}
        self._store = store
        self._builder = builder
        self._scheduler = scheduler
        self._ownership = Ownership(store, settings)
        self._sessions: dict[str, Sessions] = {}
        self._loading: dict[str, asyncio.Task[Failure | None]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._submits = 0
        store.watch(self._changed_elsewhere)

    async def close(self) -> None:
        """Saves every session, and raises `Io` if one could not be."""
        saves = [sessions.save() for sessions in self._sessions.values()]
        outcomes = await asyncio.gather(*saves, return_exceptions=True)
        await self._ownership.close()
        for error in filter(None, outcomes):
            raise error

    # Finding

    async def stored(self, name: str) -> StoredPipeline:
        """A pipeline's document. It need not compile, and a loaded one needs no database."""
        if pipeline := self.loaded.get(name):
            return pipeline.stored
        if (stored := await self._store.get(name)) is None:
            raise _not_found(name)
        return stored

    async def get(self, name: str) -> Pipeline:
        """The current generation. Requests that arrive together share one load, and its failure.

        Use it before the next `await`, or as one of its `users`: a replace may free it.
        """
        while name not in self.loaded:
            if name not in self._loading:
                self._loading[name] = spawn(self._load(name))
            if failure := await asyncio.shield(self._loading[name]):
                raise copy(failure)
        return self.loaded[name]

    async def _load(self, name: str) -> Failure | None:
        try:
            async with self._lock(name):
                if name not in self.loaded:
                    stored = await self.stored(name)
                    self._install(await self._builder.build(name, stored.digest, stored.document))
        except Failure as failure:
            return failure
        finally:
            del self._loading[name]
        return None

    def sessions(self, pipeline: Pipeline) -> Sessions:
        if not pipeline.program.state:
            hint = 'Only a pipeline with a "state" section has any.'
            raise Failure(Code.NotFound, f"pipeline '{pipeline.name}' has no state", hint=hint)
        if (sessions := self._sessions.get(pipeline.name)) is None:
            raise _not_found(pipeline.name)
        return sessions

    # Changing

    async def submit(
        self, document: dict[str, Any], *, name: str | None = None, replace: bool = False
    ) -> tuple[Pipeline, bool]:
        """Builds, warms, stores and serves a document. Returns it, and whether its name is new."""
        return await shielded(self._submit(document, name, replace))

    async def _submit(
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
        write = self._store.replace if replace else self._store.create
        if (old := self.loaded.get(name)) and old.stored.digest == digest:
            return old, await write(old.stored, old.program.blobs)
        pipeline = await self._builder.build(name, digest, document)
        try:
            await self._builder.warm(pipeline)
            created = await write(pipeline.stored, pipeline.program.blobs)
        except BaseException:
            await pipeline.retire()
            raise
        old = self.loaded.get(name)
        self._install(pipeline)
        await self._retire(old)
        return pipeline, created

    async def delete(self, name: str) -> None:
        await shielded(self._delete(name))

    async def _delete(self, name: str) -> None:
        async with self._lock(name):
            sessions = self._sessions.get(name)
            async with sessions.turn if sessions else nullcontext():
                if not await self._store.delete(name):
                    raise _not_found(name)
                if sessions:
                    self._sessions.pop(name).discard()
            await self._retire(self.loaded.pop(name, None))

    def _changed_elsewhere(self, name: str, deleted: bool) -> None:
        async def catch_up() -> None:
            # Under the lock, since a load that is under way may have read the old document.
            async with self._lock(name):
                await self._retire(self.loaded.pop(name, None))
                if deleted and (sessions := self._sessions.pop(name, None)):
                    async with sessions.turn:
                        sessions.discard()

        spawn(self._retire(self.loaded.pop(name, None)))
        spawn(catch_up())

    def _install(self, pipeline: Pipeline) -> None:
        name = pipeline.name
        self.loaded[name] = pipeline
        if sessions := self._sessions.get(name):
            spawn(sessions.adopt(pipeline))
        elif pipeline.program.state:
            self._sessions[name] = Sessions(name, self._ownership, self._scheduler)

    async def _retire(self, pipeline: Pipeline | None) -> None:
        if pipeline:
            if pipeline.users and (sessions := self._sessions.get(pipeline.name)):
                spawn(sessions.release(pipeline))
            await pipeline.retire()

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
