"""First-fit division of a range of addresses."""

from __future__ import annotations

from bisect import bisect


class FreeList:
    def __init__(self, start: int, size: int) -> None:
        self.start = start
        self.size = size
        self._holes = [(start, size)]

    @property
    def is_unused(self) -> bool:
        return self._holes == [(self.start, self.size)]

    def take(self, size: int) -> int | None:
        """The lowest address that has `size` free bytes, if there is one."""
        for index, (start, length) in enumerate(self._holes):
            if length >= size:
                rest = [(start + size, length - size)] if length > size else []
                self._holes[index : index + 1] = rest
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        holes, end = self._holes, start + size
        first = last = bisect(holes, (start, 0))
        if first and sum(holes[first - 1]) == start:
            first -= 1
            start = holes[first][0]
        if last < len(holes) and holes[last][0] == end:
            end += holes[last][1]
            last += 1
        holes[first:last] = [(start, end - start)]
