"""The server's engine inside a command's own process, with a store that is thrown away."""

from __future__ import annotations

import signal
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from app.cli.flags import add_flags, settings_from
from app.engine.service import Service, open_service

_FLAGS = "device", "memory_limit", "replay_timeout", "compile_timeout", "cache_dir"
_SERVER_ONLY = dict.fromkeys(("database", "blob_dir", "token", "token_file"))


def add_engine_flags(parser: ArgumentParser) -> None:
    add_flags(parser, _FLAGS)


@asynccontextmanager
async def local_service(arguments: Namespace) -> AsyncIterator[Service]:
    """It shares nothing with a running server but the compile cache, whatever the variables say."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with TemporaryDirectory(prefix="graphreel-") as folder:
        settings = settings_from(arguments, data_dir=Path(folder), load=[], **_SERVER_ONLY)
        async with open_service(settings) as service:
            yield service
