"""One thread's control flow, and how it is cut into regions that all threads run in a loop."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from gpu.software.ir import Value
from gpu.software.ptx.image import SourceLine, Wait
from gpu.software.ptx.syntax import Register


@dataclass(eq=False)
class Recipe:
    """Code without effects, which each region that needs its values starts with."""

    number: int = 0
    """Higher than that of every recipe that it needs."""
    by_thread: bool = False
    positional: bool = False
    """Whether it is one of the thread's coordinates."""
    lines: list[str] = field(default_factory=list)
    needs: set[Recipe] = field(default_factory=set)


@dataclass(eq=False)
class BasicBlock:
    label: str
    source: SourceLine
    wait: Wait | None = None
    """Set if threads stop before it."""
    lines: list[str] = field(default_factory=list)
    needs: set[Recipe] = field(default_factory=set)
    reads: set[Register] = field(default_factory=set)
    """The registers that it reads before writing them."""
    writes: dict[Register, Value] = field(default_factory=dict)
    spans: dict[object, object] = field(default_factory=dict)
    """The bounds checks in it that later accesses may share."""
    terminator: str = "br label %exit"
    successors: list[BasicBlock] = field(default_factory=list)

    @property
    def door(self) -> str:
        """The label that other blocks jump to."""
        return f"before.{self.label}" if self.wait else self.label


def predecessors_of(blocks: list[BasicBlock]) -> dict[BasicBlock, list[BasicBlock]]:
    predecessors: dict[BasicBlock, list[BasicBlock]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)
    return predecessors


def in_order(entry: BasicBlock) -> list[BasicBlock]:
    """The reachable blocks, so that only loops jump back and each loop is before its exits."""
    finished: list[BasicBlock] = []
    seen = {entry}
    path = [(entry, reversed(entry.successors))]
    while path:
        unseen = next((each for each in path[-1][1] if each not in seen), None)
        if unseen:
            seen.add(unseen)
            path.append((unseen, reversed(unseen.successors)))
        else:
            finished.append(path.pop()[0])
    blocks = finished[::-1]
    rank = {block: index for index, block in enumerate(blocks)}
    predecessors = predecessors_of(blocks)
    enclosing: defaultdict[BasicBlock, list[int]] = defaultdict(list)
    for header in blocks:
        pending = [each for each in predecessors[header] if rank[each] >= rank[header]]
        loop = {header} if pending else set()
        while pending:
            block = pending.pop()
            if block not in loop and rank[block] > rank[header]:
                loop.add(block)
                pending += predecessors[block]
        for block in loop:
            enclosing[block].append(rank[header])
    return sorted(blocks, key=lambda block: [*enclosing[block], rank[block]])


def split_into_regions(blocks: list[BasicBlock]) -> dict[BasicBlock, list[BasicBlock]]:
    """Groups blocks under heads, so that a region is entered only at its head.

    A block that two regions lead to becomes a head itself, so no code is copied.
    """
    predecessors = predecessors_of(blocks)
    heads = {blocks[0], *(block for block in blocks if block.wait)}
    while True:
        owner: dict[BasicBlock, BasicBlock] = {}
        for block in blocks:
            owners = {owner[each] for each in predecessors[block] if each in owner}
            owner[block] = owners.pop() if len(owners) == 1 and block not in heads else block
        entered_twice = {
            block
            for block in blocks
            if owner[block] is not block
            and any(owner[each] is not owner[block] for each in predecessors[block])
        }
        if not entered_twice:
            break
        heads |= entered_twice
    regions = defaultdict(list)
    for block in blocks:
        regions[owner[block]].append(block)
    return regions


class Liveness:
    """Which registers may still be read, as a bit for each."""

    def __init__(self, blocks: list[BasicBlock]) -> None:
        read = dict.fromkeys(register for block in blocks for register in block.reads)
        self._bits = {register: 1 << index for index, register in enumerate(read)}
        self._at = {block: sum(self._bits[each] for each in block.reads) for block in blocks}
        kept = {block: ~sum(self._bits.get(each, 0) for each in block.writes) for block in blocks}
        changed = True
        while changed:
            changed = False
            for block in reversed(blocks):
                live = self._at[block]
                for successor in block.successors:
                    live |= self._at[successor] & kept[block]
                changed |= live != self._at[block]
                self._at[block] = live

    def at(self, block: BasicBlock, register: Register) -> bool:
        return bool(self._at[block] & self._bits.get(register, 0))

    def after(self, block: BasicBlock, register: Register) -> bool:
        return any(self.at(successor, register) for successor in block.successors)
