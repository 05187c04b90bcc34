"""Runs, and their totals by hour and day."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        Column("id", Text, primary_key=True),
        Column("series", Text, nullable=False),
        Column("attempt", Integer, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("namespace", "kind", "name", "uid", "team", "user")),
        Column("started", Double, nullable=False),
        Column("ended", Double),
        Column("length_class", Integer, nullable=False),
        Column("outcome", Text, nullable=False),
        Column("pods", Text, nullable=False),
    )
    op.create_index("runs_by_start", "runs", ["started", "id"])
    op.create_index("runs_by_namespace", "runs", ["namespace", "started", "id"])
    op.create_index("runs_by_name", "runs", ["name", "namespace", "started", "id"])
    op.create_index("runs_by_series", "runs", ["series", "started"])
    op.create_index("runs_by_length", "runs", ["length_class", "started", "ended"])
    op.create_table(
        "usage",
        Column("period", Integer, primary_key=True),
        Column("start", BigInteger, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in ("namespace", "team", "user", "type", "standing")),
        *(Column(name, BigInteger, nullable=False) for name in ("device_ms", "evicted_device_ms", "runs", "wait_ms")),
        sqlite_with_rowid=False,
    )
    recorder = op.create_table(
        "recorder",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("watched_until", Double, nullable=False),
        Column("kept_since", Double, nullable=False),
    )
    op.bulk_insert(recorder, [{"id": 1, "watched_until": 0, "kept_since": 0}])
