"""The tables as they are today. `migrations/` brings a database here, and a test checks that the two agree."""

from sqlalchemy import JSON, BigInteger, Column, Double, Index, Integer, MetaData, Table, Text

metadata = MetaData()

versions = Table(
    "versions",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("policy", JSON),
    Column("author", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("toml", Text),
    Column("source", Text, nullable=False, server_default=""),
    Index("versions_by_time", "time"),
)
rollouts = Table(
    "rollouts", metadata, Column("module", Text, primary_key=True), Column("rollout", JSON, nullable=False)
)
tokens = Table(
    "tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created", Double, nullable=False),
    Column("expires", Double),
)
modules = Table(
    "modules",
    metadata,
    Column("name", Text, primary_key=True),
    Column("registration", JSON, nullable=False),
    Column("met", JSON),
)
history = Table(
    "history",
    metadata,
    Column("step", Integer, primary_key=True),
    Column("time", BigInteger, primary_key=True),
    Column("subject", Text, primary_key=True),
    Column("point", Text, nullable=False),
    Index("history_by_subject", "subject", "step", "time"),
)
rounds = Table(
    "rounds",
    metadata,
    Column("module", Text, primary_key=True),
    Column("time", Double, primary_key=True),
    Column("version", Integer, nullable=False),
    Column("arms", JSON, nullable=False),
)
snapshots = Table(
    "snapshots",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("state", Text, nullable=False),
)
alerts = Table(
    "alerts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("began", Double, nullable=False),
    Column("alert", JSON, nullable=False),
)
