"""What the routes share."""

from __future__ import annotations

import asyncio
from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.responses import Response

from app.api.context import Context
from app.api.exchange import AsgiExchange
from app.wire import safetensors
from app.wire.documents import JSON
from app.wire.replay import unknown_name
from gpu.errors import Code, Failure
from gpu.pipeline.schema import PIPELINE_NAME
from gpu.process.json_text import dump_json

SCHEMAS = "#/components/schemas/"
BINARY = {"schema": {"type": "string", "format": "binary"}}


async def _context(request: Request) -> Context:
    context: Context = request.app.state.gate.context
    return context


async def _exchange(request: Request) -> AsgiExchange:
    exchange: AsgiExchange = request.state.exchange
    return exchange


Shared = Annotated[Context, Depends(_context)]
Exchange = Annotated[AsgiExchange, Depends(_exchange)]
Name = Annotated[str, Path(json_schema_extra={"pattern": f"^{PIPELINE_NAME}$"})]
PageSize = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str | None, Query(max_length=200, description="`next` of the page before.")]


async def refuse_extras(request: Request) -> None:
    """Refuses a query parameter or a body that the route would ignore."""
    route: APIRoute = request.scope["route"]
    exchange: AsgiExchange = request.state.exchange
    extra = route.openapi_extra or {}
    if exchange.body and "requestBody" not in extra and bytes(exchange.body).strip() != b"{}":
        detail = f"{request.method} {route.path} takes no body"
        hint = "Leave the body out. Options such as `session` go in the query."
        raise Failure(Code.InvalidParameter, detail, hint=hint, field="body")
    if pairs := exchange.head.parameters():
        known = {
            each["name"]: each for each in extra.get("parameters", ()) if each["in"] == "query"
        }
        if any(each["schema"].get("type") == "object" for each in known.values()):
            return  # It takes any name.
        for field in route.dependant.query_params:
            kind = field.field_info.annotation
            is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
            known |= getattr(kind, "model_fields", {}) if is_model else {field.alias: field}
        for name, _ in pairs:
            if name not in known:
                raise unknown_name("query parameter", name, known)


async def rendered(model: BaseModel, status: int = 200, **headers: str) -> Response:
    """For a model that holds documents, which may be too large to write on the event loop."""

    def plain(value: object) -> object:
        return dict(value) if isinstance(value, BaseModel) else value

    text = await asyncio.to_thread(dump_json, model, plain, ensure_ascii=False)
    return Response(text.encode(errors="replace"), status, headers, JSON)


def location(request: Request, path: str) -> str:
    return f"{request.scope.get('root_path', '')}{path}"


def content(schema: str, *, or_safetensors: bool = False) -> dict[str, Any]:
    """An OpenAPI body, by the name of one of the description's schemas."""
    as_json: dict[str, Any] = {"schema": {"$ref": SCHEMAS + schema}}
    return {
        "content": {JSON: as_json} | ({safetensors.MEDIA_TYPE: BINARY} if or_safetensors else {})
    }


def takes(body: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, **body}}
