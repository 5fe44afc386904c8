"""The blocking client: the asynchronous one's methods, run to their end on the calling thread."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from graphreel.arguments import checked
from graphreel.asynchronous import AsyncClient
from graphreel.pipeline import AsyncPipeline
from graphreel.transfer import File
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


def _pipeline(work: Awaitable[AsyncPipeline]) -> Pipeline:
    return Pipeline(_finish(work))


class Pipeline:
    """A pipeline on a server. Call it with its inputs, by name."""

    def __init__(self, inner: AsyncPipeline) -> None:
        self._inner = inner
        self.name = inner.name
        self.digest = inner.digest
        self.document = inner.document

    def __repr__(self) -> str:
        return repr(self._inner)

    @checked
    def session(self, name: str) -> Pipeline:
        """The same pipeline, with the state of session `name`."""
        return Pipeline(self._inner.session(name))

    __call__ = _blocking(AsyncPipeline.__call__, _finish)
    replay = _blocking(AsyncPipeline.replay, _finish)
    map = _blocking(AsyncPipeline.map, _drain)
    profile = _blocking(AsyncPipeline.profile, _finish)
    state = _blocking(AsyncPipeline.state, _finish)
    set_state = _blocking(AsyncPipeline.set_state, _finish)
    reset = _blocking(AsyncPipeline.reset, _finish)
    restore = _blocking(AsyncPipeline.restore, _finish)
    sessions = _blocking(AsyncPipeline.sessions, _drain)
    versions = _blocking(AsyncPipeline.versions, _finish)
    version = _blocking(AsyncPipeline.version, _finish)
    rollback = _blocking(AsyncPipeline.rollback, _pipeline)
    describe = _blocking(AsyncPipeline.describe, _finish)
    graph = _blocking(AsyncPipeline.graph, _finish)
    delete = _blocking(AsyncPipeline.delete, _finish)


class _NeverSuspending(AsyncClient):
    _io = BlockingIO


class Client:
    """A graphreel server, with the parameters of AsyncClient. Threads may share one."""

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
        self._inner = _NeverSuspending(
            url,
            token=token,
            timeout=timeout,
            retries=retries,
            verify=verify,
            cert=cert,
            proxy=proxy,
            max_connections=max_connections,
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
