"""Rolling back without losing the reason."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from gpu.driver.interface import DriverError


@contextmanager
def transaction() -> Iterator[ExitStack]:
    """Collects undo steps. A failure runs them; success leaves them for the caller to keep.

    The first failure is the one raised, never one from cleaning up.
    """
    undo = ExitStack()
    try:
        yield undo
    except BaseException:
        with suppress(DriverError):
            undo.close()
        raise
