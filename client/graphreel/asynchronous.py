"""The client and its pipelines, for asyncio. The blocking client runs this same code."""

from __future__ import annotations

import copy
import hashlib
import io
import json
import os
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal, Never, Self
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import ArrayLike, NDArray

from graphreel import tensors
from graphreel.connection import Body, Connection, server_url
from graphreel.errors import NotFound, ServerError, error_from
from graphreel.pipeline_file import digest_of_file, read_pipeline
from graphreel.waiting import LoopIO

Progress = Callable[[int, int], object]
"""Called with the bytes sent so far and the bytes in all."""

_UPLOAD_CHUNK = 1 << 20


class Result(dict[str, NDArray[Any]]):
    """A replay's outputs by name, with the rest of the reply as attributes."""

    device: str
    mode: str
    captured: bool
    timing: dict[str, float]
    state_version: int | None = None
    stdout: str | None = None
    findings: list[dict[str, Any]] | None = None


class State(dict[str, NDArray[Any]]):
    """A session's state by name."""

    version: int


class AsyncClient:
    """A graphreel server. The URL and token default to GRAPHREEL_URL and GRAPHREEL_TOKEN.

    `timeout` is the longest silence, in seconds, that a request puts up with. A `transport` sets
    certificates, a proxy or connection limits.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = 300,
        retries: int = 4,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        base = server_url(url)
        transport = transport or httpx.AsyncHTTPTransport(verify=base.scheme == "https")
        self._connection = Connection(LoopIO(transport), base, token, timeout, retries)

    @classmethod
    def over(cls, connection: Connection) -> Self:
        client = cls.__new__(cls)
        client._connection = connection
        return client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connections. Pipelines stay on the server."""
        await self._connection.io.close()

    async def submit(
        self,
        pipeline: Mapping[str, Any] | str | os.PathLike[str],
        *,
        name: str | None = None,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> AsyncPipeline:
        """Submits a document, or a JSON or YAML file along with the blobs that it names.

        Without `replace`, a name that holds another document is a Conflict.
        """
        if not isinstance(pipeline, Mapping):
            path = Path(pipeline)
            file = await self._connection.io.offload(lambda: read_pipeline(path))
            for digest, blob in file.blobs.items():
                with blob.open("rb") as contents:
                    await self._upload(digest, contents, progress)
            pipeline = file.document
        document = {**pipeline, "name": name} if name else dict(pipeline)
        body = Body.of("application/json", [json.dumps(document, default=_plain).encode()])
        if replace and isinstance(document.get("name"), str):
            reply = await self._connection.request("PUT", _path_of(document["name"]), body=body)
        else:
            reply = await self._connection.request("POST", "/v1/pipelines", body=body)
        return AsyncPipeline(self._connection, reply.json())

    async def pipeline(self, name: str) -> AsyncPipeline:
        """A pipeline that the server already has."""
        reply = await self._connection.request("GET", _path_of(name))
        return AsyncPipeline(self._connection, reply.json())

    def pipelines(self) -> AsyncGenerator[dict[str, Any], None]:
        """Every pipeline's description."""
        return self._pages("pipelines", {})

    async def devices(self) -> list[dict[str, Any]]:
        """The devices, with their memory and workers."""
        reply = await self._connection.request("GET", "/v1/devices")
        return list(reply.json()["devices"])

    async def upload(
        self,
        blob: bytes | NDArray[Any] | str | os.PathLike[str],
        *,
        progress: Progress | None = None,
    ) -> str:
        """Stores bytes, an array's data or a file, unless the server has it. Returns its digest."""
        offload = self._connection.io.offload
        if isinstance(blob, str | os.PathLike):
            path = Path(blob)
            digest = await offload(lambda: digest_of_file(path))
            with path.open("rb") as contents:
                return await self._upload(digest, contents, progress)
        data = blob.tobytes() if isinstance(blob, np.ndarray) else blob
        digest = await offload(lambda: "sha256:" + hashlib.sha256(data).hexdigest())
        return await self._upload(digest, io.BytesIO(data), progress)

    async def delete_blob(self, digest: str) -> None:
        """Deletes a blob that no pipeline uses."""
        await self._connection.request("DELETE", f"/v1/blobs/{digest}", repeatable=False)

    async def failures(
        self,
        *,
        code: str | None = None,
        pipeline: str | None = None,
        stage: str | None = None,
        since: datetime | None = None,
    ) -> AsyncGenerator[ServerError, None]:
        """The failures so far, newest first."""
        after = since and since.astimezone().isoformat()
        query = {"code": code, "pipeline": pipeline, "stage": stage, "since": after}
        async for problem in self._pages("failures", query):
            yield error_from(problem)

    async def watch(
        self, *, code: str | None = None, pipeline: str | None = None, stage: str | None = None
    ) -> AsyncGenerator[ServerError, None]:
        """Failures as they happen, without end. A broken connection misses none."""
        query = {"code": code, "pipeline": pipeline, "stage": stage}
        async with aclosing(self._connection.events("/v1/failures/stream", query)) as events:
            async for problem in events:
                yield error_from(problem)

    async def _pages(self, what: str, query: dict[str, Any]) -> AsyncGenerator[Any, None]:
        while True:
            page = (await self._connection.request("GET", f"/v1/{what}", query)).json()
            for entry in page[what]:
                yield entry
            if not page["next"]:
                return
            query = query | {"cursor": page["next"]}

    async def _upload(self, digest: str, contents: BinaryIO, progress: Progress | None) -> str:
        with suppress(NotFound):
            await self._connection.request("HEAD", f"/v1/blobs/{digest}")
            return digest
        size = contents.seek(0, os.SEEK_END)

        def pieces() -> Iterator[bytes]:
            contents.seek(0)
            while piece := contents.read(_UPLOAD_CHUNK):
                yield piece
                if progress:
                    progress(contents.tell(), size)

        body = Body("application/octet-stream", size, pieces)
        reply = await self._connection.request("POST", "/v1/blobs", body=body)
        return str(reply.json()["digest"])


class AsyncPipeline:
    """A pipeline on a server. Await a call of it with its inputs, by name."""

    def __init__(self, connection: Connection, description: dict[str, Any]) -> None:
        self.name: str = description["name"]
        self.digest: str = description["digest"]
        self.document: dict[str, Any] = description["document"]
        self._connection = connection
        self._path = _path_of(self.name)
        self._session: str | None = None
        self._input_types = tensors.declared_types(self.document.get("inputs") or {})
        self._state_types = tensors.declared_types(self.document.get("state") or {})

    def __repr__(self) -> str:
        session = f", session {self._session}" if self._session else ""
        return f"<pipeline {self.name}({', '.join(self._input_types)}){session}>"

    def session(self, name: str) -> Self:
        """The same pipeline, with the state of session `name`."""
        other = copy.copy(self)
        other._session = name
        return other

    async def __call__(self, /, *unnamed: Never, **inputs: ArrayLike) -> Result:
        """One replay."""
        if unnamed:
            names = ", ".join(f"{name}=..." for name in self._input_types)
            raise TypeError(f"inputs go by name: call {self.name} with ({names})")
        return await self.replay(inputs)

    async def replay(
        self,
        inputs: Mapping[str, ArrayLike] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        mode: Literal["graph", "eager", "check"] | None = None,
        launches: int | None = None,
        if_version: int | None = None,
    ) -> Result:
        """One replay, with options. `if_version` makes one that changes state safe to retry."""
        query = {
            "outputs": outputs
            if outputs is None or isinstance(outputs, str)
            else ",".join(outputs),
            "mode": mode,
            "launches": launches,
            "session": self._session,
            "if_version": if_version,
        }
        reply = await self._connection.request(
            "POST",
            f"{self._path}/replay",
            query,
            Body.of(tensors.MEDIA_TYPE, tensors.encode(inputs or {}, self._input_types)),
            accept=tensors.MEDIA_TYPE,
            repeatable=not self.document.get("state") or if_version is not None,
        )
        arrays, rest = tensors.decode(reply.body)
        result = Result(arrays)
        vars(result).update(rest)
        return result

    async def state(self) -> State:
        """The session's state, as its last successful replay left it."""
        reply = await self._connection.request(
            "GET", f"{self._path}/state", {"session": self._session}, accept=tensors.MEDIA_TYPE
        )
        arrays, rest = tensors.decode(reply.body)
        state = State(arrays)
        state.version = rest["state_version"]
        return state

    async def set_state(
        self, state: Mapping[str, ArrayLike], *, if_version: int | None = None
    ) -> int:
        """Sets the session's state, and returns its new version."""
        body = Body.of(tensors.MEDIA_TYPE, tensors.encode(state, self._state_types))
        return await self._write_state("PUT", body, if_version)

    async def reset(self, *, if_version: int | None = None) -> int:
        """Puts the session's state back to its first value, and returns its new version."""
        return await self._write_state("DELETE", None, if_version)

    async def describe(self) -> dict[str, Any]:
        """What the server knows of the pipeline now, such as its `stats`."""
        return dict((await self._connection.request("GET", self._path)).json())

    async def graph(self, /, **dims: int) -> dict[str, Any]:
        """The nodes and edges of the graph that is captured for these dims."""
        return dict((await self._connection.request("GET", f"{self._path}/graph", dims)).json())

    async def delete(self) -> None:
        """Deletes the pipeline with all its sessions."""
        await self._connection.request("DELETE", self._path, repeatable=False)

    async def _write_state(self, method: str, body: Body | None, if_version: int | None) -> int:
        query = {"session": self._session, "if_version": if_version}
        reply = await self._connection.request(
            method, f"{self._path}/state", query, body, repeatable=if_version is not None
        )
        return int(reply.json()["state_version"])


def _path_of(name: str) -> str:
    return f"/v1/pipelines/{quote(name, safe='')}"


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a pipeline cannot hold a value of type {type(value).__name__}")
