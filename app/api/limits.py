"""Limits on size and time, and the one budget for the bytes of bodies and unsent replies."""

from __future__ import annotations

from typing import NamedTuple

from app.settings import Settings
from gpu.errors import Code, Failure, in_bytes

_BINARY_FORMS = "Use safetensors (application/x-safetensors) or the binary tensors of /v2"

PROGRESS = 16 << 10
"""A client that moves less than this in one timeout has stalled, however steadily it drips."""


class Limit(NamedTuple):
    size: int
    what: str
    hint: str

    def check(self, size: int) -> None:
        if size > self.size:
            detail = f"{self.what} may have at most {self.size:,} bytes, not {size:,}"
            raise Failure(Code.TooLarge, detail, hint=self.hint, limit=self.size)


class Limits:
    def __init__(self, settings: Settings) -> None:
        json, binary = int(settings.max_json), int(settings.max_body)
        to_binary = f"{_BINARY_FORMS}, or raise --max-json."
        less = "Send less at a time, or raise --max-body."
        self.document = Limit(
            json, "a JSON body", "Upload large constants as blobs, or raise --max-json."
        )
        self.json_body = Limit(json, "a JSON body", to_binary)
        self.json_reply = Limit(json, "a JSON reply, with every number at its longest,", to_binary)
        self.binary_body = Limit(binary, "a binary body", less)
        self.binary_reply = Limit(
            binary, "a binary reply", "Ask for fewer `outputs`, or raise --max-body."
        )
        self.blob = Limit(int(settings.max_blob), "a blob", "Split it, or raise --max-blob.")
        self.any_reply = min(json, binary)
        """A reply of up to this size passes in any form."""


class Budget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0

    def take(self, size: int, held: int) -> None:
        """Takes bytes for a request that holds `held` already, or raises."""
        if self.used + size <= self.size:
            self.used += size
        elif held + size > self.size:
            detail = f"a body and its reply may have {in_bytes(self.size)} together"
            hint = "Send less at a time, or raise --max-in-flight."
            raise Failure(Code.TooLarge, detail, hint=hint, limit=self.size)
        else:
            detail = f"other requests hold too much of --max-in-flight ({in_bytes(self.size)})"
            raise Failure(Code.Overloaded, detail, limit=self.size)


def too_slow(seconds: float) -> Failure:
    return Failure(
        Code.Timeout,
        f"the request stalled for {seconds:g} s before it was complete",
        hint="Send it without pauses, or raise --client-timeout.",
        status=408,
        stage="validate",
        limit=seconds,
    )
