"""Strict JSON that lets other threads run.

The standard library's C code holds the GIL from the first byte to the last, which for a few
million numbers is seconds. So the reader calls back into Python, and the writer goes by slices.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

_LONG_TEXT = 256 << 10
_SLICE = 8192


def parse_json(text: str | bytes, constant: Callable[[str], object] = str) -> Any:
    """Refuses a repeated key, and a number past float64. `constant` reads NaN and Infinity."""
    return json.loads(
        text,
        object_pairs_hook=_unique,
        parse_float=_finite,
        parse_int=(lambda digits: int(digits)) if len(text) > _LONG_TEXT else None,
        parse_constant=constant,
    )


def dump_json(value: object, plain: Callable[[Any], Any] = lambda it: it, **options: Any) -> str:
    """As `json.dumps` with no spaces. `plain` turns an object of another kind into JSON's."""
    encoder = json.JSONEncoder(separators=(",", ":"), **options)

    def pieces(value: Any) -> Iterator[str]:
        value = plain(value)
        if isinstance(value, dict):
            yield "{"
            for index, key in enumerate(sorted(value) if encoder.sort_keys else value):
                yield f"{',' * bool(index)}{encoder.encode(key)}:"
                yield from pieces(value[key])
            yield "}"
        elif isinstance(value, list) and value:
            step = 0 if plain(value[0]) is not value[0] else _SLICE // _count(value[0])
            for start in range(0, len(value), step or 1):
                yield "," if start else "["
                if step:
                    yield encoder.encode(value[start : start + step])[1:-1]
                else:
                    yield from pieces(value[start])
            yield "]"
        else:
            yield encoder.encode(value)

    return "".join(pieces(value))


def _count(value: object) -> int:
    """The elements of nested lists, if all are like the first."""
    return len(value) * _count(value[0]) if isinstance(value, list) and value else 1


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:80]} is past the range of float64")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"found duplicate key {json.dumps(name[:80])}")
    return members
