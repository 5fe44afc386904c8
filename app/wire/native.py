"""The bodies of the /v1 replay and state routes, as JSON or safetensors."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Raw

from app.engine.pipeline import MAX_LAUNCHES, unknown_name
from app.wire import lists, safetensors
from app.wire.documents import Bytes
from app.wire.replay import (
    MAX_SESSION_NAME,
    Choices,
    Form,
    Replay,
    Signature,
)
from gpu.errors import Code, Failure
from gpu.pipeline.model import Input
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.types import Array, DType, brief, misfit, to_scalar

if TYPE_CHECKING:
    from app.engine.replay import Result

JSON_HEADER = b"content-type: application/json\r\n"
_SAFETENSORS_HEADER = b"content-type: %b\r\n" % safetensors.MEDIA_TYPE.encode()


class ReplayOptions(Choices, kw_only=True, forbid_unknown_fields=True):
    outputs: tuple[str, ...] | None = None


class ReplayRequest(ReplayOptions, kw_only=True):
    """Tensors are nested lists. Non-finite values are "NaN", "Infinity" and "-Infinity"."""

    inputs: dict[str, Raw] = {}  # noqa: RUF012


class NewState(msgspec.Struct, forbid_unknown_fields=True):
    state: dict[str, Raw]
    state_version: Annotated[int | None, Meta(description="Ignored, so GET's reply fits.")] = None


class Timing(msgspec.Struct, gc=False):
    queue_us: int
    run_us: int


class ReplayReply(msgspec.Struct, omit_defaults=True, gc=False):
    outputs: dict[str, Raw] | msgspec.UnsetType
    device: str
    mode: str
    captured: bool
    timing: Timing
    state_version: int | None = None
    stdout: str | None = None
    findings: list[dict[str, Any]] | None = None


_REQUEST = msgspec.json.Decoder(ReplayRequest)
_STATE = msgspec.json.Decoder(NewState)
_encode = msgspec.json.Encoder().encode


def read_query(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, text in pairs:
        if name not in (known := ReplayOptions.__struct_fields__):
            detail = f"there is no option {brief(name)}{did_you_mean(name, known)}"
            hint = f"The query takes {', '.join(known)}. Inputs go in the body."
            raise Failure(Code.InvalidParameter, detail, hint=hint, field=name[:80])
        if name == "outputs":
            options[name] = (*options.get(name, ()), *filter(None, text.split(",")))
            continue
        try:
            options[name] = getattr(msgspec.convert({name: text}, Choices, strict=False), name)
        except msgspec.ValidationError:
            raise misfit(name, _EXPECTED[name], brief(text)) from None
    return options


_EXPECTED = {
    "mode": "graph, eager or check",
    "launches": f"an integer from 1 to {MAX_LAUNCHES}",
    "session": f"1 to {MAX_SESSION_NAME} characters long",
    "if_version": "an integer from 0",
}


def read_json(query: Mapping[str, Any], form: Form, signature: Signature, body: Bytes) -> Replay:
    try:
        request, text_of = lists.decode_around_lists(_REQUEST, body or b"{}")
    except Failure as failure:
        failure.hint = _advice(signature)
        raise
    if query:
        request = msgspec.structs.replace(request, **query)
    inputs: dict[str, Any] = {}
    for name, raw in request.inputs.items():
        if (declared := signature.get(name)) is None:
            raise unknown_name("input", name, signature)
        if declared.shape is None:
            inputs[name] = lists.read_number(text_of(raw))
        else:
            array = lists.read_tensor(text_of(raw), declared.dtype, name)
            inputs[name] = array if array.size else _with_inner_axes(array, declared)
    return _replay(inputs, request, form)


def _advice(signature: Signature) -> str:
    names = ", ".join(f'"{name}": ...' for name in islice(signature, 8))
    return (
        f'Send JSON such as {{"inputs": {{{names}}}}}, '
        f"or safetensors with Content-Type: {safetensors.MEDIA_TYPE}."
    )


def _with_inner_axes(empty: Array, declared: Input) -> Array:
    """`[]` cannot spell the shape [0, 3], so the declaration gives the rest."""
    inner = (declared.shape or ())[empty.ndim :]
    return empty.reshape(empty.shape + tuple(size.constant or 0 for size in inner))


def read_safetensors(
    options: ReplayOptions, form: Form, signature: Signature, body: Bytes
) -> Replay:
    inputs: dict[str, Any] = safetensors.read_tensors(body)
    for name, array in inputs.items():
        if (declared := signature.get(name)) is None:
            raise unknown_name("input", name, signature)
        if declared.shape is None:
            inputs[name] = to_scalar(array, declared.dtype, name)
        elif array.dtype != declared.dtype:
            raise misfit(name, declared.dtype.name, array.dtype.name)
    return _replay(inputs, options, form)


def _replay(inputs: dict[str, Any], o: ReplayOptions, form: Form) -> Replay:
    return Replay(inputs, o.outputs, o.mode, o.launches, o.session, o.if_version, form)


def _reply(result: Result, outputs: dict[str, Raw] | msgspec.UnsetType) -> bytes:
    return _encode(
        ReplayReply(
            outputs,
            result.device,
            result.mode,
            result.captured,
            Timing(result.queue_us, result.run_us),
            result.state_version,
            result.stdout,
            result.findings,
        )
    )


class JsonForm:
    longest_text = staticmethod(lists.longest_text)
    text_of = staticmethod(lists.write_tensor)

    def as_text(self, output: str) -> bool:
        return True

    def frame(self, result: Result, texts: Mapping[str, bytes]) -> tuple[bytes, list[Bytes]]:
        return JSON_HEADER, [_reply(result, {name: Raw(text) for name, text in texts.items()})]


class SafetensorsForm(JsonForm):
    def as_text(self, output: str) -> bool:
        return False

    def frame(self, result: Result, texts: Mapping[str, bytes]) -> tuple[bytes, list[Bytes]]:
        metadata = {"reply": _reply(result, msgspec.UNSET).decode()}
        return _SAFETENSORS_HEADER, safetensors.write_tensors(result.outputs, metadata)


def reply_json(result: Result) -> bytes:
    return _reply(result, {name: Raw(lists.write_tensor(a)) for name, a in result.outputs.items()})


def read_state(dtypes: Mapping[str, DType], body: Bytes) -> dict[str, Array]:
    arrays = {}
    request, text_of = lists.decode_around_lists(_STATE, body)
    for name, raw in request.state.items():
        if name not in dtypes:
            raise unknown_name("state", name, dtypes)
        arrays[name] = lists.read_tensor(text_of(raw), dtypes[name], name)
    return arrays


def write_state(arrays: Mapping[str, Array], version: int) -> bytes:
    state = {name: Raw(lists.write_tensor(array)) for name, array in arrays.items()}
    return _encode({"state": state, "state_version": version})
