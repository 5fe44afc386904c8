"""From a kernel's address to a host pointer. Every access to memory is checked here."""

from __future__ import annotations

from typing import NamedTuple

from gpu.driver.status import Status
from gpu.software import memory
from gpu.software.ir import POINTER, U32, U64, Value
from gpu.software.native import checker
from gpu.software.native.translate import Place
from gpu.software.ptx.emitter import INDEPENDENT, Emitter
from gpu.software.ptx.image import Access, CheckInfo, Wait
from gpu.software.ptx.step import Step
from gpu.software.ptx.syntax import TYPE_BITS, Address, Register, Variable

WINDOWS = {
    "shared": memory.SHARED_SLOT,
    "local": memory.LOCAL_SLOT,
    "param": memory.PARAMETER_SLOT,
}
"""The spaces whose addresses are offsets, and where generic addresses see them."""
_SPELLINGS = (
    *("global", "const", "local", "param", "param::entry", "param::func"),
    *("shared", "shared::cta", "shared::cluster"),  # a block is a cluster of one
)


class _Bounds(NamedTuple):
    base: Value
    host: Value
    size: Value


def take_space(step: Step) -> str:
    return (step.take(*_SPELLINGS) or "generic").partition("::")[0]


def window_base(space: str) -> int:
    """What turns an address in that space into a generic one."""
    if space not in WINDOWS:
        return 0
    return memory.base_of(WINDOWS[space]) | memory.READ_ONLY * (space == "param")


class Target:
    """The memory that an operand such as `[%rd1+4]` names."""

    def __init__(self, step: Step, position: int, space: str, *, writes: bool) -> None:
        operand = step.operand(position)
        if not isinstance(operand, Address):
            raise step.malformed("expected an address in brackets")
        self.step = step
        self.emitter = step.emitter
        self.operand = operand
        self.writes = writes
        if isinstance(operand.base, Variable):
            if space not in ("generic", operand.base.space, step.space_of(operand.base)):
                raise step.malformed(f"{operand.base.name} is in .{operand.base.space}")
            space = step.space_of(operand.base)
        elif space == "param" and not self.emitter.function.kernel:
            space = "local"
        if writes and space in ("param", "const"):
            raise step.malformed(f"cannot write to .{space}")
        self.space = space

    def address(self) -> Value:
        base, offset = self.operand.base, self.operand.offset
        if base is None:
            return self.emitter.constant(U64, offset)
        narrow = isinstance(base, Register) and TYPE_BITS[base.type] == 32
        address = self.step.value(base, U32 if narrow else U64)
        return (address + offset if offset else address).to(U64)

    def pointer(self, size: int, *, strong: bool = False) -> Value:
        """Checks one aligned access. In check mode it waits, so call it before reading operands."""
        if self.emitter.checking and self.space in ("shared", "generic"):
            self._inspect(size, strong)
        return self._direct(size) or self.at(self.address(), size)

    def _direct(self, size: int) -> Value | None:
        """A parameter named outright is checked now, and needs no check when the kernel runs."""
        variable, offset = self.operand.base, self.operand.offset
        if not isinstance(variable, Variable) or variable.space != "param":
            return None
        if not 0 <= offset <= variable.size - size:
            raise self.step.malformed(f"the access is outside {variable.name}")
        if self.space == "local":
            return self.emitter.local(self.address())
        return self.emitter.launch.field("parameters").address + self.address()

    def at(self, address: Value, size: int, length: Value | None = None) -> Value:
        """Checks `size` bytes, or `length` bytes that are aligned to `size`."""
        access = Access(self.space, size, self.writes)
        root = self.emitter.origins[self.emitter.function].root(self.operand.base)
        if self.space in WINDOWS:
            bounds = _window(self.emitter, self.space)
            if isinstance(root, Variable) and self.step.space_of(root) == self.space:
                bounds, access = self._narrow(bounds, root, access)
        elif isinstance(root, Register) or (root and root.space not in WINDOWS):
            holder = root
            bounds = self.emitter.hoisted(
                ("bounds", holder, self.writes),
                lambda: look_up(self.emitter, self.step.value(holder, U64), self.writes),
            )
        else:
            bounds = look_up(self.emitter, address, self.writes, generic=self.space == "generic")
        return checked(self.emitter, bounds, address, access, length)

    def _narrow(self, whole: _Bounds, variable: Variable, access: Access) -> tuple[_Bounds, Access]:
        layout = self.emitter.layout
        if self.space == "local" and layout.frames[self.emitter.function].recursive:
            return whole, access
        start = layout.offsets[variable]
        dynamic = variable.extern and self.space == "shared"
        size = whole.size - start if dynamic else whole.size.like(variable.size)
        bounds = _Bounds(whole.base.like(start), whole.host + start, size)
        length = None if dynamic else variable.size
        return bounds, access._replace(variable=variable.name, start=start, length=length)

    def _inspect(self, size: int, strong: bool) -> None:
        address = self.address()
        self.at(address, size)
        if self.space == "generic":
            offset = address - window_base("shared")
            outside = offset >= _window(self.emitter, "shared").size
            address = offset.where(outside, checker.NOT_SHARED)
        self.emitter.give(0, address)
        flags = checker.ACCESS | checker.WRITES * self.writes | checker.STRONG * strong
        self.emitter.wait(Wait("converge", "inspect", size << checker.SIZE_SHIFT | flags))


def _window(emitter: Emitter, space: str) -> _Bounds:
    layout, zero = emitter.layout, emitter.constant(U64, 0)
    if space == "local":
        return _Bounds(zero, emitter.local(0), zero.like(layout.local_size))
    if space == "param":
        host = emitter.launch.field("parameters").address
        return _Bounds(zero, host, zero.like(layout.parameter_size))
    return _Bounds(zero, emitter.context.field("shared").address, emitter.shared_size)


def look_up(emitter: Emitter, address: Value, writes: bool, *, generic: bool = False) -> _Bounds:
    """The bounds of the allocation that an address names. A read-only one fails every write."""
    slot = (address >> memory.SLOT_SHIFT) & memory.SLOTS - 1
    table = emitter.program("extents")
    if generic:
        table = table.where(slot < memory.FIRST_SLOT, emitter.context.field("windows").address)
    row = Place(table, memory.Extent * memory.SLOTS).item(slot)
    base = row.field("base").address.load(U64, INDEPENDENT)
    host = row.field("host").address.load(POINTER, INDEPENDENT)
    size = row.field("size").address.load(U64, INDEPENDENT)
    if generic and emitter.layout.local_size:
        host += emitter.local_offset.where(slot.ne(memory.LOCAL_SLOT), 0)
    return _Bounds(base if writes else base | address & memory.READ_ONLY, host, size)


def checked(
    emitter: Emitter, bounds: _Bounds, address: Value, access: Access, length: Value | None = None
) -> Value:
    offset = address - bounds.base
    fits = offset < bounds.size.intrinsic("usub.sat", (length or offset.like(access.size)) - 1)
    if access.size > 1:
        fits &= (address & access.size - 1).eq(0)
    emitter.require(
        fits, CheckInfo(Status.ILLEGAL_ADDRESS, emitter.source, access, access.size), address
    )
    return bounds.host + offset
