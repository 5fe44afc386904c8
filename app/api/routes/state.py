"""/v1/pipelines/{name}/state"""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from app.api.json_process import LARGE_JSON, JsonProcess
from app.api.limits import Limits
from app.api.routes.common import Name, content, gives, json_reply, takes
from app.engine.service import Service
from app.wire import lists, native, safetensors
from app.wire.documents import write_document
from app.wire.replay import MAX_SESSION_NAME


class Reading(BaseModel, extra="forbid"):
    """A misspelt `session` must not fall on the default one."""

    session: Annotated[str, Field(min_length=1, max_length=MAX_SESSION_NAME)] = "default"


class Writing(Reading):
    if_version: Annotated[int | None, Field(ge=0)] = None


def add_routes(app: FastAPI, service: Service, helper: JsonProcess) -> None:
    engine, limits = service.engine, Limits(service.settings)
    path = "/v1/pipelines/{name}/state"
    writes: dict[str, Any] = {"tags": ["state"], "responses": gives("StateVersion")}

    @app.get(path, tags=["state"], responses={200: content("State", or_safetensors=True)})
    async def get_state(request: Request, name: Name, at: Annotated[Reading, Query()]) -> Response:
        arrays, version = await engine.read_state(await engine.pipeline(name), at.session)
        if request.state.head.wants_safetensors():
            metadata = {"reply": write_document({"state_version": version}).decode()}
            parts = safetensors.write_tensors(arrays, metadata)
            return Response(b"".join(parts), media_type=safetensors.MEDIA_TYPE)
        size = sum(lists.longest_text(array.dtype, array.shape) for array in arrays.values())
        limits.json_reply.check(size)
        if size > LARGE_JSON:
            text = await helper.call(native.write_state, arrays, version)
        else:
            text = native.write_state(arrays, version)
        return Response(text, media_type="application/json")

    @app.put(path, openapi_extra=takes(content("NewState", or_safetensors=True)), **writes)
    async def set_state(request: Request, name: Name, at: Annotated[Writing, Query()]) -> Response:
        body = request.state.body
        declared = (await engine.pipeline(name)).program.state
        dtypes = {tensor: region.dtype for tensor, region in declared.items()}
        if request.state.head.media_type == safetensors.MEDIA_TYPE:
            arrays = safetensors.read_tensors(body)
        elif len(body) > LARGE_JSON:
            arrays = await helper.read(native.read_state, dtypes, body)
        else:
            arrays = native.read_state(dtypes, body)
        pipeline = await engine.pipeline(name)  # It may have been replaced meanwhile.
        version = await engine.write_state(pipeline, at.session, arrays, at.if_version)
        return json_reply({"state_version": version})

    @app.delete(path, **writes)
    async def reset_state(name: Name, at: Annotated[Writing, Query()]) -> Response:
        """Returns the session to its declared first values, and frees its memory."""
        pipeline = await engine.pipeline(name)
        version = await engine.write_state(pipeline, at.session, None, at.if_version)
        return json_reply({"state_version": version})
