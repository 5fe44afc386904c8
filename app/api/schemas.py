"""The documents of the control routes, as the OpenAPI description gives them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct


class CudaStatus(Struct):
    code: int
    name: str
    call: str


class Problem(Struct):
    """RFC 9457. /v1/errors lists the further members of each code."""

    type: str
    title: str
    status: int
    code: str
    detail: str
    hint: str
    failure_id: str | None
    pipeline: str | None
    stage: str | None
    step: str | None
    retryable: bool
    cuda: CudaStatus | None


class InferenceError(Struct):
    error: str


class PipelineStats(Struct):
    replays: int
    captures: int
    graphs: int
    failures: int


class Pipeline(Struct):
    name: str
    digest: str
    document: dict[str, Any]
    dims: list[str]
    isolated: bool
    stats: PipelineStats


class PipelinePage(Struct):
    pipelines: list[Pipeline]
    next: str | None


class Counters(Struct):
    name: str
    isolated: bool
    replays: int
    failures: int
    latency: Annotated[list[int], Meta(description="Replays by the bit length of their ns.")]


class Activity(Struct):
    pipelines: list[Counters]


class GraphNode(Struct):
    id: int
    kind: Literal["kernel", "memcpy", "memset", "conditional", "empty"]
    step: str | None
    kernel: str = ""
    tensor: str = ""
    direction: Literal["upload", "download"] | None = None
    parent: Annotated[int, Meta(description="The conditional node whose body holds it.")] = -1


class Graph(Struct):
    nodes: list[GraphNode]
    edges: list[tuple[int, int]]


class StateVersion(Struct):
    state_version: int


class State(StateVersion):
    state: dict[str, Any]


class Blob(Struct):
    digest: str
    size: int


class BlobPage(Struct):
    blobs: list[Blob]
    next: str | None


class PastFailure(Problem):
    time: str


class FailurePage(Struct):
    failures: list[PastFailure]
    next: str | None


class FailureSummary(Struct):
    total: int
    by_code: dict[str, int]
    by_pipeline: dict[str, int]


class CatalogueEntry(Struct):
    code: str
    type: str
    status: int
    stage: str | None
    title: str
    hint: str
    members: list[str]
    aliases: list[str]
    retryable: bool
    recorded: bool


class Catalogue(Struct):
    errors: list[CatalogueEntry]


class Fault(Struct, forbid_unknown_fields=True):
    stage: Annotated[str, Meta(examples=["instantiate"])]
    cuda: str = "CUDA_ERROR_INVALID_VALUE"
    times: Annotated[int, Meta(ge=1, le=1_000_000)] = 1


class Memory(Struct):
    total: int
    used: int


class Worker(Struct):
    pid: int | None
    restarts: int


class Device(Struct):
    index: int
    kind: Literal["cuda", "software"]
    name: str
    uuid: str | None
    pci: str | None
    memory: Memory
    worker: Worker


class Devices(Struct):
    devices: list[Device]
