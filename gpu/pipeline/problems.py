"""Gathers all that is wrong with a document into one Validation failure."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from itertools import islice

from gpu.errors import Code, Failure

MAX_PROBLEMS = 100
_MAX_CANDIDATES = 500
_MAX_TEXT = 1000


class Problems:
    def __init__(self) -> None:
        self._found: dict[tuple[str, str], None] = {}

    def add(self, pointer: str, detail: str) -> None:
        """Raises at once when there are so many that more would help nobody."""
        self._found[_sendable(pointer), _sendable(detail)] = None
        if len(self._found) == MAX_PROBLEMS:
            self.raise_if_any()

    def raise_if_any(self) -> None:
        if not self._found:
            return
        (pointer, detail), *others = self._found
        summary = f"{pointer}: {detail}" if pointer else detail
        if others:
            summary += f" (and {len(others)} more)"
        errors = [{"pointer": pointer, "detail": detail} for pointer, detail in self._found]
        raise Failure(Code.Validation, summary, errors=errors)


def _sendable(text: str) -> str:
    """A document's keys may be of any length, and may not be valid Unicode."""
    return text[:_MAX_TEXT].encode(errors="replace").decode()


def child(pointer: str, *keys: str | int) -> str:
    """The JSON pointer (RFC 6901) of a member."""
    return pointer + "".join(f"/{str(key).replace('~', '~0').replace('/', '~1')}" for key in keys)


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """An ending for a message, such as `; did you mean 'steps'?`, or nothing."""
    known = {name[:64].lower(): name for name in islice(candidates, _MAX_CANDIDATES)}
    close = difflib.get_close_matches(word[:64].lower(), known, n=1)
    return f"; did you mean '{known[close[0]]}'?" if close else ""
