"""What the scheduler remembers of a registered program."""

from __future__ import annotations

import time
from collections import deque

from app.scheduler.jobs import ProgramSpec, ProgramStatus
from gpu.errors import Failure

_STRIKES = 3
_STRIKE_SECONDS = 60
_CLEAN_RUN = 1000


class ProgramRecord:
    def __init__(self, handle: int, spec: ProgramSpec) -> None:
        self.handle = handle
        self.spec = spec
        self.code = dict(spec.pickled)
        self.status = ProgramStatus()
        self.unregistered = False
        self._strikes: deque[float] = deque(maxlen=_STRIKES)
        self._clean_run = 0

    def strike(self, failure: Failure) -> None:
        """Notes a fault or a timeout. Too many in a minute isolate the program."""
        self._strikes.append(time.monotonic())
        self._clean_run = 0
        if len(self._strikes) == _STRIKES:
            # The time that timeouts take to happen does not count, or three might never fit.
            waited = (_STRIKES - 1) * failure.members.get("limit", 0)
            self.status.isolated |= self._strikes[-1] - self._strikes[0] - waited < _STRIKE_SECONDS

    def struck_lately(self) -> bool:
        return bool(self._strikes) and time.monotonic() - self._strikes[-1] < _STRIKE_SECONDS

    def note_clean_replay(self) -> None:
        self._clean_run += 1
        if self._clean_run >= _CLEAN_RUN:
            self.status.isolated = False
            self._strikes.clear()
