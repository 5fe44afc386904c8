"""Tensors as JSON lists, with no Python object made for each number."""

from __future__ import annotations

import contextvars
import math
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import orjson
import simdjson
from numpy import frombuffer  # Looking up one of NumPy's names is slow enough to show.

from app.wire.documents import Bytes, read_document
from gpu.errors import Failure
from gpu.pipeline.types import DTYPES, MAX_RANK, Array, DType, is_float, is_integer, to_array

_FLOAT32, _FLOAT64 = DTYPES["float32"], DTYPES["float64"]

# How simdjson reads the numbers of each type, and whether the cast to it raises on overflow.
_READ_AS = {
    **dict.fromkeys(DTYPES.values(), ("i", DTYPES["int64"], False)),
    **{d: ("d", _FLOAT64, d.kind == "f") for d in DTYPES.values() if is_float(d)},
    DTYPES["uint64"]: ("u", DTYPES["uint64"], False),
}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_PARSER = simdjson.Parser()

# NumPy keeps its error state in a context variable. Entering this one is 20 times as quick as
# `np.errstate`.
_STRICT = contextvars.Context()
_STRICT.run(np.seterr, over="raise", under="ignore")

# The longest spelling of an element, with its comma.
_WIDTHS = {
    DTYPES["bool"]: len("false,"),
    **{d: len("-0.00000123456789,") for d in DTYPES.values() if is_float(d)},
    _FLOAT64: len("-1.2345678901234567e-308,"),
    **{d: len(f"{np.iinfo(d).min or np.iinfo(d).max},") for d in DTYPES.values() if is_integer(d)},
}

# The one float32 whose shortest spelling gives its neighbour when it is read as a float64 first,
# as nearly every client does.
_MISREAD, _SAFELY = b"7.038531e-26", b"7.0385307e-26"
_E, _N = b"en"  # Looking for one byte is far quicker than for a word.

_WRITTEN_AS_IS = {_FLOAT32, _FLOAT64, *filter(is_integer, DTYPES.values())}
_NON_FINITE = (b'"NaN"', b'"Infinity"', b'"-Infinity"')


def read_tensor(text: bytes, dtype: DType, field: str, body: Bytes) -> Array:
    """Reads `text`, which was cut from `body`. Anything unusual goes to `to_array`."""
    letter, wide, is_checked = _READ_AS[dtype]
    try:
        parsed: Any = _PARSER.parse(text)
        numbers = frombuffer(parsed.as_buffer(of_type=letter), wide)
        if text.find(b"[", 1) > 0:
            numbers = numbers.reshape(_shape_of(parsed, text))
        array = _STRICT.run(numbers.astype, dtype)
        if is_checked or (np.isfinite(array) if letter == "d" else array == numbers).all():
            return array
    except (AttributeError, TypeError, ValueError, RuntimeError, LookupError, ArithmeticError):
        pass
    parsed = None  # The parser is not free while a failure's traceback holds this.
    return to_array(_read_exactly(text, body), dtype, field)


def _shape_of(parsed: Any, text: bytes) -> list[int]:
    """That of nested lists, which simdjson flattens whether they are ragged or not."""
    shape = []
    while type(parsed) is simdjson.Array:
        shape.append(len(parsed))
        parsed = parsed[0]
    if len(shape) > MAX_RANK or text.translate(None, _NOT_STRUCTURE) != _structure(shape):
        raise ValueError("they are ragged")
    return shape


def _structure(shape: list[int]) -> bytes:
    """The brackets and commas of a tensor."""
    text = b""
    for length in reversed(shape):
        text = b"[%b%b]" % ((text + b",") * (length - 1), text)
    return text


def read_number(text: bytes, body: Bytes) -> object:
    """Whatever stands there; the engine checks it against the scalar's declaration."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return _read_exactly(text, body)


def _read_exactly(text: bytes, body: Bytes) -> object:
    try:
        return read_document(text)
    except Failure:
        read_document(body)  # Its failure gives the line and column that the client can find.
        raise


def write_tensor(array: Array) -> bytes:
    if (dtype := array.dtype) not in _WRITTEN_AS_IS:
        # A kernel may have stored any byte as a bool.
        array = array.view(np.uint8) != 0 if dtype.kind == "b" else array.astype(_FLOAT32)
    text = orjson.dumps(array, None, orjson.OPT_SERIALIZE_NUMPY)
    if _E in text and array.dtype == _FLOAT32:
        text = text.replace(_MISREAD, _SAFELY)
    if _N not in text:
        return text
    odd = array[~np.isfinite(array)]  # Each of these came out as null.
    words = [_NON_FINITE[i] for i in np.where(np.isnan(odd), 0, np.where(odd > 0, 1, 2)).tolist()]
    return b"".join(chain.from_iterable(zip(text.split(b"null"), [*words, b""], strict=True)))


def write_flat(array: Array) -> bytes:
    """A tensor as the inference protocol spells it, in one list."""
    return write_tensor(array.ravel())


@lru_cache(1024)
def longest_text(dtype: DType, shape: tuple[int, ...]) -> int:
    """The most bytes that `write_tensor` can give."""
    size, lists = math.prod(shape) * _WIDTHS[dtype], 1
    for length in shape:
        size += lists * len("[],")
        lists *= length
    return size
