"""The FastAPI application: every route but the replays, and the description of them all."""

from __future__ import annotations

import asyncio
from functools import cache
from pathlib import Path
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from app import VERSION
from app.api.forward import Forwarder
from app.api.json_process import JsonProcess
from app.api.openapi import describe
from app.api.problems import not_allowed
from app.api.routes import blobs, failures, inference, pipelines, state, system
from app.engine.pipeline import unknown_name
from app.engine.service import Service
from gpu.errors import Code, Failure
from gpu.pipeline.types import brief

_DASHBOARD = Path(__file__).parent.parent / "dashboard"


def create_app(
    service: Service,
    helper: JsonProcess,
    forwarder: Forwarder,
    stopping: asyncio.Event,
    *,
    needs_token: bool,
) -> FastAPI:
    app = FastAPIOffline(
        title="graphreel",
        version=VERSION,
        summary="Pipelines of CUDA kernels over HTTP, one graph launch a request.",
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )

    def ready() -> bool:
        return service.engine.ready and not stopping.is_set()

    pipelines.add_routes(app, service)
    state.add_routes(app, service, helper)
    blobs.add_routes(app, service)
    failures.add_routes(app, service)
    system.add_routes(app, service, forwarder, ready)
    inference.add_routes(app, service, ready)

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    def dashboard() -> Response:
        page = (_DASHBOARD / "index.html").read_bytes()
        return Response(page, media_type="text/html", headers={"x-frame-options": "DENY"})

    app.mount("/static", StaticFiles(directory=_DASHBOARD))
    app.openapi = cache(lambda: describe(app, needs_token))  # type: ignore[method-assign]
    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _leave_to_the_connection)
    return app


async def _leave_to_the_connection(request: Request, error: Exception) -> NoReturn:
    """The framework's own errors become failures, and all are answered in one place."""
    path = request.scope["path"]
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = str(first["loc"][-1])[:80]
        if first["type"] == "extra_forbidden":
            [query] = request.scope["route"].dependant.query_params
            raise unknown_name("query parameter", field, query.field_info.annotation.model_fields)
        detail = f"{brief(field)}: {first['msg']}"
        got = brief(first.get("input"))
        raise Failure(Code.InvalidParameter, detail, field=field, expected=first["msg"], got=got)
    if not isinstance(error, HTTPException):
        raise error
    if error.status_code != 405:
        raise Failure(Code.NotFound, f"there is no route {brief(path)}")
    routes = [r for r in request.app.routes if isinstance(r, APIRoute) and r.path_regex.match(path)]
    allowed = {method for route in routes for method in route.methods or ()}
    raise not_allowed(request.method, sorted(allowed or ("GET", "HEAD")))
