"""Keep earlier documents, and a session's last checkpoint while its next is being written."""

import secrets
import time

from alembic import op
from sqlalchemy import BigInteger, Column, Double, ForeignKey, Integer, Text, column, table

revision = "0002"
down_revision = "0001"

KEY = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    # New columns may be null, since a replica of the last version may still be writing.
    op.add_column("pipelines", Column("time", Double))
    op.add_column("pipelines", Column("file_digest", Text))
    op.execute(table("pipelines", column("time")).update().values(time=time.time()))
    op.create_table(
        "versions",
        Column("pipeline", KEY, ForeignKey("pipelines.name", ondelete="CASCADE"), primary_key=True),
        Column("digest", KEY, primary_key=True),
        Column("replaced", BigInteger, nullable=False),
        Column("time", Double),
        Column("dims", Text, nullable=False),
        Column("size", Integer, nullable=False),
        Column("document", Text, nullable=False),
    )
    op.add_column("sessions", Column("base", BigInteger))
    op.add_column("sessions", Column("used", Double))
    counters = table("counters", column("name"), column("value"))
    identity = {"name": "identity", "value": secrets.randbits(62)}
    # Far above the checkpoints that exist, which all start at 0.
    op.bulk_insert(counters, [identity, {"name": "checkpoints", "value": 1 << 48}])
