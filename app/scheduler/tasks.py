"""Work that goes on whether or not anyone still waits for it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_tasks: set[asyncio.Task[Any]] = set()  # The loop itself holds tasks only weakly.


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def shielded(work: Coroutine[Any, Any, T]) -> T:
    """Finishes `work` even if the caller is cancelled, as when its client hangs up."""
    return await asyncio.shield(spawn(work))
