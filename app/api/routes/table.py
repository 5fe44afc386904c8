"""Puts every route on an application, and turns the framework's own errors into failures."""

from __future__ import annotations

from pathlib import Path
from typing import NoReturn

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from app.api.problems import not_allowed
from app.api.routes import blobs, failures, inference, pipelines, replays, state, system, versions
from app.api.routes.common import refuse_extras
from gpu.errors import Code, Failure
from gpu.pipeline.types import brief

_DASHBOARD = Path(__file__).parent.parent / "dashboard"
_TOPICS = (pipelines, replays, versions, state, blobs, failures, system, inference)


class _Revalidated(StaticFiles):
    """Or after an upgrade a browser may mix old modules with new."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"
        return response


def add_routes(app: FastAPI) -> None:
    for topic in _TOPICS:
        app.include_router(topic.router, dependencies=[Depends(refuse_extras)])
    app.add_api_route("/", _dashboard, methods=["GET", "HEAD"], include_in_schema=False)
    app.mount("/static", _Revalidated(directory=_DASHBOARD))
    app.exception_handler(HTTPException)(_raise_no_route)
    app.exception_handler(RequestValidationError)(_raise_invalid_parameter)


def _dashboard() -> Response:
    page = (_DASHBOARD / "index.html").read_bytes()
    return Response(page, media_type="text/html", headers={"x-frame-options": "DENY"})


async def _raise_no_route(request: Request, error: HTTPException) -> NoReturn:
    path = request.state.exchange.head.path
    if error.status_code != 405:
        raise Failure(Code.NotFound, f"there is no route {brief(path)}")
    routes = (route for topic in _TOPICS for route in topic.router.routes)
    matching = (r for r in routes if isinstance(r, APIRoute) and r.path_regex.match(path))
    allowed = {method for route in matching for method in route.methods or ()}
    raise not_allowed(request.method, sorted(allowed or ("GET", "HEAD")))


async def _raise_invalid_parameter(request: Request, error: RequestValidationError) -> NoReturn:
    first = error.errors()[0]
    field, got = str(first["loc"][-1])[:80], brief(first.get("input"))
    detail = f"{brief(field)}: {first['msg']}"
    raise Failure(Code.InvalidParameter, detail, field=field, expected=first["msg"], got=got)
