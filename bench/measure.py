"""What every benchmark shares: taking turns, medians with their spread, and a table."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Reading = TypeVar("Reading")


@dataclass(frozen=True)
class Samples:
    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def spread(self) -> float:
        """Half the range, as a share of the median."""
        return (max(self.values) - min(self.values)) / 2 / self.median if self.median else 0

    def show(self, spell: Callable[[float], str] = "{:,.0f}".format) -> str:
        """The median and the spread, such as `1,250 ±3%`."""
        return f"{spell(self.median)} ±{self.spread:.0%}"


def in_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale * 0.9995:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def timed(work: Callable[[], object], calls: int = 1) -> Callable[[], float]:
    """A contender whose reading is the seconds that one call of `work` takes."""

    def contender() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls

    return contender


def take_turns(
    contenders: Mapping[str, Callable[[], Reading]], rounds: int
) -> dict[str, list[Reading]]:
    """Each contender's readings. The order rotates, so that drift and noise fall on all alike."""
    names = list(contenders)
    readings: dict[str, list[Reading]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            readings[name].append(contenders[name]())
    return readings


def compare(contenders: Mapping[str, Callable[[], float]], rounds: int = 5) -> dict[str, Samples]:
    return {name: Samples(values) for name, values in take_turns(contenders, rounds).items()}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, ready for the manual."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for line in lines:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)
