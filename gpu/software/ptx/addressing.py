"""From a kernel's address to a host pointer. Every access to memory is checked here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar, cast

from gpu.driver.interface import PAGE
from gpu.driver.status import Status
from gpu.software import memory
from gpu.software.ir import POINTER, S32, U32, U64, Value
from gpu.software.native import checker
from gpu.software.native.translate import Place
from gpu.software.ptx.emitter import INDEPENDENT, Emitter
from gpu.software.ptx.image import Access, CheckInfo, Follower, Wait
from gpu.software.ptx.step import Step
from gpu.software.ptx.syntax import TYPE_BITS, Address, Register, Variable

T = TypeVar("T")
_Question: TypeAlias = Callable[[Emitter, Value, bool, bool], T]
"""About an address, given whether it is written and whether it is generic."""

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
_WIDEST_SPAN = 1 << 24
_DIGEST_FACTOR = 0x9E3779B1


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
        self.root = self.emitter.origins[self.emitter.function].root(operand.base)

    def address(self) -> Value:
        if isinstance(self.operand.base, Register) and self.emitter.is_fixed(self.operand.base):
            return self.emitter.hoisted(self.operand, self._add_offset)
        return self._add_offset()

    def _add_offset(self) -> Value:
        base, offset = self.operand.base, self.operand.offset
        if base is None:
            return self.emitter.constant(U64, offset)
        narrow = isinstance(base, Register) and TYPE_BITS[base.type] == 32
        address = self.step.value(base, S32 if narrow else U64)  # an underrun stays negative
        return (address + offset if offset else address).to(U64)

    def pointer(
        self, size: int, *, strong: bool = False, stored: Callable[[], list[Value]] | None = None
    ) -> Value:
        """Checks one aligned access. In check mode it waits, so call it before reading operands."""
        if self.emitter.checking and self.space in ("shared", "generic"):
            self._inspect(size, strong, stored() if stored else [])
        if self.emitter.checking and self.space in ("global", "generic"):
            self._watch(size, strong, stored() if stored else [])
        if direct := self._direct(size):
            return direct
        base, spans = self.operand.base, self.emitter.block.spans
        version = self.emitter.get(base).name if isinstance(base, Register) else None
        key = base, version, self.space, self.writes, self._is_noncoherent
        if key in spans and (pointer := cast(_Span, spans[key]).extend(self.operand.offset, size)):
            return pointer
        span = spans[key] = _Span(self, size)
        return span.pointer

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
        return self.check(address, self.describe(size), length)

    def describe(self, size: int) -> Access:
        """Shared and local variables have bounds of their own, where their place is constant."""
        access, root, layout = (
            Access(self.space, size, self.writes, []),
            self.root,
            self.emitter.layout,
        )
        on_stack = self.space == "local" and layout.frames[self.emitter.function].recursive
        if self.space not in WINDOWS or on_stack:
            return access
        if not isinstance(root, Variable) or self.step.space_of(root) != self.space:
            return access
        length = None if root.extern and self.space == "shared" else root.size
        return access._replace(variable=root.name, start=layout.offsets[root], length=length)

    def check(
        self, address: Value, access: Access, length: Value | None, start: Value | None = None
    ) -> Value:
        emitter = self.emitter
        if self.space in WINDOWS:
            host, size = _window(emitter, self.space)
            size = size - access.start if access.length is None else size.like(access.length)
            bounds = _Bounds(size.like(access.start), host + access.start, size)
            return checked(emitter, bounds, address, access, length, start)
        bounds = self._of_allocation(address, look_up)
        pointer = checked(emitter, bounds, address, access, length, start)
        if self.space != "const":
            self._check_wait(address)
        return pointer

    def _of_allocation(self, address: Value, ask: _Question[T]) -> T:
        """Asks once for all threads, where it is known what the address derives from."""
        emitter, root = self.emitter, self.root
        if root and (isinstance(root, Register) or root.space not in WINDOWS) and not emitter.paged:
            return emitter.hoisted(
                (ask, root, self.writes),
                lambda: ask(emitter, self.step.value(root, U64), self.writes, False),
            )
        return ask(emitter, address, self.writes, self.space == "generic")

    @property
    def _is_noncoherent(self) -> bool:
        return "nc" in self.step.instruction.modifiers

    def _check_wait(self, address: Value) -> None:
        emitter = self.emitter
        if self._is_noncoherent and emitter.early.waits:
            exempt = emitter.starts_late
            what = "read a tensor with ld.global.nc, which a GPU may do before griddepcontrol.wait"
        elif self.step.instruction in emitter.early.instructions:
            exempt = emitter.starts_late | emitter.get(emitter.waited)
            what = f"{'wrote' if self.writes else 'read'} a tensor before griddepcontrol.wait"
        else:
            return
        allowed = exempt | self._of_allocation(address, _needs_no_wait)
        emitter.require(allowed, self.step.check(Status.LAUNCH_FAILED, what))

    def _inspect(self, size: int, strong: bool, stored: list[Value]) -> None:
        address = self.address()
        self.at(address, size)
        if self.space == "generic":
            offset = address - window_base("shared")
            outside = offset >= self.emitter.shared_size
            address = offset.where(outside, checker.NOT_SHARED)
        self.emitter.give(0, address)
        if stored:
            self.emitter.give(1, self._digest(stored))
        self.emitter.wait(Wait("converge", "inspect", self._operation(size, strong, stored)))

    def _watch(self, size: int, strong: bool, stored: list[Value]) -> None:
        """The access gets a check that never fails, as its name."""
        emitter, address = self.emitter, self.address()
        numbers = len(emitter.checks), self._operation(size, strong, stored)
        emitter.checks.append(
            CheckInfo(Status.ILLEGAL_ADDRESS, emitter.source, self.describe(size))
        )
        arguments = *map(address.like, numbers), self._digest(stored).to(U64)
        block = emitter.context.address
        emitter.call_program("watch_access", block, emitter.thread, address, *arguments)

    def _operation(self, size: int, strong: bool, stored: list[Value]) -> int:
        flags = checker.ACCESS | checker.WRITES * self.writes | checker.STRONG * strong
        return size << checker.SIZE_SHIFT | flags | checker.SHOWS_VALUE * bool(stored)

    def _digest(self, stored: list[Value]) -> Value:
        digest = self.emitter.constant(U32, 0)
        for value in stored:
            for word in value.split(U32):
                digest = digest * _DIGEST_FACTOR + word
        return digest


def _window(emitter: Emitter, space: str) -> tuple[Value, Value]:
    """Where a space starts on the host, and its size."""
    layout = emitter.layout
    if space == "local":
        return emitter.local(0), emitter.constant(U64, layout.local_size)
    if space == "param":
        return emitter.launch.field("parameters").address, emitter.constant(
            U64, layout.parameter_size
        )
    return emitter.context.field("shared").address, emitter.shared_size


def _slot(address: Value) -> Value:
    return (address >> memory.SLOT_SHIFT) & memory.SLOTS - 1


def _row(emitter: Emitter, address: Value, generic: bool) -> Place:
    index = slot = _slot(address)
    table = emitter.program("extents")
    if generic:
        table = table.where(slot < memory.FIRST_SLOT, emitter.context.field("windows").address)
    if emitter.paged:
        page = address / PAGE % memory.PAGES
        index = slot.where(slot >= memory.RANGES_SLOT, page + memory.SLOTS)
    return Place(table, memory.Extent * memory.SLOTS).item(index)


def _needs_no_wait(emitter: Emitter, address: Value, writes: bool, generic: bool) -> Value:
    """Whether no other kernel can write there: a constant, or memory of the block's own."""
    writable = _row(emitter, address, generic).field("writable").address.load(U64, INDEPENDENT)
    return writable.eq(0) | (_slot(address) < memory.FIRST_SLOT)


def look_up(emitter: Emitter, address: Value, writes: bool, generic: bool = False) -> _Bounds:
    """The bounds of the allocation that an address names. A read-only one fails every write."""
    row = _row(emitter, address, generic)
    base = row.field("base").address.load(U64, INDEPENDENT)
    host = row.field("host").address.load(POINTER, INDEPENDENT)
    size = row.field("writable" if writes else "size").address.load(U64, INDEPENDENT)
    if generic and emitter.layout.local_size:
        host += emitter.local_offset.where(_slot(address).ne(memory.LOCAL_SLOT), 0)
    return _Bounds(base if writes else base | address & memory.READ_ONLY, host, size)


def checked(
    emitter: Emitter,
    bounds: _Bounds,
    address: Value,
    access: Access,
    length: Value | None = None,
    start: Value | None = None,
) -> Value:
    """The pointer for `address`, if the `length` bytes from `address + start` are in bounds."""
    offset = address - bounds.base
    last = (length or offset.like(access.size)) - 1
    fits = (offset + start if start else offset) < bounds.size.intrinsic("usub.sat", last)
    if access.size > 1:
        fits &= (address & access.size - 1).eq(0)
    check = CheckInfo(Status.ILLEGAL_ADDRESS, emitter.source, access, access.size)
    emitter.require(fits, check, address)
    return bounds.host + offset


class _Span:
    """One check for all of a basic block's accesses at constant offsets from one address.

    It is written at the first of them, and each later one widens it in place.
    """

    def __init__(self, target: Target, size: int) -> None:
        emitter = self.emitter = target.emitter
        self.offset, self.size = target.operand.offset, size
        self.low, self.high = 0, size
        self.line = len(emitter.lines)
        self.start, self.length = (emitter.let(U64, f"add i64 0, {each}") for each in (0, size))
        self.access = target.describe(size)
        self.pointer = target.check(target.address(), self.access, self.length, self.start)

    def extend(self, offset: int, size: int) -> Value | None:
        """The pointer for another access, unless the span's alignment says nothing of it."""
        distance = offset - self.offset
        if size > self.size or distance % size or abs(distance) >= _WIDEST_SPAN:
            return None
        self.low, self.high = min(self.low, distance), max(self.high, distance + size)
        self.emitter.lines[self.line : self.line + 2] = (
            f"{self.start.name} = add i64 0, {self.low}",
            f"{self.length.name} = add i64 0, {self.high - self.low}",
        )
        self.access.followers.append(Follower(distance, size, self.emitter.source))
        return self.pointer + distance
