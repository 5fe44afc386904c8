"""Limits on the process that compiles. `#include` can open any file and quote it in the log."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

import landlock

_NICENESS = 5
_CREATE_RULESET, _ASK_VERSION = 444, 1


def landlock_available() -> bool:
    # The library's own test fails on a kernel release such as 6.1.85+, as it words its error.
    version: int = ctypes.CDLL(None).syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    return version > 0


def yield_processor() -> None:
    """Lets replays go first, without starving a compile on a busy machine."""
    os.nice(_NICENESS)
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Where the kernel groups processes by session, only the group's niceness counts.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def confine(readable: Path, *, seconds: float, memory: int) -> None:
    """From here on this process can open only files under `readable`, and has a short life."""
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling != resource.RLIM_INFINITY:
        memory = min(memory, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    if landlock_available():
        ctypes.set_errno(0)  # The library takes any errno for a failure, however old.
        rules = landlock.Ruleset()
        rules.allow(readable, rules=landlock.FSAccess.READ_FILE | landlock.FSAccess.READ_DIR)
        rules.apply()
