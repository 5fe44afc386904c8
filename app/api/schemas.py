"""What the control routes return."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from app.scheduler.jobs import DeviceStatus


class CudaStatus(BaseModel):
    code: int
    name: str
    call: str


class Problem(BaseModel, extra="allow"):
    """RFC 9457. /v1/errors lists the further members of each code."""

    type: str
    title: str
    status: int
    code: str
    detail: str
    hint: str
    failure_id: str | None
    pipeline: str | None
    digest: str | None = None
    stage: str | None
    step: str | None
    retryable: bool
    cuda: CudaStatus | None


class PipelineStats(BaseModel):
    replays: int = 0
    captures: int = 0
    updates: int = 0
    graphs: int = 0
    launches: int = 0
    failures: int = 0
    queue_ns: int = 0
    run_ns: int = 0
    total_ns: int = 0


class Pipeline(BaseModel):
    name: str
    digest: str
    document: dict[str, Any]
    dims: tuple[str, ...]
    onnx_inputs: dict[str, str] = {}
    """The types of the inputs that a model declares. A list has them only once it is loaded."""
    isolated: bool
    stats: PipelineStats


class PipelinePage(BaseModel):
    pipelines: list[Pipeline]
    next: str | None


class Version(BaseModel):
    digest: str
    time: Annotated[str | None, Field(json_schema_extra={"format": "date-time"})]
    current: bool


class Versions(BaseModel):
    versions: list[Version]


class VersionWithDocument(Version):
    document: dict[str, Any]
    dims: tuple[str, ...]


class Counters(BaseModel):
    name: str
    digest: str
    isolated: bool
    replays: int
    captures: int
    failures: int
    latency: Annotated[list[int], Field(description="Replays by the bit length of their ns.")]
    batches: Annotated[
        list[int], Field(description="Launches by the bit length of the requests in them.")
    ]


class Activity(BaseModel):
    pipelines: list[Counters]


class GraphNode(BaseModel, extra="allow"):
    id: int
    kind: Annotated[str, Field(examples=["kernel", "memcpy", "memset", "conditional"])]
    step: str | None
    kernel: str = ""
    tensor: str = ""
    direction: Literal["upload", "download"] | None = None
    parent: Annotated[int, Field(description="The conditional node whose body holds it.")] = -1
    control: Annotated[str, Field(examples=["if", "while"])] = ""
    statement: Annotated[str, Field(description="That of a generated kernel.")] = ""
    round: Annotated[list[int], Field(description="Its turn in each `repeat` around it.")] = []


class Graph(BaseModel, extra="allow"):
    nodes: list[GraphNode]
    edges: list[tuple[int, int]]
    programmatic: Annotated[
        list[tuple[int, int]], Field(description="The edges whose kernels may overlap.")
    ]
    values: Annotated[dict[str, Any], Field(description="The dims and scalars that it is for.")]
    inputs: Annotated[dict[str, list[int]], Field(description="The shape of each tensor input.")]


class StateVersion(BaseModel):
    state_version: int


class Session(BaseModel, from_attributes=True):
    name: str
    state_version: int
    sequence: bool
    lost: bool


class SessionPage(BaseModel):
    sessions: list[Session]
    next: str | None


class Blob(BaseModel, from_attributes=True):
    digest: str
    size: int


class BlobPage(BaseModel):
    blobs: list[Blob]
    next: str | None


class PastFailure(Problem):
    time: str


class Partial(BaseModel):
    partial: Annotated[bool, Field(description="The database could not be read.")] = False


class FailurePage(Partial):
    failures: list[PastFailure]
    next: str | None


class FailureSummary(Partial):
    total: int
    by_code: dict[str, int]
    by_pipeline: dict[str, int]


class CatalogueEntry(BaseModel):
    code: str
    type: str
    status: int
    stage: str | None
    title: str
    hint: str
    members: tuple[str, ...]
    aliases: tuple[str, ...]
    retryable: bool
    recorded: bool


class Catalogue(BaseModel):
    errors: list[CatalogueEntry]


class Fault(BaseModel, from_attributes=True):
    stage: str
    cuda: str
    times: int


class Devices(BaseModel):
    devices: list[DeviceStatus]


class Live(BaseModel):
    live: bool = True


class Ready(BaseModel):
    ready: bool = True


# The inference protocol


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: tuple[str, ...]


class IndexEntry(BaseModel):
    name: str
    version: str
    state: str = "READY"
    reason: str = ""


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class OutputConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class InputConfig(OutputConfig):
    optional: bool


class ModelConfig(BaseModel):
    name: str
    platform: str
    max_batch_size: int = 0
    input: list[InputConfig]
    output: list[OutputConfig]


class Duration(BaseModel):
    count: int
    ns: int


class ModelStatistics(BaseModel):
    name: str
    version: str
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration]


class Statistics(BaseModel, protected_namespaces=()):
    model_stats: list[ModelStatistics]
