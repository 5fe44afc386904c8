"""Turns a plan's ops into the driver's work, by putting addresses and handles in for names."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpu.driver.interface import Gemm, Kernel, Matrix, Memcpy, Memset, Work
from gpu.pipeline.plan import (
    WORKSPACE,
    Address,
    Block,
    Condition,
    Conditional,
    Copy,
    Fill,
    Home,
    Launch,
    Node,
    Product,
    Struct,
)
from gpu.runtime.loaded_program import Addresses, LoadedProgram

WORKSPACE_AT = Address(Home.LANE, "cuBLAS's workspace")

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
        return self._kernel(op, programmatic=False)

    def node_work(self, op: Launch | Copy | Fill) -> Work:
        """The same, in the form that is quickest in a graph: programmatic, if a kernel can be."""
        if isinstance(op, Launch):
            return self._kernel(op, programmatic=op.waits and not op.cooperative)
        work = self.work(op)
        # A variable may be `__constant__`, whose cache need not see a kernel's stores.
        if op.target.home is Home.VARIABLE:
            return work
        return self.loaded.context.copy_kernels.quickest(work)

    def gemm(self, op: Product) -> Gemm:
        target, left, right = (
            Matrix(self.address(each.address), each.leading, each.stride, each.transposed)
            for each in (op.target, op.left, op.right)
        )
        sizes, types = (op.m, op.n, op.k, op.batch), (op.dtype, op.result, op.tf32)
        return Gemm(target, left, right, *sizes, *types, self.address(WORKSPACE_AT), WORKSPACE)

    def _kernel(self, op: Launch, *, programmatic: bool) -> Kernel:
        members = tuple(
            (index, argument.addresses[which][0])
            for index, argument in enumerate(op.args)
            if isinstance(argument, Struct)
            for which in argument.read_only
        )
        return Kernel(
            self.loaded.function(op),
            op.grid,
            op.block,
            op.shared,
            tuple(map(self._argument, op.args)),
            op.read_only,
            members,
            programmatic,
            op.cooperative,
            op.cluster,
        )

    def _argument(self, argument: bytes | Address | Condition | Struct) -> bytes:
        if isinstance(argument, bytes):
            return argument
        if isinstance(argument, Address):
            return _POINTER.pack(self.address(argument))
        if isinstance(argument, Struct):
            data = bytearray(argument.data)
            for offset, address in argument.addresses:
                _POINTER.pack_into(data, offset, self.address(address))
            return bytes(data)
        handle = self.conditions.get(argument)
        return _CONDITION.pack(handle or 0, handle is not None)
