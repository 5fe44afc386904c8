"""The replay routes of both protocols. Under `graphreel serve` most replays take the fast path."""

from __future__ import annotations

from typing import Any

import msgspec
from fastapi import APIRouter, Request
from starlette.responses import Response

from app.api.replay import HEADER_LENGTH
from app.api.routes.common import BINARY, Name, content, takes
from app.wire import inference, native

router = APIRouter()

_JSON_SIZE = {
    "name": HEADER_LENGTH,
    "in": "header",
    "description": "With binary tensors: how many bytes of JSON come before them.",
    "schema": {"type": "integer", "minimum": 0},
}


def _options() -> list[dict[str, Any]]:
    """With no defaults, which a form would send along to disagree with the body."""
    [options] = msgspec.json.schema_components([native.ReplayOptions])[1].values()
    return [
        {"name": name, "in": "query", "schema": {k: v for k, v in it.items() if k != "default"}}
        for name, it in options["properties"].items()
    ]


def _or_binary(schema: str) -> dict[str, Any]:
    return {"content": content(schema)["content"] | {inference.BINARY: BINARY}}


@router.post(
    "/v1/pipelines/{name}/replay",
    tags=["pipelines"],
    responses={200: content("ReplayReply", or_safetensors=True)},
    openapi_extra={
        "parameters": _options(),
        "requestBody": content("ReplayBody", or_safetensors=True),
    },
)
async def replay(request: Request, name: Name) -> Response:
    """One graph launch. Options go in the body or in the query."""
    response: Response = await request.state.exchange.replay()
    return response


@router.post(
    "/v2/models/{name}/versions/{version}/infer", include_in_schema=False, openapi_extra=takes({})
)
@router.post(
    "/v2/models/{name}/infer",
    tags=["inference protocol"],
    responses={200: _or_binary("InferReply")},
    openapi_extra={
        "parameters": [_JSON_SIZE],
        **takes(_or_binary("InferRequest")),
    },
)
async def infer(request: Request, name: Name) -> Response:
    return await replay(request, name)
