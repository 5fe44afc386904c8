"""The bodies of the Open Inference Protocol's infer route, with its binary tensor extension."""

from __future__ import annotations

import math
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from msgspec.structs import replace

from app.wire import lists
from app.wire.binary import bytes_of, view_tensor
from app.wire.documents import JSON, Bytes, decode, read_document, unreadable
from app.wire.replay import (
    MAX_SESSION_NAME,
    InputSpec,
    Natural,
    Options,
    ReplayRequest,
    ReplyWriter,
    Result,
    SequenceStep,
    SessionName,
    unknown_name,
)
from app.wire.skeleton import SkeletonDecoder
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Region
from gpu.pipeline.types import BFLOAT16, DTYPES, Array, DType, brief, misfit, to_scalar

VERSION = "1"
"""Every model has this one version."""
BINARY = "application/octet-stream"
DATATYPES: Mapping[DType, str] = {
    **{dtype: name.upper().replace("FLOAT", "FP") for name, dtype in DTYPES.items()},
    BFLOAT16: "BF16",
}

_REMEMBERED_JSON = 2048
_NEAR_MISS = 0.78


class TensorParameters(Struct, omit_defaults=True, frozen=True, gc=False):
    binary_data_size: Natural | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region is not None:
            feature = "classification" if self.classification else "shared memory"
            detail = f"this server has no {feature} extension"
            raise Failure(Code.NotSupported, detail, feature=feature)


class InferParameters(Options, kw_only=True):
    session: SessionName | UnsetType = UNSET  # type: ignore[assignment]
    binary_data_output: bool = False
    sequence_id: Annotated[int, Meta(ge=0)] | Annotated[str, Meta(max_length=MAX_SESSION_NAME)] = 0
    sequence_start: bool = False
    sequence_end: bool = False


class InferInput(Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: tuple[Natural, ...]
    data: Raw | UnsetType = UNSET
    parameters: TensorParameters | None = None


class WantedOutput(Struct, omit_defaults=True, frozen=True, gc=False):
    name: str
    parameters: TensorParameters | None = None


class InferRequest(Struct, omit_defaults=True, gc=False):
    id: str | None = None
    parameters: Annotated[Raw, Meta(extra_json_schema={"type": "object"})] | UnsetType = UNSET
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
    digest: str
    batched: int | None = None
    state_version: int | None = None
    stdout: str | None = None
    findings: str | None = None
    profile: str | None = None


class InferReply(Struct, omit_defaults=True, gc=False):
    model_name: str
    model_version: str
    outputs: list[InferOutput]
    parameters: InferFacts
    id: str | None = None


_REQUEST = SkeletonDecoder(
    InferRequest, b'"data":', lambda body: [x.data for x in body.inputs if x.data is not UNSET]
)
_decode_remembered = lru_cache(1024)(_REQUEST.decode)
"""With binary tensors, a client mostly repeats all of its JSON."""
_PARAMETERS = msgspec.json.Decoder(InferParameters)
_DEFAULTS = Options(), False, None
_IGNORED = ("priority", "timeout")
"""The protocol's own, which mean nothing here."""
_encode = msgspec.json.Encoder().encode


def check_version(model: str, version: str | None) -> None:
    if version not in (None, VERSION):
        detail = f"{brief(model)} has no version {brief(version)}"
        raise Failure(Code.NotFound, detail, hint=f"Every model has the one version {VERSION}.")


def read_infer(model: str, json_size: int | None, spec: InputSpec, body: Bytes) -> ReplayRequest:
    """Reads a body whose first `json_size` bytes are JSON, or all of them if that is None."""
    if json_size is None:
        position, text = len(body), body
        request, texts = _REQUEST.decode(body)
    elif json_size == 0:
        return _read_raw(model, spec, body)
    elif (position := json_size) > len(body):
        raise unreadable(f"the JSON is said to have {position} bytes, but the body has {len(body)}")
    elif position < _REMEMBERED_JSON:
        request, texts = _decode_remembered(text := bytes(body[:position]))
    else:
        request, texts = _REQUEST.decode(text := body[:position])
    unread = iter(texts)
    inputs: dict[str, Any] = {}
    for tensor in request.inputs:
        name = tensor.name
        if (declared := spec.get(name)) is None:
            raise unknown_name("input", name, spec)
        if name in inputs:
            raise misfit(name, "given once", "given twice")
        dtype = declared.dtype
        if tensor.datatype != DATATYPES[dtype]:
            raise misfit(name, DATATYPES[dtype], brief(tensor.datatype))
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if size is None and tensor.data is not UNSET:
            array = lists.read_tensor(next(unread), dtype, name, text)
            if array.shape != tensor.shape:
                array = _reshaped(array, tensor.shape, name)
        elif size is not None and tensor.data is UNSET:
            array = view_tensor(body, position, size, dtype, tensor.shape, name)
            position += size
        else:
            raise unreadable(f"input '{name}' needs exactly one of data and binary_data_size")
        inputs[name] = to_scalar(array, dtype, name) if declared.shape is None else array
    if position < len(body):
        raise unreadable(f"{len(body) - position} bytes follow the last binary tensor")

    options, binary, sequence = _DEFAULTS
    if (given := request.parameters) is not UNSET:
        read = _read_remembered if len(given) < _REMEMBERED_JSON else _read_parameters
        options, binary, sequence = read(bytes(given))
    form, outputs = _form(model, binary, request.outputs)
    return ReplayRequest(inputs, options, outputs, form, request.id, sequence)


def _read_parameters(text: bytes) -> tuple[Options, bool, SequenceStep | None]:
    """The options, whether outputs are binary by default, and the step of a sequence."""
    if text == b"null":
        return _DEFAULTS
    given = decode(_PARAMETERS, text, "/parameters")
    ours = InferParameters.__struct_fields__
    for name in read_document(text).keys() - {*ours, *_IGNORED}:
        # Triton takes any parameter, but a slip in one of ours could step the wrong session.
        if meant := get_close_matches(name[:80].lower(), ours, 1, _NEAR_MISS):
            detail = f"there is no parameter {brief(name)}; did you mean '{meant[0]}'?"
            raise Failure(Code.InvalidParameter, detail, field=name[:80], expected=meant[0])
    session: Any = given.session
    sequence = None
    if given.sequence_id:
        if session not in (UNSET, str(given.sequence_id)):
            raise misfit("session", "left out, since `sequence_id` names it", brief(session))
        session = str(given.sequence_id)
        sequence = SequenceStep(given.sequence_start, given.sequence_end)
    elif given.sequence_start or given.sequence_end:
        failure = misfit(
            "sequence_id", "given to start or end a sequence", brief(given.sequence_id)
        )
        failure.hint, failure.status = 'Give an id other than 0 and "".', 400
        raise failure
    options = replace(given, session="default" if session is UNSET else session)
    return options, given.binary_data_output, sequence


_read_remembered = lru_cache(4096)(_read_parameters)


def _read_raw(model: str, spec: InputSpec, body: Bytes) -> ReplayRequest:
    """A body with no JSON is the one input that the model needs, and all outputs are binary."""
    needed = [name for name, declared in spec.items() if declared.default is None] or list(spec)
    if len(needed) != 1:
        hint = "Put JSON that names the inputs before their bytes."
        raise unreadable(f"a raw request needs a model of one input, not {len(needed)}", hint)
    [name] = needed
    dtype, sizes = spec[name].dtype, [size.constant for size in spec[name].shape or ()]
    if sizes.count(None) > 1:
        raise unreadable(
            f"a raw request cannot tell the shape of '{name}', which has two free axes"
        )
    free = len(body) // (dtype.itemsize * math.prod(filter(None, sizes)))
    shape = tuple(free if size is None else size for size in sizes)
    array = view_tensor(body, 0, len(body), dtype, shape, name)
    value = to_scalar(array, dtype, name) if spec[name].shape is None else array
    return ReplayRequest({name: value}, Options(), None, _form(model, True, None)[0])


def _reshaped(array: Array, shape: tuple[int, ...], name: str) -> Array:
    """Data may be flat, or nested as its shape says."""
    try:
        if array.ndim == 1 or not array.size:
            return array.reshape(shape)
    except ValueError:
        pass
    expected = f"data for the shape {brief(list(shape))}"
    raise misfit(name, expected, f"data of shape {list(array.shape)}")


@lru_cache(1024)
def _form(
    model: str, binary_by_default: bool, wanted: tuple[WantedOutput, ...] | None
) -> tuple[InferForm, tuple[str, ...] | None]:
    """The form of the reply, and the names of its outputs."""
    asked = ((each.name, each.parameters.binary_data) for each in wanted or () if each.parameters)
    exceptions = frozenset(name for name, binary in asked if binary is (not binary_by_default))
    names = tuple(each.name for each in wanted) if wanted else None
    return InferForm(model, binary_by_default, exceptions), names


class InferForm(Struct, frozen=True, cache_hash=True):
    model: str
    binary_by_default: bool
    exceptions: frozenset[str]

    def writer(self, outputs: Mapping[str, Region]) -> ReplyWriter:
        return _InferWriter(self, outputs)


class _InferWriter(ReplyWriter):
    def __init__(self, form: InferForm, outputs: Mapping[str, Region]) -> None:
        is_flat = all(len(region.shape) == 1 for region in outputs.values())
        self.text_of = lists.write_tensor if is_flat else lists.write_flat
        self._binary_outputs: list[str] = []
        gap = Raw(b"\0")  # JSON escapes any other NUL.
        entries: list[InferOutput] = []
        for name, (dtype, shape, _, size) in outputs.items():
            entries.append(entry := InferOutput(name, DATATYPES[dtype], shape))
            if form.binary_by_default is (name in form.exceptions):
                entry.data = gap
                self.text_outputs += (name,)
                self.text_size += lists.longest_text(dtype, (math.prod(shape),))
            else:
                entry.parameters = TensorParameters(size)
                self._binary_outputs.append(name)
                self.binary_size += size
        reply = {"model_name": form.model, "model_version": VERSION, "outputs": entries}
        text = _encode({**reply, "parameters": gap})
        self._template = text.replace(b"%", b"%%").replace(b"\0", b"%b")

    def frame(
        self, request: ReplayRequest, result: Result, texts: list[bytes]
    ) -> tuple[str, int | None, list[Bytes]]:
        facts = InferFacts(
            result.device,
            result.captured,
            result.queue_us,
            result.run_us,
            result.digest,
            result.batched,
            result.state_version,
            result.stdout,
            # A parameter cannot be a list.
            None if result.findings is None else _encode(result.findings).decode(),
            None if result.profile is None else _encode(result.profile).decode(),
        )
        ending = _encode(facts)
        if request.id is not None:
            ending += b',"id":%b' % _encode(request.id)
        text = self._template % (*texts, ending)
        if not self._binary_outputs:
            return JSON, None, [text]
        parts: list[Bytes] = [text]
        for name in self._binary_outputs:
            parts.append(bytes_of(result.outputs[name]))
        return BINARY, len(text), parts
