"""Which generation each name means: submits, replaces, deletes, and loading from the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from copy import copy
from typing import Any
from weakref import WeakValueDictionary

from app.engine.builder import Builder
from app.engine.pipeline import Pipeline
from app.engine.sessions import Sessions
from app.scheduler.core import Scheduler
from app.scheduler.tasks import shielded, spawn
from app.settings import Settings
from app.store.core import Change, Store, StoredPipeline, check_precondition
from app.store.ownership import Ownership
from app.store.state_schema import relabelling
from gpu.errors import Code, Failure
from gpu.pipeline.document import check_name, digest_of
from gpu.pipeline.problems import Problems

_MAX_SUBMITS = 64
_CREATE = Change()


class Registry:
    """A submit or a delete goes to its end even if its caller is cancelled."""

    def __init__(
        self, settings: Settings, store: Store, builder: Builder, scheduler: Scheduler
    ) -> None:
        self.loaded: dict[str, Pipeline] = {}
        self._settings = settings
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
        if not pipeline.state:
            hint = 'Only a pipeline with a "state" section has any.'
            raise Failure(Code.NotFound, f"pipeline '{pipeline.name}' has no state", hint=hint)
        if (sessions := self._sessions.get(pipeline.name)) is None:
            raise _not_found(pipeline.name)
        return sessions

    # Changing

    async def submit(
        self, document: dict[str, Any], name: str | None = None, change: Change = _CREATE
    ) -> tuple[Pipeline, bool]:
        """Builds, warms, stores and serves a document. Returns it, and whether its name is new."""
        return await shielded(self._submit(document, name, change))

    async def _submit(
        self, document: dict[str, Any], name: str | None, change: Change
    ) -> tuple[Pipeline, bool]:
        async with self._admitted():
            digest = await asyncio.to_thread(digest_of, document)
            name = choose_name(document, name, digest)
            try:
                if change.if_match is not None:  # The store checks too, but after the build.
                    current = await self._store.versions(name)
                    check_precondition(
                        name, current[0].digest if current else None, change.if_match
                    )
                if change.replace and await self._store.has_old_sessions(name):
                    old = await self.get(name)
                    labels = relabelling(old.stored.document, old.program.state)
                    change = change._replace(relabelling=labels)
                async with self._lock(name):
                    return await self._publish(name, digest, {"name": name, **document}, change)
            except Failure as failure:
                failure.pipeline = failure.pipeline or name
                failure.digest = failure.digest or digest
                raise

    async def _publish(
        self, name: str, digest: str, document: dict[str, Any], change: Change
    ) -> tuple[Pipeline, bool]:
        old = self.loaded.get(name)
        kept = old if old and old.stored.digest == digest and not change.reset_state else None
        pipeline = kept or await self._builder.build(name, digest, document)
        try:
            if state := pipeline.state:
                change = change._replace(schema=state.schema)
                if state.checkpoint and not kept:
                    self._store.state_files.check_room(state.layout.size)
            if not kept:
                await self._builder.warm(pipeline)
            created = await self._store.put(pipeline.stored, pipeline.program.blobs, change)
        except BaseException:
            if not kept:
                await pipeline.retire()
            raise
        if change.reset_state:
            reset = Failure(Code.Conflict, "a replace reset the state while the request waited")
            self._discard_sessions(name, reset)
        if not kept:
            old = self.loaded.get(name)
            self._install(pipeline)
            await _retire(old)
        return pipeline, created

    async def delete(self, name: str, if_match: Collection[str] | None = None) -> None:
        await shielded(self._delete(name, if_match))

    async def _delete(self, name: str, if_match: Collection[str] | None) -> None:
        async with self._lock(name):
            if not await self._store.delete(name, if_match):
                raise _not_found(name)
            self._discard_sessions(name, _not_found(name))
            await _retire(self.loaded.pop(name, None))

    @asynccontextmanager
    async def version(self, name: str, digest: str) -> AsyncIterator[Pipeline]:
        """The current generation if it has that digest, and else an earlier one, built anew."""
        if (current := self.loaded.get(name)) and current.stored.digest == digest:
            yield current
            return
        async with self.rebuilt(await self.stored_version(name, digest)) as pipeline:
            yield pipeline

    @asynccontextmanager
    async def rebuilt(
        self, stored: StoredPipeline, shown: frozenset[str] = frozenset()
    ) -> AsyncIterator[Pipeline]:
        """A build that is not served. It lasts until its last user has gone."""
        async with self._admitted():
            pipeline = await self._builder.build(stored.name, stored.digest, stored.document, shown)
        try:
            yield pipeline
        finally:
            await pipeline.retire()

    async def stored_version(self, name: str, digest: str) -> StoredPipeline:
        if (stored := await self._store.version(name, digest)) is None:
            await self.stored(name)
            detail = f"pipeline '{name}' has no version {digest[:80]}"
            raise Failure(
                Code.NotFound, detail, hint=f"GET /v1/pipelines/{name}/versions lists them."
            )
        return stored

    def _changed_elsewhere(self, name: str, deleted: bool) -> None:
        async def catch_up() -> None:
            # Under the lock, since a load that is under way may have read the old document.
            async with self._lock(name):
                await _retire(self.loaded.pop(name, None))

        if deleted:
            detail = "another replica deleted or reset the state while the request waited"
            self._discard_sessions(name, Failure(Code.Conflict, detail))
        spawn(_retire(self.loaded.pop(name, None)))
        spawn(catch_up())

    def _install(self, pipeline: Pipeline) -> None:
        name = pipeline.name
        self.loaded[name] = pipeline
        if pipeline.state and name not in self._sessions:
            files = self._store.state_files
            self._sessions[name] = Sessions(
                name, self._settings, self._ownership, self._scheduler, files
            )
        if sessions := self._sessions.get(name):
            sessions.newest = pipeline.handle

    def _discard_sessions(self, name: str, reason: Failure) -> None:
        self._ownership.doubt(name)
        if sessions := self._sessions.pop(name, None):
            sessions.discard(reason)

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


async def _retire(pipeline: Pipeline | None) -> None:
    if pipeline:
        await pipeline.retire()


def choose_name(document: dict[str, Any], in_path: str | None, digest: str) -> str:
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
