"""Keeps a fault to the job that caused it: runs suspects alone, and finds the guilty step."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy

from msgspec.structs import replace

from app.scheduler.attempt import MAX_WORKERS_LOST, Attempt, Crash
from app.scheduler.jobs import Completion, GraphVariant
from app.scheduler.supervisor import Death, SoloSupervisor
from app.scheduler.tasks import spawn
from gpu.errors import Code, Failure
from gpu.runtime.messages import STATELESS
from gpu.runtime.translate import is_device_fault

_PATIENCE = 1.0
"""Seconds into an eager run at which the step then running is blamed for a timeout."""


class Triage:
    def __init__(
        self,
        supervisor: SoloSupervisor,
        replay_timeout: float,
        route: Callable[[Attempt], None],
        refuse: Callable[[Attempt, Failure], None],
    ) -> None:
        self._supervisor = supervisor
        self._patience = min(replay_timeout, _PATIENCE)
        self._route = route
        self._refuse = refuse

    def recover(self, crash: Crash) -> None:
        """Deals with the attempts that were in flight when the main worker ended."""
        # Newest first: one that has been running for long may well be endless.
        for attempt in filter(_may_repeat, reversed(crash.suspects)):
            spawn(self.run_alone(self._supervisor, attempt))
        for attempt in filter(_may_repeat, crash.bystanders):
            if not is_device_fault(crash.failure):
                self._route(attempt)
            elif attempt.workers_lost + 1 < MAX_WORKERS_LOST:
                self._route(attempt.after_lost_worker())
            else:
                attempt.ticket.finish(copy(crash.failure))
        if crash.guilty:
            self._convict(crash.guilty, crash.failure)

    async def run_alone(self, supervisor: SoloSupervisor, attempt: Attempt) -> None:
        """Runs an attempt in a solo worker, and again if that dies with no culprit."""
        while isinstance(departure := await supervisor.run(attempt), Death):
            attempt = attempt.after_lost_worker()
            if departure.guilty:
                return self._convict(attempt, departure.failure)
            if not _may_repeat(attempt):
                return None
            if attempt.workers_lost >= MAX_WORKERS_LOST:
                if not is_device_fault(departure.failure):
                    attempt.program.strike(departure.failure)
                return attempt.ticket.finish(copy(departure.failure))
        if departure:
            self._refuse(attempt, departure)
        elif attempt.program.status.isolated and not attempt.job.variant.eager:
            attempt.program.note_clean_replay()
        return None

    def _convict(self, attempt: Attempt, failure: Failure) -> None:
        if not (attempt.job.variant.eager or attempt.blameless):
            attempt.program.strike(failure)
        if failure.step is None and attempt.can_find_step:
            spawn(self._name_step(attempt, failure))
        else:
            attempt.ticket.finish(failure)

    async def _name_step(self, attempt: Attempt, failure: Failure) -> None:
        """An eager run, with a sync after each step. It commits nothing and supplies no result."""
        job, variant = attempt.job, attempt.job.variant
        eager = GraphVariant.of(variant.program, variant.layout, variant.dims, eager=True)
        move = job.move if job.move is STATELESS else job.move._replace(commit=False, next_stamp=0)
        timed_out = failure.code is Code.Timeout
        rerun = replace(
            attempt,
            job=replace(job, variant=eager, move=move),
            ticket=_Unheard(),
            time_limit=self._patience if timed_out else None,
        )
        death = await self._supervisor.run(rerun)
        if isinstance(death, Death) and death.failure.step:
            found = death.failure
            if (found.code is Code.Timeout) == timed_out:
                failure.step = found.step
                found.members.pop("stdout", None)
                failure.members = found.members | failure.members
        attempt.ticket.finish(failure)


def _may_repeat(attempt: Attempt) -> bool:
    """Fails it if it may not."""
    if not attempt.job.repeatable:
        detail = "the worker ended during the replay, whose state has no checkpoint"
        hint = "Reset or set the session's state, then try again."
        attempt.ticket.finish(Failure(Code.WorkerLost, detail, hint=hint))
    return attempt.job.repeatable


class _Unheard:
    def finish(self, outcome: Completion | Failure) -> None:
        pass

    def has_left(self) -> bool:
        return False
