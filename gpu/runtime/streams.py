"""Spreads a plan's nodes over streams, so that independent steps are captured side by side."""

from __future__ import annotations

from typing import NamedTuple

from gpu.pipeline.plan import Block

MAX_STREAMS = 32


class Placement(NamedTuple):
    stream: int
    waits: tuple[int, ...]
    """The nodes on other streams whose events it waits for."""


def place(block: Block, max_streams: int = MAX_STREAMS) -> list[Placement]:
    """Each node continues the stream of one that it depends on, if it can.

    Else it opens a stream, or, past `max_streams`, takes the one left alone for longest. Only
    that last case orders nodes which the plan does not.
    """
    placements: list[Placement] = []
    tails: dict[int, int] = {}  # stream → its last node, least recently used first
    for index, node in enumerate(block):
        free = (placements[n].stream for n in node.after if tails[placements[n].stream] == n)
        stream = next(free, None)
        if stream is None:
            stream = len(tails) if len(tails) < max_streams else next(iter(tails))
        tails.pop(stream, None)
        tails[stream] = index
        waits = tuple(n for n in node.after if placements[n].stream != stream)
        placements.append(Placement(stream, waits))
    return placements
