"""NumPy arrays to and from safetensors bodies, without copying their data."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphreel.errors import InvalidParameter

MEDIA_TYPE = "application/x-safetensors"

_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_TAGS = {name: tag for tag, name in _NAMES.items()}
_HEADER_SIZE = struct.Struct("<Q")


def declared_types(section: Mapping[str, Any]) -> dict[str, str]:
    """The element type of each declaration in a section of a pipeline that states one."""
    types = {
        name: declaration if isinstance(declaration, str) else declaration.get("type")
        for name, declaration in section.items()
    }
    return {name: text.partition("[")[0].strip() for name, text in types.items() if text}


def encode(values: Mapping[str, ArrayLike], types: Mapping[str, str]) -> list[bytes | memoryview]:
    """The pieces of a body that holds `values`, each converted to its type if it has one."""
    arrays = [(name, *_convert(name, value, types.get(name))) for name, value in values.items()]
    arrays.sort(key=lambda entry: -entry[2].itemsize)  # Widest first keeps every tensor aligned.
    header, end = {}, 0
    for name, tag, array in arrays:
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": tag, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = (array.reshape(-1).view(np.uint8).data for _, _, array in arrays)
    return [_HEADER_SIZE.pack(len(text)) + text, *data]


def decode(body: memoryview) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """The tensors of a reply, as views of its body, and the reply's other members."""
    start = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(body)[0]
    header = json.loads(bytes(body[_HEADER_SIZE.size : start]))
    metadata = header.pop("__metadata__")
    tensors = {}
    for name, entry in header.items():
        dtype, shape = _dtype(_NAMES[entry["dtype"]]), entry["shape"]
        flat = np.frombuffer(body, dtype, math.prod(shape), start + entry["data_offsets"][0])
        tensors[name] = flat.reshape(shape)
    return tensors, json.loads(metadata["reply"])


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


def _convert(name: str, value: ArrayLike, wanted: str | None) -> tuple[str, NDArray[Any]]:
    """Floats may be rounded. Any other change of value is refused, as the server would."""
    try:
        array = np.asarray(value, order="C")
        wanted = wanted or array.dtype.name
        tag, dtype = _TAGS[wanted], _dtype(wanted)
        if array.dtype == dtype:
            return tag, array
        if value is None:
            raise TypeError("it is None; leave an input out to get its default")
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
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        expected = wanted if wanted in _TAGS else "numbers"
        problem = {
            "code": "InvalidParameter",
            "status": 422,
            "title": "An argument or input does not fit",
            "detail": f"'{name}' cannot be sent as {expected}: {error}",
            "stage": "validate",
            "field": name,
            "expected": expected,
        }
        raise InvalidParameter(problem) from error
    return tag, cast
