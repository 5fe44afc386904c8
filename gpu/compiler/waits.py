"""Makes kernels safe behind a programmatic edge, which lets them start before their turn."""

from __future__ import annotations

import re
from dataclasses import replace

from gpu.compiler.binary import Binary
from gpu.compiler.declarations import read_declarations
from gpu.compiler.ptx import HEADER, TARGET

FIRST_ARCH = 90
_FIRST_VERSION = (7, 8)
_WAIT = "griddepcontrol.wait;"
_NON_COHERENT = re.compile(r"(?<![\w$.%])(ld(?:\.[\w:]+)*?)\.nc\b")


def with_waits(binary: Binary, *, trust_own: bool) -> Binary:
    """Puts the wait first in every entry, on the line of its brace, so no line moves.

    A client's own wait may stand after an access, and a second one costs nothing. The assembler
    moves a non-coherent load above a wait if it likes, so those behind one become plain loads.
    """
    ptx, parts, done = binary.ptx, [], 0
    entries = [f for f in read_declarations(ptx).functions.values() if f.is_kernel]
    for entry in sorted(entries, key=lambda entry: entry.body_start):
        start, own = entry.body_start, entry.body.find(_WAIT) if trust_own else -1
        parts.append(_NON_COHERENT.sub(r"\1", ptx[done:start]))
        parts.append(_WAIT if own < 0 else ptx[start : start + own])
        done = start + max(own, 0)
    parts.append(_NON_COHERENT.sub(r"\1", ptx[done:]))
    return replace(
        binary,
        ptx=HEADER.sub(_recent_enough, "".join(parts), count=1),
        kernels={name: replace(kernel, waits=True) for name, kernel in binary.kernels.items()},
    )


def _recent_enough(header: re.Match[str]) -> str:
    text, target = header[0], TARGET.fullmatch(header["target"])
    if (int(header["major"]), int(header["minor"])) < _FIRST_VERSION:
        text = text.replace(f"{header['major']}.{header['minor']}", "{}.{}".format(*_FIRST_VERSION))
    if target and int(target[1]) < FIRST_ARCH:
        text = text.replace(target[0], f"sm_{FIRST_ARCH}")
    return text
