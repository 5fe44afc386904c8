"""What passes between the server and a compile. Not pickles: the far end ran a user's text."""

from __future__ import annotations

import socket
import struct
from dataclasses import dataclass
from typing import Any

from gpu.compiler.binary import Binary, Unit
from gpu.compiler.graph import Graph, ModelFile
from gpu.errors import Code, Failure

DEADLINE = struct.Struct("d")
"""Comes first in a reply, as the compile starts: when it will be stopped, by `time.monotonic`."""


@dataclass(frozen=True)
class Request:
    unit: Unit | ModelFile
    arch: int
    seconds: float
    memory: int


@dataclass(frozen=True)
class Refusal:
    code: str
    detail: str
    context: dict[str, Any]

    @classmethod
    def of(cls, failure: Failure) -> Refusal:
        context = {"hint": failure.hint, "stage": failure.stage, **failure.members}
        return cls(failure.code.name, failure.detail, context)

    def failure(self) -> Failure:
        return Failure(Code[self.code], self.detail, **self.context)


@dataclass(frozen=True)
class Reply:
    binary: Binary | None = None
    graph: Graph | None = None
    refusal: Refusal | None = None


def read_to_end(channel: socket.socket) -> bytes:
    with channel.makefile("rb") as stream:
        return stream.read()
