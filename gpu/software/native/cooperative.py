"""Runs a cooperative grid: all its blocks exist at once, and take turns on one core."""

from __future__ import annotations

import ctypes

from gpu.driver.status import Status
from gpu.software.memory import GRID_SLOT
from gpu.software.native.abi import Block, Launch
from gpu.software.native.primitives import address_of, map_pages, unmap_pages
from gpu.software.native.scheduler import (
    YIELDED,
    advance,
    next_state,
    open_launch,
    open_window,
    place_block,
    start_block,
    start_timing,
    stop_timing,
)

_BLOCK_SIZE = ctypes.sizeof(Block)
_NO_MEMORY = Status.LAUNCH_FAILED
_WORKSPACE_SIZE = Block.grid_workspace.size


def run_together(launch: Launch, leader: Block, first: int, end: int) -> int:
    """Returns 0, or the status of the first fault. `leader` then names the block that had it."""
    open_launch(launch, leader)
    pages = map_pages(end * _BLOCK_SIZE)
    leader.peers = pages
    if pages == -1:
        return _NO_MEMORY
    leader.grid_workspace[0] = 0
    unfinished = end
    first_turn = True
    while unfinished:
        started = start_timing(leader)
        for number in range(first, end):
            block = leader.peers[number]
            if first_turn:
                open_launch(launch, block)
                place_block(launch, block, number)
                open_window(block, GRID_SLOT, address_of(leader.grid_workspace), _WORKSPACE_SIZE)
                status = advance(block, start_block(block))
            elif block.live:
                status = advance(block, next_state(block, 0))
            else:
                continue
            if not status:
                block.live = 0
                unfinished -= 1
            elif status != YIELDED:
                leader.faulted_peer = address_of(block)
                return status
        first_turn = False
        stop_timing(leader, started)
    unmap_pages(pages, end * _BLOCK_SIZE)
    leader.peers = 0
    return 0
