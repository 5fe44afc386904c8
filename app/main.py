"""`graphreel serve`: start up, listen, and drain on SIGTERM or Ctrl-C."""

from __future__ import annotations

import asyncio
import gc
import logging
import re
import resource
import signal
import socket
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import uvloop

from app.api.access import Access
from app.api.api import create_app
from app.api.banner import banner
from app.api.forward import Forwarder
from app.api.json_process import JsonProcess
from app.api.router import Router
from app.engine.pipeline import Pipeline
from app.engine.service import Service, open_service
from app.fastpath import heap
from app.fastpath.listener import Listener, bind
from app.settings import Settings
from app.wire.files import load_pipeline, pipeline_files
from gpu.errors import Failure
from gpu.pipeline.schema import PIPELINE_NAME
from gpu.process.pauses import shorten_pauses


def serve(settings: Settings) -> None:
    """Returns after a drain. Raises Failure if the server cannot start, or cannot save state."""
    access = Access(settings)
    logging.basicConfig(format="%(message)s")
    _tune_process()
    with bind(settings.host, settings.port) as bound:
        settings.port = bound.getsockname()[1]
        uvloop.run(_serve(settings, access, bound))


async def _serve(settings: Settings, access: Access, bound: socket.socket) -> None:
    stop, hurry = asyncio.Event(), asyncio.Event()

    def on_signal(number: int) -> None:
        """A second Ctrl-C cuts the drain short."""
        (hurry if stop.is_set() and number == signal.SIGINT else stop).set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)

    async with AsyncExitStack() as resources:
        service = await resources.enter_async_context(open_service(settings))
        forwarder, helper = Forwarder(settings), JsonProcess()
        resources.push_async_callback(forwarder.close)
        resources.callback(helper.close)
        loaded = [await _load(service, path) for path in pipeline_files(settings.load)]

        app = create_app(service, helper, forwarder, stop, needs_token=access.needs_token)
        router = Router(service, app, access, helper, forwarder)
        listener = Listener(settings, service.failures, router.route)
        gc.freeze()  # What start-up made lives for good, and would lengthen every full collection.
        await listener.listen(bound)
        print(banner(settings, service.engine.notice, loaded, access.needs_token), flush=True)

        await stop.wait()
        service.failures.end_streams()
        await listener.drain(hurry)


async def _load(service: Service, path: Path) -> Pipeline:
    file = load_pipeline(path)
    named_by_file = "name" not in file.document and re.fullmatch(PIPELINE_NAME, path.stem)
    try:
        return await service.load(file, path.stem if named_by_file else None)
    except Failure as failure:
        failure.detail = f"{path}: {failure.detail}"
        raise


def _tune_process() -> None:
    heap.keep_large_blocks()
    shorten_pauses()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
