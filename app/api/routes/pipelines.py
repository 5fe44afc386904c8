"""/v1/pipelines, apart from replays and state."""

from __future__ import annotations

from typing import Any, Literal

from fastapi import FastAPI, Request
from starlette.responses import PlainTextResponse, Response

from app.api.routes.common import (
    Cursor,
    Name,
    PageSize,
    content,
    gives,
    json_body,
    json_reply,
    takes,
)
from app.engine.service import Service
from app.wire.documents import read_document
from app.wire.dot import to_dot
from gpu.errors import Code, Failure
from gpu.pipeline.document import check_name
from gpu.pipeline.problems import Problems
from gpu.pipeline.schema import json_schema
from gpu.pipeline.types import brief, misfit

_DOT = "text/vnd.graphviz"


def add_routes(app: FastAPI, service: Service) -> None:
    engine = service.engine
    tagged: dict[str, Any] = {"tags": ["pipelines"]}
    submits: dict[str, Any] = tagged | {
        "responses": gives("Pipeline", 200, 201),
        "openapi_extra": takes(content("PipelineDocument")),
    }

    async def submit(request: Request, name: str | None) -> Response:
        document = await json_body(request)
        if not isinstance(document, dict):
            problems = Problems()
            problems.add("", f"a pipeline is a JSON object, not {brief(document)}")
            problems.raise_if_any()
        pipeline, created = await engine.submit(document, name=name, replace=name is not None)
        described = await engine.describe(pipeline.name)
        location = f"/v1/pipelines/{pipeline.name}"
        return json_reply(described, 201 if created else 200, location=location)

    @app.post("/v1/pipelines", **submits)
    async def submit_pipeline(request: Request) -> Response:
        """Validates, compiles and captures. 200 if the name already has this document."""
        return await submit(request, None)

    @app.put("/v1/pipelines/{name}", **submits)
    async def put_pipeline(request: Request, name: Name) -> Response:
        """Creates or replaces. If the new pipeline fails, the old one keeps serving."""
        check_name(name)
        return await submit(request, name)

    @app.get("/v1/pipelines", responses=gives("PipelinePage"), **tagged)
    async def list_pipelines(limit: PageSize = 100, cursor: Cursor = None) -> Response:
        page, following = await engine.list(limit, cursor)
        return json_reply({"pipelines": page, "next": following})

    @app.get("/v1/pipelines/{name}", responses=gives("Pipeline"), **tagged)
    async def get_pipeline(name: Name) -> Response:
        return json_reply(await engine.describe(name))

    @app.delete("/v1/pipelines/{name}", status_code=204, **tagged)
    async def delete_pipeline(name: Name) -> None:
        """Frees its memory, and deletes its state."""
        await engine.delete(name)

    forms = content("Graph")["content"] | {_DOT: {}, "text/plain": {}}

    @app.get("/v1/pipelines/{name}/graph", responses={200: {"content": forms}}, **tagged)
    async def get_graph(
        request: Request, name: Name, format: Literal["json", "dot", "source"] = "json"
    ) -> Response:
        """The captured graph, read back from the driver. Give dims in the query, as in `?n=1024`.

        `format=source` gives the CUDA C++ that was generated for the `compute` steps.
        """
        pipeline = await engine.pipeline(name)
        if format == "source":
            if pipeline.program.generated is None:
                hint = "Only `compute` steps generate code."
                raise Failure(Code.NotFound, f"'{name}' has no generated source", hint=hint)
            return PlainTextResponse(pipeline.program.generated)
        query = request.query_params
        values = {key: _number(key, text) for key, text in query.items() if key != "format"}
        graph = await engine.graph(pipeline, values)
        if format == "dot":
            return Response(to_dot(name, graph), media_type=_DOT)
        return json_reply(graph)

    @app.get("/v1/schema", **tagged)
    async def get_schema() -> Response:
        """The JSON Schema of a pipeline document, for editors."""
        return json_reply(json_schema())


def _number(field: str, text: str) -> Any:
    try:
        return read_document(text.encode())
    except Failure:
        raise misfit(field[:80], "a number", brief(text)) from None
