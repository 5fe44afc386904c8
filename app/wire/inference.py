"""The bodies of the Open Inference Protocol's infer route, with its binary tensor extension."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct

from app.engine.pipeline import unknown_name
from app.wire import lists
from app.wire.binary import bytes_of, view_tensor
from app.wire.documents import Bytes, unreadable
from app.wire.native import JSON_HEADER
from app.wire.replay import Choices, Natural, Replay, Session, Signature
from gpu.errors import Code, Failure
from gpu.pipeline.types import BFLOAT16, DTYPES, Array, DType, brief, misfit, to_scalar

if TYPE_CHECKING:
    from app.engine.replay import Result

VERSION = "1"
"""Every model has this one version."""
HEADER_LENGTH = "inference-header-content-length"
DATATYPES: Mapping[DType, str] = {
    **{dtype: name.upper().replace("FLOAT", "FP") for name, dtype in DTYPES.items()},
    BFLOAT16: "BF16",
}

_BINARY_HEADERS = b"content-type: application/octet-stream\r\n%b: %%d\r\n" % HEADER_LENGTH.encode()


class TensorParameters(Struct, omit_defaults=True, frozen=True, gc=False):
    binary_data_size: Natural | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None


class InferParameters(Choices, kw_only=True):
    binary_data_output: bool = False
    sequence_id: int | Session = 0
    sequence_start: bool = False


class InferInput(Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[Natural, ...]
    data: Raw = msgspec.field(default_factory=Raw)
    parameters: TensorParameters | None = None


class WantedOutput(Struct, gc=False):
    name: str
    parameters: TensorParameters | None = None


class InferRequest(Struct, gc=False):
    id: str | None = None
    parameters: InferParameters | None = None
    inputs: tuple[InferInput, ...] = ()
    outputs: tuple[WantedOutput, ...] | None = None


class InferOutput(Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: TensorParameters | None = None


class InferFacts(Struct, omit_defaults=True, gc=False):
    device: str
    captured: bool
    queue_us: int
    run_us: int
    state_version: int | None = None
    stdout: str | None = None
    findings: str | None = None


class InferReply(Struct, omit_defaults=True, gc=False):
    model_name: str
    model_version: str
    outputs: list[InferOutput]
    parameters: InferFacts
    id: str | None = None


_REQUEST = msgspec.json.Decoder(InferRequest)
_DEFAULTS = InferParameters()
_encode = msgspec.json.Encoder().encode


def check_version(model: str, version: str | None) -> None:
    if version not in (None, VERSION):
        detail = f"{brief(model)} has no version {brief(version)}"
        raise Failure(Code.NotFound, detail, hint=f"Every model has the one version {VERSION}.")


def read_infer(model: str, json_size: int | None, signature: Signature, body: Bytes) -> Replay:
    """The first `json_size` bytes are JSON, and the rest are binary tensors. None means all."""
    position = len(body) if json_size is None else json_size
    if position > len(body):
        raise unreadable(f"{HEADER_LENGTH} is {position}, but the body has {len(body)} bytes")
    request, text_of = lists.decode_around_lists(_REQUEST, body[:position])

    inputs: dict[str, Any] = {}
    for tensor in request.inputs:
        name = tensor.name
        if (declared := signature.get(name)) is None:
            raise unknown_name("input", name, signature)
        if name in inputs:
            raise misfit(name, "given once", "given twice")
        dtype = declared.dtype
        if tensor.datatype != DATATYPES[dtype]:
            raise misfit(name, DATATYPES[dtype], brief(tensor.datatype))
        size = _supported(tensor.parameters).binary_data_size if tensor.parameters else None
        if (size is None) is not bool(tensor.data):
            raise unreadable(f"input '{name}' needs exactly one of data and binary_data_size")
        if size is None:
            array = lists.read_tensor(text_of(tensor.data), dtype, name)
            if array.shape != tensor.shape:
                array = _reshaped(array, tensor.shape, name)
        else:
            array = view_tensor(body, position, size, dtype, tensor.shape, name)
            position += size
        inputs[name] = to_scalar(array, dtype, name) if declared.shape is None else array
    if position < len(body):
        raise unreadable(f"{len(body) - position} bytes follow the last binary tensor")

    given = request.parameters or _DEFAULTS
    form = InferForm(model, request.id, given.binary_data_output, {})
    outputs = None
    if request.outputs:
        outputs = tuple([wanted.name for wanted in request.outputs])
        for wanted in request.outputs:
            if wanted.parameters and _supported(wanted.parameters).binary_data is not None:
                form.binary[wanted.name] = bool(wanted.parameters.binary_data)
    session = str(given.sequence_id) if given.sequence_id else given.session
    restarts = given.sequence_start and bool(given.sequence_id)
    return Replay(
        inputs, outputs, given.mode, given.launches, session, given.if_version, form, restarts
    )


def _supported(parameters: TensorParameters) -> TensorParameters:
    if parameters.classification or parameters.shared_memory_region is not None:
        feature = "classification" if parameters.classification else "shared memory"
        raise Failure(Code.NotSupported, f"this server has no {feature} extension", feature=feature)
    return parameters


def _reshaped(array: Array, shape: tuple[int, ...], name: str) -> Array:
    """Data may be flat, or nested as its shape says."""
    try:
        if array.ndim == 1 or not array.size:
            return array.reshape(shape)
    except ValueError:
        pass
    expected = f"data for the shape {brief(list(shape))}"
    raise misfit(name, expected, f"data of shape {list(array.shape)}")


class InferForm(Struct, gc=False):
    model: str
    id: str | None
    binary_by_default: bool
    binary: dict[str, bool]

    def as_text(self, output: str) -> bool:
        return not self.binary.get(output, self.binary_by_default)

    def longest_text(self, dtype: DType, shape: tuple[int, ...]) -> int:
        return lists.longest_text(dtype, (math.prod(shape),))

    def text_of(self, array: Array) -> bytes:
        return lists.write_tensor(array.ravel(), lists.BARE)

    def frame(self, result: Result, texts: Mapping[str, bytes]) -> tuple[bytes, list[Bytes]]:
        outputs = []
        tail = []
        for name, array in result.outputs.items():
            output = InferOutput(name, DATATYPES[array.dtype], array.shape)
            if name in texts:
                output.data = Raw(texts[name])
            else:
                output.parameters = TensorParameters(array.nbytes)
                tail.append(bytes_of(array))
            outputs.append(output)
        facts = InferFacts(
            result.device,
            result.captured,
            result.queue_us,
            result.run_us,
            result.state_version,
            result.stdout,
            # A parameter cannot be a list.
            None if result.findings is None else _encode(result.findings).decode(),
        )
        text = _encode(InferReply(self.model, VERSION, outputs, facts, self.id))
        return (_BINARY_HEADERS % len(text), [text, *tail]) if tail else (JSON_HEADER, [text])
