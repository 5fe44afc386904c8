"""The device's own threads. They last until the process ends."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable


def start_thread(name: str, function: Callable[..., object], *args: object) -> None:
    """Raises `OSError`, as for anything else that the system refuses."""
    try:
        threading.Thread(target=function, args=args, name=f"software-{name}", daemon=True).start()
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, str(error)) from error
