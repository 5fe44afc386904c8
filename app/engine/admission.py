"""The queue: every replay that has been admitted and has not ended."""

from __future__ import annotations

from app.engine.pipeline import Pipeline
from gpu.errors import Code, Failure

_ISOLATED_SHARE = 8
"""An isolated pipeline may fill this fraction of the queue, so that it cannot crowd others out."""
_RESERVE = 16
"""The last such fraction of the queue is kept for pipelines that have little in it."""


class Queue(set[object]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._nearly_full = limit - limit // _RESERVE

    def admit(self, replay: object, pipeline: Pipeline) -> None:
        """Counts a replay here and as a user of its pipeline, or raises `Overloaded`."""
        if len(self) >= self._nearly_full or pipeline.status.isolated:
            self._check_room(pipeline)
        self.add(replay)
        pipeline.users.add(replay)

    def _check_room(self, pipeline: Pipeline) -> None:
        limit, isolated = self._limit, pipeline.status.isolated
        if len(self) >= limit:
            raise Failure(Code.Overloaded, f"{limit} replays are queued already", limit=limit)
        if len(pipeline.users) >= (share := max(1, limit // _ISOLATED_SHARE)):
            why = "the pipeline is isolated" if isolated else "the queue is nearly full"
            detail = f"{why}, and {share} or more of the pipeline's replays are queued already"
            raise Failure(Code.Overloaded, detail, limit=share if isolated else limit)
