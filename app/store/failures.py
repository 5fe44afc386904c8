"""The failure table's statements."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, delete, func, insert, select

from app.store.database import advance, current
from app.store.tables import failures

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Record(NamedTuple):
    id: str
    code: str
    pipeline: str | None
    stage: str | None
    problem: str
    """The problem document with its `time`, as JSON."""


class Filter(NamedTuple):
    code: str | None = None
    pipeline: str | None = None
    stage: str | None = None
    since: datetime | None = None
    """Inclusive. Without a time zone it is UTC."""
    text: str | None = None
    """To look for anywhere in a problem, its id included, in either case."""

    def admits(self, record: Record) -> bool:
        equal = all(getattr(record, field) == value for field, value in self._equalities())
        return equal and record.id >= self._first_id() and self._spelt() in record.problem.lower()

    def clauses(self) -> list[ColumnElement[bool]]:
        equal = [failures.c[field] == value for field, value in self._equalities()]
        if self.text:
            equal.append(func.lower(failures.c.problem).contains(self._spelt(), autoescape=True))
        return [*equal, failures.c.id >= self._first_id()] if self.since else equal

    def _spelt(self) -> str:
        """The text as it stands in JSON."""
        return json.dumps(self.text or "")[1:-1].lower()

    def _equalities(self) -> list[tuple[str, str]]:
        given = {"code": self.code, "pipeline": self.pipeline, "stage": self.stage}
        return [(field, value) for field, value in given.items() if value is not None]

    def _first_id(self) -> str:
        if self.since is None:
            return ""
        since = self.since if self.since.tzinfo else self.since.replace(tzinfo=UTC)
        return id_prefix(max(0, (since - EPOCH) // timedelta(microseconds=1)))


def id_prefix(microseconds: int) -> str:
    """An id starts with its time, so that one index serves order, cursors and `since`."""
    return f"{microseconds:015x}"


def append(connection: Connection, records: Sequence[Record], keep: int) -> None:
    """Adds records, then drops all but the last `keep`. Safe to repeat after a doubtful commit."""
    last = advance(connection, "failures", 0)
    span = (failures.c.id >= records[0].id) & (failures.c.id <= records[-1].id)
    stored = set(connection.scalars(select(failures.c.id).where(span)))
    new = (record for record in records if record.id not in stored)
    if rows := [{"position": at, **record._asdict()} for at, record in enumerate(new, last + 1)]:
        connection.execute(insert(failures), rows)
        last = advance(connection, "failures", len(rows))
        connection.execute(delete(failures).where(failures.c.position <= last - keep))


def find(connection: Connection, failure_id: str) -> Record | None:
    row = connection.execute(_records().where(failures.c.id == failure_id)).first()
    return None if row is None else Record(*row)


def newest(connection: Connection, only: Filter, before: str | None, limit: int) -> list[Record]:
    query = _records().where(*only.clauses()).order_by(failures.c.id.desc()).limit(limit)
    if before:
        query = query.where(failures.c.id < before)
    return [Record(*row) for row in connection.execute(query)]


def count(
    connection: Connection, only: Filter, leave_out: Collection[str]
) -> list[tuple[str, str | None, int]]:
    """How many there are of each code and pipeline."""
    group = (failures.c.code, failures.c.pipeline)
    query = select(*group, func.count()).where(*only.clauses(), failures.c.id.not_in(leave_out))
    return [(code, name, n) for code, name, n in connection.execute(query.group_by(*group))]


def position_of(connection: Connection, failure_id: str) -> int:
    """Where a stream resumes. An id that is not stored stands for its moment in time."""
    last = current(connection, "failures")
    position = failures.c.position
    if exact := connection.scalar(select(position).where(failures.c.id == failure_id)):
        return int(exact)
    # The sum keeps the planner on the index of ids, where recent ones are few.
    later = connection.scalar(select(func.min(position + 0)).where(failures.c.id > failure_id))
    return last if later is None else int(later) - 1


def following(connection: Connection, position: int, limit: int) -> list[tuple[int, Record]]:
    query = _records().add_columns(failures.c.position).where(failures.c.position > position)
    rows = connection.execute(query.order_by(failures.c.position).limit(limit))
    return [(row.position, Record(*row[:-1])) for row in rows]


def _records() -> Select[*tuple[Any, ...]]:
    return select(*(failures.c[field] for field in Record._fields))
