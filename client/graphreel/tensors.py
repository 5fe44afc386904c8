"""NumPy arrays to and from safetensors bodies, without copying large ones."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphreel.arguments import invalid

MEDIA_TYPE = "application/x-safetensors"
WORTH_COPYING = 64 << 10
"""Up to so many bytes, a copy takes less time than sending the data from where it lies."""

_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_TAGS = {name: tag for tag, name in _NAMES.items()}
_HEADER_SIZE = struct.Struct("<Q")
_parse = msgspec.json.Decoder().decode


def declared_types(section: Mapping[str, Any]) -> dict[str, str]:
    """The element type of each declaration in a section of a pipeline that states one."""
    types = {
        name: declaration if isinstance(declaration, str) else declaration.get("type")
        for name, declaration in section.items()
    }
    return {name: text.partition("[")[0].strip() for name, text in types.items() if text}


def encode(values: Mapping[str, ArrayLike], types: Mapping[str, str]) -> list[bytes | memoryview]:
    """The pieces of a body that holds `values`, each converted to its type if it has one."""
    arrays = []
    for name, value in values.items():
        wanted = types.get(name)
        if not (type(value) is np.ndarray and wanted and value.dtype is _dtype(wanted)):
            value = convert(name, value, wanted)
        arrays.append((name, value))
    if len(arrays) > 1:
        arrays.sort(key=lambda pair: -pair[1].itemsize)  # Widest first keeps every tensor aligned.
    layout = []
    pieces: list[bytes | memoryview] = []
    for name, array in arrays:
        layout.append((name, array.dtype, array.shape))
        is_small = array.nbytes <= WORTH_COPYING
        pieces.append(array.tobytes() if is_small else array.ravel().view(np.uint8).data)
    return [_header(*layout), *pieces]


def decode(body: bytearray) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """The tensors of a reply, as views of its body, and the reply's other members."""
    start = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(body)[0]
    header = _parse(body[_HEADER_SIZE.size : start])
    rest = _parse(header.pop("__metadata__")["reply"])
    for name, entry in header.items():
        dtype, offset = _dtype(_NAMES[entry["dtype"]]), start + entry["data_offsets"][0]
        header[name] = np.ndarray(entry["shape"], dtype, body, offset)
    return header, rest


@lru_cache(1024)
def _header(*tensors: tuple[str, np.dtype[Any], tuple[int, ...]]) -> bytes:
    header, end = {}, 0
    for name, dtype, shape in tensors:
        if not isinstance(name, str):
            raise invalid(None, f"tensors go by name, and {name!r} is not one")
        offsets = [end, end := end + dtype.itemsize * math.prod(shape)]
        header[name] = {"dtype": _TAGS[dtype.name], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _HEADER_SIZE.pack(len(text)) + text


@cache
def _dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError("bfloat16 tensors need the ml-dtypes package") from error
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def convert(name: str, value: ArrayLike, wanted: str | None) -> NDArray[Any]:
    """`value` as an array of type `wanted`. Only the rounding of a float may change a value."""
    try:
        array = np.asarray(value, order="C")
        wanted = wanted or array.dtype.name
        if value is None:
            raise TypeError("it is None; leave an input out to get its default")
        if wanted not in _TAGS:
            raise TypeError(f"its elements are {wanted}")
        if array.dtype == (dtype := _dtype(wanted)):
            return array
        if array.dtype.kind not in "biufO" and array.dtype.name != "bfloat16":
            raise TypeError(f"its elements are {array.dtype}")
        if dtype.kind in "biu" and array.dtype.kind == "f" and not isinstance(value, np.ndarray):
            array = np.asarray(value, object)  # NumPy reads [2**63 + 1, 1] as floats.
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        if dtype.kind in "biu":
            changed = cast != array
        else:
            changed = ~np.isfinite(cast) & (array == array) & (abs(array) != math.inf)
        if changed.any():
            raise ValueError(f"it holds {array[changed].flat[0]}")
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        expected = wanted if wanted in _TAGS else "numbers"
        raise invalid(name, f"'{name}' cannot be sent as {expected}: {error}", expected) from error
    return cast
