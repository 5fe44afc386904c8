"""Answers a request with the reply of the replica that owns its pipeline's state."""

from __future__ import annotations

from app.api.forward import Forwarder
from app.fastpath.connection import Connection
from app.store.ownership import Elsewhere
from app.wire.documents import Bytes


async def relay(
    forwarder: Forwarder, owner: Elsewhere, connection: Connection, body: Bytes
) -> bool:
    """False if the owner has gone and nothing ran, so the request should start over."""
    head = connection.head
    assert head
    target = (head.raw_path + b"?" * bool(head.query) + head.query).decode("latin-1")
    reply = await forwarder.forward(owner, head.method, target, head.headers, body)
    if reply is None:
        return False
    headers = "".join(f"{name}: {value}\r\n" for name, value in reply.headers)
    connection.respond(reply.status, headers.encode("latin-1"), [reply.body])
    return True
