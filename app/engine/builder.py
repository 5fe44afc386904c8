"""From a document to a pipeline whose first graphs are captured."""

from __future__ import annotations

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from app.engine.pipeline import Pipeline
from app.scheduler.core import Scheduler
from app.scheduler.jobs import CHECKER, GraphVariant, ProgramSpec, target_of
from app.settings import Settings
from app.store.blobs import Blobs
from app.store.core import StoredPipeline
from gpu.build import build
from gpu.compiler.service import Compiler
from gpu.devices import find_device
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Values
from gpu.pipeline.program import Program
from gpu.runtime.state_slot import StateLayout

_THREADS = 4


class Builder:
    def __init__(self, settings: Settings, blobs: Blobs, scheduler: Scheduler) -> None:
        self._settings = settings
        self._blobs = blobs
        self._scheduler = scheduler
        self._threads = ThreadPoolExecutor(_THREADS, "build")
        self._compiler = Compiler(
            settings.cache_dir.absolute(),
            timeout=settings.compile_timeout,
            memory=int(settings.compile_memory),
            cache_limit=int(settings.cache_limit),
        )
        self._compiler.start()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._compiler.close()

    async def build(
        self, name: str, digest: str, document: dict[str, Any], shown: frozenset[str] = frozenset()
    ) -> Pipeline:
        """Compiles a document for its devices. The caller must retire what it gets.

        The temporaries in `shown` become buffers, which an eager replay can return.
        """
        scheduler, devices = self._scheduler, self._scheduler.devices
        positions = list(range(len(devices)))
        if isinstance(wanted := document.get("device"), str | int):
            positions = find_device(str(wanted), devices)
        kinds = {target_of(devices[at]): devices[at] for at in positions}
        built = {
            target: await self._compile(document, info, shown) for target, info in kinds.items()
        }
        program = next(iter(built.values()))[0]
        positions.sort(key=lambda at: -scheduler.free_memory(at))
        state = StateLayout(program)
        spec = ProgramSpec(
            {target: pickled for target, (_, pickled) in built.items()},
            tuple(positions),
            program.scalars,
            program.scalar_format,
            loads_at_capture=program.multiplies,
            blobs=program.blobs,
            state_size=state.device_size if program.state else 0,
            slot_size=state.slot_size,
        )
        stored = StoredPipeline(name, digest, document, program.dims)
        return Pipeline(stored, program, spec, scheduler, shown)

    async def prepare_check(self, pipeline: Pipeline) -> None:
        """Sees that check mode has code for the software device, whatever the cards are."""
        if not self._scheduler.has_code(pipeline.handle, CHECKER):
            _, pickled = await self._compile(pipeline.stored.document, CHECKER, pipeline.shown)
            self._scheduler.add_code(pipeline.handle, CHECKER, pickled)

    async def _compile(
        self, document: dict[str, Any], device: DeviceInfo, shown: frozenset[str]
    ) -> tuple[Program, bytes]:
        def in_thread() -> tuple[Program, bytes]:
            program = build(
                document,
                compile=self._compiler.compile,
                read_model=self._compiler.read_model,
                device=device,
                blob_path=self._blobs.path,
                max_nodes=self._settings.max_nodes,
                max_depth=self._settings.max_depth,
                shown=shown,
            )
            return program, pickle.dumps(program)

        return await asyncio.wrap_future(self._threads.submit(in_thread))

    async def warm(self, pipeline: Pipeline) -> None:
        """Loads it on one device, with the graphs that are known to be needed."""
        program, scheduler = pipeline.program, self._scheduler

        async def graph_for(given: Values) -> tuple[GraphVariant, Values]:
            values = program.placeholders(given)
            return await pipeline.shapes.variant_for(values), values

        await scheduler.warm(pipeline.handle, [await graph_for(entry) for entry in program.warm])
        if not (program.warm or program.dims):
            try:
                await scheduler.warm(pipeline.handle, [await graph_for({})])
            except Failure as failure:
                # Only a request can tell whether scalars that have no default will fit.
                if not (program.guesses and failure.code is Code.InvalidParameter):
                    raise
