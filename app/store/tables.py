"""The tables as the code sees them. A change here needs a migration, and a new `REVISION`."""

from __future__ import annotations

from sqlalchemy import (
    BigInteger,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

REVISION = "0002"
"""The newest migration. Knowing it here saves importing Alembic at an ordinary start."""


class Key(TypeDecorator[str]):
    """Any string, even one with a NUL or a lone surrogate, sorted alike by both databases."""

    impl = Text().with_variant(Text(collation="C"), "postgresql")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.encode("unicode_escape").decode("ascii")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.encode("ascii").decode("unicode_escape")


metadata = MetaData()

counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", BigInteger, nullable=False),
)

pipelines = Table(
    "pipelines",
    metadata,
    Column("name", Key, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("dims", Text, nullable=False),
    # Two values of the catalogue's counter: a delete and a new submit change both.
    Column("created", BigInteger, nullable=False),
    Column("replaced", BigInteger, nullable=False),
    Column("size", Integer, nullable=False),
    Column("document", Text, nullable=False),
    Column("time", Double),
    # That of the document in the file that --load last served under this name.
    Column("file_digest", Text),
)

versions = Table(
    "versions",
    metadata,
    Column("pipeline", Key, ForeignKey("pipelines.name", ondelete="CASCADE"), primary_key=True),
    Column("digest", Key, primary_key=True),
    Column("replaced", BigInteger, nullable=False),
    Column("time", Double),
    Column("dims", Text, nullable=False),
    Column("size", Integer, nullable=False),
    Column("document", Text, nullable=False),
)

blobs = Table(
    "blobs",
    metadata,
    Column("digest", Key, primary_key=True),
    Column("size", BigInteger, nullable=False),
)

blob_uses = Table(
    "blob_uses",
    metadata,
    Column("pipeline", Key, ForeignKey("pipelines.name", ondelete="CASCADE"), primary_key=True),
    Column("digest", Key, ForeignKey("blobs.digest"), primary_key=True),
    Index("blob_uses_by_digest", "digest"),
)

failures = Table(
    "failures",
    metadata,
    # Ids sort by the time of the failure, positions by the time of the commit.
    Column("id", Key, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("code", Key, nullable=False),
    Column("pipeline", Key),
    Column("stage", Key),
    Column("problem", Text, nullable=False),
    Index("failures_by_position", "position", unique=True),
    Index("failures_by_code", "code", "id"),
    Index("failures_by_pipeline", "pipeline", "id"),
)

owners = Table(
    "owners",
    metadata,
    Column("pipeline", Key, ForeignKey("pipelines.name", ondelete="CASCADE"), primary_key=True),
    Column("epoch", BigInteger, nullable=False),
    Column("beat", BigInteger, nullable=False),
    # Both are null while nobody owns the state.
    Column("replica", Text),
    Column("url", Text),
    # Where a session without a row starts: above every session whose row was dropped.
    Column("first_version", BigInteger, nullable=False),
    Index("owners_by_epoch", "epoch", unique=True),
)

sessions = Table(
    "sessions",
    metadata,
    Column("pipeline", Key, ForeignKey("pipelines.name", ondelete="CASCADE"), primary_key=True),
    Column("session", Key, primary_key=True),
    Column("version", BigInteger, nullable=False),
    Column("schema", Text, nullable=False),
    Column("holds", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    # The dirty mark: the epoch whose owner may have newer state in its memory.
    Column("opened_by", BigInteger),
    # The `start` of its checkpoint's first chunk.
    Column("base", BigInteger),
    # For a sequence, about when its last request came.
    Column("used", Double),
)

# No foreign key: a cascade would delete gigabytes in one transaction.
state_chunks = Table(
    "state_chunks",
    metadata,
    Column("pipeline", Key, primary_key=True),
    Column("session", Key, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
