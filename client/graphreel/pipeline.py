"""A pipeline on a server, for asyncio. The blocking client runs this same code."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Any, Literal, Never, Self
from urllib.parse import quote

from numpy.typing import ArrayLike, NDArray

from graphreel import tensors
from graphreel.arguments import checked, invalid, require
from graphreel.connection import Connection
from graphreel.documents import Pieces, to_json
from graphreel.errors import Error, InvalidParameter
from graphreel.transfer import Head, Request, Stream

Inputs = Mapping[str, ArrayLike]

_TENSORS = {"Content-Type": tensors.MEDIA_TYPE}


class Result(dict[str, NDArray[Any]]):
    """A replay's outputs by name, with the rest of the reply as attributes."""

    digest: str
    device: str
    mode: str
    captured: bool
    timing: dict[str, float]
    batched: int | None = None
    state_version: int | None = None
    stdout: str | None = None
    findings: list[dict[str, Any]] | None = None
    profile: list[dict[str, Any]] | None = None


class State(dict[str, NDArray[Any]]):
    """A session's state by name."""

    version: int


class AsyncPipeline:
    """A pipeline on a server. Await a call of it with its inputs, by name."""

    def __init__(self, connection: Connection, description: dict[str, Any]) -> None:
        self.name: str = description["name"]
        self.digest: str = description["digest"]
        self.document: dict[str, Any] = description["document"]
        self._connection = connection
        self._path = path_of(self.name)
        self._session: str | None = None
        inputs = description.get("onnx_inputs", {}) | (self.document.get("inputs") or {})
        self._input_types = tensors.declared_types(inputs)
        self._state_types = tensors.declared_types(self.document.get("state") or {})
        self._stateless = not self.document.get("state")
        self._plain_call = self._replay_head()

    def __repr__(self) -> str:
        session = f", session {self._session}" if self._session else ""
        return f"<pipeline {self.name}({', '.join(self._input_types)}){session}>"

    @checked
    def session(self, name: str) -> Self:
        """The same pipeline, with the state of session `name`."""
        return copy.copy(self)._in_session(name)

    async def __call__(self, /, *unnamed: Never, **inputs: ArrayLike) -> Result:
        """One replay."""
        if unnamed:
            names = ", ".join(f"{name}=..." for name in self._input_types)
            raise invalid(None, f"inputs go by name: call {self.name} with ({names})")
        body = _body(tensors.encode(inputs, self._input_types))
        request = Request(self._plain_call, body, self._stateless)
        return _result(await self._connection.send(request))

    @checked
    async def replay(
        self,
        inputs: Inputs | None = None,
        *,
        outputs: Iterable[str] | None = None,
        mode: Literal["graph", "eager", "check", "profile"] | None = None,
        launches: int | None = None,
        if_version: int | None = None,
    ) -> Result:
        """One replay, with options. `if_version` makes one that changes state safe to retry."""
        head = self._replay_head(outputs, mode=mode, launches=launches, if_version=if_version)
        body = _body(tensors.encode(inputs or {}, self._input_types))
        repeatable = self._stateless or if_version is not None or mode == "profile"
        return _result(await self._connection.send(Request(head, body, repeatable)))

    @checked
    async def map(
        self,
        requests: Iterable[Inputs],
        *,
        outputs: Iterable[str] | None = None,
        concurrency: int = 32,
        return_errors: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """Replays once for each dict of inputs, `concurrency` at a time, and yields in order.

        A pipeline with state takes them one by one. With `return_errors`, a request that fails
        yields its error in place of a Result, and the rest go on.
        """
        require(concurrency >= 1, "concurrency", "1 or more")
        encoded = self._requests(self._replay_head(outputs), requests)
        window = concurrency if self._stateless else 1
        async with aclosing(self._connection.send_all(encoded, window)) as replies:
            async for reply in replies:
                if not isinstance(reply, Error):
                    yield _result(reply)
                elif return_errors:
                    yield reply
                else:
                    raise reply

    @checked
    async def profile(self, inputs: Inputs | None = None) -> list[dict[str, Any]]:
        """The time of each step of one replay, in microseconds. It changes no state."""
        return (await self.replay(inputs, mode="profile")).profile or []

    @checked
    async def state(self) -> State:
        """The session's state, as its last successful replay left it."""
        query, accept = {"session": self._session}, {"Accept": tensors.MEDIA_TYPE}
        head = self._connection.head("GET", f"{self._path}/state", query, accept)
        arrays, rest = tensors.decode(await self._connection.send(Request(head, None, True)))
        state = State(arrays)
        state.version = rest["state_version"]
        return state

    @checked
    async def set_state(self, state: Inputs, *, if_version: int | None = None) -> int:
        """Sets the session's state, and returns its new version."""
        body = _body(tensors.encode(state, self._state_types))
        return await self._write_state("PUT", "state", body, if_version)

    @checked
    async def reset(self, *, if_version: int | None = None) -> int:
        """Puts the session's state back to its first value, and returns its new version."""
        return await self._write_state("DELETE", "state", None, if_version)

    @checked
    async def restore(self) -> int:
        """Goes back to the state that was saved last, after StateLost. Returns its version."""
        return await self._write_state("POST", "state/restore", None, None)

    @checked
    def sessions(self) -> AsyncGenerator[dict[str, Any], None]:
        """Every session's `name` and `state_version`, and whether it is a `sequence` or `lost`."""
        return self._connection.pages(f"{self._path}/sessions", "sessions", {})

    @checked
    async def versions(self) -> list[dict[str, Any]]:
        """The `digest` and `time` of its last documents, newest first, and which is `current`."""
        return list((await self._get("/versions"))["versions"])

    @checked
    async def version(self, digest: str) -> dict[str, Any]:
        """One version, with its `document`."""
        return await self._get(f"/versions/{segment('digest', digest)}")

    @checked
    async def rollback(
        self, digest: str, *, if_match: str | None = None, reset_state: bool = False
    ) -> AsyncPipeline:
        """Serves an earlier version again, and returns it."""
        description = await self._connection.request(
            "POST",
            f"{self._path}/rollback",
            {"reset_state": "true" if reset_state else None},
            to_json({"digest": digest}),
            headers=precondition(if_match),
            repeatable=not reset_state,
        )
        return AsyncPipeline(self._connection, description)._in_session(self._session)

    @checked
    async def describe(self) -> dict[str, Any]:
        """What the server knows of the pipeline now, such as its `stats`."""
        return await self._get("")

    @checked
    async def graph(self, /, **dims: float) -> dict[str, Any]:
        """The nodes and edges of the graph that is captured for these dims."""
        return await self._get("/graph", dims)

    @checked
    async def delete(self, *, if_match: str | None = None) -> None:
        """Deletes the pipeline with all its versions and sessions."""
        headers = precondition(if_match)
        await self._connection.request("DELETE", self._path, headers=headers, repeatable=False)

    def _in_session(self, name: str | None) -> Self:
        self._session = name
        self._plain_call = self._replay_head()
        return self

    def _replay_head(self, outputs: Iterable[str] | None = None, **options: object) -> Head:
        if outputs is not None and not isinstance(outputs, str):
            outputs = ",".join(map(str, outputs))
        query = {"outputs": outputs, "session": self._session, **options}
        return self._connection.head("POST", f"{self._path}/replay", query, _TENSORS)

    def _requests(self, head: Head, requests: Iterable[Inputs]) -> Iterator[Request | Error]:
        for inputs in requests:
            try:
                require(isinstance(inputs, Mapping), "requests", "dicts of inputs by name")
                # A copy, since the caller may fill the same array for the next request.
                body = _body([b"".join(tensors.encode(inputs, self._input_types))])
            except InvalidParameter as error:
                yield error
            else:
                yield Request(head, body, self._stateless)

    async def _get(self, path: str, query: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return dict(await self._connection.request("GET", self._path + path, query))

    async def _write_state(
        self, method: str, path: str, body: bytes | Stream | None, if_version: int | None
    ) -> int:
        reply = await self._connection.request(
            method,
            f"{self._path}/{path}",
            {"session": self._session, "if_version": if_version},
            body,
            headers=_TENSORS if body else None,
            repeatable=if_version is not None,
        )
        return int(reply["state_version"])


def segment(field: str, text: str) -> str:
    """`text` as one segment of a path."""
    require(text.strip(".") and "/" not in text, field, "neither empty nor a path")
    return quote(text, safe=":", errors="surrogatepass")


def path_of(name: str) -> str:
    return f"/v1/pipelines/{segment('name', name)}"


def precondition(digest: str | None) -> dict[str, str | None]:
    return {"If-Match": None if digest is None else f'"{segment("if_match", digest)}"'}


def _body(pieces: Pieces) -> bytes | Stream:
    size = sum(map(len, pieces))
    return b"".join(pieces) if size <= tensors.WORTH_COPYING else Stream(size, lambda: pieces)


def _result(body: bytearray) -> Result:
    arrays, rest = tensors.decode(body)
    result = Result(arrays)
    result.__dict__ = rest
    return result
