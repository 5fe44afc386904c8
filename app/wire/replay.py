"""A replay's request and result, whichever protocol carries them. Options are checked here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeAlias, get_args

import msgspec
from msgspec import Meta, Struct

from app.wire.documents import Bytes
from gpu.errors import Code, Failure
from gpu.pipeline.model import Input
from gpu.pipeline.plan import Region
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.types import Array, brief, misfit

MAX_LAUNCHES = 1_000_000_000
MAX_SESSION_NAME = 200
_MOST_FORMS = 16

InputSpec: TypeAlias = Mapping[str, Input]
Mode: TypeAlias = Literal["graph", "eager", "check", "profile"]
Natural: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
SessionName: TypeAlias = Annotated[str, Meta(min_length=1, max_length=MAX_SESSION_NAME)]

MODES: tuple[Mode, ...] = get_args(Mode)
_EXPECTED = {
    "mode": f"{', '.join(MODES[:-1])} or {MODES[-1]}",
    "launches": f"an integer from 1 to {MAX_LAUNCHES}",
    "session": f"1 to {MAX_SESSION_NAME} characters long",
    "if_version": "an integer from 0",
}


class Options(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The options that both protocols spell alike."""

    mode: Mode = "graph"
    launches: Annotated[int, Meta(ge=1, le=MAX_LAUNCHES)] = 1
    session: SessionName = "default"
    if_version: Natural | None = None


def check_option(name: str, value: object) -> Any:
    """An option's value, from text or from a number, as a body's decoder would take it."""
    try:
        return getattr(msgspec.convert({name: value}, Options, strict=False), name)
    except msgspec.ValidationError:
        raise misfit(name, _EXPECTED[name], brief(value)) from None


class Result(Struct, gc=False):
    outputs: Mapping[str, Array]
    """Views of a lane's staging, valid only until the callback returns."""
    device: str
    mode: str
    captured: bool
    queue_us: int
    run_us: int
    digest: str
    batched: int | None = None
    """How many requests shared its launch, if its pipeline has `batch`."""
    state_version: int | None = None
    stdout: str | None = None
    findings: list[dict[str, Any]] | None = None
    profile: list[dict[str, Any]] | None = None


class ReplyWriter(ABC):
    """Writes the replies of one form for one set of shapes. What they share is spelt once.

    Spelling tensors as text is apart from framing, so that it can run in another process.
    """

    text_of: Callable[[Array], bytes]
    text_outputs: tuple[str, ...] = ()
    text_size = 0
    """With every number at its longest."""
    binary_size = 0

    @abstractmethod
    def frame(
        self, request: ReplayRequest, result: Result, texts: list[bytes]
    ) -> tuple[str, int | None, list[Bytes]]:
        """The media type, the size of the JSON if binary tensors follow it, and the body's parts.

        `texts` are those of `text_outputs`. The parts may be views of the outputs.
        """


class Form(Protocol):
    """How the client wants its reply. Equal forms get equal writers."""

    def __hash__(self) -> int: ...

    def writer(self, outputs: Mapping[str, Region]) -> ReplyWriter: ...


class OutputSpec:
    """The outputs that a request wants, and a writer for each form that they were wanted in."""

    def __init__(self, regions: Mapping[str, Region]) -> None:
        self.regions = regions
        self.writer_for = lru_cache(_MOST_FORMS)(lambda form: form.writer(regions))


class SequenceStep(NamedTuple):
    """Makes a request's session a sequence of the inference protocol."""

    starts: bool
    ends: bool


class ReplayRequest(Struct, gc=False):
    inputs: dict[str, Any]
    """Arrays, and numbers for scalars."""
    options: Options
    outputs: tuple[str, ...] | None
    form: Form
    id: str | None = None
    """For the reply to repeat."""
    sequence: SequenceStep | None = None


def unknown_name(kind: str, name: str, known: Mapping[str, object]) -> Failure:
    return Failure(
        Code.InvalidParameter,
        f"there is no {kind} {name[:80]!r}{did_you_mean(name, known)}",
        field=name[:80],
        expected=f"one of: {', '.join(islice(known, 50))}" if known else f"no {kind}",
        got=name[:80],
    )
