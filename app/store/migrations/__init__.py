"""Alembic's scripts, and the call that brings a database up to date."""

from __future__ import annotations

from pathlib import Path

from sqlalchemy import Connection, func, inspect, select, text

from app.store.tables import REVISION
from gpu.errors import Code, Failure

_ADVISORY_LOCK = int.from_bytes(b"graphree")


def is_current(connection: Connection) -> bool:
    return _revision(connection) == REVISION


def upgrade(connection: Connection) -> None:
    """Applies the missing migrations in the caller's transaction: all of them, or none."""
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}

    if connection.dialect.name == "postgresql":  # replicas may start together
        connection.execute(text("SET LOCAL lock_timeout = 0"))
        connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    if (found := _revision(connection)) and found not in known:
        raise Failure(
            Code.Io,
            f"the database is at revision {found}, and this version only knows up to {REVISION}",
            hint="Run the newer graphreel that wrote it, or restore a backup from before it.",
        )
    command.upgrade(config, "head")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision
