"""The first schema. A migration that has been released is never edited."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "versions",
        Column("kind", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("policy", JSON),
        Column("author", Text, nullable=False),
        Column("reason", Text, nullable=False),
        Column("time", Double, nullable=False),
    )
    op.create_index("versions_by_time", "versions", ["time"])
    op.create_table(
        "rollouts",
        Column("module", Text, primary_key=True),
        Column("rollout", JSON, nullable=False),
    )
    op.create_table(
        "tokens",
        Column("digest", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("role", Text, nullable=False),
        Column("created", Double, nullable=False),
        Column("expires", Double),
    )
    op.create_table(
        "modules",
        Column("name", Text, primary_key=True),
        Column("registration", JSON, nullable=False),
    )
    op.create_table(
        "history",
        Column("step", Integer, primary_key=True),
        Column("time", BigInteger, primary_key=True),
        Column("subject", Text, primary_key=True),
        Column("point", Text, nullable=False),
    )
    op.create_index("history_by_subject", "history", ["subject", "step", "time"])
    op.create_table(
        "rounds",
        Column("module", Text, primary_key=True),
        Column("time", Double, primary_key=True),
        Column("version", Integer, nullable=False),
        Column("arms", JSON, nullable=False),
    )
    op.create_table(
        "alerts",
        Column("id", Text, primary_key=True),
        Column("began", Double, nullable=False),
        Column("alert", JSON, nullable=False),
    )
