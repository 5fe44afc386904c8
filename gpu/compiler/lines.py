"""Finds the line of the user's source from which a line of PTX came."""

from __future__ import annotations

import re
from collections.abc import Container

_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"\n]*)"')
_LOCATION = re.compile(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?")


def source_line(ptx: str, line: int, files: Container[str]) -> tuple[str, int] | None:
    """A file among `files` and its line. Code inlined from elsewhere counts as its call."""
    names = dict(_FILE.findall(ptx))
    callers: dict[tuple[str, ...], tuple[str, ...]] = {}
    found = None
    for location in _LOCATION.finditer("\n".join(ptx.split("\n")[:line])):
        place = location.group(1, 2, 3)
        if names.get(place[0]) not in files:
            call = location.group(4, 5, 6)
            place = callers[place] = callers.get(call, call)
        if names.get(place[0]) in files and int(place[1]):
            found = names[place[0]], int(place[1])
    return found
