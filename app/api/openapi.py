"""The OpenAPI description: FastAPI's routes, the replay routes, and the schemas of both."""

from __future__ import annotations

import json
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from app.api import problems
from app.api import schemas as shapes
from app.api.routes.common import BINARY, content
from app.wire import inference, native
from gpu.pipeline.schema import PIPELINE_NAME, json_schema

_SCHEMAS = "#/components/schemas/"
_NAME = {
    "name": "name",
    "in": "path",
    "required": True,
    "schema": {"type": "string", "pattern": f"^{PIPELINE_NAME}$"},
}


def describe(app: FastAPI, needs_token: bool) -> dict[str, Any]:
    api = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    schemas = _schemas()
    api["components"] = {"schemas": schemas}
    api["paths"]["/v1/pipelines/{name}/replay"] = {"post": _replay(schemas["ReplayRequest"])}
    api["paths"]["/v2/models/{name}/infer"] = {"post": _infer()}
    for path, operations in api["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's own form, which we never send.
            operation["responses"]["default"] = {"description": "A failure", **_failure(path)}
    if needs_token:
        api["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        api["security"] = [{"token": []}]
    return api


def _schemas() -> dict[str, Any]:
    documents = [
        *(
            each
            for each in vars(shapes).values()
            if getattr(each, "__module__", "") == shapes.__name__
        ),
        *(native.ReplayRequest, native.ReplayReply, native.NewState),
        *(inference.InferRequest, inference.InferReply),
    ]
    _, schemas = msgspec.json.schema_components(documents, ref_template=_SCHEMAS + "{name}")
    pipeline = json.loads(json.dumps(json_schema()).replace("#/$defs/", _SCHEMAS + "pipeline."))
    del pipeline["$schema"]
    parts = {f"pipeline.{name}": schema for name, schema in pipeline.pop("$defs").items()}
    return {**schemas, "PipelineDocument": pipeline, **parts}


def _failure(path: str) -> dict[str, Any]:
    problem = {problems.MEDIA_TYPE: {"schema": {"$ref": _SCHEMAS + "Problem"}}}
    return {
        "content": problem | (content("InferenceError")["content"] if path[:3] == "/v2" else {})
    }


def _replay(request: dict[str, Any]) -> dict[str, Any]:
    options = {name: schema for name, schema in request["properties"].items() if name != "inputs"}
    body = content("ReplayRequest", or_safetensors=True)
    body["content"]["application/json"]["example"] = {"inputs": {"x": [1, 2, 3]}}
    return {
        "operationId": "replay",
        "tags": ["pipelines"],
        "summary": "Replay",
        "description": "One graph launch. Options go in the body, or in the query, which wins.",
        "parameters": [
            _NAME,
            *({"name": name, "in": "query", "schema": schema} for name, schema in options.items()),
        ],
        "requestBody": body,
        "responses": {
            "200": {"description": "The outputs", **content("ReplayReply", or_safetensors=True)}
        },
    }


def _infer() -> dict[str, Any]:
    def or_binary(schema: str) -> dict[str, Any]:
        return {"content": content(schema)["content"] | {"application/octet-stream": BINARY}}

    json_size = {
        "name": inference.HEADER_LENGTH,
        "in": "header",
        "description": "With binary tensors: how many bytes of JSON come before them.",
        "schema": {"type": "integer", "minimum": 0},
    }
    return {
        "operationId": "infer",
        "tags": ["inference protocol"],
        "summary": "Infer",
        "parameters": [_NAME, json_size],
        "requestBody": {"required": True, **or_binary("InferRequest")},
        "responses": {"200": {"description": "The outputs", **or_binary("InferReply")}},
    }
