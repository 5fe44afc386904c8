"""/v2, the Open Inference Protocol, apart from infer. Each pipeline is a model."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request
from starlette.responses import Response

from app import VERSION as SERVER_VERSION
from app.api.routes.common import Name, json_reply
from app.api.routes.system import readiness
from app.engine.pipeline import Pipeline
from app.engine.service import Service
from app.wire.documents import decode
from app.wire.inference import DATATYPES, VERSION, check_version
from gpu.pipeline.model import Input, Tensor

_PLATFORM = "graphreel"
_EXTENSIONS = ("binary_tensor_data", "model_configuration", "statistics")
_INDEX_REQUEST = msgspec.json.Decoder(dict[str, Any])


def add_routes(app: FastAPI, service: Service, ready: Callable[[], bool]) -> None:
    engine = service.engine
    tagged: dict[str, Any] = {"tags": ["inference protocol"]}

    @app.get("/v2", **tagged)
    async def server_metadata() -> Response:
        return json_reply({"name": _PLATFORM, "version": SERVER_VERSION, "extensions": _EXTENSIONS})

    @app.get("/v2/health/live", **tagged)
    async def server_live() -> Response:
        return json_reply({"live": True})

    @app.get("/v2/health/ready", **tagged)
    async def server_ready() -> Response:
        return readiness(ready())

    async def every_pipeline() -> AsyncIterator[dict[str, Any]]:
        page, cursor = await engine.list(100, None)
        while page:
            for described in page:
                yield described
            page, cursor = await engine.list(100, cursor) if cursor else ([], None)

    @app.post("/v2/repository/index", **tagged)
    async def repository_index(request: Request) -> Response:
        """Every model is ready: one that is not in memory loads at its first use."""
        decode(_INDEX_REQUEST, request.state.body or b"{}")
        entry = {"version": VERSION, "state": "READY", "reason": ""}
        return json_reply([{"name": each["name"], **entry} async for each in every_pipeline()])

    @app.get("/v2/models/stats", **tagged)
    async def all_statistics() -> Response:
        return json_reply({"model_stats": [_statistics(each) async for each in every_pipeline()]})

    def of_a_model(suffix: str, title: str, answer: Callable[[Pipeline], Any]) -> None:
        async def versioned(name: Name, version: str) -> Response:
            check_version(name, version)
            return await plain(name)

        async def plain(name: Name) -> Response:
            answered = answer(await engine.pipeline(name))
            return answered if isinstance(answered, Response) else json_reply(answered)

        model = "/v2/models/{name}"
        app.get(model + suffix, name=title, **tagged)(plain)
        app.get(f"{model}/versions/{{version}}{suffix}", include_in_schema=False)(versioned)

    of_a_model("", "model_metadata", _metadata)
    of_a_model("/ready", "model_ready", lambda _: readiness(ready()))
    of_a_model("/config", "model_configuration", _configuration)
    of_a_model(
        "/stats",
        "model_statistics",
        lambda p: {"model_stats": [_statistics({"name": p.name, "stats": vars(p.stats)})]},
    )


def _tensors(declared: Mapping[str, Input] | Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """A scalar has the shape [1], and -1 is a size that depends on the request."""
    return [
        {
            "name": name,
            "datatype": DATATYPES[tensor.dtype],
            "shape": [1]
            if tensor.shape is None
            else [-1 if size.constant is None else size.constant for size in tensor.shape],
        }
        for name, tensor in declared.items()
    ]


def _metadata(pipeline: Pipeline) -> dict[str, Any]:
    return {
        "name": pipeline.name,
        "versions": [VERSION],
        "platform": _PLATFORM,
        "inputs": _tensors(pipeline.program.inputs),
        "outputs": _tensors(pipeline.program.outputs),
    }


def _configuration(pipeline: Pipeline) -> dict[str, Any]:
    def spelt(tensor: dict[str, Any]) -> dict[str, Any]:
        data_type = f"TYPE_{tensor['datatype']}"
        return {"name": tensor["name"], "data_type": data_type, "dims": tensor["shape"]}

    inputs = pipeline.program.inputs
    return {
        "name": pipeline.name,
        "platform": _PLATFORM,
        "max_batch_size": 0,
        "input": [
            spelt(tensor) | {"optional": inputs[tensor["name"]].default is not None}
            for tensor in _tensors(inputs)
        ],
        "output": [spelt(tensor) for tensor in _tensors(pipeline.program.outputs)],
    }


def _statistics(described: dict[str, Any]) -> dict[str, Any]:
    """Uploads and downloads are nodes of the graph, so their time is part of `compute_infer`."""
    stats = described["stats"]
    count, queue_ns, run_ns = stats["replays"], stats["queue_ns"], stats["run_ns"]
    durations = {
        "success": (count, queue_ns + run_ns),
        "fail": (stats["failures"], 0),
        "queue": (count, queue_ns),
        "compute_input": (count, 0),
        "compute_infer": (count, run_ns),
        "compute_output": (count, 0),
        "cache_hit": (0, 0),
        "cache_miss": (0, 0),
    }
    return {
        "name": described["name"],
        "version": VERSION,
        "inference_count": count,
        "execution_count": count,
        "inference_stats": {name: {"count": n, "ns": ns} for name, (n, ns) in durations.items()},
    }
