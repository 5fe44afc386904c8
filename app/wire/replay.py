"""A replay request, whichever protocol carried it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, TypeAlias

from msgspec import Meta, Struct

from app.engine.pipeline import MAX_LAUNCHES
from app.wire.documents import Bytes
from gpu.pipeline.model import Input
from gpu.pipeline.types import Array, DType

if TYPE_CHECKING:
    from app.engine.replay import Result

MAX_SESSION_NAME = 200

Signature: TypeAlias = Mapping[str, Input]
Mode: TypeAlias = Literal["graph", "eager", "check"]
Natural: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Session: TypeAlias = Annotated[str, Meta(min_length=1, max_length=MAX_SESSION_NAME)]


class Choices(Struct, kw_only=True, gc=False):
    """The options that both protocols spell alike."""

    mode: Mode = "graph"
    launches: Annotated[int, Meta(ge=1, le=MAX_LAUNCHES)] = 1
    session: Session = "default"
    if_version: Natural | None = None


class Form(Protocol):
    """How the client wants its reply. Encoding is apart from framing, so it can run elsewhere."""

    def as_text(self, output: str) -> bool: ...

    def longest_text(self, dtype: DType, shape: tuple[int, ...]) -> int: ...

    def text_of(self, array: Array) -> bytes: ...

    def frame(self, result: Result, texts: Mapping[str, bytes]) -> tuple[bytes, list[Bytes]]:
        """Header lines, and the body in parts that may be views of the outputs."""


class Replay(Struct, gc=False):
    inputs: dict[str, Any]
    outputs: tuple[str, ...] | None
    mode: Mode
    launches: int
    session: str
    if_version: int | None
    form: Form
    restarts: bool = False
    """The session goes back to its first state before this replay."""
