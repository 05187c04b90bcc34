"""The tables. Every change needs a new file in `migrations/versions`, since history must open in each later release.

Times are seconds since 1970. A team, user, type or standing that a run does not have is an empty text.
"""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, MetaData, Table, Text

METADATA = MetaData()

RUNS = Table(
    "runs",
    METADATA,
    Column("id", Text, primary_key=True),
    Column("series", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("uid", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("user", Text, nullable=False),
    Column("started", Double, nullable=False),
    Column("ended", Double),
    Column("length_class", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    # The facts, as a JSON list of PodRun. All else but `attempt` is worked out from them, for finding and adding up.
    Column("pods", Text, nullable=False),
    Index("runs_by_start", "started", "id"),
    Index("runs_by_namespace", "namespace", "started", "id"),
    Index("runs_by_name", "name", "namespace", "started", "id"),
    Index("runs_by_series", "series", "started"),
    Index("runs_by_length", "length_class", "started", "ended"),
)

USAGE = Table(
    "usage",
    METADATA,
    # The totals of the runs that have ended, once for each hour and once for each day.
    Column("period", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("namespace", Text, primary_key=True),
    Column("team", Text, primary_key=True),
    Column("user", Text, primary_key=True),
    Column("type", Text, primary_key=True),
    Column("standing", Text, primary_key=True),
    # Whole numbers, so that taking a run out again leaves nothing behind.
    Column("device_ms", BigInteger, nullable=False),
    Column("evicted_device_ms", BigInteger, nullable=False),
    Column("runs", BigInteger, nullable=False),
    Column("wait_ms", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

RECORDER = Table(
    "recorder",
    METADATA,
    # One row. Each transaction that writes begins with it, so that two recorders take turns.
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("watched_until", Double, nullable=False),
    Column("kept_since", Double, nullable=False),
)

OPEN = -1
"""The `length_class` of a run that has not ended."""

LENGTHS = tuple(60 * 4**power for power in range(13))
"""The longest run of each `length_class`. It bounds how early a run that reaches into a period can have started."""
