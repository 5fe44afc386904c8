"""A replay's profile as a table, the slowest step first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from app.cli.terminal import console


def print_profile(profile: Iterable[Mapping[str, Any]]) -> None:
    """The rounds of a `repeat` make one row."""
    rows: defaultdict[tuple[str, str], list[Mapping[str, Any]]] = defaultdict(list)
    for entry in profile:
        copy = f"{entry.get('direction', entry['kind'])} {entry.get('tensor', '')}".strip()
        rows[entry["step"] or "", entry.get("statement") or entry["kernel"] or copy].append(entry)
    times = {row: sum(entry["us"] for entry in entries) for row, entries in rows.items()}
    total = sum(times.values())
    numbers = (Column(title, justify="right") for title in ("µs", "Share", "Calls"))
    table = Table(*numbers, "Step", "Work", box=None, header_style="bold")
    for row, time in sorted(times.items(), key=lambda each: -each[1]):
        calls = sum(entry["calls"] for entry in rows[row])
        table.add_row(f"{time:,.1f}", f"{time / (total or 1):.0%}", f"{calls:,}", *map(Text, row))
    console.print(table)
