"""Decodes a request apart from its tensors' text. What is left of the JSON is its skeleton.

Merely skipping a long list costs as much as parsing it. And a client mostly repeats its skeleton.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable
from typing import Generic

import msgspec
from msgspec import Raw

from app.wire.documents import Bytes, Shaped, decode
from gpu.process.json_text import parse_json

_STAND_IN = b'"%b"' % secrets.token_hex(8).encode()
_MOST_MEMBERS = 256
_SHORT = 2048
_REMEMBER_EVERY = 16
"""Not each time, or a client whose skeleton does change would pay for it."""
_QUOTE = ord('"')
_SPACE = b" \t\r\n"
_encode = msgspec.json.Encoder().encode


class SkeletonDecoder(Generic[Shaped]):
    def __init__(
        self, structure: type[Shaped], marker: bytes, tensors: Callable[[Shaped], Iterable[Raw]]
    ) -> None:
        """`marker` is how a tensor's key ends, and `tensors` lists a request's in their order."""
        self._decoder = msgspec.json.Decoder(structure)
        self._marker = marker
        self._tensors = tensors
        self._other_keys = tuple(
            b'"' + name.encode() for name in getattr(structure, "__struct_fields__", ())
        )
        self._template: tuple[bytes, bytes, Shaped | None] = b"", b"", None
        """The text before and after the one tensor of a recent request, and that request."""
        self._decoded = 0

    def decode(self, body: Bytes) -> tuple[Shaped, list[bytes]]:
        """The request, which others may share, and each tensor's text, which is not checked yet."""
        if type(body) is not bytes:
            body = bytes(body)
        before, after, request = self._template
        if request and body.startswith(before) and body.endswith(after):
            text = body[len(before) : -len(after)]
            if text and _QUOTE not in text:
                return request, [text]

        skeleton, cuts = (body, []) if len(body) < _SHORT else self._cut(body)
        try:
            request = self._decoder.decode(skeleton)
            texts = [*map(bytes, self._tensors(request))]
            # The decoder takes the last of two members of one name. Then some colon goes missing.
            if _encode(request).count(b":") != skeleton.count(b":"):
                parse_json(skeleton)
            if cuts and texts.count(_STAND_IN) != len(cuts):
                raise ValueError("some other member was cut out")
        except (ValueError, msgspec.DecodeError, RecursionError):
            # This says what is wrong with the body, if anything.
            request = decode(self._decoder, body)
            return request, [*map(bytes, self._tensors(request))]
        if self._decoded % _REMEMBER_EVERY == 0 and len(texts) == 1 and len(skeleton) < _SHORT:
            self._remember(request, skeleton, texts[0])
        self._decoded += 1
        if cuts:
            cuts.reverse()
            texts = [cuts.pop() if text == _STAND_IN else text for text in texts]
        return request, texts

    def _remember(self, request: Shaped, skeleton: bytes, tensor: bytes) -> None:
        before, _, after = skeleton.partition(tensor)
        if skeleton.rfind(tensor) == len(before):  # Else the same text stands elsewhere too.
            self._template = before, after, request

    def _cut(self, body: bytes) -> tuple[bytes, list[bytes]]:
        """The skeleton, and the values that have a stand-in there since they look like tensors."""
        pieces, texts = [], []
        start = end = members = 0
        while (key := body.find(self._marker, start)) >= 0 and members < _MOST_MEMBERS:
            members += 1
            start = key + len(self._marker)
            if not body.endswith(self._other_keys, 0, key) and (stop := _end_of_value(body, start)):
                value = body[start:stop].lstrip(_SPACE)
                pieces.append(body[end : stop - len(value)])
                texts.append(value)
                start = end = stop
        return _STAND_IN.join([*pieces, body[end:]]), texts


def _end_of_value(body: bytes, start: int) -> int:
    """That of a member's value which has no string or object in it, or else 0."""
    if (quote := body.find(b'"', start)) < 0:
        quote = len(body)
    if (brace := body.find(b"}", start, quote)) >= 0:
        return brace
    comma = body.rfind(b",", start, quote)
    if comma < 0 or body[comma + 1 : quote].strip():
        return 0
    is_open = body.find(b"[", start, comma) >= 0 and not body.endswith(b"]", start, comma)
    return 0 if is_open else comma
