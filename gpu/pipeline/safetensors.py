"""Reads the header of a safetensors file, for blobs and for requests."""

from __future__ import annotations

from typing import Annotated, TypeAlias

import msgspec

from gpu.process.json_text import parse_json

_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Natural, ...]
    data_offsets: tuple[_Natural, _Natural]
    """From the end of the header."""


def read_header(header: bytes) -> dict[str, Entry]:
    """Each tensor by name. Raises ValueError for a malformed header or a repeated name."""
    try:
        members = parse_json(header.decode())
        if isinstance(members, dict):
            members.pop("__metadata__", None)
        return msgspec.convert(members, dict[str, Entry])
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None
