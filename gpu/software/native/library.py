"""Compiles the native routines, a group at a time, when a module first needs them."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

from gpu.software import jit
from gpu.software.native import barriers, checker, cooperative, copies, races, scheduler, warps
from gpu.software.native.translate import translate

_PACKAGE = Path(__file__).parent.parent
_GROUPS: tuple[tuple[Callable[..., int | None], ...], ...] = (
    (scheduler.run_blocks,),
    (
        barriers.sync_threads,
        barriers.barrier,
        warps.meet,
        warps.meet_to_shuffle,
        warps.shuffle,
        warps.do_nothing,
    ),
    (warps.converge, warps.count_in, warps.ballot, warps.match, warps.reduce),
    (warps.publish, warps.multiply),
    (checker.inspect, checker.order_block, races.watch),
    (cooperative.run_together,),
    (copies.start_copy, copies.await_copies),
)
_GROUP_OF = {function.__name__: index for index, group in enumerate(_GROUPS) for function in group}


@functools.cache
def source_digest() -> str:
    """Changes whenever the code that this package would generate could."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _library(index: int) -> jit.Library:
    """These are the same for every user of the installation, so they are kept with its bytecode."""
    key = f"{source_digest()} {index}"
    image = jit.cached(
        _PACKAGE / "__pycache__", key, lambda: jit.compile_ir(translate(_GROUPS[index]))
    )
    return jit.Library(image)


def routine(name: str) -> int:
    return _library(_GROUP_OF[name]).address(name)
