"""Operations on the lanes of a warp: who waits for whom, and what they then do together."""

from __future__ import annotations

from gpu.software.native.abi import ALL_LANES, EXITED, READY, WARP, Block
from gpu.software.native.checker import order_lanes
from gpu.software.native.primitives import (
    first_lane,
    fma,
    lanes_equal,
    make_ready,
    permute,
    set_lanes,
)

# The low byte of a reduction's `operation`.
ADD, MIN, MAX, SIGNED_MIN, SIGNED_MAX, AND, OR, XOR = range(8)
_SIGN = 1 << 31


def meet(block: Block, state: int) -> int:
    """Releases each group of lanes whose mask has all come, to this site or to one like it."""
    site = block.sites[state >> 1]
    released = 0
    for warp in range(0, block.live, WARP):
        waiting = lanes_equal(block.state, warp, state)
        while waiting:
            mask = block.ticket[warp + first_lane(waiting)]
            alike = lanes_equal(block.ticket, warp, mask)
            group = mask & ~lanes_equal(block.state, warp, EXITED)
            if not group & ~alike and all_wait(block, warp, group & ~waiting, site.operation):
                site.act(block, warp, group, state >> 1)
                make_ready(block.state, warp, group)
                if block.program.checking:
                    order_lanes(block, warp, group)
                released = 1
            waiting &= ~alike
    return released


def meet_to_shuffle(block: Block, state: int) -> int:
    """The same, with a short cut for whole warps: reductions spend their time here."""
    released = 0
    stragglers = 0
    for warp in range(0, block.live, WARP):
        waiting = lanes_equal(block.state, warp, state)
        if waiting & lanes_equal(block.ticket, warp, ALL_LANES) == ALL_LANES:
            permute(block.taken[0], block.given[0], block.given[1], warp)
            set_lanes(block.state, warp, state | READY)
            released = 1
        else:
            stragglers |= waiting
    return released | meet(block, state) if stragglers else released


def all_wait(block: Block, warp: int, lanes: int, operation: int) -> int:
    while lanes:
        state = block.state[warp + first_lane(lanes)]
        if state & READY or block.sites[state >> 1].operation != operation:
            return 0
        lanes &= lanes - 1
    return 1


def converge(block: Block, state: int) -> int:
    """Releases whichever lanes are here, as one group for each warp."""
    for warp in range(0, block.live, WARP):
        group = lanes_equal(block.state, warp, state)
        if group:
            block.sites[state >> 1].act(block, warp, group, state >> 1)
            make_ready(block.state, warp, group)
    return 1


def share(block: Block, warp: int, group: int, word: int, value: int) -> None:
    if group == ALL_LANES:
        set_lanes(block.taken[word], warp, value)
        return
    while group:
        block.taken[word][warp + first_lane(group)] = value
        group &= group - 1


def do_nothing(block: Block) -> None:
    """For lanes that only wait for each other."""


def count_in(block: Block, warp: int, group: int) -> None:
    share(block, warp, group, 0, group)


def ballot(block: Block, warp: int, group: int) -> None:
    share(block, warp, group, 0, lanes_equal(block.given[0], warp, 1) & group)
    share(block, warp, group, 1, group)


def shuffle(block: Block, warp: int, group: int) -> None:
    """A lane that reads from one outside the group gets 0; the ISA leaves it undefined."""
    for lane in range(WARP):
        if group >> lane & 1:
            source = block.given[1][warp + lane] % WARP
            block.taken[0][warp + lane] = block.given[0][warp + source] * (group >> source & 1)


def match(block: Block, warp: int, group: int) -> None:
    share(block, warp, group, 1, group)
    while group:
        thread = warp + first_lane(group)
        same = group & lanes_equal(block.given[0], warp, block.given[0][thread])
        same &= lanes_equal(block.given[1], warp, block.given[1][thread])
        share(block, warp, same, 0, same)
        group &= ~same


def reduce(block: Block, warp: int, group: int, site: int) -> None:
    operation = block.sites[site].operation & 0xFF
    total = block.given[0][warp + first_lane(group)]
    rest = group & (group - 1)
    while rest:
        total = combine(operation, total, block.given[0][warp + first_lane(rest)])
        rest &= rest - 1
    share(block, warp, group, 0, total)


def combine(operation: int, a: int, b: int) -> int:
    if operation == ADD:
        return a + b
    if operation == MIN:
        return min(a, b)
    if operation == MAX:
        return max(a, b)
    if operation == SIGNED_MIN:
        return min(a ^ _SIGN, b ^ _SIGN) ^ _SIGN
    if operation == SIGNED_MAX:
        return max(a ^ _SIGN, b ^ _SIGN) ^ _SIGN
    if operation == AND:
        return a & b
    return a | b if operation == OR else a ^ b


def publish(block: Block, warp: int) -> None:
    """Lets every lane read what the others gave, even while some already give again."""
    for word in range(4):
        for thread in range(warp, warp + WARP):
            block.taken[word][thread] = block.given[word][thread]


def multiply(block: Block, warp: int, group: int, site: int) -> None:
    """D = A B + C, in doubles. Lanes give their elements of A, B and C, and take those of D.

    The site's table holds M, N and K, the number of elements that a lane gives and takes, and then
    each element's place in `tile`, where A, B and C lie one after another by rows.
    """
    shape = block.sites[site]
    rows = shape.table[0]
    columns = shape.table[1]
    depth = shape.table[2]
    given = shape.table[3]
    taken = shape.table[4]
    for element in range(given):
        for lane in range(WARP):
            place = shape.table[5 + element * WARP + lane]
            block.tile[place] = block.matrix[element][warp + lane]
    for row in range(rows):
        c = (rows + columns) * depth + row * columns
        for step in range(depth):
            a = block.tile[row * depth + step]
            b = rows * depth + step * columns
            for column in range(columns):
                block.tile[c + column] = fma(a, block.tile[b + column], block.tile[c + column])
    for element in range(given - taken, given):
        for lane in range(WARP):
            place = shape.table[5 + element * WARP + lane]
            block.matrix[element][warp + lane] = block.tile[place]
