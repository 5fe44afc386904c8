"""The safetensors format, read and written with no copy of the tensors."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from functools import lru_cache

import msgspec

from app.wire.binary import bytes_of, view_tensor
from app.wire.documents import Bytes, unreadable
from gpu.pipeline.plan import Region
from gpu.pipeline.safetensors import Entry, read_header
from gpu.pipeline.types import SAFETENSORS_DTYPES, Array, DType, brief

MEDIA_TYPE = "application/x-safetensors"

_LENGTH = struct.Struct("<Q")
_MAX_HEADER = 1 << 20
_REMEMBERED_HEADER = 2048
_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
_HINT = "Send what safetensors.numpy.save returns, or drop the Content-Type and send JSON."
_encode = msgspec.json.Encoder().encode


def read_tensors(body: Bytes) -> dict[str, Array]:
    """The tensors of a file, as views of it."""
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        if start > min(_MAX_HEADER, len(body)):
            raise ValueError(f"its header cannot have {start} bytes")
        header = bytes(body[_LENGTH.size : start])
        regions, end = _remembered(header) if start < _REMEMBERED_HEADER else _regions(header)
        if end != len(body):
            raise ValueError(f"it has {len(body)} bytes, and its header says {end}")
    except (ValueError, struct.error) as error:
        raise unreadable(f"the body cannot be read as safetensors: {error}", _HINT) from None
    tensors = {}
    for name, dtype, shape, offset, size in regions:
        tensors[name] = view_tensor(body, offset, size, dtype, shape, name)
    return tensors


def _regions(header: bytes) -> tuple[list[tuple[str, DType, tuple[int, ...], int, int]], int]:
    """Each tensor's name, type, shape, offset and size; and where the file ends."""
    regions = []
    start, position = _LENGTH.size + len(header), 0
    for name, entry in sorted(read_header(header).items(), key=lambda pair: pair[1].data_offsets):
        begin, end = entry.data_offsets
        if begin != position:
            raise ValueError(f"{brief(name)} starts at byte {begin}, not {position}")
        if (dtype := SAFETENSORS_DTYPES.get(entry.dtype)) is None:
            raise ValueError(f"{brief(name)} has the unsupported type {brief(entry.dtype)}")
        regions.append((name, dtype, entry.shape, start + begin, end - begin))
        position = end
    return regions, start + position


_remembered = lru_cache(1024)(_regions)


class FileLayout:
    """Writes files whose tensors have these names, types and shapes."""

    def __init__(self, tensors: Mapping[str, Array] | Mapping[str, Region]) -> None:
        # The widest first aligns them all.
        self._order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
        entries, position = [], 0
        for name in self._order:
            dtype, shape = tensors[name].dtype, tensors[name].shape
            end = position + math.prod(shape) * dtype.itemsize
            entry = Entry(_NAMES[dtype], shape, (position, end))
            entries.append(b",%b:%b" % (_encode(name), _encode(entry)))
            position = end
        self._entries = b"".join(entries)

    def write(self, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> list[Bytes]:
        """The file in parts, which may be views of the tensors."""
        text = b'{"__metadata__":%b%b}' % (_encode(metadata), self._entries)
        text += b" " * (-len(text) % 8)
        parts: list[Bytes] = [_LENGTH.pack(len(text)) + text]
        for name in self._order:
            parts.append(bytes_of(tensors[name]))
        return parts


def write_tensors(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> list[Bytes]:
    return FileLayout(tensors).write(tensors, metadata)
