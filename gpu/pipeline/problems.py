"""Gathers all that is wrong with a document into one Validation failure."""

from __future__ import annotations

import difflib
import heapq
from collections.abc import Iterable
from itertools import islice, pairwise

from gpu.errors import Code, Failure

MAX_PROBLEMS = 100
_MAX_CANDIDATES = 1000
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


def invalid(pointer: str, detail: str) -> Failure:
    """The Validation for a single problem."""
    return Failure(Code.Validation, detail, errors=[{"pointer": pointer, "detail": detail}])


def _sendable(text: str) -> str:
    """A document's keys may be of any length, and may not be valid Unicode."""
    return text[:_MAX_TEXT].encode(errors="replace").decode()


def child(pointer: str, *keys: str | int) -> str:
    """The JSON pointer (RFC 6901) of a member."""
    return pointer + "".join(f"/{str(key).replace('~', '~0').replace('/', '~1')}" for key in keys)


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """An ending for a message, such as `; did you mean 'steps'?`, or nothing."""
    known = {name[:64].lower(): name for name in islice(candidates, _MAX_CANDIDATES)}
    word = word[:64].lower()
    # difflib is slow on many similar names, so it sees only those with the most in common.
    pairs = set(pairwise(word))
    likely = heapq.nlargest(20, known, key=lambda name: -len(pairs ^ set(pairwise(name))))
    close = difflib.get_close_matches(word, likely, n=1)
    return f"; did you mean '{known[close[0]]}'?" if close else ""
