"""Writes runs. Storing a pod again changes nothing, so whatever is in doubt is simply stored again."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, delete, select, update

from berth.recorder.database import Database
from berth.recorder.schema import LENGTHS, OPEN, RECORDER, RUNS, USAGE
from berth.recorder.totals import DAY, HOUR, Amounts, Totals
from berth.translate.history.notes import digest
from berth.translate.history.pod_runs import PodRun, merged
from berth.translate.history.reports import DIMENSIONS
from berth.translate.history.runs import GangRun

read_pods = msgspec.json.Decoder(list[PodRun]).decode

_RUNS_PER_STATEMENT = 500
_MOST_EXPIRED = 5000


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database

    def running(self) -> tuple[list[PodRun], float]:
        """The pods that have not been seen to end, and when they were last watched."""
        with self._database.reading() as connection:
            rows = connection.scalars(select(RUNS.c.pods).where(RUNS.c.length_class == OPEN))
            pods = [pod for row in rows for pod in read_pods(row) if not pod.end]
            return pods, connection.execute(select(RECORDER.c.watched_until)).scalar_one()

    def record(self, pods: Iterable[PodRun], watched_until: float | None = None) -> None:
        with self._database.writing() as connection:
            until = watched_until or RECORDER.c.watched_until
            turn = update(RECORDER).values(watched_until=until).returning(RECORDER.c.kept_since)
            kept_since = connection.execute(turn).scalar_one()
            by_run: dict[str, list[PodRun]] = defaultdict(list)
            for pod in pods:
                # With the namespace, so that not even a forged note can reach another tenant's run.
                by_run[digest(pod.namespace, pod.note.run)].append(pod)
            news, totals = list(by_run.items()), {period: Totals(period) for period in (HOUR, DAY)}
            for first in range(0, len(news), _RUNS_PER_STATEMENT):
                some = dict(news[first : first + _RUNS_PER_STATEMENT])
                self._write_runs(connection, list(_changed(connection, some, kept_since, list(totals.values()))))
            self._add_usage(connection, totals)

    def expire(self, before: float) -> bool:
        """Forget some of what had ended by then. Returns whether there may be more."""
        with self._database.writing() as connection:
            connection.execute(update(RECORDER).where(RECORDER.c.kept_since < before).values(kept_since=before))
            old = select(RUNS.c.id).where(RUNS.c.started < before, RUNS.c.ended < before).limit(_MOST_EXPIRED)
            count = connection.execute(delete(RUNS).where(RUNS.c.id.in_(old))).rowcount
            for period in (HOUR, DAY):  # By whole days, so that the two agree.
                connection.execute(delete(USAGE).where(USAGE.c.period == period, USAGE.c.start < before // DAY * DAY))
        return count == _MOST_EXPIRED

    def _write_runs(self, connection: Connection, runs: Sequence[tuple[str, GangRun]]) -> None:
        if not runs:
            return
        rows = [_row(key, run) for key, run in runs]
        insert = self._database.insert(RUNS)
        changes = {name: insert.excluded[name] for name in rows[0] if name not in ("id", "attempt")}
        connection.execute(insert.on_conflict_do_update(index_elements=[RUNS.c.id], set_=changes), rows)
        _number_attempts(connection, {row["series"] for row in rows})

    def _add_usage(self, connection: Connection, totals: dict[int, Totals]) -> None:
        columns = "period", "start", *DIMENSIONS, *Amounts._fields
        rows = [
            dict(zip(columns, (period, start, *key, *amounts), strict=True))
            for period, each in totals.items()
            for start, key, amounts in each
        ]
        if rows:
            insert = self._database.insert(USAGE)
            sums = {name: USAGE.c[name] + insert.excluded[name] for name in Amounts._fields}
            connection.execute(insert.on_conflict_do_update(index_elements=list(USAGE.primary_key), set_=sums), rows)


def _changed(
    connection: Connection, news: dict[str, list[PodRun]], kept_since: float, totals: Sequence[Totals]
) -> Iterator[tuple[str, GangRun]]:
    """The runs that the news changes. `totals` get the difference."""
    stored = {row.id: row.pods for row in connection.execute(select(RUNS.c.id, RUNS.c.pods).where(RUNS.c.id.in_(news)))}
    for key, pods in news.items():
        before = {pod.uid: pod for pod in read_pods(stored.get(key, "[]"))}
        after = dict(before)
        for pod in pods:
            # A finished pod can outlast its run's retention, and be listed again.
            if before or not pod.end or pod.end.at >= kept_since:
                after[pod.uid] = merged(after.get(pod.uid), pod)
        if after == before:
            continue
        run = GangRun(list(after.values()))
        for version, sign in [(run, 1), *([(GangRun(list(before.values())), -1)] if before else [])]:
            if version.ended is not None:
                for each in totals:
                    each.add(version, version.ended, sign)
        yield key, run


def _row(key: str, run: GangRun) -> dict[str, Any]:
    note = run.note
    return {
        "id": key,
        "series": note.series,
        "attempt": 0,
        "namespace": run.namespace,
        "kind": note.kind,
        "name": note.name,
        "uid": note.uid,
        "team": note.team,
        "user": note.user,
        "started": run.started,
        "ended": run.ended,
        "length_class": OPEN if run.ended is None else bisect_left(LENGTHS[:-1], run.ended - run.started),
        "outcome": run.outcome.value,
        "pods": msgspec.json.encode(run.pods).decode(),
    }


def _number_attempts(connection: Connection, series: set[str]) -> None:
    """In order of their start, though an earlier one can be heard of later. Expiry leaves the others their numbers."""
    columns = RUNS.c.series, RUNS.c.namespace, RUNS.c.id, RUNS.c.attempt
    rows = connection.execute(select(*columns).where(RUNS.c.series.in_(series)).order_by(RUNS.c.started, RUNS.c.id))
    attempts: dict[tuple[str, str], list[tuple[str, int]]] = defaultdict(list)
    for name, namespace, key, attempt in rows:
        attempts[name, namespace].append((key, attempt))
    changes = [
        {"key": key, "number": number}
        for runs in attempts.values()
        for number, (key, attempt) in enumerate(runs, min((each for _, each in runs if each), default=1))
        if number != attempt
    ]
    if changes:
        statement = update(RUNS).where(RUNS.c.id == bindparam("key")).values(attempt=bindparam("number"))
        connection.execute(statement, changes)
