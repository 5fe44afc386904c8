"""The types of a document's tensors, with their sizes as expressions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

Document: TypeAlias = MutableMapping[str, Any]

_SECTIONS = ("inputs", "outputs", "buffers", "constants", "state")
_SUBSCRIPTED = re.compile(r"\s*(\w+)\s*(?:\[(.*)\])?\s*", re.DOTALL)


class Array(NamedTuple):
    """A tensor or a slice, with a type that the document does not spell out."""

    tensor: str
    type: str
    """Such as `float32[n, 3]`."""


class Tensor(NamedTuple):
    reference: str
    dtype: str
    shape: list[str]

    @property
    def itemsize(self) -> int:
        return int(re.sub(r"\D", "", self.dtype) or 8) // 8

    def strides(self, axes: int) -> list[str]:
        """In bytes, of its first axes."""
        return [product([self.itemsize, *self.shape[axis + 1 :]]) for axis in range(axes)]


def declared_tensor(document: Document, given: Any) -> Tensor:
    if isinstance(given, Array):
        return Tensor(given.tensor, *_read_type(given.type))
    reference = _SUBSCRIPTED.fullmatch(given) if isinstance(given, str) else None
    sections = (document.get(section, {}) for section in _SECTIONS)
    declared = next(
        (each[reference[1]] for each in sections if reference and reference[1] in each), None
    )
    spelt = declared.get("type") if isinstance(declared, Mapping) else declared
    if not (reference and spelt):
        raise TypeError(f"the document gives no type for {given!r}: declare it, or pass an Array")
    dtype, (rows, *inner) = _read_type(spelt)
    if reference[2] is not None and ":" not in reference[2]:
        return Tensor(given, dtype, inner)
    if reference[2] is not None:
        start, stop = (
            f"{rows} {bound}" if re.fullmatch(r"-\s*\d+", bound) else bound
            for bound in map(str.strip, reference[2].split(":", 1))
        )
        rows = f"({stop or rows}) - ({start or 0})"
    return Tensor(given, dtype, [rows, *inner])


def _read_type(text: str) -> tuple[str, list[str]]:
    if not (found := _SUBSCRIPTED.fullmatch(text)):
        raise TypeError(f"{text!r} is not a type such as float32[n, 3]")
    shape, depth = [""], 0
    for character in found[2] or "1":
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            shape.append("")
        else:
            shape[-1] += character
    return found[1], [size.strip() for size in shape]


def product(factors: Iterable[object]) -> str:
    kept = [str(factor) for factor in factors if str(factor) != "1"]
    return " * ".join(each if each.isalnum() else f"({each})" for each in kept) or "1"
