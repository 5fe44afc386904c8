"""The replay path of both protocols: body, engine, reply. The usual request makes no task."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from app.api.compression import respond_compressed
from app.api.forward import Forwarder
from app.api.json_process import LARGE_JSON, JsonProcess
from app.api.limits import Limits
from app.api.problems import as_failure
from app.api.relay import relay
from app.engine.core import Engine
from app.engine.pipeline import Pipeline
from app.engine.replay import Options, Outcome, Result
from app.fastpath.connection import Connection
from app.store.ownership import Elsewhere
from app.wire.documents import Bytes
from app.wire.replay import Form, Replay, Signature
from gpu.pipeline.plan import Region


@dataclass(frozen=True, slots=True)
class ReplayRoute:
    engine: Engine
    limits: Limits
    helper: JsonProcess
    forwarder: Forwarder
    name: str
    read: Callable[[Signature, Bytes], Replay]
    json_size: int | None
    """How much of the body is JSON; None for all."""
    coding: str | None = None
    """How to compress the reply."""

    def handle(self, connection: Connection, body: Bytes) -> None:
        call = _Call(self, connection, body)
        pipeline = self.engine.loaded.get(self.name)
        if pipeline is None or (len(body) > LARGE_JSON and self.is_large(body)):
            connection.run(call.start_slowly(), self.name)
            return
        try:
            replay = self.read(pipeline.program.inputs, body)
        except Exception as error:
            call.refuse(pipeline, error)
            return
        if replay.restarts:
            connection.run(call.start_slowly(), self.name)
        else:
            self.engine.replay(pipeline, replay.inputs, call.options(replay), call.done)

    def is_large(self, body: Bytes) -> bool:
        return (len(body) if self.json_size is None else self.json_size) > LARGE_JSON


class _Call:
    __slots__ = ("body", "connection", "form", "route", "text_size")

    form: Form
    text_size: int

    def __init__(self, route: ReplayRoute, connection: Connection, body: Bytes) -> None:
        self.route = route
        self.connection = connection
        self.body = body

    def options(self, r: Replay) -> Options:
        self.form = r.form
        return Options(r.mode, r.outputs, r.launches, r.session, r.if_version, self)

    def refuse(self, pipeline: Pipeline, error: Exception) -> None:
        failure = as_failure(error)
        pipeline.blame(failure)
        self.connection.fail(failure)

    def fits(self, outputs: Mapping[str, Region]) -> None:
        """Pays for the reply before anything runs, so that no state steps and is then refused."""
        form, limits = self.form, self.route.limits
        text = binary = 0
        for name, region in outputs.items():
            if form.as_text(name):
                text += form.longest_text(region.dtype, region.shape)
            else:
                binary += region.size
        if text > limits.json_reply.size or binary > limits.binary_reply.size:
            limits.json_reply.check(text)
            limits.binary_reply.check(binary)
        self.text_size = text
        self.connection.hold(text + binary)

    def has_left(self) -> bool:
        return self.connection.hung_up

    def done(self, outcome: Outcome) -> None:
        connection, name = self.connection, self.route.name
        if not isinstance(outcome, Result):
            if isinstance(outcome, Elsewhere):
                connection.run(self.forward(outcome), name)
            else:
                connection.fail(outcome, name)
            return
        try:
            if self.text_size > LARGE_JSON:
                copies = {output: array.copy() for output, array in outcome.outputs.items()}
                connection.run(self.reply_slowly(replace(outcome, outputs=copies)), name)
                return
            form = self.form
            texts = {}
            if self.text_size:
                for output, array in outcome.outputs.items():
                    if form.as_text(output):
                        texts[output] = form.text_of(array)
            headers, parts = form.frame(outcome, texts)
        except Exception as error:
            connection.fail(error, name)
        else:
            self.reply(headers, parts)

    def reply(self, headers: bytes, parts: list[Bytes]) -> None:
        connection = self.connection
        if coding := self.route.coding:
            connection.run(respond_compressed(connection, coding, headers, b"".join(parts)))
        else:
            connection.respond(200, headers, parts)

    async def start_slowly(self) -> None:
        route, engine = self.route, self.route.engine
        pipeline = await engine.pipeline(route.name)
        try:
            if route.is_large(self.body):
                replay = await route.helper.read(route.read, pipeline.program.inputs, self.body)
            else:
                replay = route.read(pipeline.program.inputs, self.body)
        except Exception as error:
            self.refuse(pipeline, error)
            return
        if replay.restarts and pipeline.program.state:
            try:
                await engine.write_state(pipeline, replay.session, None, replay.if_version)
                replay.if_version = None
            except Elsewhere as owner:
                await self.forward(owner)
                return
        pipeline = await engine.pipeline(route.name)  # It may have been replaced meanwhile.
        engine.replay(pipeline, replay.inputs, self.options(replay), self.done)

    async def reply_slowly(self, result: Result) -> None:
        texts = {
            output: await self.route.helper.call(self.form.text_of, array)
            for output, array in result.outputs.items()
            if self.form.as_text(output)
        }
        self.reply(*self.form.frame(result, texts))

    async def forward(self, owner: Elsewhere) -> None:
        if not await relay(self.route.forwarder, owner, self.connection, self.body):
            self.route.handle(self.connection, self.body)
