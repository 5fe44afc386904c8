"""A pipeline document on its way to the server: its NumPy arrays become data or blobs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphreel import tensors
from graphreel.arguments import invalid

Pieces = list[bytes | memoryview]

_MOST_INLINE = 4096
_KEY = "data"


def split_arrays(document: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Pieces]]:
    """The document with its arrays declared as constants or state, and the blobs that it needs."""
    plain, blobs = dict(document), dict[str, Pieces]()
    for section in ("constants", "state"):
        if isinstance(members := plain.get(section), Mapping):
            plain[section] = {name: _declare(name, each, blobs) for name, each in members.items()}
    return plain, blobs


def to_json(document: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(document, default=_plain).encode()
    except (RecursionError, TypeError, ValueError) as error:
        raise invalid("pipeline", f"the document has no JSON form: {error}") from error


def digest_of(pieces: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return f"sha256:{digest.hexdigest()}"


def _declare(name: str, declaration: Any, blobs: dict[str, Pieces]) -> Any:
    if isinstance(declaration, np.ndarray | np.generic):
        declaration = {"data": declaration}
    array = declaration.get("data") if isinstance(declaration, Mapping) else None
    if not isinstance(array, np.ndarray | np.generic):
        return declaration
    shape = ", ".join(map(str, array.shape or (1,)))
    declared = {"type": f"{array.dtype.name}[{shape}]", **declaration}
    if not isinstance(declared["type"], str):
        return declared  # For the server to refuse.
    converted = tensors.convert(name, array, tensors.declared_types({name: declared}).get(name))
    if array.size <= _MOST_INLINE:
        return declared | {"data": np.atleast_1d(array)}
    del declared["data"]
    pieces = tensors.encode({_KEY: converted}, {})
    if array.ndim > 1:
        declared["key"] = _KEY  # With the header, the server checks the shape too.
    else:
        del pieces[0]
    declared["blob"] = digest_of(pieces)
    blobs[declared["blob"]] = pieces
    return declared


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")
