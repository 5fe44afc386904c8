"""All that a server holds apart from HTTP, opened and closed in the right order."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from app.engine.core import Engine
from app.engine.pipeline import Pipeline
from app.settings import Settings
from app.store.blobs import Blobs
from app.store.core import Store
from app.store.database import file_errors
from app.store.failure_log import FailureLog
from app.wire.pipeline_file import PipelineFile
from gpu.errors import Failure

_CHUNK = 4 << 20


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
        pipeline, _ = await self.engine.submit(file.document, name=name, replace=True)
        return pipeline


@asynccontextmanager
async def open_service(settings: Settings) -> AsyncIterator[Service]:
    async with AsyncExitStack() as resources:
        store = await Store.open(settings)
        resources.push_async_callback(store.close)
        failures = FailureLog(store, settings)
        resources.push_async_callback(failures.close)
        blobs = Blobs(store, settings)
        engine = Engine(settings, store, blobs)
        await engine.start()
        resources.push_async_callback(engine.stop)
        yield Service(settings, store, failures, blobs, engine)


async def _chunks_of(path: Path) -> AsyncIterator[bytes]:
    with file_errors(f"read {path}"), path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK):
            yield chunk
