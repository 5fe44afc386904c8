"""Reads the first values of constants and state."""

from __future__ import annotations

from collections.abc import Iterator

from gpu.errors import Code, Failure
from gpu.pipeline.plan import Contents, Converted, Extent, Repeated

_CHUNK = 8 << 20


def chunks(contents: Contents) -> Iterator[bytes]:
    """In pieces, so that a large tensor never stands whole in host memory."""
    if isinstance(contents, bytes):
        yield contents
    elif isinstance(contents, Repeated):
        element, size = contents
        for start in range(0, size, _CHUNK):
            yield element * (min(_CHUNK, size - start) // len(element))
    elif isinstance(contents, Converted):
        pieces = chunks(contents.extents)
        yield from map(contents.convert, [b"".join(pieces)] if contents.axes[1:] else pieces)
    else:
        for extent in contents:
            yield from _read(extent)


def size_of(contents: Contents) -> int:
    if isinstance(contents, bytes):
        return len(contents)
    if isinstance(contents, Repeated | Converted):
        return contents.size
    return sum(extent.size for extent in contents)


def _read(extent: Extent) -> Iterator[bytes]:
    try:
        with extent.path.open("rb") as file:
            file.seek(extent.offset)
            for start in range(0, extent.size, _CHUNK):
                wanted = min(_CHUNK, extent.size - start)
                chunk = file.read(wanted)
                if len(chunk) < wanted:
                    raise Failure(Code.Io, f"blob {extent.path.name} has been cut short")
                yield chunk
    except OSError as error:
        raise Failure(Code.Io, f"cannot read blob {extent.path.name}: {error.strerror}") from error
