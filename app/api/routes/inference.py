"""/v2, the Open Inference Protocol, apart from infer. Each pipeline is a model."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Request
from starlette.responses import Response

from app import VERSION as SERVER_VERSION
from app.api import schemas
from app.api.context import Context
from app.api.routes.common import Exchange, Name, Shared
from app.api.routes.pipelines import describe
from app.api.routes.system import check_ready
from app.engine.pipeline import Pipeline
from app.wire.documents import JSON, decode
from app.wire.inference import DATATYPES, VERSION, check_version
from gpu.pipeline.model import Input, Tensor

Route = TypeVar("Route", bound=Callable[..., Any])

router = APIRouter(prefix="/v2", tags=["inference protocol"])

_PLATFORM = "graphreel"
_EXTENSIONS = ("binary_tensor_data", "model_configuration", "sequence", "statistics")


class IndexRequest(msgspec.Struct):
    ready: bool = False


_INDEX_REQUEST = msgspec.json.Decoder(IndexRequest)


async def _model(shared: Shared, request: Request, name: Name) -> Pipeline:
    check_version(name, request.path_params.get("version"))
    return await shared.registry.get(name)


Model = Annotated[Pipeline, Depends(_model)]


def _of_a_model(suffix: str, **options: Any) -> Callable[[Route], Route]:
    """Adds a GET route below a model, with and without a version."""

    def add(route: Route) -> Route:
        versioned = "/models/{name}/versions/{version}" + suffix
        router.get(versioned, include_in_schema=False, **options)(route)
        return router.get("/models/{name}" + suffix, **options)(route)

    return add


@router.get("")
async def server_metadata() -> schemas.ServerMetadata:
    return schemas.ServerMetadata(name=_PLATFORM, version=SERVER_VERSION, extensions=_EXTENSIONS)


@router.get("/health/live")
async def server_live() -> schemas.Live:
    return schemas.Live()


@router.get("/health/ready", response_model=schemas.Ready)
async def server_ready(shared: Shared) -> schemas.Ready | Response:
    return await check_ready(shared)


@router.post(
    "/repository/index",
    openapi_extra={"requestBody": {"content": {JSON: {"schema": {"type": "object"}}}}},
)
async def repository_index(shared: Shared, exchange: Exchange) -> list[schemas.IndexEntry]:
    """Every model is ready: one that is not in memory loads at its first use."""
    decode(_INDEX_REQUEST, exchange.body or b"{}")
    return [schemas.IndexEntry(name=each.name, version=VERSION) async for each in _every(shared)]


@router.get("/models/stats")
async def all_statistics(shared: Shared) -> schemas.Statistics:
    return schemas.Statistics(model_stats=[_statistics(each) async for each in _every(shared)])


@_of_a_model("")
async def model_metadata(pipeline: Model) -> schemas.ModelMetadata:
    return schemas.ModelMetadata(
        name=pipeline.name,
        versions=[VERSION],
        platform=_PLATFORM,
        inputs=_tensors(pipeline.program.inputs),
        outputs=_tensors(pipeline.program.outputs),
    )


@_of_a_model("/ready", response_model=schemas.Ready)
async def model_ready(shared: Shared, pipeline: Model) -> schemas.Ready | Response:
    return await check_ready(shared)


@_of_a_model("/config")
async def model_configuration(pipeline: Model) -> schemas.ModelConfig:
    def spelt(tensor: schemas.TensorMetadata) -> dict[str, Any]:
        return {"name": tensor.name, "data_type": f"TYPE_{tensor.datatype}", "dims": tensor.shape}

    inputs = pipeline.program.inputs
    return schemas.ModelConfig(
        name=pipeline.name,
        platform=_PLATFORM,
        input=[
            schemas.InputConfig(**spelt(tensor), optional=inputs[tensor.name].default is not None)
            for tensor in _tensors(inputs)
        ],
        output=[schemas.OutputConfig(**spelt(t)) for t in _tensors(pipeline.program.outputs)],
    )


@_of_a_model("/stats")
async def model_statistics(shared: Shared, pipeline: Model) -> schemas.Statistics:
    return schemas.Statistics(model_stats=[_statistics(describe(shared, pipeline.stored))])


async def _every(shared: Context) -> AsyncIterator[schemas.Pipeline]:
    cursor: str | None = ""
    while cursor is not None:
        page, cursor = await shared.service.store.page(100, cursor)
        for stored in page:
            yield describe(shared, stored)


def _tensors(declared: Mapping[str, Input] | Mapping[str, Tensor]) -> list[schemas.TensorMetadata]:
    """A scalar has the shape [1], and -1 is a size that depends on the request."""
    return [
        schemas.TensorMetadata(
            name=name,
            datatype=DATATYPES[tensor.dtype],
            shape=[1]
            if tensor.shape is None
            else [-1 if size.constant is None else size.constant for size in tensor.shape],
        )
        for name, tensor in declared.items()
    ]


def _statistics(pipeline: schemas.Pipeline) -> schemas.ModelStatistics:
    """Uploads and downloads are nodes of the graph, so their time is part of `compute_infer`."""
    stats, count = pipeline.stats, pipeline.stats.replays
    durations = {
        "success": (count, stats.total_ns),
        "fail": (stats.failures, 0),
        "queue": (count, stats.queue_ns),
        "compute_input": (count, 0),
        "compute_infer": (count, stats.run_ns),
        "compute_output": (count, 0),
        "cache_hit": (0, 0),
        "cache_miss": (0, 0),
    }
    return schemas.ModelStatistics(
        name=pipeline.name,
        version=VERSION,
        inference_count=count,
        execution_count=stats.launches,
        inference_stats={k: schemas.Duration(count=n, ns=ns) for k, (n, ns) in durations.items()},
    )
