"""The server's view of lanes: their staging, and which of them are free."""

from __future__ import annotations

import itertools
import struct
from collections import deque
from time import perf_counter_ns

from app.scheduler.attempt import Attempt
from app.scheduler.host_memory import HostMemory
from app.scheduler.jobs import GraphVariant
from app.scheduler.programs import ProgramRecord
from gpu.runtime.messages import START, STATELESS, Site

_MOST_LANES = 32
_POOL_BYTES = 64 << 20
_POOL_NODES = 4096
_LARGE = 64 << 10
_numbers = itertools.count(1)


def pool_key(variant: GraphVariant, state: int) -> str:
    return f"{variant.key}{state}" if state else variant.key


class Pool:
    """The lanes of one graph variant in one worker, and the attempts that wait for one."""

    def __init__(self, program: ProgramRecord, variant: GraphVariant, state: int) -> None:
        self.program = program
        self.variant = variant
        self.state = state
        """The number of the state buffer that its lanes run on."""
        self.key = pool_key(variant, state)
        self.idle: list[Lane] = []
        """The most recently used is last, and is used next: its memory is still in cache."""
        self.waiting: deque[Attempt] = deque()
        self.size = 0
        self.growing = False
        self.grows_after = 0.0
        self.last_used = perf_counter_ns()
        self.long = True
        """Whether its last replay took long, or none has ended yet."""
        self.turned_over = False
        """Whether a replay has ended since it last grew."""
        layout = variant.layout
        by_bytes = _POOL_BYTES // (1 + layout.size + layout.device_size)
        by_nodes = _POOL_NODES // (1 + layout.nodes)
        self.most = max(2, min(_MOST_LANES, by_bytes, by_nodes))


class Lane:
    def __init__(self, pool: Pool, host: HostMemory) -> None:
        layout = pool.variant.layout
        self.number = next(_numbers)
        self.pool = pool
        self.only_kernel: Site | None = None
        self.captured = False
        """Whether it was captured for the replay that it runs now."""
        self.staging = staging = host.allocate("staging", layout.size)
        self.scalars = host.bytes_at(staging, struct.calcsize(pool.program.spec.scalar_format))
        self.inputs = list(enumerate(host.array_at(staging, at) for at in layout.inputs.values()))
        self.outputs = {name: host.array_at(staging, at) for name, at in layout.outputs.items()}
        self.is_large = layout.size > _LARGE
        self.plain_record = START.pack(self.number, 1, *STATELESS)
