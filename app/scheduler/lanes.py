"""The server's view of lanes: their staging, and which of them are free."""

from __future__ import annotations

import itertools
import struct
from collections import deque

from app.engine.pipeline import Shape
from app.engine.replay import Replay
from app.scheduler.host_memory import HostMemory
from gpu.runtime.messages import START, STATELESS, Site

_MOST_LANES = 32
_POOL_BYTES = 64 << 20
_POOL_NODES = 4096
_LARGE = 64 << 10

_numbers = itertools.count(1)


class Pool:
    """The lanes of one shape in one worker, and the replays that wait for one."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.idle: list[Lane] = []
        """The most recently used is last, and is used next: its memory is still in cache."""
        self.waiting: deque[Replay] = deque()
        self.size = 0
        self.growing = False
        self.grows_after = 0.0
        self.last_used = 0
        layout = shape.layout
        by_bytes = _POOL_BYTES // (1 + layout.size + layout.device_size)
        by_nodes = _POOL_NODES // (1 + layout.nodes)
        self.most = max(2, min(_MOST_LANES, by_bytes, by_nodes))


class Lane:
    def __init__(self, pool: Pool, host: HostMemory) -> None:
        layout, program = pool.shape.layout, pool.shape.pipeline.program
        self.number = next(_numbers)
        self.pool = pool
        self.only_kernel: Site | None = None
        self.staging = staging = host.allocate("staging", layout.size)
        self.scalars = host.bytes_at(staging, struct.calcsize(program.scalar_format))
        self.inputs = [
            host.array_at(staging, layout.inputs[name])
            for name in program.inputs
            if name in layout.inputs
        ]
        self.outputs = {name: host.array_at(staging, at) for name, at in layout.outputs.items()}
        self.is_large = layout.size > _LARGE
        self.plain_record = START.pack(self.number, 1, *STATELESS)
