"""What the commands tell the user, on standard error: standard output is for results."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)

_STYLES = {"error": "bold red", "warning": "bold yellow", "ok": "bold green"}
_SECONDS_UNANNOUNCED = 2


def say(label: str, message: str, place: str | None = None) -> None:
    """One line as a compiler writes it: `place: label: message`."""
    style = _STYLES.get(label, "bold cyan")
    console.print(
        Text.assemble((f"{place}: " if place else "", "bold"), (f"{label}: ", style), message)
    )


@contextmanager
def working(activity: str) -> Iterator[None]:
    """A spinner and a clock on a terminal. A log gets one line, and only if the work is long."""
    if console.is_terminal:
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as progress:
            progress.add_task(activity)
            yield
    else:
        timer = threading.Timer(_SECONDS_UNANNOUNCED, console.print, [f"{activity} ..."])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
