"""Runs blocks, one after another, by moving their threads from site to site.

Sites are numbered in the order of the code, and the lowest that can move goes first, so threads
that branched apart come together again. A site that polls hands the turn to all the later ones,
so a thread that spins cannot starve the one that it waits for.
"""

from __future__ import annotations

from gpu.driver.status import Status
from gpu.software.memory import LOCAL_SLOT, PARAMETER_SLOT, SHARED_SLOT, base_of
from gpu.software.native.abi import (
    ALL_LANES,
    DEADLOCK,
    EXITED,
    READY,
    WARP,
    WATCHED_BLOCKS,
    Block,
    Launch,
)
from gpu.software.native.primitives import (
    address_of,
    fill_with_junk,
    lanes_equal,
    lowest_state,
    nanoseconds,
    send_word,
    set_lanes,
)
from gpu.software.native.streaming import prefetch_streams

_MISALIGNED = Status.MISALIGNED_ADDRESS
_DEADLOCKED = Status.LAUNCH_FAILED
YIELDED = -1
"""In place of a status: the block polls, and gives the other blocks of its grid a turn."""


def run_blocks(launch: Launch, block: Block, first: int, end: int) -> int:
    """Returns 0, or the status of the first fault."""
    # A masked access to a page that was never touched is slow, even when it accesses nothing.
    needed = address_of(block.saved) - address_of(block) + launch.program.saved_size
    if needed > block.resident:
        block.resident = needed
        fill_with_junk(block, needed)
    open_launch(launch, block)
    place_block(launch, block, first)
    for number in range(first, end):
        prefetch_streams(block, number - first, end - first)
        started = start_timing(block)
        status = advance(block, start_block(block))
        if status:
            return status
        stop_timing(block, started)
        for axis in range(3):
            block.index[axis] += 1
            if block.index[axis] < launch.grid[axis]:
                break
            block.index[axis] = 0
    return 0


def open_launch(launch: Launch, block: Block) -> None:
    program = launch.program
    block.launch = launch
    block.program = launch.program[0]
    block.sites = program.sites[0]
    for axis in range(3):
        block.shape[axis] = launch.block[axis]
    shared = program.static_shared + launch.dynamic_shared
    open_window(block, SHARED_SLOT, address_of(block.shared), shared)
    open_window(block, LOCAL_SLOT, address_of(block.local), program.local_size)
    open_window(block, PARAMETER_SLOT, address_of(launch.parameters), program.parameter_size)


def open_window(block: Block, slot: int, host: int, size: int) -> None:
    block.windows[slot].base = base_of(slot)
    block.windows[slot].host = host
    block.windows[slot].size = size
    block.windows[slot].writable = size


def place_block(launch: Launch, block: Block, number: int) -> None:
    block.index[0] = number % launch.grid[0]
    block.index[1] = number // launch.grid[0] % launch.grid[1]
    block.index[2] = number // launch.grid[0] // launch.grid[1]


def start_timing(block: Block) -> int:
    return nanoseconds(block) if block.program.patience > 0 else 0


def stop_timing(block: Block, started: int) -> None:
    """Asks for faster code once the kernel has run for long enough."""
    if started:
        block.program.patience -= nanoseconds(block) - started
        if block.program.patience <= 0:
            send_word(block.program.optimizer, block.program)


def start_block(block: Block) -> int:
    """Runs every thread to its first stop, and returns the lowest state."""
    threads = block.shape[0] * block.shape[1] * block.shape[2]
    if block.windows[SHARED_SLOT].size:
        fill_with_junk(block.shared, block.windows[SHARED_SLOT].size)
    if block.program.checking:
        number_block(block)
    block.live = threads
    block.time += 1
    block.all_met = block.time
    for barrier in range(16):
        block.arrived[barrier] = 0
    set_lanes(block.state, (threads - 1) & -WARP, EXITED)
    state: int = block.sites[0].region(block)
    return state


def number_block(block: Block) -> None:
    watch = block.program.watch
    watch.blocks += 1
    block.serial = watch.blocks
    watch.fenced[block.serial % WATCHED_BLOCKS] = 0
    if not block.index[0] | block.index[1] | block.index[2]:
        watch.first_block = block.serial


def advance(block: Block, state: int) -> int:
    """Runs the block from its lowest state. Returns 0 at its end, a fault's status, or YIELDED."""
    sweeping = False
    while state != EXITED:
        if state < 0:
            return fail(block)
        site = block.sites[state >> 1]
        if state & READY or site.release(block, state):
            lowest = site.region(block)
            drop_exited_warps(block)
            sweeping |= site.polls
            if not sweeping:
                state = lowest
                continue
            state |= READY
        state = next_state(block, state + 1)
        if state == EXITED:
            if not sweeping:
                return deadlock(block)
            sweeping = False
            state = next_state(block, 0)
            if block.launch.cooperative and state != EXITED:
                return YIELDED
    return 0


def drop_exited_warps(block: Block) -> None:
    while block.live and lanes_equal(block.state, (block.live - 1) & -WARP, EXITED) == ALL_LANES:
        block.live = (block.live - 1) & -WARP


def next_state(block: Block, floor: int) -> int:
    lowest = EXITED
    for warp in range(0, block.live, WARP):
        lowest = min(lowest, lowest_state(block.state, warp, floor))
    return lowest


def fail(block: Block) -> int:
    thread = 0
    while block.state[thread] >= 0:
        thread += 1
    block.failed_thread = thread
    block.failed_check = ~block.state[thread]
    kept = block.culprit[1][thread] << 32 | block.culprit[0][thread]
    block.failed_address = block.program.find_culprit(block, thread, block.failed_check, kept)
    check = block.program.checks[block.failed_check]
    status: int = _MISALIGNED if block.failed_address & (check.alignment - 1) else check.status
    return status


def deadlock(block: Block) -> int:
    thread = 0
    while block.state[thread] == EXITED:
        thread += 1
    block.failed_thread = thread
    block.failed_check = DEADLOCK
    return _DEADLOCKED
