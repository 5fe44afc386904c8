"""Health, metrics and devices."""

from __future__ import annotations

from fastapi import APIRouter
from starlette.responses import PlainTextResponse, Response

from app.api import problems
from app.api.metrics import CONTENT_TYPE
from app.api.routes.common import Shared
from app.api.schemas import Activity, Counters, Devices, Live, Ready
from app.wire.documents import write_document
from gpu.errors import Code, Failure

router = APIRouter(tags=["server"])


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def check_alive() -> Live:
    return Live()


@router.head("/readyz", include_in_schema=False, response_model=Ready)
@router.get("/readyz", response_model=Ready)
async def check_ready(shared: Shared) -> Ready | Response:
    """200 if a replay can run now, else 503."""
    if shared.ready:
        return Ready()
    # A probe's "no" is not a failure of its own, so it is not recorded.
    detail = "no worker is running, or the server is shutting down"
    problem = Failure(Code.WorkerLost, detail).problem() | {"ready": False, "error": detail}
    return Response(write_document(problem), 503, media_type=problems.MEDIA_TYPE)


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(shared: Shared) -> Response:
    """In Prometheus's text format."""
    return Response(shared.metrics.render(), media_type=CONTENT_TYPE)


@router.get("/v1/stats")
async def get_activity(shared: Shared) -> Activity:
    """Counters of the pipelines that this replica has in memory. Cheap enough to poll."""
    return Activity(
        pipelines=[
            Counters(
                name=pipeline.name,
                digest=pipeline.stored.digest,
                isolated=pipeline.status.isolated,
                replays=pipeline.counters.replays,
                captures=pipeline.status.captures,
                failures=pipeline.counters.failures,
                latency=pipeline.counters.latency,
                batches=pipeline.status.batches if pipeline.program.batch else [],
            )
            for pipeline in shared.registry.loaded.values()
        ]
    )


@router.get("/v1/devices")
async def list_devices(shared: Shared) -> Devices:
    return Devices(devices=shared.engine.scheduler.device_status())
