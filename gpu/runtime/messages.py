"""What a server and its worker say to each other.

A replay is one fixed record each way. All else is a pickled message on a second socket.
Host memory is named by its offset in the arena, which every process maps.
"""

from __future__ import annotations

import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpu.driver.interface import DeviceInfo
from gpu.errors import Failure
from gpu.pipeline.plan import Layout, Values

START = struct.Struct("<QQq?QQ")
"""The lane, the number of launches, then a `StateMove`."""
FINISHED = struct.Struct("<QQ")
"""The lane, and the nanoseconds that its replay took."""
LENGTH = struct.Struct("<Q")
"""Comes before each pickled message."""
LIFE = struct.Struct("<i")
"""On a lifeline: the pid, and later the exit code."""

NOWHERE = -1


class StateMove(NamedTuple):
    """What a replay does with its session's state.

    A stamp names one value of one session's state and is never used again, so a buffer that
    holds the right stamp needs no upload, and one that holds any other cannot be mistaken.
    """

    slot: int
    commit: bool
    """Whether to leave the changes in the slot. If not, the buffer has the only copy."""
    stamp: int
    next_stamp: int
    """0 if the replay's changes are to be forgotten."""


STATELESS = StateMove(NOWHERE, False, 0, 0)


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


# To the fork server


@dataclass(frozen=True)
class Discover:
    specs: tuple[str, ...]


@dataclass(frozen=True)
class WorkerSettings:
    device: DeviceInfo
    cache_dir: Path
    memory_limit: int | None
    allow_faults: bool
    shake: bool
    checking: bool


# Commands, which a worker starts in order. One that waits for a quiet device is answered later.


@dataclass(frozen=True)
class LoadProgram:
    program: int
    pickled: bytes


@dataclass(frozen=True)
class UnloadProgram:
    program: int


@dataclass(frozen=True)
class OpenLane:
    lane: int
    program: int
    values: Values
    layout: Layout
    staging: int
    eager: bool
    replaces: int | None
    """A lane to close first, whatever happens next. Its exec is reused if it fits."""
    state: int = 0
    """Which of the program's state buffers it runs on. One lives as long as it has a lane."""
    profile: bool = False
    """With `eager`: the lane times a graph instead, and never commits."""


@dataclass(frozen=True)
class CloseLane:
    lane: int


@dataclass(frozen=True)
class DescribeGraph:
    lane: int


@dataclass(frozen=True)
class SaveState:
    """Has the slot hold the whole state of that stamp, which no commit sent there."""

    program: int
    state: int
    slot: int
    stamp: int


@dataclass(frozen=True)
class PinSlot:
    """Spares the replaying thread the pinning of a large slot."""

    slot: int
    size: int


@dataclass(frozen=True)
class UnpinSlots:
    """Comes before the server gives a session's memory to anything else."""

    slots: tuple[int, ...]


Command = (
    LoadProgram
    | UnloadProgram
    | OpenLane
    | CloseLane
    | DescribeGraph
    | SaveState
    | PinSlot
    | UnpinSlots
)


@dataclass(frozen=True)
class Locate:
    """Asks what a lane is running. It skips the commands, which may be waiting for that lane."""

    lane: int


# From a worker


class Site(NamedTuple):
    step: str | None
    kernel: str
    round: tuple[int, ...] | None = ()
    """The turn of each enclosing `repeat`. None if it may be any of several."""


class OpenedLane(NamedTuple):
    only_kernel: Site | None
    """Set if the plan launches nothing else, so that blame needs no search."""
    updated: bool


@dataclass(frozen=True)
class Answer:
    """To a command, or first of all to the worker's own start."""

    value: Any
    memory_used: int = 0
    memory_limit: int = 0
    command: int = 0
    """Which it answers, counting a worker's commands from 1."""


@dataclass(frozen=True)
class Located:
    site: Site | None


@dataclass(frozen=True)
class Released:
    """A replay was held back for a quiet moment, and starts only now."""

    lane: int


@dataclass(frozen=True)
class Failed:
    lane: int
    failure: Failure


@dataclass(frozen=True)
class FinishedEagerly:
    lane: int
    nanoseconds: int
    stdout: str
    findings: list[dict[str, Any]]
    profile: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Poisoned:
    """The context is dead, and so is every replay that has not finished."""

    failure: Failure
