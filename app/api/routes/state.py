"""/v1/pipelines/{name}/state and /sessions"""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, ValidationInfo, field_validator
from starlette.responses import Response

from app.api.context import Context
from app.api.json_process import LARGE_JSON
from app.api.routes.common import Cursor, Exchange, Name, PageSize, Shared, content, takes
from app.api.schemas import Session, SessionPage, StateVersion
from app.engine.pipeline import Pipeline
from app.engine.sessions import Sessions
from app.scheduler.tasks import shielded
from app.wire import lists, native, safetensors
from app.wire.documents import JSON, write_document
from app.wire.replay import check_option

router = APIRouter(prefix="/v1/pipelines/{name}", tags=["state"])


class Reading(BaseModel):
    session: str = "default"

    @field_validator("*", mode="before")
    @classmethod
    def _as_for_a_replay(cls, value: object, info: ValidationInfo) -> Any:
        return check_option(str(info.field_name), value)


class Writing(Reading):
    if_version: int | None = None


@router.get("/state", responses={200: content("State", or_safetensors=True)})
async def get_state(
    shared: Shared, exchange: Exchange, name: Name, at: Annotated[Reading, Query()]
) -> Response:
    pipeline, sessions = await _sessions(shared, name)
    arrays, version = await shielded(sessions.read(pipeline, at.session))
    if exchange.head.wants_safetensors():
        metadata = {"reply": write_document({"state_version": version}).decode()}
        parts = safetensors.write_tensors(arrays, metadata)
        return Response(b"".join(parts), media_type=safetensors.MEDIA_TYPE)
    size = sum(lists.longest_text(array.dtype, array.shape) for array in arrays.values())
    shared.limits.json_reply.check(size)
    if size > LARGE_JSON:
        text = await shared.json_process.call(native.write_state, arrays, version)
    else:
        text = native.write_state(arrays, version)
    return Response(text, media_type=JSON)


@router.put(
    "/state",
    openapi_extra=takes(content("NewState", or_safetensors=True)),
)
async def set_state(
    shared: Shared, exchange: Exchange, name: Name, at: Annotated[Writing, Query()]
) -> StateVersion:
    body = exchange.body
    declared = (await shared.registry.get(name)).program.state
    dtypes = {tensor: region.dtype for tensor, region in declared.items()}
    if exchange.head.media_type == safetensors.MEDIA_TYPE:
        arrays = safetensors.read_tensors(body)
    elif len(body) > LARGE_JSON:
        arrays = await shared.json_process.read(native.read_state, dtypes, body)
    else:
        arrays = native.read_state(dtypes, body)
    pipeline, sessions = await _sessions(shared, name)  # It may have been replaced meanwhile.
    version = await shielded(sessions.write(pipeline, at.session, arrays, at.if_version))
    return StateVersion(state_version=version)


@router.delete("/state")
async def reset_state(shared: Shared, name: Name, at: Annotated[Writing, Query()]) -> StateVersion:
    """Returns the session to its declared first values, and frees its memory."""
    pipeline, sessions = await _sessions(shared, name)
    version = await shielded(sessions.reset(pipeline, at.session, at.if_version))
    return StateVersion(state_version=version)


@router.post("/state/restore")
async def restore_state(
    shared: Shared, name: Name, at: Annotated[Reading, Query()]
) -> StateVersion:
    """Takes a lost session back to the `saved_version` that its `StateLost` names."""
    pipeline, sessions = await _sessions(shared, name)
    return StateVersion(state_version=await shielded(sessions.restore(pipeline, at.session)))


@router.get("/sessions")
async def list_sessions(
    shared: Shared, name: Name, limit: PageSize = 100, cursor: Cursor = None
) -> SessionPage:
    pipeline, sessions = await _sessions(shared, name)
    page, following = await shielded(sessions.page(pipeline, limit, cursor))
    return SessionPage(sessions=[Session.model_validate(each) for each in page], next=following)


async def _sessions(shared: Context, name: str) -> tuple[Pipeline, Sessions]:
    pipeline = await shared.registry.get(name)
    return pipeline, shared.registry.sessions(pipeline)
