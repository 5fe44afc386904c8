"""Every ASGI request passes here: access, limits, forwarding, and errors as problems."""

from __future__ import annotations

from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from app.api import problems
from app.api.exchange import AsgiExchange, response_of
from app.api.gate import Gate
from app.store.ownership import Elsewhere
from app.wire.documents import write_document
from gpu.errors import Code, Failure, as_failure


class GateMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] != "http":
            await WebSocketClose()(scope, receive, send)
        elif gate := scope["app"].state.gate:
            exchange = AsgiExchange(gate.context, scope, receive, send)
            try:
                await self._serve(gate, exchange, scope)
            except ClientDisconnect:
                pass
            finally:
                exchange.close()
        else:
            await _not_started()(scope, receive, send)

    async def _serve(self, gate: Gate, exchange: AsgiExchange, scope: Scope) -> None:
        head, failures = exchange.head, gate.context.failures
        scope["state"] = {**scope.get("state", {}), "exchange": exchange}
        scope["query_string"] = head.query.encode()
        try:
            gate.access.check_address(scope.get("server"))
            await exchange.admit(gate.admit(head))
            while not await self._answer(gate, exchange, scope):
                pass
        except ClientDisconnect:
            raise
        except Exception as error:
            if exchange.started:
                failures.record(as_failure(error))
                return
            pipeline = scope.get("path_params", {}).get("name")
            status, headers, parts = problems.report(failures, error, head.path, pipeline)
            # A client that is waiting, or has stalled, will not send the rest of its body.
            if exchange.unread and (status == 408 or "expect" in head.headers):
                headers += b"connection: close\r\n"
            await response_of(status, headers, parts)(scope, exchange.receive, exchange.send)

    async def _answer(self, gate: Gate, exchange: AsgiExchange, scope: Scope) -> bool:
        """False if the state's owner has gone and nothing ran, so the request should start over."""
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Elsewhere as owner:
            head = exchange.head
            target = quote(head.path) + "?" * bool(head.query) + head.query
            forward = gate.context.forwarder.forward
            reply = await forward(owner, head.method, target, head.headers, exchange.body)
            if reply is None:
                return False
            response = Response(reply.body, reply.status, dict(reply.headers))
            await response(scope, exchange.receive, exchange.send)
        return True


def _not_started() -> Response:
    hint = "Where it is mounted, run its `router.lifespan_context` from the outer lifespan."
    failure = Failure(Code.WorkerLost, "the application's lifespan is not running", hint=hint)
    return Response(write_document(failure.problem()), 503, media_type=problems.MEDIA_TYPE)
