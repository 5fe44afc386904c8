"""Infers what each node waits for from what it reads and writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set

_WINDOW = 512
_IN_WINDOW = (1 << _WINDOW) - 1


class Order:
    """Leaves out an edge that the other edges imply.

    Each node remembers its ancestors among only the last `_WINDOW` nodes, which keeps the time
    linear. Forgetting one can cost a needless edge, and never loses a needed one.
    """

    def __init__(self) -> None:
        self._ancestors: list[int] = []
        """For each node, bit k is set if it comes after the node k places back; bit 0 is itself."""
        self._writers: dict[str, int] = {}
        self._readers: defaultdict[str, list[int]] = defaultdict(list)
        """Those since the last write, less some that a later one comes after."""

    def add(self, reads: Set[str], writes: Set[str]) -> tuple[int, ...]:
        """Takes the next node, and returns the earlier ones that it must wait for."""
        node = len(self._ancestors)
        only_read = [name for name in reads if name not in writes and name in self._writers]
        needed = {self._writers[name] for name in only_read}
        for name in writes:
            if readers := self._readers.pop(name, None):
                needed.update(readers)
            elif name in self._writers:
                needed.add(self._writers[name])
            self._writers[name] = node

        direct = indirect = 0
        for earlier in needed:
            if (distance := node - earlier) < _WINDOW:
                direct |= 1 << distance
                indirect |= (self._ancestors[earlier] ^ 1) << distance
        ancestors = (direct | indirect | 1) & _IN_WINDOW
        self._ancestors.append(ancestors)

        for name in reads - writes:
            readers = self._readers[name]
            while readers and (ancestors >> (node - readers[-1]) & 1):
                # That reader has waited for the writer already, however long ago that ran.
                readers.pop()
                needed.discard(self._writers.get(name, -1))
            readers.append(node)
        return tuple(sorted(n for n in needed if not indirect >> (node - n) & 1))
