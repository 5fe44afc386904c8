"""Tensors as JSON lists, with no Python object made for each number."""

from __future__ import annotations

import contextvars
import math
import re
import secrets
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain

import msgspec
import numpy as np
import orjson
import simdjson

from app.wire.documents import Bytes, Shaped, decode, read_document
from gpu.pipeline.types import DTYPES, MAX_RANK, Array, DType, is_float, is_integer, to_array
from gpu.process.json_text import parse_json

_FLOAT32, _FLOAT64 = DTYPES["float32"], DTYPES["float64"]

# How simdjson reads the numbers of each type: as double, int64 or uint64.
_READ_AS = {
    **{d: ("d", _FLOAT64) if is_float(d) else ("i", DTYPES["int64"]) for d in DTYPES.values()},
    DTYPES["uint64"]: ("u", DTYPES["uint64"]),
}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_PARSER = simdjson.Parser()
_encode = msgspec.json.Encoder().encode

_LONG_LIST = 1024
_LIST_START = re.compile(rb"\s*\[")
_MOST_MEMBERS = 256
_TAG = secrets.token_hex(8).encode()
_STAND_IN = re.compile(rb'\[\{"%b":\d+\}\]' % _TAG)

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

_NON_FINITE = (b'"NaN"', b'"Infinity"', b'"-Infinity"')


def decode_around_lists(
    decoder: msgspec.json.Decoder[Shaped], body: Bytes
) -> tuple[Shaped, Callable[[msgspec.Raw], bytes]]:
    """A request, and what gives the text of its `Raw` members.

    Merely skipping a long list costs as much as parsing it, so the decoder sees stand-ins.
    """
    text = bytes(body)
    text_of: Callable[[msgspec.Raw], bytes] = bytes
    if len(text) > _LONG_LIST:
        text, lifted = _lift_long_lists(text)
        text_of = partial(_put_back, lifted)
    try:
        request = decoder.decode(text)
        # The decoder takes the last of two members of one name. Then some colon goes missing.
        if _encode(request).count(b":") != text.count(b":"):
            parse_json(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        # The body is at fault, or we cut it in the wrong place.
        return decode(decoder, body), bytes
    return request, text_of


def _put_back(lifted: dict[bytes, bytes], raw: msgspec.Raw) -> bytes:
    text = bytes(raw)
    return lifted.get(text) or _STAND_IN.sub(lambda found: lifted[found[0]], text)


def _lift_long_lists(text: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """A long stretch from one colon to the next is a member's value: most likely a tensor."""
    skeleton: list[bytes] = []
    lifted = {}
    copied = 0
    start = text.find(b":") + 1
    for _ in range(_MOST_MEMBERS):
        following = text.find(b":", start) + 1 or len(text)
        if following - start > _LONG_LIST and (opening := _LIST_START.match(text, start)):
            start = opening.end() - 1
            brace = text.find(b"}", start, following)
            end = text.rfind(b"]", start, following if brace < 0 else brace) + 1
            if end and text.find(b'"', start, end) < 0:
                stand_in = b'[{"%b":%d}]' % (_TAG, start)
                lifted[stand_in] = text[start:end]
                skeleton += text[copied:start], stand_in
                copied = end
        if (start := following) == len(text):
            break
    return b"".join([*skeleton, text[copied:]]), lifted


def read_tensor(text: bytes, dtype: DType, field: str) -> Array:
    try:
        array = _read_plain_numbers(text, dtype)
    except (TypeError, ValueError, RuntimeError, LookupError, ArithmeticError):
        array = None
    return to_array(read_document(text), dtype, field) if array is None else array


def _read_plain_numbers(text: bytes, dtype: DType) -> Array | None:
    """Gives up at anything unusual, for `to_array` to accept or to explain."""
    letter, wide = _READ_AS[dtype]
    parsed = _PARSER.parse(text)
    if type(parsed) is not simdjson.Array:
        return None
    numbers = np.frombuffer(parsed.as_buffer(of_type=letter), wide)  # type: ignore[arg-type]
    if text.find(b"[", 1) > 0:  # It was flattened, ragged or not.
        shape = []
        while type(parsed) is simdjson.Array:
            shape.append(len(parsed))
            parsed = parsed[0]
        numbers = numbers.reshape(shape)
        if len(shape) > MAX_RANK or text.translate(None, _NOT_STRUCTURE) != _structure(shape):
            return None
    array = _STRICT.run(numbers.astype, dtype)
    if dtype.kind == "f":  # Only these casts raise on overflow.
        return array
    fits = np.isfinite(array).all() if wide is _FLOAT64 else np.array_equal(array, numbers)
    return array if fits else None


def _structure(shape: list[int]) -> bytes:
    """The brackets and commas of a tensor."""
    text = b""
    for length in reversed(shape):
        text = b"[%b%b]" % ((text + b",") * (length - 1), text)
    return text


def read_number(text: bytes) -> object:
    """Whatever stands there; the engine checks it against the scalar's declaration."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return read_document(text)


def write_tensor(array: Array) -> bytes:
    kind = array.dtype.kind
    if kind == "b":
        array = array.view(np.uint8) != 0  # A kernel may have stored any byte.
    elif kind not in "iu" and array.itemsize == 2:
        array = array.astype(_FLOAT32)
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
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
