"""Create the tables for pipelines, blobs, failures and state."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Column,
    ForeignKey,
    Integer,
    LargeBinary,
    Text,
)

revision = "0001"
down_revision = None

KEY = Text().with_variant(Text(collation="C"), "postgresql")


def _of_pipeline() -> Column[str]:
    target = ForeignKey("pipelines.name", ondelete="CASCADE")
    return Column("pipeline", KEY, target, primary_key=True)


def upgrade() -> None:
    counters = op.create_table(
        "counters",
        Column("name", Text, primary_key=True),
        Column("value", BigInteger, nullable=False),
    )
    op.bulk_insert(counters, [{"name": name, "value": 0} for name in ("catalogue", "failures")])
    op.create_table(
        "pipelines",
        Column("name", KEY, primary_key=True),
        Column("digest", Text, nullable=False),
        Column("dims", Text, nullable=False),
        Column("created", BigInteger, nullable=False),
        Column("replaced", BigInteger, nullable=False),
        Column("size", Integer, nullable=False),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "blobs",
        Column("digest", KEY, primary_key=True),
        Column("size", BigInteger, nullable=False),
    )
    op.create_table(
        "blob_uses",
        _of_pipeline(),
        Column("digest", KEY, ForeignKey("blobs.digest"), primary_key=True),
    )
    op.create_index("blob_uses_by_digest", "blob_uses", ["digest"])
    op.create_table(
        "failures",
        Column("id", KEY, primary_key=True),
        Column("position", BigInteger, nullable=False),
        Column("code", KEY, nullable=False),
        Column("pipeline", KEY),
        Column("stage", KEY),
        Column("problem", Text, nullable=False),
    )
    op.create_index("failures_by_position", "failures", ["position"], unique=True)
    op.create_index("failures_by_code", "failures", ["code", "id"])
    op.create_index("failures_by_pipeline", "failures", ["pipeline", "id"])
    op.create_table(
        "owners",
        _of_pipeline(),
        Column("epoch", BigInteger, nullable=False),
        Column("beat", BigInteger, nullable=False),
        Column("replica", Text),
        Column("url", Text),
        Column("first_version", BigInteger, nullable=False),
    )
    op.create_index("owners_by_epoch", "owners", ["epoch"], unique=True)
    op.create_table(
        "sessions",
        _of_pipeline(),
        Column("session", KEY, primary_key=True),
        Column("version", BigInteger, nullable=False),
        Column("schema", Text, nullable=False),
        Column("holds", Text, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("opened_by", BigInteger),
    )
    op.create_table(
        "state_chunks",
        Column("pipeline", KEY, primary_key=True),
        Column("session", KEY, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
