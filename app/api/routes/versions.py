"""/v1/pipelines/{name}/versions and /rollback"""

from __future__ import annotations

from datetime import UTC, datetime

import msgspec
from fastapi import APIRouter, Request
from starlette.responses import Response

from app.api import schemas
from app.api.context import Context
from app.api.routes.common import Exchange, Name, Shared, content, rendered, takes
from app.api.routes.pipelines import (
    GIVES_GRAPH,
    GraphFormat,
    IfMatch,
    ResetState,
    digests_in,
    draw,
    submit,
)
from app.store.core import Change
from app.wire.documents import decode

router = APIRouter(prefix="/v1/pipelines/{name}", tags=["versions"])


class Rollback(msgspec.Struct, forbid_unknown_fields=True):
    digest: str


_ROLLBACK = msgspec.json.Decoder(Rollback)


@router.get("/versions")
async def list_versions(shared: Shared, name: Name) -> schemas.Versions:
    """The last 20 documents of this name, newest first."""
    return schemas.Versions(versions=await _versions(shared, name))


@router.get("/versions/{digest}", response_model=schemas.VersionWithDocument)
async def get_version(shared: Shared, name: Name, digest: str) -> Response:
    stored = await shared.registry.stored_version(name, digest)
    gone = schemas.Version(digest=digest, time=None, current=False)  # It may be, by now.
    version = next((each for each in await _versions(shared, name) if each.digest == digest), gone)
    whole = schemas.VersionWithDocument(**dict(version), document=stored.document, dims=stored.dims)
    return await rendered(whole)


@router.get("/versions/{digest}/graph", **GIVES_GRAPH)
async def get_version_graph(
    shared: Shared, request: Request, name: Name, digest: str, format: GraphFormat = "json"
) -> schemas.Graph | Response:
    """As the pipeline's own graph route. An earlier version is built for the purpose."""
    async with shared.registry.version(name, digest) as pipeline:
        return await draw(shared, request, pipeline, format)


@router.post("/rollback", response_model=schemas.Pipeline, openapi_extra=takes(content("Rollback")))
async def roll_back(
    shared: Shared,
    exchange: Exchange,
    request: Request,
    name: Name,
    if_match: IfMatch = None,
    reset_state: ResetState = False,
) -> Response:
    """Serves an earlier version again, as a PUT of its document would."""
    stored = await shared.registry.stored_version(name, decode(_ROLLBACK, exchange.body).digest)
    change = Change(replace=True, if_match=digests_in(if_match), reset_state=reset_state)
    return await submit(shared, request, stored.document, name, change)


async def _versions(shared: Context, name: str) -> list[schemas.Version]:
    if not (versions := await shared.service.store.versions(name)):
        await shared.registry.stored(name)
    return [
        schemas.Version(digest=digest, time=_rfc3339(time) if time else None, current=current)
        for digest, time, current in versions
    ]


def _rfc3339(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
