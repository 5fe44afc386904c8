"""/v1/failures, /v1/errors and /v1/faults"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import datetime
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query
from pydantic import BaseModel, BeforeValidator, Field
from starlette.responses import Response, StreamingResponse

from app.api import schemas
from app.api.context import Context
from app.api.routes.common import Exchange, Shared, content, takes
from app.store.failure_log import Filter
from app.wire.documents import decode
from gpu.driver.faults import STAGES
from gpu.driver.status import status_named
from gpu.errors import Code, Failure
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.types import brief, misfit

router = APIRouter(prefix="/v1", tags=["failures"])

_EVENTS = "text/event-stream"
_STAGES = ("validate", "compile", *STAGES)
_ID = "^([0-9a-f]{24})?$"


class NewFault(msgspec.Struct, forbid_unknown_fields=True):
    stage: str
    cuda: str = "CUDA_ERROR_INVALID_VALUE"
    times: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 1


_FAULT = msgspec.json.Decoder(NewFault)


def _restore_plus(value: object) -> object:
    """A query reads the + of a time zone as a space."""
    return re.sub(r"(:[\d.]+) (\d\d:?\d\d)$", r"\1+\2", value) if isinstance(value, str) else value


class Selection(BaseModel):
    code: Annotated[str | None, Field(description="Such as GraphLaunch.")] = None
    pipeline: str | None = None
    stage: str | None = None
    q: Annotated[str | None, Field(max_length=200, description="Text or an id to look for.")] = None
    since: Annotated[datetime | None, BeforeValidator(_restore_plus)] = None

    def filter(self) -> Filter:
        if self.code and self.code not in Code.__members__:
            failure = misfit("code", "a code that /v1/errors lists", brief(self.code))
            failure.detail += did_you_mean(self.code, Code.__members__)
            raise failure
        if self.stage and self.stage not in _STAGES:
            raise misfit("stage", f"one of: {', '.join(_STAGES)}", brief(self.stage))
        return Filter(
            self.code or None, self.pipeline or None, self.stage or None, self.since, self.q
        )


class Page(Selection):
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    cursor: Annotated[str | None, Field(pattern=_ID)] = None


@router.get("/failures", response_model_exclude_unset=True)
async def list_failures(shared: Shared, page: Annotated[Page, Query()]) -> schemas.FailurePage:
    """Newest first."""
    return schemas.FailurePage(**await shared.failures.page(page.filter(), page.limit, page.cursor))


@router.get("/failures/summary", response_model_exclude_unset=True)
async def count_failures(
    shared: Shared, only: Annotated[Selection, Query()]
) -> schemas.FailureSummary:
    return schemas.FailureSummary(**await shared.failures.summary(only.filter()))


@router.get(
    "/failures/stream", response_class=Response, responses={200: {"content": {_EVENTS: {}}}}
)
async def stream_failures(
    shared: Shared,
    only: Annotated[Selection, Query()],
    last_event_id: Annotated[str | None, Header(pattern=_ID)] = None,
) -> Response:
    """Server-sent events, one a failure, from now on or after `Last-Event-ID`."""
    after = last_event_id or shared.failures.new_id()
    records = shared.failures.stream(after, only.filter())

    async def events() -> AsyncIterator[str]:
        async with aclosing(records):
            yield f"id: {after}\n\n"  # For a client that reconnects before the first failure.
            async for record in records:
                yield f"id: {record.id}\ndata: {record.problem}\n\n" if record else ": \n\n"

    unbuffered = {"cache-control": "no-store", "x-accel-buffering": "no"}
    return StreamingResponse(events(), headers=unbuffered, media_type=_EVENTS)


@router.get("/failures/{failure_id}")
async def get_failure(shared: Shared, failure_id: str) -> schemas.PastFailure:
    return schemas.PastFailure(**await shared.failures.get(failure_id))


@router.get("/errors")
async def list_errors() -> schemas.Catalogue:
    return schemas.Catalogue(errors=[_entry(code) for code in Code])


@router.get("/errors/{code}")
async def get_error(code: str) -> schemas.CatalogueEntry:
    """By its code, or by another of its names."""
    for known in Code:
        if code == known.name or code in known.value.aliases:
            return _entry(known)
    detail = f"there is no error {brief(code)}{did_you_mean(code, Code.__members__)}"
    raise Failure(Code.NotFound, detail, hint="GET /v1/errors lists them.")


@router.post("/faults", openapi_extra=takes(content("NewFault")))
async def inject_fault(shared: Shared, exchange: Exchange) -> schemas.Fault:
    """With --allow-faults: makes a stage's next driver calls return a status."""
    _require_faults(shared)
    fault = decode(_FAULT, exchange.body)
    if fault.stage not in STAGES:
        raise misfit("stage", f"one of: {', '.join(STAGES)}", brief(fault.stage))
    if not (status := status_named(fault.cuda)):
        raise misfit("cuda", "an error such as CUDA_ERROR_INVALID_VALUE", brief(fault.cuda))
    shared.engine.scheduler.inject(fault.stage, status, fault.times)
    return schemas.Fault.model_validate(fault)


@router.delete("/faults", status_code=204, response_class=Response)
async def clear_faults(shared: Shared) -> None:
    _require_faults(shared)
    for stage in STAGES:
        shared.engine.scheduler.inject(stage, 0, 0)


def _require_faults(shared: Context) -> None:
    if not shared.settings.allow_faults:
        hint = "Start the server with --allow-faults."
        raise Failure(Code.Forbidden, "this server does not inject faults", hint=hint)


def _entry(code: Code) -> schemas.CatalogueEntry:
    return schemas.CatalogueEntry(
        code=code.name, type=f"/v1/errors/{code.name}", **vars(code.value)
    )
