"""Finds a replay that has run for too long, and does not take load for an endless loop.

A replay is charged for its share of the time only: for half of it while another runs beside it.
Two things bound what an endless one can get from that. Replays that are usually short, and now
stand still, count for nothing, since it may be what holds them up. And the share is never less
than 1 / MOST_LONG. One that runs out of time with company that was not counted is only a suspect.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns

from app.scheduler.attempt import Attempt, Crash
from app.scheduler.lanes import Lane
from app.scheduler.replay_channel import ReplayChannel
from gpu.errors import Code, Failure

MOST_LONG = 4
"""How many long replays are started side by side on a device."""

_TICK = 0.25
_LEAST_TICK = 0.005
_CROWDED = 0.1
"""With this much of its time spent in such company, a replay may well be innocent."""


@dataclass
class _Account:
    launched: int
    charged: float = 0
    crowded: float = 0
    """How many of the seconds charged it had company that was not counted."""


class Watchdog:
    """One timer serves all, and only while something runs, so a short replay pays nothing."""

    on_tick: Callable[[], None]

    def __init__(
        self,
        replays: ReplayChannel,
        limit: float,
        beside: Callable[[int], int],
        on_overdue: Callable[[Crash, Lane], None],
    ) -> None:
        """`beside` counts the replays in the device's other workers that started before a time."""
        self._replays = replays
        self._beside = beside
        self._limit = limit
        self._on_overdue = on_overdue
        self._accounts: dict[Attempt, _Account] = {}
        self._timer: asyncio.TimerHandle | None = None
        replays.on_busy = self._tick_later

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._accounts.clear()

    def restart(self, lane: int) -> None:
        """Forgives a replay the time for which the worker held it back."""
        running = self._replays.running.get(lane)
        if account := running and self._accounts.get(running[1]):
            account.charged = account.crowded = 0

    def _tick_later(self, left: float = _TICK) -> None:
        delay = max(_LEAST_TICK, min(left, _TICK, self._limit / 8))
        since = perf_counter_ns(), self._replays.run_ns
        self._timer = asyncio.get_running_loop().call_later(delay, self._tick, *since)

    def _tick(self, since: int, run_ns: int) -> None:
        replays = self._replays
        if replays.closed:
            return
        self._charge(since, replays.run_ns - run_ns)
        if not replays.running:
            replays.on_busy = self._tick_later
            return
        lane, attempt, _ = min(replays.running.values(), key=lambda each: self._left(each[1]))
        if (left := self._left(attempt)) <= 0:
            self._on_overdue(self._verdict(attempt), lane)
        else:
            self._tick_later(left)
            self.on_tick()

    def _charge(self, since: int, finished_ns: int) -> None:
        """For the time from `since`, in which replays that took `finished_ns` have ended."""
        now, running = perf_counter_ns(), self._replays.running.values()
        long = sum(lane.pool.long for lane, _, _ in running)
        others = Counter(attempt.program for lane, attempt, _ in running if not lane.pool.long)
        before, self._accounts = self._accounts, {}
        ended = before.keys() - {attempt for _, attempt, _ in running}
        counted_ns = sum(since - before[attempt].launched for attempt in ended)
        passing = max(0, finished_ns - counted_ns) / (now - since) + self._beside(since)
        company = passing + sum(now - max(since, at) for _, _, at in running) / (now - since)
        for _, attempt, launched in running:
            sharers = min(long + others[attempt.program] + passing, MOST_LONG)
            charge = (now - max(since, launched)) / 1e9 / sharers
            account = self._accounts[attempt] = before.get(attempt) or _Account(launched)
            account.charged += charge
            account.crowded += charge if company > sharers + 0.5 else 0

    def _left(self, attempt: Attempt) -> float:
        return (attempt.time_limit or self._limit) - self._accounts[attempt].charged

    def _verdict(self, overdue: Attempt) -> Crash:
        limit, launches = overdue.time_limit or self._limit, overdue.job.launches
        what = "the replay" if launches == 1 else f"the replay's {launches} launches together"
        failure = Failure(Code.Timeout, f"{what} ran for more than {limit:g} s", limit=limit)
        others = [attempt for attempt in self._accounts if attempt is not overdue]
        if self._accounts[overdue].crowded < limit * _CROWDED:
            return Crash(failure, guilty=overdue, bystanders=others)
        return Crash(failure, suspects=[overdue], bystanders=others)
