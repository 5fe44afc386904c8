"""The documents that a pipeline had before its current one."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from app.store.tables import pipelines, versions

KEPT = 20
"""With the current one."""


class Version(NamedTuple):
    digest: str
    time: float | None
    """When it was last submitted."""
    current: bool


def retire_current(connection: Connection, name: str, successor: str) -> None:
    """Keeps the current document, which the one of that digest is about to replace."""
    its = versions.c.pipeline == name
    shared = [column.name for column in versions.c if column.name != "pipeline"]
    current = select(pipelines.c.name, *pipelines.c[*shared]).where(pipelines.c.name == name)
    digest = current.with_only_columns(pipelines.c.digest).scalar_subquery()
    connection.execute(delete(versions).where(its, versions.c.digest.in_([successor, digest])))
    connection.execute(insert(versions).from_select(["pipeline", *shared], current))
    newest = select(versions.c.digest).where(its).order_by(versions.c.replaced.desc())
    kept = connection.scalars(newest.limit(KEPT - 1)).all()
    connection.execute(delete(versions).where(its, versions.c.digest.not_in(kept)))


def listing(connection: Connection, name: str) -> list[Version]:
    """Newest first. Empty if there is no such pipeline."""
    current = select(pipelines.c.digest, pipelines.c.time).where(pipelines.c.name == name)
    earlier = select(versions.c.digest, versions.c.time).where(versions.c.pipeline == name)
    rows = [
        *connection.execute(current),
        *connection.execute(earlier.order_by(versions.c.replaced.desc())),
    ]
    return [Version(row.digest, row.time, row is rows[0]) for row in rows]
