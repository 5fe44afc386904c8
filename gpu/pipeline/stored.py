"""Reads constants and state: their first values, written inline or found in a blob."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from gpu.errors import Code, Failure
from gpu.pipeline.expressions import ONE, integer
from gpu.pipeline.model import Stored, Tensor, spell
from gpu.pipeline.plan import Contents, Converted, Extent, Repeated
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.reading import Item
from gpu.pipeline.safetensors import Entry, read_header
from gpu.pipeline.schema import DIGEST
from gpu.pipeline.sizes import byte_size
from gpu.pipeline.types import (
    DTYPES,
    MAX_RANK,
    SAFETENSORS_DTYPES,
    DType,
    brief,
    encode,
    is_float,
    to_array,
)

BlobPath: TypeAlias = Callable[[str], Path | None]
Fields: TypeAlias = Mapping[str, Item]

_MAX_HEADER = 100_000_000  # The safetensors format's own limit.


class _Fixed(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return spell(self.dtype, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def holding(self, contents: Contents) -> Stored:
        return Stored(Tensor(self.dtype, tuple(map(integer, self.shape))), contents)


class _Index(NamedTuple):
    """The table of contents of a safetensors file."""

    entries: dict[str, Entry]
    data: Extent

    def find(self, key: str) -> tuple[_Fixed, Extent] | None:
        """None if its entry is malformed, or of a type that kernels cannot take."""
        entry = self.entries[key]
        dtype, (start, end) = SAFETENSORS_DTYPES.get(entry.dtype), entry.data_offsets
        if dtype is None or len(entry.shape) >= MAX_RANK or end > self.data.size:
            return None
        fixed = _Fixed(dtype, entry.shape)
        extent = Extent(self.data.path, self.data.offset + start, fixed.size)
        return (fixed, extent) if fixed.size == end - start else None


def _read_index(path: Path) -> _Index | None:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        rest = path.stat().st_size - 8 - length
        if length > _MAX_HEADER or rest < 0:
            return None
        try:
            return _Index(read_header(file.read(length)), Extent(path, 8 + length, rest))
        except ValueError:
            return None


class StoredReader:
    def __init__(self, blob_path: BlobPath) -> None:
        self.digests: set[str] = set()
        self._blob_path = blob_path
        self._indexes: dict[Path, _Index | None] = {}

    def read(self, name: str, item: Item, fields: Fields, *, may_be_zeros: bool) -> Stored | None:
        given = [key for key in ("data", "fill", "blob") if key in fields]
        if len(given) > 1 or not (given or may_be_zeros):
            item.report("give exactly one of data, fill and blob")
        for key, needed in (("key", "blob"), ("cast", "blob"), ("stack", "key")):
            if key in fields and needed not in fields:
                fields[key].report(f"'{key}' needs '{needed}'")
        if "type" not in fields and "key" not in fields:
            item.report("'type' is missing")
        fixed = _fixed_type(name, fields["type"]) if "type" in fields else None
        if "blob" in fields:
            try:
                stored = self._from_blob(fields, fixed)
            except OSError as error:
                detail = f"could not read the blob of '{name}': {error.strerror}"
                raise Failure(Code.Io, detail) from error
            return _cast(stored, fields["cast"]) if stored and "cast" in fields else stored
        return fixed and _inline(name, fields, fixed)

    def path(self, blob: Item) -> Path | None:
        """The file of the blob whose digest this is."""
        if (digest := blob.string()) is None:
            return None
        if not re.fullmatch(DIGEST, digest):
            blob.refuse("a digest: sha256: and 64 hex digits")
            return None
        if (path := self._blob_path(digest)) is None:
            blob.report(f"there is no blob {digest}; upload it to /v1/blobs first")
            return None
        self.digests.add(digest)
        return path

    def _from_blob(self, fields: Fields, declared: _Fixed | None) -> Stored | None:
        if (path := self.path(blob := fields["blob"])) is None:
            return None
        if "key" in fields:
            return self._from_keys(fields, path, declared)
        size = path.stat().st_size
        if declared and declared.size != size:
            blob.report(
                f"the blob has {size} bytes, but {declared} has {declared.size}; "
                "to pick a tensor of a safetensors file, give 'key'"
            )
        return declared and declared.holding((Extent(path, 0, size),))

    def _from_keys(self, fields: Fields, path: Path, declared: _Fixed | None) -> Stored | None:
        if path not in self._indexes:
            self._indexes[path] = _read_index(path)
        if (index := self._indexes[path]) is None:
            fields["blob"].report(
                "'key' is given, but the blob is not a safetensors file, or is malformed"
            )
            return None
        if (found := _find(index, fields["key"], fields.get("stack"))) is None:
            return None
        fixed, extents = found
        if declared and declared != fixed:
            fields["type"].report(f"the blob holds {fixed}, not {declared}")
        return fixed.holding(extents)


def _cast(stored: Stored, item: Item) -> Stored:
    (source, shape), extents = stored
    target = DTYPES[item.choice(list(DTYPES))]
    if target == source:
        return stored
    if not (is_float(target) or np.can_cast(source, target)):
        item.report(f"{target.name} cannot hold every {source.name}; convert the file instead")
    contents = Converted(cast("tuple[Extent, ...]", extents), source, target)
    return Stored(Tensor(target, shape), contents)


def _find(index: _Index, key: Item, stack: Item | None) -> tuple[_Fixed, tuple[Extent, ...]] | None:
    if (pattern := key.string()) is None:
        return None
    if stack and (type(stack.value) is not int or stack.value < 1 or "{}" not in pattern):
        stack.report("must be a positive integer, with {} in 'key' where the numbers go")
        return None
    parts: list[tuple[_Fixed, Extent]] = []
    for number in range(stack.value if stack else 1):
        name = pattern.replace("{}", str(number)) if stack else pattern
        if name not in index.entries:
            key.report(f"the blob has no tensor {brief(name)}{did_you_mean(name, index.entries)}")
            return None
        if (part := index.find(name)) is None:
            key.report(f"{brief(name)} is malformed, or of a type that is not supported")
            return None
        if parts and part[0] != parts[0][0]:
            key.report(f"cannot stack {brief(name)}, a {part[0]}, on {parts[0][0]}")
            return None
        parts.append(part)
    dtype, shape = parts[0][0]
    shape = (len(parts), *shape) if stack else shape or (1,)
    return _Fixed(dtype, shape), tuple(extent for _, extent in parts)


def _fixed_type(name: str, item: Item) -> _Fixed | None:
    if (declared := item.type()) is None:
        return None
    dtype, shape = declared[0], declared[1] or (ONE,)
    sizes = tuple(size.constant for size in shape if size.constant is not None)
    if len(sizes) < len(shape):
        item.report("constants and state have a fixed shape, with no dims or scalars in it")
        return None
    byte_size(name, dtype, sizes)
    return _Fixed(dtype, sizes)


def _inline(name: str, fields: Fields, fixed: _Fixed) -> Stored | None:
    if data := fields.get("data"):
        if data.refuse_file():
            return None
        with data.converting():
            array = to_array(data.value, fixed.dtype, name)
            if array.shape == fixed.shape or (array.ndim <= 1 and array.nbytes == fixed.size):
                return fixed.holding(array.tobytes())
            data.report(f"has shape {list(array.shape)}, but the type is {fixed}")
        return None
    element = bytes(fixed.dtype.itemsize)
    if fill := fields.get("fill"):
        with fill.converting():
            element = encode(fill.value, fixed.dtype, name)
    return fixed.holding(Repeated(element, fixed.size))
