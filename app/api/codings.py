"""Compressed bodies, in and out."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable
from functools import partial

from app.api.head import Head, preferences
from app.api.limits import Limit
from app.wire.documents import Bytes, unreadable
from gpu.pipeline.types import brief

_WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}
_STEP = 256 << 10


def body_coding(head: Head) -> str | None:
    coding = head.headers.get("content-encoding", "identity").lower()
    if coding == "identity":
        return None
    if coding not in _WINDOW_BITS:
        hint = "Use gzip or deflate, or no compression."
        raise unreadable(f"the Content-Encoding {brief(coding)} is not supported", hint, 415)
    return coding


def reply_coding(head: Head) -> str | None:
    weights = preferences(head.headers.get("accept-encoding", ""))
    return next((coding for coding in _WINDOW_BITS if weights.get(coding, 0) > 0), None)


async def inflate(body: Bytes, coding: str, limit: Limit, hold: Callable[[int], None]) -> Bytes:
    """Inflates in short steps, each paid for from the limit and, by `hold`, from the budget."""
    stream = zlib.decompressobj(_WINDOW_BITS[coding])
    whole = bytearray()
    position = 0
    while not stream.eof:
        given = body[position : position + _STEP]
        try:
            piece = stream.decompress(given, _STEP)
        except zlib.error as error:
            raise unreadable(f"the body is not {coding}: {error}") from None
        if not given and not piece:
            raise unreadable(f"the {coding} body ends early")
        position += len(given) - len(stream.unused_data or stream.unconsumed_tail)
        limit.check(len(whole) + len(piece))
        hold(len(piece))
        whole += piece
        await asyncio.sleep(0)
    if position < len(body):
        raise unreadable(f"{len(body) - position} bytes follow the end of the {coding} body")
    return memoryview(whole)


async def compress(body: bytes, coding: str) -> bytes:
    packing = partial(zlib.compress, body, 1, _WINDOW_BITS[coding])
    return packing() if len(body) < _STEP // 16 else await asyncio.to_thread(packing)
