"""The service as an ASGI application, and `graphreel serve`, which runs it on uvicorn."""

from __future__ import annotations

import asyncio
import logging
import resource
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import cache, partial
from types import FrameType

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from app import VERSION
from app.api.access import Access
from app.api.context import Context
from app.api.gate import Gate
from app.api.middleware import GateMiddleware
from app.api.openapi import describe
from app.api.routes.table import add_routes
from app.fastpath import heap
from app.fastpath.server import Server
from app.settings import Settings
from app.wire.files import pipeline_files
from gpu.process.pauses import shorten_pauses


def create_app(settings: Settings | None = None) -> FastAPI:
    """The whole service, with settings from the GRAPHREEL_* variables unless some are given.

    Raises Failure if they would leave it open to strangers.
    """
    chosen = settings or Settings()
    access = Access(chosen)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        async with Context.open(chosen) as context:
            with _on_exit_signal(context.drain):
                for path in pipeline_files(chosen.load):
                    await context.service.load_at_start(path)
                app.state.gate = Gate(access, context)
                try:
                    yield
                finally:
                    app.state.gate = None

    app = FastAPIOffline(
        title="graphreel",
        version=VERSION,
        summary="Pipelines of CUDA kernels over HTTP, one graph launch a request.",
        lifespan=lifespan,
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.gate = None
    app.add_middleware(GateMiddleware)
    add_routes(app)
    app.openapi = cache(lambda: describe(app, access.needs_token, chosen.allow_faults))  # type: ignore[method-assign]
    return app


def serve(settings: Settings) -> None:
    """Serves until a drain has ended. Raises Failure if it cannot start, or cannot save state."""
    logging.basicConfig(format="%(message)s")
    heap.keep_large_blocks()
    shorten_pauses()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    Server(create_app(settings), settings).run_until_drained()


@contextmanager
def _on_exit_signal(callback: Callable[[], None]) -> Iterator[None]:
    """ASGI tells of a shutdown only after the last reply, so listen to the server's signals."""
    loop = asyncio.get_running_loop()

    def handle(servers: Callable[..., object], number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(callback)
        servers(number, frame)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if callable(servers := signal.getsignal(number)):
                    signal.signal(number, partial(handle, servers))
                    restore.callback(signal.signal, number, servers)
        yield
