"""The bodies of the /v1 replay and state routes, as JSON or safetensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import islice
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

from app.wire import lists, safetensors
from app.wire.documents import JSON, Bytes
from app.wire.replay import (
    Form,
    InputSpec,
    Options,
    ReplayRequest,
    ReplyWriter,
    Result,
    check_option,
    unknown_name,
)
from app.wire.skeleton import SkeletonDecoder
from gpu.errors import Code, Failure
from gpu.pipeline.model import Input
from gpu.pipeline.plan import Region
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.types import Array, DType, brief, misfit, to_scalar


class ReplayOptions(Options, kw_only=True, forbid_unknown_fields=True):
    outputs: tuple[str, ...] | None = None


class ReplayBody(ReplayOptions, kw_only=True):
    """Tensors are nested lists. Non-finite values are "NaN", "Infinity" and "-Infinity"."""

    inputs: dict[str, Raw] = {}  # noqa: RUF012


class NewState(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    state: dict[str, Raw]
    state_version: Annotated[int | None, Meta(description="Ignored, so GET's reply fits.")] = None


class State(msgspec.Struct):
    state: dict[str, Raw]
    state_version: int


class Timing(msgspec.Struct, gc=False):
    queue_us: int
    run_us: int


class ReplayReply(msgspec.Struct, omit_defaults=True, gc=False):
    outputs: dict[str, Raw] | UnsetType
    device: str
    mode: str
    captured: bool
    timing: Timing
    digest: str
    batched: int | None = None
    state_version: int | None = None
    stdout: str | None = None
    findings: list[dict[str, Any]] | None = None
    profile: list[dict[str, Any]] | None = None


_BODY = SkeletonDecoder(ReplayBody, b'":', lambda body: body.inputs.values())
_BODY_BESIDE_QUERY: SkeletonDecoder[Any] = SkeletonDecoder(
    msgspec.defstruct(
        "ReplayBody",
        [(f.name, f.type | UnsetType, UNSET) for f in msgspec.structs.fields(ReplayBody)],
        forbid_unknown_fields=True,
    ),
    b'":',
    lambda body: (body.inputs or {}).values(),
)
"""It tells an option that was left out from one that has its default."""
_STATE = SkeletonDecoder(NewState, b'":', lambda body: body.state.values())
_encode = msgspec.json.Encoder().encode


def read_query(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, text in pairs:
        if name not in (known := ReplayOptions.__struct_fields__):
            detail = f"there is no option {brief(name)}{did_you_mean(name, known)}"
            hint = f"The query takes {', '.join(known)}. Inputs go in the body."
            raise Failure(Code.InvalidParameter, detail, hint=hint, field=name[:80])
        if name == "outputs":
            options[name] = (*options.get(name, ()), *filter(None, text.split(",")))
        else:
            options[name] = check_option(name, text)
    return options


def read_json(query: Mapping[str, Any], form: Form, spec: InputSpec, body: Bytes) -> ReplayRequest:
    inputs: dict[str, Any] = {}
    try:
        request, texts = (_BODY_BESIDE_QUERY if query else _BODY).decode(body or b"{}")
        if query:
            request = _merge(msgspec.structs.asdict(request), query)
        for name in request.inputs:
            text = texts[len(inputs)]
            if (declared := spec.get(name)) is None:
                raise unknown_name("input", name, spec)
            if declared.shape is None:
                inputs[name] = lists.read_number(text, body)
            else:
                array = lists.read_tensor(text, declared.dtype, name, body)
                inputs[name] = array if array.size else _with_inner_axes(array, declared)
    except Failure as failure:
        if failure.code is Code.Validation:
            failure.hint = _advice(spec)
        raise
    return ReplayRequest(inputs, request, request.outputs, form)


def _merge(members: dict[str, Any], query: Mapping[str, Any]) -> ReplayBody:
    given = {name: value for name, value in members.items() if value not in (UNSET, None)}
    for name, value in query.items():
        if given.setdefault(name, value) != value:
            got = f"{brief(given[name])} in the body and {brief(value)} in the query"
            failure = misfit(name, "the same in both places", got)
            failure.hint = "Give each option in one place."
            raise failure
    return ReplayBody(**given)


def _advice(spec: InputSpec) -> str:
    names = ", ".join(f'"{name}": ...' for name in islice(spec, 8))
    return (
        f'Send JSON such as {{"inputs": {{{names}}}}}, '
        f"or safetensors with Content-Type: {safetensors.MEDIA_TYPE}."
    )


def _with_inner_axes(empty: Array, declared: Input) -> Array:
    """`[]` cannot spell the shape [0, 3], so the declaration gives the rest."""
    inner = (declared.shape or ())[empty.ndim :]
    return empty.reshape(empty.shape + tuple(size.constant or 0 for size in inner))


def read_safetensors(
    options: ReplayOptions, form: Form, spec: InputSpec, body: Bytes
) -> ReplayRequest:
    inputs: dict[str, Any] = safetensors.read_tensors(body)
    for name, array in inputs.items():
        if (declared := spec.get(name)) is None:
            raise unknown_name("input", name, spec)
        if declared.shape is None:
            inputs[name] = to_scalar(array, declared.dtype, name)
        elif array.dtype != declared.dtype:
            raise misfit(name, declared.dtype.name, array.dtype.name)
    return ReplayRequest(inputs, options, options.outputs, form)


class NativeForm(Enum):
    JSON = "json"
    SAFETENSORS = "safetensors"

    __hash__ = object.__hash__  # An enum's own is a call into Python.

    def writer(self, outputs: Mapping[str, Region]) -> ReplyWriter:
        return (_JsonWriter if self is NativeForm.JSON else _SafetensorsWriter)(outputs)


class _JsonWriter(ReplyWriter):
    def __init__(self, outputs: Mapping[str, Region]) -> None:
        self.text_of = lists.write_tensor
        self.text_outputs = tuple(outputs)
        self.text_size = sum(lists.longest_text(r.dtype, r.shape) for r in outputs.values())

    def frame(
        self, request: ReplayRequest, result: Result, texts: list[bytes]
    ) -> tuple[str, int | None, list[Bytes]]:
        outputs = dict(zip(self.text_outputs, map(Raw, texts), strict=True))
        return JSON, None, [_reply(result, outputs)]


class _SafetensorsWriter(ReplyWriter):
    def __init__(self, outputs: Mapping[str, Region]) -> None:
        self.binary_size = sum(region.size for region in outputs.values())
        self._file = safetensors.FileLayout(outputs)

    def frame(
        self, request: ReplayRequest, result: Result, texts: list[bytes]
    ) -> tuple[str, int | None, list[Bytes]]:
        metadata = {"reply": _reply(result, UNSET).decode()}
        return safetensors.MEDIA_TYPE, None, self._file.write(result.outputs, metadata)


def _reply(result: Result, outputs: dict[str, Raw] | UnsetType) -> bytes:
    return _encode(
        ReplayReply(
            outputs,
            result.device,
            result.mode,
            result.captured,
            Timing(result.queue_us, result.run_us),
            result.digest,
            result.batched,
            result.state_version,
            result.stdout,
            result.findings,
            result.profile,
        )
    )


def reply_json(result: Result) -> bytes:
    return _reply(result, _as_text(result.outputs))


def read_state(dtypes: Mapping[str, DType], body: Bytes) -> dict[str, Array]:
    arrays = {}
    request, texts = _STATE.decode(body)
    for name, text in zip(request.state, texts, strict=True):
        if name not in dtypes:
            raise unknown_name("state", name, dtypes)
        arrays[name] = lists.read_tensor(text, dtypes[name], name, body)
    return arrays


def write_state(arrays: Mapping[str, Array], version: int) -> bytes:
    return _encode(State(_as_text(arrays), version))


def _as_text(arrays: Mapping[str, Array]) -> dict[str, Raw]:
    return {name: Raw(lists.write_tensor(array)) for name, array in arrays.items()}
