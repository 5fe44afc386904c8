"""The blocking client: the asynchronous one's methods, run to their end on the calling thread."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx

from graphreel.asynchronous import AsyncClient, AsyncPipeline
from graphreel.connection import Connection, server_url
from graphreel.waiting import BlockingIO

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _finish(work: Awaitable[T]) -> T:
    try:
        next(work.__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("BlockingIO never suspends")


def _drain(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield _finish(anext(items))
    except StopAsyncIteration:
        return
    finally:
        _finish(items.aclose())


def _blocking(
    method: Callable[Concatenate[Any, P], T], finish: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    """A method with the same parameters and docstring as `method`."""

    @wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return finish(method(self._inner, *args, **kwargs))

    return call


class Pipeline:
    """A pipeline on a server. Call it with its inputs, by name."""

    def __init__(self, inner: AsyncPipeline) -> None:
        self._inner = inner
        self.name = inner.name
        self.digest = inner.digest
        self.document = inner.document

    def __repr__(self) -> str:
        return repr(self._inner)

    def session(self, name: str) -> Pipeline:
        """The same pipeline, with the state of session `name`."""
        return Pipeline(self._inner.session(name))

    __call__ = _blocking(AsyncPipeline.__call__, _finish)
    replay = _blocking(AsyncPipeline.replay, _finish)
    state = _blocking(AsyncPipeline.state, _finish)
    set_state = _blocking(AsyncPipeline.set_state, _finish)
    reset = _blocking(AsyncPipeline.reset, _finish)
    describe = _blocking(AsyncPipeline.describe, _finish)
    graph = _blocking(AsyncPipeline.graph, _finish)
    delete = _blocking(AsyncPipeline.delete, _finish)


def _pipeline(work: Awaitable[AsyncPipeline]) -> Pipeline:
    return Pipeline(_finish(work))


class Client:
    """A graphreel server, with the parameters of AsyncClient. Threads may share one."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = 300,
        retries: int = 4,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        base = server_url(url)
        transport = transport or httpx.HTTPTransport(verify=base.scheme == "https")
        self._inner = AsyncClient.over(
            Connection(BlockingIO(transport), base, token, timeout, retries)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close, _finish)
    submit = _blocking(AsyncClient.submit, _pipeline)
    pipeline = _blocking(AsyncClient.pipeline, _pipeline)
    pipelines = _blocking(AsyncClient.pipelines, _drain)
    devices = _blocking(AsyncClient.devices, _finish)
    upload = _blocking(AsyncClient.upload, _finish)
    delete_blob = _blocking(AsyncClient.delete_blob, _finish)
    failures = _blocking(AsyncClient.failures, _drain)
    watch = _blocking(AsyncClient.watch, _drain)
