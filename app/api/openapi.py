"""The OpenAPI description: FastAPI's, with the bodies that routes read and write as bytes."""

from __future__ import annotations

import json
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from app.api import problems
from app.api.examples import INTRODUCTION, add_examples
from app.api.routes.common import SCHEMAS
from app.api.routes.failures import NewFault
from app.api.routes.versions import Rollback
from app.api.schemas import Problem
from app.wire import inference, native
from app.wire.documents import JSON
from gpu.pipeline.schema import json_schema

_WIRE = (
    *(native.ReplayBody, native.ReplayReply, native.NewState, native.State),
    *(inference.InferRequest, inference.InferReply, NewFault, Rollback),
)
_INFERENCE_ERROR = {
    "type": "object",
    "properties": {"error": {"type": "string"}},
    "required": ["error"],
}


def describe(app: FastAPI, needs_token: bool, allows_faults: bool) -> dict[str, Any]:
    api = get_openapi(
        title=app.title,
        version=app.version,
        summary=app.summary,
        routes=app.routes,
        servers=app.servers,
    )
    api["info"]["description"] = INTRODUCTION
    if not allows_faults:
        del api["paths"]["/v1/faults"]
    schemas = api["components"]["schemas"]
    schemas |= _more_schemas()
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    for path, operations in api["paths"].items():
        for operation in operations.values():
            add_examples(operation)
            operation["responses"].pop("422", None)  # FastAPI's own form, which we never send.
            operation["responses"]["default"] = {"description": "A failure", **_failure(path)}
    if needs_token:
        api["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        api["security"] = [{"token": []}]
    return api


def _more_schemas() -> dict[str, Any]:
    _, wire = msgspec.json.schema_components(_WIRE, ref_template=SCHEMAS + "{name}")
    problem = Problem.model_json_schema(ref_template=SCHEMAS + "{model}")
    pipeline = json.loads(json.dumps(json_schema()).replace("#/$defs/", SCHEMAS + "pipeline."))
    del pipeline["$schema"], problem["$defs"]
    parts = {f"pipeline.{name}": schema for name, schema in pipeline.pop("$defs").items()}
    return {**wire, "Problem": problem, "PipelineDocument": pipeline, **parts}


def _failure(path: str) -> dict[str, Any]:
    forms: dict[str, Any] = {problems.MEDIA_TYPE: {"schema": {"$ref": SCHEMAS + "Problem"}}}
    if path.startswith("/v2"):
        forms[JSON] = {"schema": _INFERENCE_ERROR}
    return {"content": forms}
