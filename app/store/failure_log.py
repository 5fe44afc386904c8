"""The failure log: a bounded ring in memory, in front of the store's table.

Readers see both, so a failure is listed as soon as it is recorded, even if the disk is full.
"""

from __future__ import annotations

import asyncio
import json
import logging
import math
import secrets
import time
import traceback
from collections import Counter, deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import Connection

from app.settings import Settings
from app.store import failures as table
from app.store.background import Chore
from app.store.core import Store
from app.store.database import POLL_INTERVAL, Work
from app.store.failures import EPOCH, Filter, Record, id_prefix
from gpu.errors import Code, Failure

__all__ = ["FailureLog", "Filter"]

T = TypeVar("T")
Problem = dict[str, Any]

RECORD_LIMIT = 16 << 10
"""Bytes of JSON kept of one failure. The client that caused it gets the whole."""
_RING = 8192
_BATCH = 1024
_FLUSH_INTERVAL = 0.02
_EVERYTHING = Filter()

_log = logging.getLogger("graphreel.failures")


class FailureLog:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.counts: Counter[str] = Counter()
        """Failures of this process by code, the unrecorded codes included."""
        self.dropped = 0
        """Failures that left the ring before the store took them."""
        self._database = store.database
        self._keep = settings.max_failures
        self._unstored: deque[Record] = deque(maxlen=min(_RING, self._keep))
        self._flusher = Chore(self._flush, _FLUSH_INTERVAL, lambda: bool(self._unstored))
        self._flushed = asyncio.Event()
        self._streaming = True
        self._clock = 0
        self._id_suffix = secrets.token_hex(5)[:9]

    @property
    def unstored(self) -> int:
        return len(self._unstored)

    def new_id(self) -> str:
        """An id above all so far. A stream that resumes after it starts at this moment."""
        self._clock = max(self._clock + 1, time.time_ns() // 1000)
        return id_prefix(self._clock) + self._id_suffix

    def record(self, failure: Failure) -> None:
        """Counts, logs and keeps a failure, and gives it its id. Call it on the event loop."""
        if failure.failure_id is not None:
            return
        self.counts[failure.code.name] += 1
        if not failure.recorded:
            return
        failure.failure_id = self.new_id()
        moment = (EPOCH + timedelta(microseconds=self._clock)).isoformat(timespec="microseconds")
        problem, text = _fit({"time": moment.replace("+00:00", "Z"), **failure.problem()})
        if len(self._unstored) == self._unstored.maxlen:
            self.dropped += 1
        self._unstored.append(
            Record(failure.failure_id, failure.code.name, problem["pipeline"], failure.stage, text)
        )
        self._flusher.wake()
        if failure.code is Code.Internal:  # for the operator's eyes only
            text = json.dumps(
                {**problem, "traceback": "".join(traceback.format_exception(failure))}
            )
        _log.warning("%s", text)

    async def page(
        self, only: Filter = _EVERYTHING, limit: int = 100, cursor: str | None = None
    ) -> dict[str, Any]:
        """`{failures, next}`, newest first. `partial` is added while the store cannot be read."""
        found = {
            r.id: r for r in self._unstored if only.admits(r) and (not cursor or r.id < cursor)
        }
        stored = await self._try(lambda db: table.newest(db, only, cursor, limit + 1))
        found.update((record.id, record) for record in stored or ())
        ids = sorted(found, reverse=True)
        return {
            "failures": [_read(found[id]) for id in ids[:limit]],
            "next": ids[limit - 1] if len(ids) > limit else None,
            **_partial(stored),
        }

    async def get(self, failure_id: str) -> Problem:
        """Raises `NotFound`."""
        record = next((record for record in self._unstored if record.id == failure_id), None)
        record = record or await self._database.read(lambda db: table.find(db, failure_id))
        if record is None and self._database.shared:  # another replica may be about to store it
            await asyncio.sleep(POLL_INTERVAL)
            record = await self._database.read(lambda db: table.find(db, failure_id))
        if record is None:
            hint = f"Only the last {self._keep:,} are kept; GET /v1/failures lists them."
            raise Failure(Code.NotFound, f"there is no failure '{failure_id[:80]}'", hint=hint)
        return _read(record)

    async def summary(self, only: Filter = _EVERYTHING) -> dict[str, Any]:
        """`{total, by_code: {code: n}, by_pipeline: {name: n}}`, the most frequent first."""
        unstored = [record for record in self._unstored if only.admits(record)]
        stored = await self._try(lambda db: table.count(db, only, [r.id for r in unstored]))
        by_code: Counter[str] = Counter()
        by_pipeline: Counter[str] = Counter()
        for code, pipeline, n in [*(stored or ()), *((r.code, r.pipeline, 1) for r in unstored)]:
            by_code[code] += n
            if pipeline is not None:
                by_pipeline[pipeline] += n
        return {
            "total": by_code.total(),
            "by_code": dict(by_code.most_common()),
            "by_pipeline": dict(by_pipeline.most_common()),
            **_partial(stored),
        }

    def stream(
        self, after: str | None = None, only: Filter = _EVERYTHING, idle: float = 15
    ) -> AsyncGenerator[Record | None, None]:
        """Every replica's failures after the id `after`, or from this call on.

        Send a record's `id` and `problem` as an event. None comes after `idle` quiet seconds, for
        a keep-alive. A slow reader costs no memory: it reads the table at its own pace.
        """
        after = after or self.new_id()
        return self._stream(after, {r.id for r in self._unstored if r.id <= after}, only, idle)

    def end_streams(self) -> None:
        """Lets a drain finish. Clients resume at another replica, or after the restart."""
        self._streaming = False
        self._flushed.set()

    async def close(self) -> None:
        self.end_streams()
        await self._flusher.close()
        with suppress(Failure):  # what cannot be stored has had its log line
            while self._unstored:
                await self._flush()

    async def _stream(
        self, after: str, seen: set[str], only: Filter, idle: float
    ) -> AsyncGenerator[Record | None, None]:
        """`seen` holds what the reader has had, but the table had not when it was last read."""
        position: int | None = None
        quiet_since = time.monotonic()

        def read(connection: Connection) -> tuple[int, list[tuple[int, Record]]]:
            start = table.position_of(connection, after) if position is None else position
            return start, table.following(connection, start, 128)

        while self._streaming:
            flushed = self._flushed
            position, stored = await self._try(read) or (position, [])
            records = [record for _, record in stored if record.id not in seen]
            if stored:
                position = stored[-1][0]
                seen.difference_update(record.id for _, record in stored)
            elif self._flusher.failing:
                records = [record for record in self._unstored if record.id not in seen]
                seen.update(record.id for record in records)
                if len(seen) > 2 * _RING:  # the oldest have left the ring unstored
                    seen = set(sorted(seen)[-_RING:])

            for record in filter(only.admits, records):
                yield record
                quiet_since = time.monotonic()
            if time.monotonic() - quiet_since >= idle:
                yield None
                quiet_since = time.monotonic()
            if not stored:
                with suppress(TimeoutError):
                    patience = POLL_INTERVAL if self._database.shared else idle
                    await asyncio.wait_for(flushed.wait(), patience)

    async def _flush(self) -> None:
        batch = list(islice(self._unstored, _BATCH))
        try:
            await self._database.write(lambda db: table.append(db, batch, self._keep))
            while self._unstored and self._unstored[0].id <= batch[-1].id:
                self._unstored.popleft()
        finally:
            self._flushed.set()
            self._flushed = asyncio.Event()

    async def _try(self, work: Work[T]) -> T | None:
        """Monitoring matters most when storage is broken, so readers go on with the ring alone."""
        with suppress(Failure):
            return await self._database.read(work)
        return None


def _read(record: Record) -> Problem:
    problem: Problem = json.loads(record.problem)
    if "\\ud" in record.problem:  # A file's name may hold half a surrogate pair, which is not text.
        problem = json.loads(json.dumps(problem, ensure_ascii=False).encode(errors="replace"))
    return problem


def _partial(stored: object) -> dict[str, bool]:
    return {"partial": True} if stored is None else {}


def _fit(problem: Problem) -> tuple[Problem, str]:
    """The problem and its JSON, with long texts and lists cut until it fits the limit."""
    room = RECORD_LIMIT // 2
    clipped = {name: _clip(value, room) for name, value in problem.items()}
    clipped["pipeline"] = _clip(problem["pipeline"], 200)  # an index holds it
    while len(text := json.dumps(clipped, default=str)) > RECORD_LIMIT and room > 32:
        room //= 2
        clipped = {name: _clip(value, room) for name, value in clipped.items()}
    return clipped, text


def _clip(value: Any, room: int) -> Any:
    if isinstance(value, str):
        return value if len(value) <= room else value[: room - 1] + "…"
    if isinstance(value, list | tuple):
        return [_clip(item, room) for item in value[: room // 64]]
    if isinstance(value, dict):
        return {_clip(str(k), room): _clip(v, room) for k, v in islice(value.items(), room // 4)}
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # "NaN" and its kin, quoted as everywhere else
    return value
