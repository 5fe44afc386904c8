"""Puts a kernel's faults and findings into words."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from typing import Any

from gpu.driver.interface import DriverError, Finding
from gpu.driver.status import Status
from gpu.software.memory import FIRST_SLOT, RANGES_SLOT, READ_ONLY, Memory, slot_of
from gpu.software.native import abi, barriers, checker
from gpu.software.printf import ThreadView
from gpu.software.ptx.addressing import WINDOWS
from gpu.software.ptx.image import Access, CheckInfo, Follower, KernelImage, SourceLine

_TENSOR = "the tensor"
_SPACES = {slot: space for space, slot in WINDOWS.items()}


def describe_fault(
    block: abi.Block, kernel: KernelImage, memory: Memory, variables: dict[str, int], call: str
) -> DriverError:
    """`variables` are the addresses of the module's own, by symbol."""
    thread = block.failed_thread
    report: dict[str, Any] = {"block": list(block.index), "thread": _position(block, thread)}
    if block.failed_check == abi.DEADLOCK:
        source = kernel.sites[block.state[thread] >> 1].source
        status, what = int(Status.LAUNCH_FAILED), _deadlock(block, kernel)
    else:
        status, source, failure, alignment = kernel.checks[block.failed_check]
        address = block.failed_address
        if address % alignment:
            status = Status.MISALIGNED_ADDRESS
        if isinstance(failure, Access):
            what, source, allocation = _bad_access(block, memory, failure, address, source)
            symbol = next((name for name, base in variables.items() if base == allocation), None)
            if symbol:
                what = what.replace(_TENSOR, f"'{_unmangled(symbol)}'")
            elif allocation:
                report["allocation"] = allocation
        elif status == Status.ASSERT:
            condition = ThreadView(memory, block, thread).text(address).decode(errors="replace")
            what = f"failed the assertion `{condition[:500]}`"
        else:
            what = failure
    who = f"thread {tuple(_position(block, thread))} of block {tuple(block.index)}"
    detail = f"{_where(source)}: {who} {what}"
    return DriverError(status, call, detail, file=source.file, line=source.line, **report)


def _position(block: abi.Block, thread: int) -> list[int]:
    width, height, _ = block.shape
    return [thread % width, thread // width % height, thread // (width * height)]


def _where(source: SourceLine) -> str:
    return f"{source.file or 'PTX'} line {source.line}"


def _deadlock(block: abi.Block, kernel: KernelImage) -> str:
    states = block.state[: block.live]
    site = kernel.sites[states[block.failed_thread] >> 1]
    kind = "barrier" if site.wait.operation == barriers.BARRIER else "warp operation"
    for other, state in enumerate(states):
        if state not in (abi.EXITED, states[block.failed_thread]):
            where = _where(kernel.sites[state >> 1].source)
            rival = f"thread {tuple(_position(block, other))} waits at {where}"
            return f"is in a deadlock: it waits at a {kind}, and {rival}"
    return f"is in a deadlock: it waits at a {kind} for threads that can never come"


def _bad_access(
    block: abi.Block, memory: Memory, access: Access, address: int, source: SourceLine
) -> tuple[str, SourceLine, int]:
    """What the thread did, where in the code, and to which allocation, if any."""
    if access.space == "condition":
        return "gave cudaGraphSetConditional a handle that is not one", source, 0
    verb, width = "wrote" if access.writes else "read", access.size
    slot = WINDOWS.get(access.space) or slot_of(address)
    allocation, protected = 0, False
    if access.space in WINDOWS or (access.space == "generic" and slot in _SPACES):
        window = block.windows[slot]
        start = access.start if access.space in WINDOWS else window.base | address & READ_ONLY
        size = window.size - access.start if access.length is None else access.length
        is_named = access.variable and access.space == "shared"  # a frame's arrays are merged
        name = f"'{_unmangled(access.variable or '')}'" if is_named else f"{_SPACES[slot]} memory"
    elif slot >= FIRST_SLOT and (extent := memory.extent(address)):
        allocation, size, name = extent.base, extent.size, _TENSOR
        start, protected = allocation | address & READ_ONLY, not extent.writable
    elif slot >= RANGES_SLOT:
        return f"{verb} unmapped memory ({address:#x})", source, 0
    else:
        pointer = "a null pointer" if address < 1 << 20 else "a wild pointer"
        return f"{verb} through {pointer} ({address:#x})", source, 0
    offset = (address - start + 2**63) % 2**64 - 2**63
    if address % access.size:
        why = f"which is misaligned: not a multiple of {access.size}"
    elif access.writes and (protected or start & READ_ONLY):
        why = "which it may only read"
    else:
        why = f"which has {size} bytes"
        members = [Follower(0, width, source), *access.followers]
        outside = (each for each in members if not 0 <= offset + each.distance <= size - each.size)
        member = next(outside, None)
        if not member:  # a bulk copy, whose length is not known here
            return (
                f"{verb} a range from offset {offset} past the end of {name}, {why}",
                source,
                allocation,
            )
        distance, width, source = member
        offset += distance
    did = f"{verb} {width} byte{'s' * (width > 1)} at offset {offset} of {name}"
    return f"{did}, {why}", source, allocation


def _unmangled(symbol: str) -> str:
    """`tile`, for a `__shared__` array that is mangled as `_ZZ6kernelPfE4tile`."""
    for match in re.finditer(r"E(\d{1,3})(?=(\w+))", symbol):
        name, rest = match[2][: int(match[1])], match[2][int(match[1]) :]
        if re.fullmatch(r"(_\d+)?", rest):
            return name
    return symbol


def take_findings(kernel: KernelImage, sites: ctypes.Array[abi.Site]) -> Iterator[Finding]:
    """One for each flaw and line, however often the line was unrolled."""
    conflicts: dict[SourceLine, int] = {}
    races: dict[frozenset[SourceLine], Finding] = {}
    for info, site in zip(kernel.sites, sites, strict=True):
        if site.degree > 1:
            conflicts[info.source] = max(site.degree, conflicts.get(info.source, 0))
        if site.rival:
            rival = kernel.sites[site.rival]
            now, before = (
                "writes" if each.wait.operation & checker.WRITES else "reads"
                for each in (info, rival)
            )
            detail = (
                f"{_where(info.source)} {now} shared memory that another thread {before} at "
                f"{_where(rival.source)}, with no barrier between them"
            )
            finding = Finding("SharedMemoryRace", *info.source, detail)
            races.setdefault(frozenset((info.source, rival.source)), finding)
        site.degree = site.rival = 0
    yield from races.values()
    for source, degree in conflicts.items():
        detail = (
            f"{_where(source)} has a {degree}-way bank conflict; pad the array or change the stride"
        )
        yield Finding("BankConflict", *source, detail)


def take_global_races(kernel: KernelImage, checks: ctypes.Array[abi.Check]) -> Iterator[Finding]:
    """One for each pair of lines."""

    def verb(access: CheckInfo) -> str:
        return "writes" if isinstance(access.what, Access) and access.what.writes else "reads"

    races: dict[frozenset[SourceLine], Finding] = {}
    for info, check in zip(kernel.checks, checks, strict=True):
        if check.rival:
            rival = kernel.checks[check.rival - 1]
            who, remedy = "another thread", "no barrier between them"
            if check.across_blocks:
                who, remedy = "another block", "no order between them; use an atomic"
            detail = (
                f"{_where(info.source)} {verb(info)} global memory that {who} {verb(rival)} at "
                f"{_where(rival.source)}, with {remedy}"
            )
            finding = Finding("GlobalMemoryRace", *info.source, detail)
            races.setdefault(frozenset((info.source, rival.source)), finding)
            check.rival = 0
    yield from races.values()
