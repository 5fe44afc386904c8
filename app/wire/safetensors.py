"""The safetensors format, read and written with no copy of the tensors."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache

import msgspec

from app.wire.binary import bytes_of, view_tensor
from app.wire.documents import Bytes, unreadable
from app.wire.replay import Natural
from gpu.pipeline.types import SAFETENSORS_DTYPES, Array, DType, brief

MEDIA_TYPE = "application/x-safetensors"

_LENGTH = struct.Struct("<Q")
_MAX_HEADER = 1 << 20
_REMEMBERED_HEADER = 2048
_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
_HINT = "Send what safetensors.numpy.save returns, or drop the Content-Type and send JSON."


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[Natural, ...]
    data_offsets: tuple[Natural, Natural]


_HEADER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRY = msgspec.json.Decoder(_Entry)
_encode = msgspec.json.Encoder().encode


def read_tensors(body: Bytes) -> dict[str, Array]:
    """Views of `body`."""
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        if start > min(_MAX_HEADER, len(body)):
            raise ValueError(f"its header cannot have {start} bytes")
        header = bytes(body[_LENGTH.size : start])
        regions, end = _remembered(header) if start < _REMEMBERED_HEADER else _read_header(header)
        if end != len(body):
            raise ValueError(f"it has {len(body)} bytes, and its header says {end}")
    except (ValueError, struct.error, msgspec.DecodeError, RecursionError) as error:
        raise unreadable(f"the body cannot be read as safetensors: {error}", _HINT) from None
    tensors = {}
    for name, dtype, shape, offset, size in regions:
        tensors[name] = view_tensor(body, offset, size, dtype, shape, name)
    return tensors


def _read_header(header: bytes) -> tuple[list[tuple[str, DType, tuple[int, ...], int, int]], int]:
    """Each tensor's name, type, shape, offset and size; and where the file ends."""
    members = _HEADER.decode(header)
    members.pop("__metadata__", None)
    entries = {name: _ENTRY.decode(raw) for name, raw in members.items()}
    regions = []
    start, position = _LENGTH.size + len(header), 0
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        begin, end = entry.data_offsets
        if begin != position:
            raise ValueError(f"{brief(name)} starts at byte {begin}, not {position}")
        if (dtype := SAFETENSORS_DTYPES.get(entry.dtype)) is None:
            raise ValueError(f"{brief(name)} has the unsupported type {brief(entry.dtype)}")
        regions.append((name, dtype, entry.shape, start + begin, end - begin))
        position = end
    return regions, start + position


_remembered = lru_cache(1024)(_read_header)


def write_tensors(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> list[Bytes]:
    """The file in parts, which may be views of the tensors."""
    header: dict[str, object] = {"__metadata__": metadata}
    parts: list[Bytes] = [b""]
    position = 0
    entries: Iterable[tuple[str, Array]] = tensors.items()
    if len(tensors) > 1:  # The widest first aligns them all.
        entries = sorted(entries, key=lambda pair: -pair[1].itemsize)
    for name, array in entries:
        end = position + array.nbytes
        header[name] = _Entry(_NAMES[array.dtype], array.shape, (position, end))
        parts.append(bytes_of(array))
        position = end
    text = _encode(header)
    text += b" " * (-len(text) % 8)
    parts[0] = _LENGTH.pack(len(text)) + text
    return parts
