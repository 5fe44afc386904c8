"""Lets a program's jobs share launches. What arrives while two are in flight forms the next."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from app.scheduler.attempt import Attempt
from app.scheduler.jobs import Completion, Job, Ladder, Ticket
from app.scheduler.programs import ProgramRecord
from gpu.errors import Failure
from gpu.pipeline.types import Array

_IN_FLIGHT = 2
"""For each device: one runs, and the next is ready behind it."""


class _Member(NamedTuple):
    attempt: Attempt
    rows: int


class Batcher:
    def __init__(
        self, program: ProgramRecord, route: Callable[[Attempt], None], patience: float
    ) -> None:
        self._program = program
        self._route = route
        self._patience = patience
        self._room = _IN_FLIGHT * len(program.spec.devices)
        self._lines: dict[Hashable, tuple[Ladder, deque[_Member]]] = {}
        """Jobs that may share a launch, in the order of their turns."""

    def submit(self, attempt: Attempt, ladder: Ladder) -> None:
        if self._room:
            self._launch_alone(attempt)
            return
        job = attempt.job
        shared = [
            x.tobytes() for x, at in zip(job.inputs, ladder.inputs, strict=True) if at is None
        ]
        key = ladder.variants[0].key, job.scalars, *shared
        member = _Member(attempt, int(job.variant.dims[ladder.dim]))
        self._lines.setdefault(key, (ladder, deque()))[1].append(member)

    def launch_ended(self) -> None:
        self._room += 1
        while self._room and self._lines:
            ladder, line = self._lines.pop(key := next(iter(self._lines)))
            members = self._take(line, ladder.sizes[-1])
            if line:
                self._lines[key] = ladder, line
            if len(members) == 1:
                self._launch_alone(members[0].attempt)
            elif members:
                self._launch_together(members, ladder)

    def run_apart(self, members: list[_Member]) -> None:
        for attempt, _ in members:
            self._count(1)
            self._route(attempt)

    def _take(self, line: deque[_Member], most: int) -> list[_Member]:
        members: list[_Member] = []
        while line and (line[0].rows <= most or not members):
            member = line.popleft()
            if not member.attempt.drop_if_abandoned(self._patience):
                members.append(member)
                most -= member.rows
        return members

    def _launch_alone(self, attempt: Attempt) -> None:
        self._room -= 1
        self._count(1)
        self._route(replace(attempt, ticket=_Alone(self, attempt.ticket)))

    def _launch_together(self, members: list[_Member], ladder: Ladder) -> None:
        rows, first = sum(member.rows for member in members), members[0].attempt
        rung = next(at for at, size in enumerate(ladder.sizes) if size >= rows)
        inputs = list(first.job.inputs)
        for index, axis in enumerate(ladder.inputs):
            if axis is not None:
                parts = [attempt.job.inputs[index] for attempt, _ in members]
                # A real row is as valid as the others, where zeros might not be.
                padding = _rows(parts[0], axis, 0, 1).repeat(ladder.sizes[rung] - rows, axis)
                inputs[index] = np.concatenate([*parts, padding], axis)
        job = Job(ladder.variants[rung], inputs, first.job.scalars)
        self._room -= 1
        self._count(len(members))
        ticket = _Together(self, members, ladder)
        self._route(replace(first, job=job, ticket=ticket, blameless=True))

    def _count(self, jobs: int) -> None:
        self._program.status.batches[jobs.bit_length()] += 1
        self._program.status.batched_jobs += jobs


class _Alone(Struct, frozen=True):
    batcher: Batcher
    ticket: Ticket

    def finish(self, outcome: Completion | Failure) -> None:
        self.batcher.launch_ended()
        self.ticket.finish(outcome)

    def has_left(self) -> bool:
        return self.ticket.has_left()


class _Together(Struct, frozen=True):
    batcher: Batcher
    members: list[_Member]
    ladder: Ladder

    def finish(self, outcome: Completion | Failure) -> None:
        self.batcher.launch_ended()  # First, so that the device works while the replies go out.
        if isinstance(outcome, Failure):
            self.batcher.run_apart(self.members)
            return
        start, axes, count = 0, self.ladder.outputs, len(self.members)
        for attempt, rows in self.members:
            outputs = {
                name: np.ascontiguousarray(_rows(array, axes[name], start, rows))
                for name, array in outcome.outputs.items()
            }
            attempt.ticket.finish(replace(outcome, outputs=outputs, batched=count))
            start += rows

    def has_left(self) -> bool:
        return all(attempt.ticket.has_left() for attempt, _ in self.members)


def _rows(array: Array, axis: int, start: int, count: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, start + count),)]
