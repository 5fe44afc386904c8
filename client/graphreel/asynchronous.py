"""The client, for asyncio. The blocking client runs this same code."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from graphreel import pipeline_file
from graphreel.arguments import checked, require
from graphreel.connection import Connection
from graphreel.documents import Pieces, digest_of, split_arrays, to_json
from graphreel.errors import Error, NotFound, ServerError, error_from
from graphreel.pipeline import AsyncPipeline, path_of, precondition, segment
from graphreel.transfer import File, Stream, curl_options
from graphreel.waiting import IO, LoopIO

Progress = Callable[[int, int], object]
"""Called with the bytes sent so far and the bytes in all."""

_UPLOAD_CHUNK = 1 << 20


class UnreadableFile(Error, ValueError):
    """A file cannot be read. The message starts with its path and, where known, line and column."""


class AsyncClient:
    """A graphreel server. The URL and token default to GRAPHREEL_URL and GRAPHREEL_TOKEN.

    `timeout` is the longest silence, in seconds, that a request puts up with. `verify` names the
    authorities to trust, and `cert` the client's own certificate and key.
    """

    _io: ClassVar[type[IO]] = LoopIO

    @checked
    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = 300,
        retries: int = 4,
        verify: bool | File = True,
        cert: File | tuple[File, File] | None = None,
        proxy: str | None = None,
        max_connections: int = 100,
    ) -> None:
        require(1 <= max_connections < 1 << 31, "max_connections", "1 or more")
        io, options = self._io(int(max_connections)), curl_options(verify, cert, proxy)
        self._connection = Connection(io, url, token, timeout, retries, options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @checked
    async def close(self) -> None:
        """Closes the connections. Pipelines stay on the server."""
        await self._connection.io.close()

    @checked
    async def submit(
        self,
        pipeline: Mapping[str, Any] | File,
        *,
        name: str | None = None,
        replace: bool = False,
        if_match: str | None = None,
        reset_state: bool = False,
        precision: str | None = None,
        batch: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> AsyncPipeline:
        """Submits a document with its arrays, a JSON or YAML file with its blobs, or an ONNX model.

        `name`, `precision` and `batch` set those members of the document.
        Without `replace`, a name that holds another document is a Conflict. `if_match` is the
        digest that a replace expects to find, and `reset_state` lets it drop live state.
        """
        blobs: Mapping[str, Path | Pieces]
        if isinstance(pipeline, Mapping):
            document, blobs = await self._connection.io.offload(partial(split_arrays, pipeline))
        else:
            file = await self._read(pipeline_file.read_pipeline, pipeline)
            document, blobs = file.document, file.blobs
        members = {"name": name, "precision": precision, "batch": batch}
        document = {**document, **{key: value for key, value in members.items() if value}}
        replacing = replace and isinstance(document.get("name"), str)
        require(replacing or if_match is None, "if_match", "given with `replace` and a name")
        require(replacing or not reset_state, "reset_state", "given with `replace` and a name")
        body = to_json(document)
        for digest, contents in blobs.items():
            await self._upload(digest, contents, progress)
        description = await self._connection.request(
            "PUT" if replacing else "POST",
            path_of(document["name"]) if replacing else "/v1/pipelines",
            {"reset_state": "true" if reset_state else None},
            body,
            headers=precondition(if_match),
            repeatable=not reset_state,
        )
        return AsyncPipeline(self._connection, description)

    @checked
    async def pipeline(self, name: str) -> AsyncPipeline:
        """A pipeline that the server already has."""
        return AsyncPipeline(self._connection, await self._connection.request("GET", path_of(name)))

    @checked
    def pipelines(self) -> AsyncGenerator[dict[str, Any], None]:
        """Every pipeline's description."""
        return self._connection.pages("/v1/pipelines", "pipelines", {})

    @checked
    async def devices(self) -> list[dict[str, Any]]:
        """The devices, with their memory and workers."""
        return list((await self._connection.request("GET", "/v1/devices"))["devices"])

    @checked
    async def upload(
        self,
        blob: bytes | bytearray | memoryview | NDArray[Any] | File,
        *,
        progress: Progress | None = None,
    ) -> str:
        """Stores bytes, an array's data or a file, unless the server has it. Returns its digest."""
        if isinstance(blob, str | os.PathLike):
            digest = await self._read(pipeline_file.digest_of_file, blob)
            return await self._upload(digest, Path(blob), progress)
        array = np.frombuffer(blob, np.uint8) if isinstance(blob, bytes) else np.asarray(blob)
        require(not array.dtype.hasobject, "blob", "an array of numbers")
        pieces: Pieces = [array.ravel().view(np.uint8).data]
        digest = await self._connection.io.offload(partial(digest_of, pieces))
        return await self._upload(digest, pieces, progress)

    @checked
    async def delete_blob(self, digest: str) -> None:
        """Deletes a blob that no pipeline uses."""
        path = f"/v1/blobs/{segment('digest', digest)}"
        await self._connection.request("DELETE", path, repeatable=False)

    @checked
    async def failures(
        self,
        *,
        code: str | None = None,
        pipeline: str | None = None,
        stage: str | None = None,
        since: datetime | None = None,
        search: str | None = None,
    ) -> AsyncGenerator[ServerError, None]:
        """The failures so far, newest first. `search` is some of a failure's text, or its id."""
        after = since and (since if since.tzinfo else since.astimezone()).isoformat()
        query = {"code": code, "pipeline": pipeline, "stage": stage, "since": after, "q": search}
        async for problem in self._connection.pages("/v1/failures", "failures", query):
            yield error_from(problem)

    @checked
    async def watch(
        self, *, code: str | None = None, pipeline: str | None = None, stage: str | None = None
    ) -> AsyncGenerator[ServerError, None]:
        """Failures as they happen, without end. A broken connection misses none."""
        query = {"code": code, "pipeline": pipeline, "stage": stage}
        async with aclosing(self._connection.events("/v1/failures/stream", query)) as events:
            async for problem in events:
                yield error_from(problem)

    async def _read(self, reader: Callable[[Path], Any], file: File) -> Any:
        with _reading(Path(file)):
            return await self._connection.io.offload(partial(reader, Path(file)))

    async def _upload(self, digest: str, contents: Path | Pieces, progress: Progress | None) -> str:
        with suppress(NotFound):
            await self._connection.request("HEAD", f"/v1/blobs/{digest}")
            return digest
        size = contents.stat().st_size if isinstance(contents, Path) else sum(map(len, contents))

        def pieces() -> Iterator[bytes | memoryview]:
            sent = 0
            for piece in _chunks(contents):
                if progress and sent:
                    progress(sent, size)
                yield piece
                sent += len(piece)

        headers = {"Content-Type": "application/octet-stream"}
        body = Stream(size, pieces)
        reply = await self._connection.request("POST", "/v1/blobs", body=body, headers=headers)
        if progress and size:
            progress(size, size)
        return str(reply["digest"])


def _chunks(contents: Path | Pieces) -> Iterable[bytes | memoryview]:
    if isinstance(contents, Path):
        with _reading(contents), contents.open("rb") as file:
            yield from iter(partial(file.read, _UPLOAD_CHUNK), b"")
    else:
        for piece in contents:
            yield from (
                piece[at : at + _UPLOAD_CHUNK] for at in range(0, len(piece), _UPLOAD_CHUNK)
            )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with pipeline_file.reading(path):
            yield
    except pipeline_file.UnreadableFile as error:
        raise UnreadableFile(*error.args) from error.__cause__
