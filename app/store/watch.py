"""Notices what other replicas do to the pipelines that this one has read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import Connection, select

from app.store.background import Chore
from app.store.database import POLL_INTERVAL, Database, current
from app.store.tables import pipelines

OnChange = Callable[[str, bool], None]
_NAMES_PER_QUERY = 10_000


class Stamp(NamedTuple):
    created: int
    replaced: int


class Watcher:
    """Polls one counter, and compares stamps when it has moved.

    Unlike LISTEN or a log of changes, this has nothing to miss during an outage.
    """

    def __init__(self, database: Database) -> None:
        self.listeners: list[OnChange] = []
        self._database = database
        self._known: dict[str, Stamp] = {}
        self._writing: Counter[str] = Counter()
        self._compared_at: int | None = None
        """The counter's value at the last comparison; None if `_known` has changed since."""
        self._chore = Chore(self._poll, POLL_INTERVAL, lambda: bool(self._known))

    async def close(self) -> None:
        await self._chore.close()

    def note_read(self, name: str, stamp: Stamp) -> None:
        # A newer stamp must not hide the change from whoever read the older one.
        if name not in self._known:
            self.note_written(name, stamp)

    def note_written(self, name: str, stamp: Stamp | None) -> None:
        if stamp is None:
            self._known.pop(name, None)
        elif self._database.shared:
            self._known[name] = stamp
            self._compared_at = None
            self._chore.wake()

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Keeps this replica's own write from being reported as another's."""
        self._writing[name] += 1
        try:
            yield
        finally:
            self._writing -= Counter([name])
            self._compared_at = None

    async def _poll(self) -> None:
        counter = await self._database.read(lambda connection: current(connection, "catalogue"))
        if counter == self._compared_at:
            return
        self._compared_at = counter
        known = dict(self._known)
        try:
            stored = await self._database.read(lambda connection: _stamps(connection, [*known]))
        except BaseException:
            self._compared_at = None
            raise
        for name, old in known.items():
            new = stored.get(name)
            if new != old and name not in self._writing and self._known.get(name) == old:
                self.note_written(name, new)
                for listener in self.listeners:
                    listener(name, new is None or new.created != old.created)


def _stamps(connection: Connection, names: list[str]) -> dict[str, Stamp]:
    query = select(pipelines.c.name, pipelines.c.created, pipelines.c.replaced)
    return {
        row.name: Stamp(row.created, row.replaced)
        for start in range(0, len(names), _NAMES_PER_QUERY)
        for row in connection.execute(
            query.where(pipelines.c.name.in_(names[start : start + _NAMES_PER_QUERY]))
        )
    }
