"""Check mode: each warp stops before each access to shared memory, and shows its addresses."""

from __future__ import annotations

from gpu.software.native.abi import WARP, WATCHED_BLOCKS, Block, Touch
from gpu.software.native.barriers import note_meeting
from gpu.software.native.primitives import first_lane

# An access site's `operation` is its size shifted by SIZE_SHIFT, plus these. ACCESS keeps it apart
# from the operations that lanes wait for.
WRITES = 1
STRONG = 2
"""Atomic or volatile: two of these never race."""
ACCESS = 4
SHOWS_VALUE = 8
"""A plain store, which also gives a digest of what it stores."""
SIZE_SHIFT = 32
NOT_SHARED = 0xFFFFFFFF
"""What a thread gives in place of an offset if its generic address is in another space."""
_BANKS = 32


def inspect(block: Block, warp: int, group: int, site: int) -> None:
    size = block.sites[site].operation >> SIZE_SHIFT
    for lane in range(WARP):
        if block.given[0][warp + lane] == NOT_SHARED:
            group &= ~(1 << lane)
    # The banks serve 128 bytes at once, so wide accesses go by half or quarter warps.
    together = WARP * 4 // max(size, 4)
    for start in range(0, WARP, together):
        degree = conflict_degree(block, warp, group & ((1 << together) - 1) << start)
        if degree > block.sites[site].degree:
            block.sites[site].degree = degree
    while group:
        thread = warp + first_lane(group)
        group &= group - 1
        for byte in range(block.given[0][thread], block.given[0][thread] + size):
            touch(block, site, thread, byte)


def conflict_degree(block: Block, warp: int, lanes: int) -> int:
    """The most different words that the lanes ask of one bank."""
    worst = 0
    distinct = 0
    while lanes:
        lane = first_lane(lanes)
        lanes &= lanes - 1
        word = block.given[0][warp + lane] // 4
        degree = 1
        earlier = distinct
        while earlier and degree:
            other = block.given[0][warp + first_lane(earlier)] // 4
            earlier &= earlier - 1
            degree = 0 if other == word else degree + (other % _BANKS == word % _BANKS)
        if degree:
            distinct |= 1 << lane
            worst = max(worst, degree)
    return worst


def touch(block: Block, site: int, thread: int, byte: int) -> None:
    history = block.history[byte]
    # Threads that all store one value with one instruction, as in `changed = true`, do no harm.
    repeats = history.write.site == site and history.value == block.given[1][thread]
    if not (repeats and block.sites[site].operation & SHOWS_VALUE):
        compare(block, site, thread, history.write)
    if block.sites[site].operation & WRITES:
        compare(block, site, thread, history.read)
        compare(block, site, thread, history.other_read)
        note(history.write, block.time, site, thread)
        history.value = block.given[1][thread]
        return
    # Two readers stand for all: the last, and the one before it that is furthest from it.
    last = history.read
    other = history.other_read
    if last.thread != thread and (
        other.time < block.all_met or last.thread ^ thread >= other.thread ^ thread
    ):
        note(other, last.time, last.site, last.thread)
    note(last, block.time, site, thread)


def note(record: Touch, time: int, site: int, thread: int) -> None:
    record.time = time
    record.site = site
    record.thread = thread


def has_met(block: Block, thread: int, other: int, time: int) -> int:
    """Whether all that `other` did until then comes before what `thread` does now."""
    if time < block.all_met or other == thread:
        return 1
    met: int = other ^ thread < WARP and time < block.met[thread][other % WARP]
    return met


def compare(block: Block, site: int, thread: int, earlier: Touch) -> None:
    if has_met(block, thread, earlier.thread, earlier.time):
        return
    if not block.sites[site].operation & block.sites[earlier.site].operation & STRONG:
        block.sites[site].rival = earlier.site


def order_lanes(block: Block, warp: int, group: int) -> None:
    """The group has met, so each of its lanes now comes after all that any of them came after."""
    block.time += 1
    for other in range(WARP):
        latest = block.time * (group >> other & 1)
        for lane in range(WARP):
            if group >> lane & 1:
                latest = max(latest, block.met[warp + lane][other])
        for lane in range(WARP):
            if group >> lane & 1:
                block.met[warp + lane][other] = latest


def order_block(block: Block) -> None:
    """A thread signals by a fence or an mbarrier. Whom it tells is not followed: all may know."""
    note_meeting(block)
    block.program.watch.fenced[block.serial % WATCHED_BLOCKS] = block.time
