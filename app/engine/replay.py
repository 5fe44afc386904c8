"""One request on its way through the engine."""

from __future__ import annotations

import asyncio
import logging
import struct
from collections.abc import Callable, Mapping
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from msgspec import Struct
from numpy.typing import NDArray

from gpu.errors import Code, Failure
from gpu.pipeline.plan import Region, Values
from gpu.runtime.messages import STATELESS

if TYPE_CHECKING:
    from app.engine.pipeline import Shape
    from app.scheduler.device import Device
    from app.scheduler.worker_client import Crash
    from app.settings import Settings
    from app.store.ownership import Elsewhere

Arrays: TypeAlias = dict[str, NDArray[Any]]


class Caller(Protocol):
    def fits(self, outputs: Mapping[str, Region]) -> None:
        """Sees the outputs' types and shapes before anything runs, and may refuse them."""

    def has_left(self) -> bool: ...


class Options(Struct, frozen=True, gc=False):
    mode: str = "graph"
    outputs: tuple[str, ...] | None = None
    launches: int = 1
    session: str = "default"
    if_version: int | None = None
    caller: Caller | None = None


class Result(Struct, frozen=True, gc=False):
    outputs: Arrays
    """Views of a lane's staging, valid only until the callback returns."""
    device: str
    mode: str
    captured: bool
    queue_us: int
    run_us: int
    state_version: int | None = None
    stdout: str | None = None
    findings: list[dict[str, Any]] | None = None


Outcome: TypeAlias = "Result | Failure | Elsewhere"
Done: TypeAlias = Callable[[Outcome], None]


class Replay:
    """It keeps the request's inputs until it ends, so that it can be run again after a fault."""

    captured = False
    move = STATELESS
    launched = 0
    workers_lost = 0
    time_limit: float | None = None
    """In place of the server's replay timeout."""
    _conclude: Callable[[Outcome], Outcome] | None = None
    watcher: asyncio.Future[Crash | None] | None = None
    """Tells a worker that runs one replay at a time how this one left it."""

    def __init__(
        self, shape: Shape, arrays: list[NDArray[Any]], scalars: bytes, options: Options, done: Done
    ) -> None:
        self.shape = shape
        self.pipeline = shape.pipeline
        self.arrays = arrays
        self.scalars = scalars
        self.options = options
        self.done = done
        self.devices: tuple[Device, ...] = shape.pipeline.devices
        """Those that may still be tried."""
        self.arrived = perf_counter_ns()

    def values(self) -> Values:
        program = self.pipeline.program
        scalars = struct.unpack(program.scalar_format, self.scalars)
        return {**self.shape.dims, **dict(zip(program.scalars, scalars, strict=True))}

    @property
    def repeatable(self) -> bool:
        """Whether its state, if it has any, outlasts a launch that did not finish."""
        checkpoint = self.pipeline.program.checkpoint
        return self.move is STATELESS or checkpoint or self.options.mode == "check"

    def is_abandoned(self, settings: Settings) -> bool:
        """It gets some time, since a client may stop sending and still wait for its reply."""
        caller, waited = self.options.caller, (perf_counter_ns() - self.arrived) / 1e9
        return waited > settings.replay_timeout and caller is not None and caller.has_left()

    def drop(self) -> None:
        self.end(Failure(Code.Overloaded, "the client hung up while its replay was waiting"))

    def route(self) -> None:
        devices = self.devices
        device = devices[0] if len(devices) == 1 else min(devices, key=lambda d: d.load(self.shape))
        device.submit(self)

    def leave_worker(self, crash: Crash | None = None) -> None:
        if watcher := self.watcher:
            self.watcher = None
            watcher.set_result(crash)

    async def run(self, commit: Callable[[Outcome], Outcome] = lambda outcome: outcome) -> None:
        """Returns once it has ended. `commit` has the last word on the outcome."""
        ended = asyncio.Event()

        def conclude(outcome: Outcome) -> Outcome:
            ended.set()
            return commit(outcome)

        self._conclude = conclude
        self.route()
        await ended.wait()

    def succeed(
        self,
        outputs: Arrays,
        device: str,
        run_ns: int,
        stdout: str | None = None,
        findings: list[dict[str, Any]] | None = None,
    ) -> None:
        options = self.options
        if options.outputs is not None:
            outputs = {name: outputs[name] for name in options.outputs}
        queue_ns = self.launched - self.arrived
        stats = self.pipeline.stats
        stats.queue_ns += queue_ns
        stats.run_ns += run_ns
        result = Result(
            outputs,
            device,
            options.mode,
            self.captured,
            queue_ns // 1000,
            run_ns // 1000,
            None,
            stdout,
            findings,
        )
        self.end(result)

    def end(self, outcome: Outcome) -> None:
        """Called exactly once."""
        if self._conclude:
            outcome, self._conclude = self._conclude(outcome), None
        if self.watcher:
            self.leave_worker()
        self.settle(outcome)

    def settle(self, outcome: Outcome) -> None:
        pipeline = self.pipeline
        if isinstance(outcome, Result):
            pipeline.stats.replays += 1
            pipeline.stats.latency[(perf_counter_ns() - self.arrived).bit_length()] += 1
        elif isinstance(outcome, Failure):
            pipeline.blame(outcome)
        pipeline.queue.length -= 1
        try:
            self.done(outcome)
        except Exception:  # One client's trouble must not strand the replays beside it.
            logging.getLogger("graphreel").exception("could not deliver a replay's outcome")
        pipeline.release()


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    logging.getLogger("graphreel").error("a replay raised", exc_info=error)
    return Failure(Code.Internal, f"the engine raised {error!r}")
