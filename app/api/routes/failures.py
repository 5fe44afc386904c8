"""/v1/failures, /v1/errors and /v1/faults"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, Header, Query, Request
from pydantic import BaseModel, BeforeValidator, Field
from starlette.responses import Response, StreamingResponse

from app.api.routes.common import content, gives, json_reply, takes
from app.api.schemas import Fault
from app.engine.service import Service
from app.store.failure_log import Filter
from app.wire.documents import decode
from gpu.driver.faults import STAGES
from gpu.driver.status import status_named
from gpu.errors import Code, Failure
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.types import brief, misfit

_EVENTS = "text/event-stream"
_STAGES = ("validate", "compile", *STAGES)
_ID = "^([0-9a-f]{24})?$"
_FAULT = msgspec.json.Decoder(Fault)


def _restore_plus(value: object) -> object:
    """A query reads the + of a time zone as a space."""
    return re.sub(r"(:[\d.]+) (\d\d:?\d\d)$", r"\1+\2", value) if isinstance(value, str) else value


class Selection(BaseModel, extra="forbid"):
    code: Annotated[str | None, Field(examples=["GraphLaunch"])] = None
    pipeline: str | None = None
    stage: str | None = None
    since: Annotated[datetime | None, BeforeValidator(_restore_plus)] = None

    def filter(self) -> Filter:
        if self.code and self.code not in Code.__members__:
            failure = misfit("code", "a code that /v1/errors lists", brief(self.code))
            failure.detail += did_you_mean(self.code, Code.__members__)
            raise failure
        if self.stage and self.stage not in _STAGES:
            raise misfit("stage", f"one of: {', '.join(_STAGES)}", brief(self.stage))
        return Filter(self.code or None, self.pipeline or None, self.stage or None, self.since)


class Page(Selection):
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    cursor: Annotated[str | None, Field(pattern=_ID)] = None


def add_routes(app: FastAPI, service: Service) -> None:
    log = service.failures
    tagged: dict[str, Any] = {"tags": ["failures"]}

    @app.get("/v1/failures", responses=gives("FailurePage"), **tagged)
    async def list_failures(page: Annotated[Page, Query()]) -> Response:
        """Newest first."""
        return json_reply(await log.page(page.filter(), page.limit, page.cursor))

    @app.get("/v1/failures/summary", responses=gives("FailureSummary"), **tagged)
    async def count_failures(only: Annotated[Selection, Query()]) -> Response:
        return json_reply(await log.summary(only.filter()))

    @app.get(
        "/v1/failures/stream",
        response_class=Response,
        responses={200: {"content": {_EVENTS: {}}}},
        **tagged,
    )
    async def stream_failures(
        only: Annotated[Selection, Query()],
        last_event_id: Annotated[str | None, Header(pattern=_ID)] = None,
    ) -> Response:
        """Server-sent events, one a failure, from now on or after `Last-Event-ID`."""
        after = last_event_id or log.new_id()
        records = log.stream(after, only.filter())

        async def events() -> AsyncIterator[str]:
            async with aclosing(records):
                yield f"id: {after}\n\n"  # For a client that reconnects before the first failure.
                async for record in records:
                    yield f"id: {record.id}\ndata: {record.problem}\n\n" if record else ": \n\n"

        unbuffered = {"cache-control": "no-store", "x-accel-buffering": "no"}
        return StreamingResponse(events(), headers=unbuffered, media_type=_EVENTS)

    @app.get("/v1/failures/{failure_id}", responses=gives("Problem"), **tagged)
    async def get_failure(failure_id: str) -> Response:
        return json_reply(await log.get(failure_id))

    @app.get("/v1/errors", responses=gives("Catalogue"), **tagged)
    async def list_errors() -> Response:
        return json_reply({"errors": [_entry(code) for code in Code]})

    @app.get("/v1/errors/{code}", responses=gives("CatalogueEntry"), **tagged)
    async def get_error(code: str) -> Response:
        """By its code, or by another of its names."""
        for known in Code:
            if code == known.name or code in known.value.aliases:
                return json_reply(_entry(known))
        detail = f"there is no error {brief(code)}{did_you_mean(code, Code.__members__)}"
        raise Failure(Code.NotFound, detail, hint="GET /v1/errors lists them.")

    def require_faults() -> None:
        if not service.settings.allow_faults:
            hint = "Start the server with --allow-faults."
            raise Failure(Code.Forbidden, "this server does not inject faults", hint=hint)

    @app.post(
        "/v1/faults", responses=gives("Fault"), openapi_extra=takes(content("Fault")), **tagged
    )
    async def inject_fault(request: Request) -> Response:
        """With --allow-faults: makes a stage's next driver calls return a status."""
        require_faults()
        fault = decode(_FAULT, request.state.body)
        if fault.stage not in STAGES:
            raise misfit("stage", f"one of: {', '.join(STAGES)}", brief(fault.stage))
        if not (status := status_named(fault.cuda)):
            raise misfit("cuda", "an error such as CUDA_ERROR_INVALID_VALUE", brief(fault.cuda))
        service.engine.inject(fault.stage, status, fault.times)
        return json_reply(msgspec.structs.asdict(fault))

    @app.delete("/v1/faults", status_code=204, **tagged)
    async def clear_faults() -> None:
        require_faults()
        service.engine.clear_faults()


def _entry(code: Code) -> dict[str, Any]:
    return {"code": code.name, "type": f"/v1/errors/{code.name}", **vars(code.value)}
