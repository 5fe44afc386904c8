"""A request's line and headers, as both ways in give them."""

from __future__ import annotations

import string
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote

from starlette.types import Scope

from app.wire.documents import JSON, unreadable
from app.wire.safetensors import MEDIA_TYPE as SAFETENSORS
from gpu.errors import Failure
from gpu.pipeline.types import brief, misfit

_REPEATABLE = ("outputs",)


@dataclass(frozen=True, slots=True)
class Head:
    method: str
    path: str
    """Below the prefix at which the application is mounted."""
    query: str
    """As it came, but for a byte outside ASCII, which is percent-encoded."""
    version: str
    headers: dict[str, str]
    """By lower-case name. Repeats are joined with commas."""
    length: int | None
    """Of the body; None if that is not known before it ends."""

    @staticmethod
    def of(scope: Scope) -> Head:
        headers: dict[str, str] = {}
        for name, value in scope["headers"]:
            add_header(headers, name, value)
        version = scope["http_version"]
        length = headers.get("content-length", "").lstrip("0") or 0
        open_ended = "transfer-encoding" in headers or (
            version >= "2" and "content-length" not in headers
        )
        return Head(
            scope["method"],
            scope["path"].removeprefix(scope.get("root_path", "")),
            read_query(scope["query_string"]),
            version,
            headers,
            None if open_ended else int(length),
        )

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def wants_safetensors(self) -> bool:
        """A reply takes the form of its request, unless Accept prefers the other."""
        weights = preferences(self.headers.get("accept", ""))
        binary, text = weights.get(SAFETENSORS, 0), weights.get(JSON, 0)
        return self.media_type == SAFETENSORS if binary == text else binary > text

    def parameters(self) -> list[tuple[str, str]]:
        """The query's names and values. Raises where reading them would lose something."""
        try:
            pairs = parse_qsl(self.query, keep_blank_values=True, errors="strict")
        except UnicodeDecodeError:
            raise misfit("query", "percent-encoded UTF-8", brief(self.query)) from None
        given: dict[str, str] = {}
        for name, value in pairs:
            if given.setdefault(name, value) != value and name not in _REPEATABLE:
                both = f"{brief(given[name])} and {brief(value)}"
                raise misfit(name[:80], "given once in the query", both)
        return pairs


def add_header(headers: dict[str, str], name: bytes, value: bytes) -> None:
    key, text = name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")
    headers[key] = f"{headers[key]}, {text}" if key in headers else text


def read_query(raw: bytes) -> str:
    return quote(raw, safe=string.punctuation)


def preferences(header: str) -> dict[str, float]:
    """The weight of each choice in an Accept or Accept-Encoding header."""
    weights = {}
    for item in header.lower().replace(" ", "").split(","):
        try:
            weight = float(item.partition(";q=")[2] or 1)
        except ValueError:
            weight = 0
        weights[item.partition(";")[0]] = weight
    return weights


def malformed(reason: str, status: int = 400) -> Failure:
    return unreadable(f"the request is not valid HTTP: {reason}", "Send plain HTTP/1.1.", status)
