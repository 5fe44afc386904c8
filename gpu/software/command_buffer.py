"""Work in the form that executor.ll runs: ops end to end, none tied to its position."""

from __future__ import annotations

import ctypes
import math
import os
import struct
from enum import IntEnum

CORES = len(os.sched_getaffinity(0))

# Costs are rough counts of instructions.
UNBOUNDED = 1 << 62
"""The cost of work that may never end."""
OP_COST = 100
WORTH_SHARING = 200_000
"""A kernel that costs less never gains from a second core."""

_OP = struct.Struct("=IIqqqd8x")
_ALIGNMENT = 16
_CLAIMS_PER_CORE = 16


class _Kind(IntEnum):
    END = 0
    COPY = 1
    FILL_8 = 2
    FILL_16 = 3
    FILL_32 = 4
    KERNEL = 5
    JUMP_UNLESS = 6
    JUMP = 7


JUMP_SIZE = _OP.size


def _op(kind: _Kind, a: int = 0, b: int = 0, c: int = 0) -> bytes:
    return _OP.pack(kind, _OP.size, a, b, c, 0)


_END = _op(_Kind.END)


def copy(target: int, source: int, size: int) -> bytes:
    return _op(_Kind.COPY, target, source, size)


def fill(target: int, value: int, width: int, elements: int) -> bytes:
    if len(set(value.to_bytes(width))) == 1:
        return _op(_Kind.FILL_8, target, value & 0xFF, width * elements)
    return _op(_Kind.FILL_16 if width == 2 else _Kind.FILL_32, target, value, elements)


def kernel(entry: int, record: bytes, blocks: int, *, shared_out: bool) -> bytes:
    """With `shared_out`, other cores take blocks too, until a run shows that it does not pay."""
    record += bytes(-len(record) % _ALIGNMENT)
    claim = -(-blocks // (CORES * _CLAIMS_PER_CORE)) if shared_out else 0
    return _OP.pack(_Kind.KERNEL, _OP.size + len(record), entry, blocks, claim, math.inf) + record


def jump(distance: int) -> bytes:
    """`distance` is in bytes, from the start of the jump itself."""
    return _op(_Kind.JUMP, 0, distance)


def jump_unless(condition: int, distance: int) -> bytes:
    """Jumps if the uint32 at `condition` is 0."""
    return _op(_Kind.JUMP_UNLESS, condition, distance)


class CommandBuffer:
    __slots__ = ("_bytes", "address", "cost", "slow_runs")

    def __init__(self, ops: bytes | bytearray, cost: int) -> None:
        self._bytes = memoryview(bytearray(ops) + _END)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._bytes))
        self.cost = cost
        self.slow_runs = 0
        """How many runs in a row took far longer than `cost` suggests."""

    def clone(self) -> CommandBuffer:
        return CommandBuffer(self._bytes[: -len(_END)].tobytes(), self.cost)

    def overwrite(self, offset: int, op: bytes) -> None:
        """Only while nothing runs the command buffer, and with an op as long as the old one."""
        self._bytes[offset : offset + len(op)] = op
