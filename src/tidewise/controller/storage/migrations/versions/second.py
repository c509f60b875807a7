"""Policies keep their text, modules what they have met, and a restart what was only in memory."""

import re

from alembic import op
from sqlalchemy import JSON, Column, Text, column, select, table

revision = "2"
down_revision = "1"

FALL = re.compile(r"(?:The mean tier of (.*)|The share of requests admitted) fell from (\d+)% to \d+%\. ")


def upgrade() -> None:
    op.add_column("versions", Column("toml", Text))
    op.add_column("versions", Column("source", Text, nullable=False, server_default=""))
    op.add_column("modules", Column("met", JSON))
    op.create_table(
        "snapshots",
        Column("kind", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("state", Text, nullable=False),
    )
    # An alert on fallen tiers ends when they are back, and only its summary says where they were.
    alerts, connection = table("alerts", column("id", Text), column("alert", JSON)), op.get_bind()
    for key, alert in connection.execute(select(alerts)).all():
        if alert["ended"] is None and (fall := FALL.match(alert["summary"])):
            depths = {fall[1] or "": int(fall[2]) / 100}
            connection.execute(alerts.update().where(alerts.c.id == key).values(alert=alert | {"depths": depths}))
