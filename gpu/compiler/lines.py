"""Finds the kernel, and the line of the user's source, from which a line of PTX came."""

from __future__ import annotations

import re
from collections.abc import Container

from gpu.compiler.declarations import read_declarations, without_comments
from gpu.compiler.effects import ModuleEffects
from gpu.compiler.names import cpp_name

LIBRARY = "<cuda>"
"""Stands for the folder of CUDA's headers, in messages and in the PTX's `.file` names."""

_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"\n]*)"')
_LOCATION = re.compile(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?")


def source_line(ptx: str, line: int, files: Container[str]) -> tuple[str, int] | None:
    """A file among `files` and its line. Code inlined from elsewhere counts as its call."""
    names = dict(_FILE.findall(ptx))
    callers: dict[tuple[str, ...], tuple[str, ...]] = {}
    found = None
    for location in _LOCATION.finditer("\n".join(ptx.split("\n")[:line])):
        place, call = location.group(1, 2, 3), location.group(4, 5, 6)
        name = names.get(place[0], "")
        # Other tools give their own headers by absolute paths.
        if name not in files or (name.startswith("/") and call[0]):
            place = callers[place] = callers.get(call, call)
        if names.get(place[0]) in files and int(place[1]):
            found = names[place[0]], int(place[1])
    return found


def source_files(ptx: str) -> set[str]:
    """Those that it was compiled from, other than CUDA's headers."""
    return {name for _, name in _FILE.findall(ptx) if not name.startswith(LIBRARY)}


def kernel_at(ptx: str, line: int) -> str | None:
    """The C++ name of a kernel that holds a line, or that uses the function which does."""
    text = without_comments(ptx)
    declared, end = read_declarations(text), len("\n".join(text.split("\n")[:line]))
    names = next((span.names for span in reversed(declared.spans) if span.start < end), ())
    effects = ModuleEffects(declared)
    for symbol, function in declared.functions.items():
        if function.is_kernel and not effects.reachable(symbol).isdisjoint(names):
            return cpp_name(symbol)
    return None
