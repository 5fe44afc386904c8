"""Barriers across a block. As on the hardware, they count warps, and wait for no exited thread."""

from __future__ import annotations

from gpu.software.native.abi import (
    ALL_LANES,
    ARRIVES_ONLY,
    COUNT_SHIFT,
    EXITED,
    READY,
    WARP,
    Block,
)
from gpu.software.native.primitives import first_lane, lanes_equal, make_ready

BARRIER = 1
"""The `operation` of every barrier's site, and of no other."""
_ELSEWHERE = -1


def sync_threads(block: Block, state: int) -> int:
    """The usual barrier: every thread comes to one site, and nothing is reduced."""
    for warp in range(0, block.live, WARP):
        here = lanes_equal(block.state, warp, state)
        if here | lanes_equal(block.state, warp, EXITED) != ALL_LANES:
            return barrier(block, state)
    for warp in range(0, block.live, WARP):
        make_ready(block.state, warp, ALL_LANES)
    note_meeting(block)
    return 1


def barrier(block: Block, state: int) -> int:
    released = 0
    tried = 0
    for warp in range(0, block.live, WARP):
        ticket = ticket_of(block, warp) if lanes_equal(block.state, warp, state) else _ELSEWHERE
        if ticket == _ELSEWHERE:
            continue
        number = ticket % ARRIVES_ONLY
        if ticket & ARRIVES_ONLY:
            block.arrived[number] += WARP
            make_ready(block.state, warp, ALL_LANES)
            complete(block, ticket - ARRIVES_ONLY)
            released = 1
        elif not tried >> number & 1:
            tried |= 1 << number
            released |= complete(block, ticket)
    return released


def ticket_of(block: Block, warp: int) -> int:
    """The barrier that all of a warp's remaining threads wait at, if there is one."""
    lanes = lanes_equal(block.state, warp, EXITED) ^ ALL_LANES
    if not lanes:
        return _ELSEWHERE
    ticket: int = block.ticket[warp + first_lane(lanes)]
    if lanes & ~lanes_equal(block.ticket, warp, ticket):
        return _ELSEWHERE
    while lanes:
        state = block.state[warp + first_lane(lanes)]
        if state & READY or block.sites[state >> 1].operation != BARRIER:
            return _ELSEWHERE
        lanes &= ~lanes_equal(block.state, warp, state)
    return ticket


def complete(block: Block, ticket: int) -> int:
    """Releases a barrier's threads if enough have come, and gives them the tally of their votes."""
    number = ticket % ARRIVES_ONLY
    count = ticket >> COUNT_SHIFT
    missing = count - block.arrived[number]
    warps = 0
    votes = 0
    voters = 0
    for warp in range(0, block.live, WARP):
        if count and missing <= 0:
            break
        if ticket_of(block, warp) == ticket:
            warps |= 1 << warp // WARP
            missing -= WARP
            for thread in range(warp, warp + WARP):
                if block.state[thread] != EXITED:
                    voters += 1
                    votes += block.given[0][thread]
        elif not count and lanes_equal(block.state, warp, EXITED) != ALL_LANES:
            return 0
    if missing > 0:
        return 0
    block.arrived[number] = 0
    while warps:
        warp = first_lane(warps) * WARP
        warps &= warps - 1
        make_ready(block.state, warp, ALL_LANES)
        for thread in range(warp, warp + WARP):
            block.taken[0][thread] = votes
            block.taken[1][thread] = voters
    note_meeting(block)
    return 1


def note_meeting(block: Block) -> None:
    """Tells check mode that no earlier access can race with a later one."""
    block.time += 1
    block.all_met = block.time
