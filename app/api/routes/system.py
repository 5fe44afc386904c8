"""Health, metrics and devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import FastAPI
from starlette.responses import PlainTextResponse, Response

from app.api import problems
from app.api.forward import Forwarder
from app.api.metrics import CONTENT_TYPE, Metrics
from app.api.routes.common import gives, json_reply
from app.api.schemas import Activity, Counters
from app.engine.service import Service
from app.wire.documents import write_document
from gpu.errors import Code, Failure


def readiness(ready: bool) -> Response:
    """A probe's "no" is not a failure of its own, so it is not recorded."""
    if ready:
        return json_reply({"ready": True})
    detail = "no worker is running, or the server is shutting down"
    problem = Failure(Code.WorkerLost, detail).problem() | {"ready": False, "error": detail}
    return Response(write_document(problem), 503, media_type=problems.MEDIA_TYPE)


def add_routes(
    app: FastAPI, service: Service, forwarder: Forwarder, ready: Callable[[], bool]
) -> None:
    metrics = Metrics(service.engine, service.failures, forwarder)
    tagged: dict[str, Any] = {"tags": ["server"]}

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", **tagged)
    async def check_alive() -> Response:
        return json_reply({"live": True})

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", **tagged)
    async def check_ready() -> Response:
        """200 if a replay can run now, else 503."""
        return readiness(ready())

    @app.get("/metrics", response_class=PlainTextResponse, **tagged)
    async def get_metrics() -> Response:
        """In Prometheus's text format."""
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    @app.get("/v1/stats", responses=gives("Activity"), **tagged)
    async def get_activity() -> Response:
        """Counters of the pipelines that this replica has in memory. Cheap enough to poll."""
        pipelines = [
            Counters(p.name, p.isolated, p.stats.replays, p.stats.failures, p.stats.latency)
            for p in service.engine.loaded.values()
        ]
        return Response(msgspec.json.encode(Activity(pipelines)), media_type="application/json")

    @app.get("/v1/devices", responses=gives("Devices"), **tagged)
    async def list_devices() -> Response:
        return json_reply({"devices": service.engine.devices()})
