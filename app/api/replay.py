"""A replay over either protocol: body, engine, reply. The usual request makes no task."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from app.api.codings import compress
from app.api.context import Context
from app.api.json_process import LARGE_JSON
from app.api.problems import content_type
from app.engine.pipeline import Pipeline
from app.engine.replay import Outcome
from app.scheduler.tasks import spawn
from app.wire import inference, safetensors
from app.wire.documents import JSON, Bytes
from app.wire.replay import InputSpec, OutputSpec, ReplayRequest, ReplyWriter, Result
from gpu.errors import Failure, as_failure

HEADER_LENGTH = "inference-header-content-length"

_CONTENT_TYPES = {
    each: content_type(each) for each in (JSON, safetensors.MEDIA_TYPE, inference.BINARY)
}
_JSON_SIZE = b"%b: %%d\r\n" % HEADER_LENGTH.encode()


class Exchange(Protocol):
    """A request whose body has been read. It ends with one call of `respond` or `fail`."""

    hung_up: bool

    def hold(self, size: int) -> None:
        """Takes bytes from the server's budget until the reply has left, or raises."""

    def respond(self, status: int, headers: bytes, parts: list[Bytes]) -> None:
        """Sends header lines and a body. No part is looked at again once this returns."""

    def fail(self, error: Exception, pipeline: str | None = None) -> None: ...


@dataclass(frozen=True, slots=True)
class ReplayEndpoint:
    """Serves the replays that have one head."""

    context: Context
    name: str
    read: Callable[[InputSpec, Bytes], ReplayRequest]
    json_size: int | None
    """How much of the body is JSON; None for all."""
    coding: str | None = None
    """How to compress the reply."""

    def handle(self, exchange: Exchange, body: Bytes) -> None:
        context = self.context
        pipeline = context.registry.loaded.get(self.name)
        if pipeline is None or (len(body) > LARGE_JSON and self._is_large(body)):
            self.go_on(exchange, self._handle_slowly(exchange, body))
            return
        try:
            request = self.read(pipeline.program.inputs, body)
        except Exception as error:
            exchange.fail(_blamed(error, pipeline))
        else:
            context.engine.replay(pipeline, request, _Call(self, exchange, request))

    def go_on(self, exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
        """Goes on with a request in a task. What the task raises is the reply."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                exchange.fail(error, self.name)

        spawn(guarded())

    async def _handle_slowly(self, exchange: Exchange, body: Bytes) -> None:
        context = self.context
        pipeline = await context.registry.get(self.name)
        try:
            if self._is_large(body):
                request = await context.json_process.read(self.read, pipeline.program.inputs, body)
            else:
                request = self.read(pipeline.program.inputs, body)
        except Exception as error:
            raise _blamed(error, pipeline) from error.__cause__
        pipeline = await context.registry.get(self.name)  # It may have been replaced meanwhile.
        context.engine.replay(pipeline, request, _Call(self, exchange, request))

    def _is_large(self, body: Bytes) -> bool:
        return (len(body) if self.json_size is None else self.json_size) > LARGE_JSON


def _blamed(error: Exception, pipeline: Pipeline) -> Failure:
    pipeline.blame(failure := as_failure(error))
    return failure


class _Call(Struct):
    """The engine's caller."""

    endpoint: ReplayEndpoint
    exchange: Exchange
    request: ReplayRequest
    writer: ReplyWriter | None = None

    def expect(self, outputs: OutputSpec) -> None:
        """Pays for the reply before anything runs, so that no state steps and is then refused."""
        self.writer = writer = outputs.writer_for(self.request.form)
        limits = self.endpoint.context.limits
        if (size := writer.text_size + writer.binary_size) > limits.any_reply:
            limits.json_reply.check(writer.text_size)
            limits.binary_reply.check(writer.binary_size)
        self.exchange.hold(size)

    def has_left(self) -> bool:
        return self.exchange.hung_up

    def finish(self, outcome: Outcome) -> None:
        endpoint, writer = self.endpoint, self.writer
        if not isinstance(outcome, Result):
            self.exchange.fail(outcome, endpoint.name)
            return
        assert writer
        try:
            if writer.text_size > LARGE_JSON:
                copies = {name: array.copy() for name, array in outcome.outputs.items()}
                result = replace(outcome, outputs=copies)
                endpoint.go_on(self.exchange, self._reply_slowly(writer, result))
                return
            texts = []
            for name in writer.text_outputs:
                texts.append(writer.text_of(outcome.outputs[name]))
            framed = writer.frame(self.request, outcome, texts)
        except Exception as error:
            self.exchange.fail(error, endpoint.name)
        else:
            self._reply(*framed)

    async def _reply_slowly(self, writer: ReplyWriter, result: Result) -> None:
        call = self.endpoint.context.json_process.call
        texts = [await call(writer.text_of, result.outputs[name]) for name in writer.text_outputs]
        self._reply(*writer.frame(self.request, result, texts))

    def _reply(self, media_type: str, json_size: int | None, parts: list[Bytes]) -> None:
        headers = _CONTENT_TYPES[media_type]
        if json_size is not None:
            headers += _JSON_SIZE % json_size
        if coding := self.endpoint.coding:
            self.endpoint.go_on(self.exchange, self._compressed(coding, headers, b"".join(parts)))
        else:
            self.exchange.respond(200, headers, parts)

    async def _compressed(self, coding: str, headers: bytes, body: bytes) -> None:
        headers += b"content-encoding: %b\r\n" % coding.encode()
        self.exchange.respond(200, headers, [await compress(body, coding)])
