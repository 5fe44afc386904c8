"""What the routes share."""

from __future__ import annotations

import asyncio
from typing import Annotated, Any

import orjson
from fastapi import Path, Query, Request
from starlette.responses import Response

from app.api.json_process import LARGE_JSON
from app.wire import safetensors
from app.wire.documents import read_document, write_document
from gpu.pipeline.schema import PIPELINE_NAME

BINARY = {"schema": {"type": "string", "format": "binary"}}

Name = Annotated[str, Path(json_schema_extra={"pattern": f"^{PIPELINE_NAME}$"})]
PageSize = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str | None, Query(max_length=200, description="`next` of the page before.")]


def json_reply(value: object, status: int = 200, **headers: str) -> Response:
    """For values with no NaN, such as all that `read_document` gives."""
    try:
        text = orjson.dumps(value)  # It is 20 times as quick on a document with large constants.
    except TypeError:
        text = write_document(value)
    return Response(text, status, headers, "application/json")


async def json_body(request: Request) -> Any:
    body = request.state.body
    if len(body) > LARGE_JSON:  # The reader calls back into Python, and so shares the GIL.
        return await asyncio.to_thread(read_document, body)
    return read_document(body)


def content(schema: str, *, or_safetensors: bool = False) -> dict[str, Any]:
    """An OpenAPI body, by the name of one of `app.api.openapi`'s schemas."""
    forms: dict[str, Any] = {
        "application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}
    }
    return {"content": forms | ({safetensors.MEDIA_TYPE: BINARY} if or_safetensors else {})}


def gives(schema: str, *statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: content(schema) for status in statuses or (200,)}


def takes(body: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, **body}}
