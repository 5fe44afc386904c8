"""Check mode: races in global memory, between any two threads of a grid.

Blocks run one after another, so an earlier access of another block is ordered only if that block
has run a fence since. The history is a cache: a collision can hide a race, but never invents one.
"""

from __future__ import annotations

from gpu.software.memory import FIRST_SLOT, READ_ONLY, SLOT_SHIFT, SLOTS
from gpu.software.native.abi import WATCHED_BLOCKS, WATCHED_WORDS, Block, Visit, Word
from gpu.software.native.checker import SHOWS_VALUE, SIZE_SHIFT, STRONG, WRITES, has_met


def watch(block: Block, thread: int, address: int, check: int, operation: int, value: int) -> int:
    """`operation` is as for a site, and `check` is the number that names the access."""
    if address & READ_ONLY or (address >> SLOT_SHIFT) % SLOTS < FIRST_SLOT:
        return 0
    words = block.program.watch.words
    size = operation >> SIZE_SHIFT
    for start in range(address, address + size, 4):
        slot = start // 4 + start % 4 * (WATCHED_WORDS // 4) + (start >> SLOT_SHIFT) * 0x9E377
        word = words[slot % WATCHED_WORDS]
        if word.address != start:
            word.address = start
            word.write.block = 0
            word.first_read.block = 0
            word.last_read.block = 0
        touch_word(block, thread, word, check, operation, value)
    return 0


def touch_word(
    block: Block, thread: int, word: Word, check: int, operation: int, value: int
) -> None:
    # Stores of one value, as in `changed = true`, do no harm.
    if not (operation & word.write.operation & SHOWS_VALUE and word.value == value):
        compare_visit(block, thread, word.write, check, operation)
    if operation & WRITES:
        compare_visit(block, thread, word.first_read, check, operation)
        compare_visit(block, thread, word.last_read, check, operation)
        note_visit(block, thread, word.write, check, operation)
        word.value = value
    elif is_ordered(block, thread, word.first_read):
        note_visit(block, thread, word.first_read, check, operation)
    else:
        note_visit(block, thread, word.last_read, check, operation)


def note_visit(block: Block, thread: int, visit: Visit, check: int, operation: int) -> None:
    visit.block = block.serial
    visit.time = block.time
    visit.thread = thread
    visit.check = check
    visit.operation = operation


def is_ordered(block: Block, thread: int, earlier: Visit) -> int:
    history = block.program.watch
    if earlier.block < history.first_block:
        return 1
    if earlier.block == block.serial:
        return has_met(block, thread, earlier.thread, earlier.time)
    if block.serial - earlier.block >= WATCHED_BLOCKS:
        return 1
    ordered: int = history.fenced[earlier.block % WATCHED_BLOCKS] > earlier.time
    return ordered


def compare_visit(block: Block, thread: int, earlier: Visit, check: int, operation: int) -> None:
    if not operation & earlier.operation & STRONG and not is_ordered(block, thread, earlier):
        block.program.checks[check].rival = 1 + earlier.check
        block.program.checks[check].across_blocks = earlier.block != block.serial
