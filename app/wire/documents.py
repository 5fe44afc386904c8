"""JSON documents: read strictly, with failures that say where, and written with no value lost."""

from __future__ import annotations

import json
import re
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from gpu.errors import Code, Failure
from gpu.pipeline.problems import child, did_you_mean
from gpu.pipeline.types import brief
from gpu.process.json_text import parse_json

Bytes: TypeAlias = bytes | memoryview
Shaped = TypeVar("Shaped")

JSON = "application/json"

_MAX_NESTING = 200
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)


def unreadable(detail: str, hint: str | None = None, status: int = 400) -> Failure:
    errors = [{"pointer": "", "detail": detail}]
    return Failure(Code.Validation, detail, hint=hint, status=status, errors=errors)


def read_document(body: Bytes) -> Any:
    """Plain values, in which a bare NaN or Infinity has become a string."""
    try:
        text = str(body, "utf-8-sig")
        value = parse_json(text)
        if text.count("[") + text.count("{") > _MAX_NESTING:
            _check_nesting(value)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # Half a pair is not text.
    except (ValueError, RecursionError) as error:
        reason = f"it nests over {_MAX_NESTING} deep" if type(error) is RecursionError else error
        raise unreadable(
            f"the body cannot be read as JSON: {reason if body else 'it is empty'}",
            "Send JSON in UTF-8. A binary body needs the header that names its form.",
        ) from None
    return value


def _check_nesting(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(_MAX_NESTING + 1):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [item for items in members for item in items if type(item) in (dict, list)]
    if level:
        raise RecursionError


def decode(decoder: msgspec.json.Decoder[Shaped], body: Bytes, pointer: str = "") -> Shaped:
    """Reads a document of a known structure. Its `Raw` members are left as text."""
    try:
        # Bare NaN and a byte-order mark pass here, and all else gets a precise failure.
        return decoder.decode(msgspec.json.encode(read_document(body)))
    except msgspec.ValidationError as error:
        raise _misshapen(str(error), decoder.type, pointer) from None


def _misshapen(message: str, structure: Any, root: str) -> Failure:
    detail, _, path = message.partition(" - at `$")
    pointer = child(root, *re.findall(r"\w+", path))
    if unknown := _UNKNOWN_FIELD.fullmatch(detail):
        detail = f"unknown member {brief(unknown[1])}"
        if pointer == root:
            detail += did_you_mean(unknown[1], structure.__struct_fields__)
        pointer = child(pointer, unknown[1][:80])
    elif detail.startswith("Invalid enum value"):  # `mode` is the only one.
        detail = "must be graph, eager, check or profile"
    errors = [{"pointer": pointer, "detail": detail[:200]}]
    return Failure(Code.Validation, f"{pointer or 'the body'}: {detail[:200]}", errors=errors)


def write_document(value: object) -> bytes:
    """For documents and failures. Tensors have `app.wire.lists`."""
    try:
        return _WRITER.encode(value).encode(errors="replace")
    except ValueError:  # It holds a number that JSON lacks.
        return write_document(json.loads(json.dumps(value, default=_plain), parse_constant=str))


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


_WRITER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
)
