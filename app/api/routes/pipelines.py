"""/v1/pipelines, apart from replays and state."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request
from starlette.responses import PlainTextResponse, Response

from app.api import schemas
from app.api.context import Context
from app.api.json_process import LARGE_JSON
from app.api.routes.common import Cursor, Name, PageSize, Shared, content, location, rendered, takes
from app.engine.pipeline import Pipeline
from app.store.core import Change, StoredPipeline
from app.wire.documents import read_document
from app.wire.dot import to_dot
from gpu.errors import Code, Failure
from gpu.pipeline.document import check_name
from gpu.pipeline.model import spell
from gpu.pipeline.problems import invalid
from gpu.pipeline.schema import json_schema
from gpu.pipeline.types import brief, misfit

router = APIRouter(prefix="/v1", tags=["pipelines"])

_DOT = "text/vnd.graphviz"
_SUBMITS: dict[str, Any] = {
    "response_model": schemas.Pipeline,
    "responses": {201: {"model": schemas.Pipeline}},
    "openapi_extra": takes(content("PipelineDocument")),
}
_DIMS = {
    "name": "dims",
    "in": "query",
    "description": "The dims, and any scalar that changes a size.",
    "schema": {"type": "object", "additionalProperties": {"type": "number"}},
}
GIVES_GRAPH: dict[str, Any] = {
    "response_model": schemas.Graph,
    "response_model_exclude_unset": True,
    "responses": {200: {"content": {_DOT: {}, "text/plain": {}}}},
    "openapi_extra": {"parameters": [_DIMS]},
}

GraphFormat = Literal["json", "dot", "source"]
IfMatch = Annotated[str | None, Header(description="The digest that the pipeline must have now.")]
ResetState = Annotated[bool, Query(description="Resets every session.")]


@router.post("/pipelines", **_SUBMITS)
async def submit_pipeline(shared: Shared, request: Request) -> Response:
    """Validates, compiles and captures. 200 if the name already has this document."""
    return await submit(shared, request, await _document(request), None, Change())


@router.put("/pipelines/{name}", **_SUBMITS)
async def put_pipeline(
    shared: Shared,
    request: Request,
    name: Name,
    if_match: IfMatch = None,
    reset_state: ResetState = False,
) -> Response:
    """Creates or replaces. If the new pipeline fails, the old one keeps serving."""
    check_name(name)
    change = Change(replace=True, if_match=digests_in(if_match), reset_state=reset_state)
    return await submit(shared, request, await _document(request), name, change)


@router.get("/pipelines", response_model=schemas.PipelinePage)
async def list_pipelines(shared: Shared, limit: PageSize = 100, cursor: Cursor = None) -> Response:
    page, following = await shared.service.store.page(limit, cursor)
    pipelines = [describe(shared, each) for each in page]
    return await rendered(schemas.PipelinePage(pipelines=pipelines, next=following))


@router.get("/pipelines/{name}", response_model=schemas.Pipeline)
async def get_pipeline(shared: Shared, name: Name) -> Response:
    stored = await shared.registry.stored(name)
    if _has_model(stored.document):
        with suppress(Failure):  # One that no longer builds can still be read.
            await shared.registry.get(name)
    return await rendered(describe(shared, stored), etag=f'"{stored.digest}"')


@router.delete("/pipelines/{name}", status_code=204, response_class=Response)
async def delete_pipeline(shared: Shared, name: Name, if_match: IfMatch = None) -> None:
    """Frees its memory, and deletes its state."""
    await shared.registry.delete(name, digests_in(if_match))


@router.get("/pipelines/{name}/graph", **GIVES_GRAPH)
async def get_graph(
    shared: Shared, request: Request, name: Name, format: GraphFormat = "json"
) -> schemas.Graph | Response:
    """The captured graph, read back from the driver. Give dims in the query, as in `?n=1024`.

    `format=source` gives the CUDA C++ that was generated for the `compute` steps.
    """
    return await draw(shared, request, await shared.registry.get(name), format)


@router.get("/schema")
async def get_schema() -> dict[str, Any]:
    """The JSON Schema of a pipeline document, for editors."""
    return json_schema()


def _has_model(holder: dict[str, Any]) -> bool:
    inner = [step for body in ("steps", "else") for step in holder.get(body) or ()]
    return "onnx" in holder or any(map(_has_model, inner))


def describe(shared: Context, stored: StoredPipeline) -> schemas.Pipeline:
    stats, isolated, added = schemas.PipelineStats(), False, {}
    if pipeline := shared.registry.loaded.get(stored.name):
        counters, status = pipeline.counters, pipeline.status
        isolated = status.isolated
        added = {
            name: each.dtype.name if each.shape is None else spell(each.dtype, each.shape)
            for name, each in pipeline.program.inputs.items()
            if name not in stored.document.get("inputs", ())
        }
        stats = schemas.PipelineStats(
            replays=counters.replays,
            captures=status.captures,
            updates=status.updates,
            graphs=status.graphs,
            launches=sum(status.batches) + max(0, counters.replays - status.batched_jobs),
            failures=counters.failures,
            queue_ns=counters.queue_ns,
            run_ns=counters.run_ns,
            total_ns=counters.total_ns,
        )
    return schemas.Pipeline(**stored._asdict(), onnx_inputs=added, isolated=isolated, stats=stats)


async def submit(
    shared: Context,
    request: Request,
    document: dict[str, Any],
    name: str | None,
    change: Change,
) -> Response:
    pipeline, created = await shared.registry.submit(document, name, change)
    return await rendered(
        describe(shared, pipeline.stored),
        201 if created else 200,
        location=location(request, f"/v1/pipelines/{pipeline.name}"),
        etag=f'"{pipeline.stored.digest}"',
    )


async def draw(
    shared: Context, request: Request, pipeline: Pipeline, format: GraphFormat
) -> schemas.Graph | Response:
    name, query = pipeline.name, request.query_params
    try:
        values = {key: _number(key, text) for key, text in query.items() if key != "format"}
        if format != "source":
            graph = await shared.engine.graph(pipeline, values)
        elif values:
            pipeline.program.placeholders(values)
    except Failure as failure:
        # Looking at a pipeline with a wrong size is not that pipeline's failure.
        failure.recorded &= failure.status >= 500
        failure.digest = pipeline.stored.digest
        raise
    if format == "json":
        return schemas.Graph(**graph)
    if format == "dot":
        return Response(to_dot(name, graph), media_type=_DOT)
    if pipeline.program.generated is None:
        hint = "Only `compute` steps generate code."
        raise Failure(Code.NotFound, f"'{name}' has no generated source", hint=hint)
    return PlainTextResponse(pipeline.program.generated)


def digests_in(if_match: str | None) -> list[str] | None:
    """The tags of an If-Match header. A weak one keeps its prefix, and so matches nothing."""
    return None if if_match is None else [tag.strip().strip('"') for tag in if_match.split(",")]


async def _document(request: Request) -> dict[str, Any]:
    body = request.state.exchange.body
    if len(body) > LARGE_JSON:  # The reader calls back into Python, and so shares the GIL.
        document = await asyncio.to_thread(read_document, body)
    else:
        document = read_document(body)
    if not isinstance(document, dict):
        raise invalid("", f"a pipeline is a JSON object, not {brief(document)}")
    return document


def _number(field: str, text: str) -> Any:
    try:
        return read_document(text.encode())
    except Failure:
        raise misfit(field[:80], "a number", brief(text)) from None
