"""The safetensors format, read and written with no copy of the tensors."""

from __future__ import annotations

import struct
from collections.abc import Mapping

import msgspec

from app.wire.binary import bytes_of, view_tensor
from app.wire.documents import Bytes, unreadable
from app.wire.replay import Natural
from gpu.pipeline.types import SAFETENSORS_DTYPES, Array, brief

MEDIA_TYPE = "application/x-safetensors"

_LENGTH = struct.Struct("<Q")
_MAX_HEADER = 1 << 20
_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
_HINT = "Send what safetensors.numpy.save returns, or drop the Content-Type and send JSON."


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[Natural, ...]
    data_offsets: tuple[Natural, Natural]


_HEADER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRY = msgspec.json.Decoder(_Entry)


def read_tensors(body: Bytes) -> dict[str, Array]:
    """Views of `body`."""
    try:
        [length] = _LENGTH.unpack_from(body)
        start = _LENGTH.size + length
        if length > _MAX_HEADER or start > len(body):
            raise ValueError(f"its header cannot have {length} bytes")
        header = _HEADER.decode(body[_LENGTH.size : start])
        header.pop("__metadata__", None)
        entries = [(name, _ENTRY.decode(raw)) for name, raw in header.items()]
        if len(entries) > 1:
            entries.sort(key=lambda pair: pair[1].data_offsets)

        tensors = {}
        position = 0
        for name, entry in entries:
            begin, end = entry.data_offsets
            if begin != position:
                raise ValueError(f"{brief(name)} starts at byte {begin}, not {position}")
            if (dtype := SAFETENSORS_DTYPES.get(entry.dtype)) is None:
                raise ValueError(f"{brief(name)} has the unsupported type {brief(entry.dtype)}")
            tensors[name] = view_tensor(body, start + begin, end - begin, dtype, entry.shape, name)
            position = end
        if start + position != len(body):
            raise ValueError(f"{len(body) - start - position} bytes follow the last tensor")
    except (ValueError, struct.error, msgspec.DecodeError, RecursionError) as error:
        raise unreadable(f"the body cannot be read as safetensors: {error}", _HINT) from None
    return tensors


def write_tensors(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> list[Bytes]:
    """The file in parts, which may be views of the tensors."""
    header: dict[str, object] = {"__metadata__": metadata}
    parts: list[Bytes] = [b""]
    position = 0
    entries = list(tensors.items())
    if len(entries) > 1:
        entries.sort(key=lambda pair: -pair[1].itemsize)  # The widest first aligns them all.
    for name, array in entries:
        end = position + array.nbytes
        header[name] = _Entry(_NAMES[array.dtype], array.shape, (position, end))
        parts.append(bytes_of(array))
        position = end
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    parts[0] = _LENGTH.pack(len(text)) + text
    return parts
