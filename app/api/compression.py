"""Compressed bodies, in and out."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable

from app.api.head import Head, preferences
from app.api.limits import Limit
from app.fastpath.connection import Connection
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


def inflating(
    handle: Callable[[Connection, Bytes], None], coding: str, limit: Limit
) -> Callable[[Connection, Bytes], None]:
    """`handle`, for a compressed body."""

    async def inflate(connection: Connection, body: Bytes) -> None:
        """In short steps, each paid for from the limit and the budget."""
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
            connection.hold(len(piece))
            whole += piece
            await asyncio.sleep(0)
        if position < len(body):
            raise unreadable(f"{len(body) - position} bytes follow the end of the {coding} body")
        handle(connection, memoryview(whole))

    return lambda connection, body: connection.run(inflate(connection, body))


async def respond_compressed(
    connection: Connection, coding: str, headers: bytes, body: bytes
) -> None:
    def compress() -> bytes:
        return zlib.compress(body, 1, _WINDOW_BITS[coding])

    packed = compress() if len(body) < _STEP // 16 else await asyncio.to_thread(compress)
    connection.respond(200, b"%bcontent-encoding: %b\r\n" % (headers, coding.encode()), [packed])
