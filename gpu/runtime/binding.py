"""Turns a plan's ops into the driver's work, by putting addresses and handles in for names."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpu.driver.interface import Kernel, Memcpy, Memset, Work
from gpu.pipeline.plan import Address, Block, Condition, Conditional, Copy, Fill, Home, Launch, Node
from gpu.runtime.loaded_program import Addresses, LoadedProgram

_POINTER = struct.Struct("<Q")
_CONDITION = struct.Struct("<QQ")


def walk(block: Block) -> Iterator[Node]:
    """Every node, each conditional before its bodies."""
    for node in block:
        yield node
        if isinstance(node.op, Conditional):
            for body in node.op.bodies:
                yield from walk(body)


@dataclass
class Binding:
    loaded: LoadedProgram
    addresses: Addresses
    conditions: dict[Condition, int] = field(default_factory=dict)

    def address(self, address: Address) -> int:
        return self.addresses[address.home, address.name] + address.offset

    def work(self, op: Launch | Copy | Fill) -> Work:
        if isinstance(op, Copy):
            return Memcpy(self.address(op.target), self.address(op.source), op.size)
        if isinstance(op, Fill):
            return Memset(self.address(op.target), op.value, op.width, op.elements)
        args = tuple(map(self._argument, op.args))
        return Kernel(self.loaded.function(op), op.grid, op.block, op.shared, args, op.read_only)

    def node_work(self, op: Launch | Copy | Fill) -> Work:
        """The same, in the form that is quickest in a graph."""
        work = self.work(op)
        # A variable may be `__constant__`, whose cache need not see a kernel's stores.
        if isinstance(op, Launch) or op.target.home is Home.VARIABLE:
            return work
        return self.loaded.copy_kernels.quickest(work)

    def _argument(self, argument: bytes | Address | Condition) -> bytes:
        if isinstance(argument, bytes):
            return argument
        if isinstance(argument, Address):
            return _POINTER.pack(self.address(argument))
        handle = self.conditions.get(argument)
        return _CONDITION.pack(handle or 0, handle is not None)
