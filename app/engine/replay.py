"""One admitted request, from the queue to its caller."""

from __future__ import annotations

import asyncio
import logging
from contextlib import nullcontext
from time import perf_counter_ns
from typing import Protocol, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from app.engine.admission import Queue
from app.engine.pipeline import Pipeline
from app.scheduler.attempt import abandonment
from app.scheduler.core import Scheduler
from app.scheduler.jobs import Completion, Job
from app.store.ownership import Elsewhere
from app.wire.replay import OutputSpec, ReplayRequest, Result
from gpu.errors import Failure

Outcome: TypeAlias = Result | Failure | Elsewhere


class Caller(Protocol):
    def expect(self, outputs: OutputSpec) -> None:
        """Sees the outputs' types and shapes before anything runs, and may refuse them."""

    def finish(self, outcome: Outcome) -> None:
        """Takes the outcome. It is called exactly once, maybe before `Engine.replay` returns."""

    def has_left(self) -> bool: ...


class Replay(Struct, frozen=True, eq=False):
    """The scheduler's ticket for a request."""

    pipeline: Pipeline
    request: ReplayRequest
    caller: Caller
    queue: Queue
    arrived: int

    def finish(
        self, outcome: Completion | Failure | Elsewhere, state_version: int | None = None
    ) -> None:
        """Ends it, whether it ran or not."""
        pipeline = self.pipeline
        answer: Outcome
        if isinstance(outcome, Completion):
            counters, elapsed = pipeline.counters, perf_counter_ns() - self.arrived
            counters.replays += 1
            counters.queue_ns += (queue_ns := outcome.launched - self.arrived)
            counters.run_ns += outcome.run_ns
            counters.total_ns += elapsed
            counters.latency[elapsed.bit_length()] += 1
            answer = Result(
                outcome.outputs,
                outcome.device,
                self.request.options.mode,
                outcome.captured,
                queue_ns // 1000,
                outcome.run_ns // 1000,
                pipeline.stored.digest,
                outcome.batched if pipeline.program.batch else None,
                state_version,
                outcome.stdout,
                outcome.findings,
                outcome.profile,
            )
        elif isinstance(answer := outcome, Failure):
            pipeline.blame(answer)
        self.queue.remove(self)
        try:
            self.caller.finish(answer)
        except Exception:  # One client's trouble must not strand the replays beside it.
            logging.getLogger("graphreel").exception("could not deliver a replay's outcome")
        pipeline.release(self)

    def has_left(self) -> bool:
        return self.caller.has_left()

    async def run(self, scheduler: Scheduler, job: Job, patience: float) -> Completion:
        """Runs a job in its pipeline's turn, and returns outputs that last, for `finish`."""
        async with self.pipeline.turn or nullcontext():
            if failure := abandonment(self, self.arrived, patience):
                raise failure
            ticket = _Awaited(self, asyncio.get_running_loop().create_future())
            scheduler.submit(job, ticket)
            return await ticket.outcome


class _Awaited(Struct, frozen=True):
    replay: Replay
    outcome: asyncio.Future[Completion]

    def finish(self, outcome: Completion | Failure) -> None:
        if isinstance(outcome, Failure):
            self.outcome.set_exception(outcome)
        else:
            outputs = {name: view.copy() for name, view in outcome.outputs.items()}
            self.outcome.set_result(replace(outcome, outputs=outputs))

    def has_left(self) -> bool:
        return self.replay.has_left()
