"""Limits on size, and the one budget for the bytes of bodies and unsent replies."""

from __future__ import annotations

from typing import NamedTuple

from app.settings import Settings
from gpu.errors import Code, Failure, in_bytes

_BINARY_FORMS = "Use safetensors (application/x-safetensors) or the binary tensors of /v2"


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


class Budget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0

    def refusal(self, wanted: int) -> Failure:
        """For a request that needs `wanted` bytes in all."""
        if wanted > self.size:
            detail = f"a body and its reply may have {in_bytes(self.size)} together"
            hint = "Send less at a time, or raise --max-in-flight."
            return Failure(Code.TooLarge, detail, hint=hint, limit=self.size)
        detail = f"other requests hold too much of --max-in-flight ({in_bytes(self.size)})"
        return Failure(Code.Overloaded, detail, limit=self.size)
