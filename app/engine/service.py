"""All that a server holds apart from HTTP, opened and closed in the right order."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from app.engine.core import Engine
from app.engine.pipeline import Pipeline
from app.engine.registry import choose_name
from app.settings import Settings
from app.store.blobs import Blobs
from app.store.core import Change, Store
from app.store.database import file_errors
from app.store.failure_log import FailureLog
from app.wire.files import load_pipeline
from app.wire.pipeline_file import PipelineFile
from gpu.errors import Code, Failure
from gpu.pipeline.document import digest_of
from gpu.pipeline.schema import PIPELINE_NAME

_CHUNK = 4 << 20
_log = logging.getLogger("graphreel")


@dataclass(frozen=True)
class Service:
    settings: Settings
    store: Store
    failures: FailureLog
    blobs: Blobs
    engine: Engine

    async def load(self, file: PipelineFile, name: str | None = None) -> Pipeline:
        """Stores a file's blobs, then creates or replaces its pipeline."""
        for digest, path in file.blobs.items():
            try:
                await self.blobs.stat(digest)
            except Failure:
                await self.blobs.put(_chunks_of(path))
        change = Change(replace=True, from_file=True)
        pipeline, _ = await self.engine.registry.submit(file.document, name, change)
        return pipeline

    async def load_at_start(self, path: Path) -> None:
        """Serves a file of `--load`, unless it is unchanged and a PUT has replaced it since."""
        file, registry = load_pipeline(path), self.engine.registry
        named_by_file = "name" not in file.document and re.fullmatch(PIPELINE_NAME, path.stem)
        try:
            digest = digest_of(file.document)
            name = choose_name(file.document, path.stem if named_by_file else None, digest)
            unchanged = await self.store.file_digest(name) == digest
            if unchanged and (await registry.stored(name)).digest != digest:
                _log.warning("%s has not changed, so '%s' stays as it was last PUT.", path, name)
            else:
                await self.load(file, name)
        except Failure as failure:
            failure.detail = f"{path}: {failure.detail}"
            if failure.code is not Code.Conflict:
                raise
            # It would drop state. Only a server that runs can be told to reset that.
            failure.hint = "The stored document is served. PUT the file with ?reset_state=true."
            self.failures.record(failure)


@asynccontextmanager
async def open_service(settings: Settings) -> AsyncIterator[Service]:
    async with AsyncExitStack() as resources:
        store = await Store.open(settings)
        resources.push_async_callback(store.close)
        failures = FailureLog(store, settings)
        resources.push_async_callback(failures.close)
        blobs = Blobs(store, settings)
        engine = await resources.enter_async_context(Engine.open(settings, store, blobs, failures))
        yield Service(settings, store, failures, blobs, engine)


async def _chunks_of(path: Path) -> AsyncIterator[bytes]:
    with file_errors(f"read {path}"), path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK):
            yield chunk
