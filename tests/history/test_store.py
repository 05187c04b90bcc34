"""Each of these runs on SQLite and on PostgreSQL."""

import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec import structs

from berth.model.errors import BadInput
from berth.recorder.database import Database, DatabaseError
from berth.recorder.queries import find_runs, find_usage
from berth.recorder.schema import METADATA
from berth.recorder.store import Store
from berth.translate.history.notes import EvictionNote
from berth.translate.history.pod_runs import vanished
from berth.translate.history.reports import Displacer, RunQuery, UsageQuery, moment
from tests.history.pods import T0, seen

HOUR, DAY = 3600, 86400
NOW = T0 + 10 * DAY


def page(database, namespace="", **query):
    with database.reading() as connection:
        return find_runs(connection, namespace, RunQuery(**query), NOW)


def runs(database, namespace="", **query):
    return page(database, namespace, **query)[0]


def usage(database, namespace="", **query):
    with database.reading() as connection:
        return find_usage(connection, namespace, UsageQuery(**query), NOW)


def total(database, namespace="", **query):
    return sum(row.device_hours for row in usage(database, namespace, by="", **query))


def ten_days(random):
    for number in range(120):
        start, length = random.uniform(0, 6 * DAY), random.choice([30, HOUR, DAY, 3 * DAY]) * random.random()
        owner = {"namespace": random.choice(["vision", "speech"]), "user": random.choice(["ada", "bo", ""])}
        devices = {random.choice(["H100", "A100"]): random.choice([0.25, 1, 8])}
        outcome, goes_on = random.choice(["succeeded", "evicted"]), random.random() < 0.15
        changes = [(start + length / 3, "borrowing")] * random.randint(0, 1)
        for rank in range(random.randint(1, 3)):
            end = None if goes_on else start + length + rank
            options = {"uid": f"{number}-{rank}", "devices": devices, "outcome": outcome, "standings": changes}
            yield seen(f"job-{number}", start + rank, end, **owner, **options)


def counted_by_hand(pods, since, until):
    hours = Counter()
    for pod in pods:
        start, end = int(pod.started), int(pod.end.at if pod.end else NOW)
        change = max(start, min(pod.standings[0][0], end)) if pod.standings else end
        for standing, a, b in (("guaranteed", start, change), ("borrowing", change, end)):
            ((kind, devices),) = pod.note.devices.items()
            key = pod.namespace, pod.note.user or None, kind, standing
            hours[key] += devices * max(0, min(b, until) - max(a, since)) / HOUR
    return +hours


def test_a_department_covers_its_subtree_and_an_unknown_team_is_no_zero(database):
    Store(database).record([seen(name, 0, HOUR, namespace=name) for name in ("vision", "speech", "other")])
    Store(database).record([seen("open", NOW - T0 - HOUR, namespace="speech")])
    research = {"team": "research", "subtree": "research,vision,speech"}
    assert sorted(run.name for run in runs(database, **research)) == ["open", "speech", "vision"]
    assert (total(database, **research), total(database, "vision", **research)) == (24, 8)
    assert total(database, team="new", subtree="new") == 0

    deleted = {"team": "other", "subtree": ""}
    assert (total(database, **deleted), total(database, since=moment(T0 + DAY), **deleted)) == (8, 0)
    for read in (runs, usage):
        with pytest.raises(BadInput, match="'visoin' is not a virtual cluster, and no run in history"):
            read(database, team="visoin", subtree="")
        with pytest.raises(BadInput, match="no run in namespace vision"):
            read(database, "vision", **deleted)


def test_any_period_adds_up_however_often_and_in_whatever_order_pods_are_reported(database):
    random, store = Random(1), Store(database)
    pods = list(ten_days(random))
    reports = [*pods, *pods, *(structs.replace(pod, end=None, standings=()) for pod in pods)]
    reports += (vanished(pod, pod.started + DAY, 5) for pod in pods if pod.end)
    random.shuffle(reports)
    for first in range(0, len(reports), 90):
        store.record(reports[first : first + 90])

    assert len(runs(database)) == 120
    periods = [(T0 - DAY, NOW), (T0 + DAY, T0 + 3 * DAY), (T0 + DAY + 60, T0 + DAY + 120)]
    periods += (sorted(T0 + random.randrange(11 * DAY) for _ in "ab") for _ in range(15))
    for since, until in periods:
        within = {"since": moment(since), "until": moment(until)}
        rows = usage(database, by="team,user,type,standing", **within)
        found = {(row.team, row.user, row.type, row.standing): row.device_hours for row in rows if row.device_hours}
        assert found == pytest.approx(counted_by_hand(pods, since, until), abs=1e-4)
        overlapping = {pod.note.name for pod in pods if pod.started < until and (not pod.end or pod.end.at >= since)}
        assert {run.name for run in runs(database, **within)} == overlapping


@pytest.mark.parametrize(("step", "offset"), [(HOUR, 0), (DAY, 0), (DAY, 5 * HOUR), (2 * DAY, 100)])
def test_usage_comes_in_steps(database, step, offset):
    Store(database).record(pods := list(ten_days(Random(2))))
    since, until = T0 + DAY + offset, T0 + 5 * DAY + 7
    rows = usage(database, by="", step=step, since=moment(since), until=moment(until))
    starts = range(since // HOUR * HOUR, until, step)
    assert [row.start for row in rows] == list(map(moment, starts))
    expected = [counted_by_hand(pods, max(each, since), min(each + step, until)).total() for each in starts]
    assert [row.device_hours for row in rows] == pytest.approx(expected, abs=1e-4)


def test_usage_has_waits_and_the_work_that_was_evicted(database):
    pods = seen("a", 0, HOUR, outcome="evicted"), seen("b", 0, 2 * HOUR), seen("cpu", 0, HOUR, devices={})
    Store(database).record([*pods, structs.replace(seen("c", 9 * DAY), created=T0 + 9 * DAY - 70)])
    (row,) = usage(database)
    assert (row.device_hours, row.evicted_device_hours, row.runs, row.mean_wait_seconds) == (8 * 27, 8, 3, 30)


def test_a_run_that_seemed_over_goes_on_when_another_member_is_heard_of(database):
    store = Store(database)
    store.record([seen("a", 0, HOUR, uid="0")])
    store.record([seen("a", 0, uid="1")], watched_until=T0 + 5)
    assert [(run.outcome, run.pods) for run in runs(database)] == [("running", 2)]
    assert (total(database), store.running()) == (8 * 241, ([seen("a", 0, uid="1")], T0 + 5))
    store.record([seen("a", 0, HOUR, uid="1")])
    assert (total(database), store.running()) == (16, ([], T0 + 5))


def test_attempts_are_numbered_by_their_start_and_keep_their_numbers(database):
    store = Store(database)
    for day in (2, 0, 1):
        store.record([seen(f"run-{day}", day * DAY, day * DAY + HOUR, series="s", name="train")])
    assert [(run.attempt, run.started) for run in runs(database)] == [(n + 1, moment(T0 + n * DAY)) for n in range(3)]
    store.expire(T0 + 2 * DAY)
    store.record([seen("run-3", 3 * DAY, series="s", name="train")])
    assert [run.attempt for run in runs(database)] == [3, 4]


def test_what_has_expired_goes_and_does_not_come_back(database):
    store, old = Store(database), seen("old", 0, HOUR)
    store.record([old, seen("long", 0, 3 * DAY), seen("open", 0)])
    assert not store.expire(T0 + 2 * DAY + 5)
    store.record([old])
    assert {run.name for run in runs(database)} == {"long", "open"}
    assert total(database) == 8 * 24 * (1 + 8)


def test_a_namespace_sees_nothing_of_another(database):
    note = EvictionNote(T0, "reclaim", "speech", series="secret")
    victim = seen("victim", 0, HOUR, outcome="evicted", eviction=note)
    forged = seen("victim", 0, DAY, uid="forged", namespace="guests", series="secret-too")
    Store(database).record([victim, forged, seen("secret", HOUR, 3 * HOUR, namespace="speech")])

    (own,) = runs(database, "vision")
    assert (own.pods, own.cause, own.displaced_by) == (1, "reclaim", Displacer("speech"))
    assert runs(database, "vision", name="secret") == runs(database, "vision", team="speech") == []
    assert runs(database, team="vision")[0].displaced_by == Displacer("speech", "speech", "secret")
    assert total(database, "vision") == total(database, "vision", since=moment(T0 - 5)) == 8
    assert total(database, "vision", since=moment(T0 + HOUR + 5), until=moment(T0 + HOUR + 50)) == 0


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_have_each_run_once(database, newest_first):
    Store(database).record(seen(f"job-{number}", number // 4 + 0.1, 99) for number in range(21))
    found, token = page(database, limit=5, newest_first=newest_first)
    while token:
        more, token = page(database, limit=5, newest_first=newest_first, next_page=token)
        found += more
    assert found == runs(database)[:: -1 if newest_first else 1]
    assert len(found) == 21
    with pytest.raises(BadInput, match="earlier answer"):
        page(database, next_page="nan/x")


def test_names_are_only_text(database):
    name = "'; DROP TABLE runs; -- %s :x \U0001f680"
    Store(database).record([seen("a", 0, 1, name=name, user=name), seen("b", 0, 1)])
    assert [run.user for run in runs(database, name=name, user=name, kind="job")] == [name]
    assert runs(database, name="%") == []


def test_two_recorders_at_once_count_nothing_twice(database):
    pods = [seen(f"job-{number}", 0, HOUR) for number in range(40)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda pod: Store(database).record([pod]), (pod for pod in pods for _ in "ab")))
    assert total(database) == 320


def test_the_migrations_make_the_schema_and_a_later_one_is_left_alone(database):
    database.migrate()
    with database.writing() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "berth_schema_version"})
        assert compare_metadata(context, METADATA) == []
        connection.exec_driver_sql("UPDATE berth_schema_version SET version_num = '9999'")
    with pytest.raises(DatabaseError, match="a later release"):
        database.migrate()


def test_a_full_disk_is_named_and_loses_nothing_that_was_stored(tmp_path):
    database = Database(str(tmp_path / "history.db"))
    database.migrate()
    store, many = Store(database), [seen(f"job-{number}", 0, HOUR) for number in range(200)]
    store.record([seen("first", 0, HOUR)])

    def allow(pages):
        with database.writing() as connection:
            connection.exec_driver_sql(f"PRAGMA max_page_count={pages}")

    allow(1)
    with pytest.raises(DatabaseError, match="disk is full"):
        store.record(many)
    assert (len(runs(database)), total(database)) == (1, 8)
    allow(10**6)
    store.record(many)
    assert total(database) == 8 * 201


def test_the_first_releases_database_opens(tmp_path):

    with sqlite3.connect(tmp_path / "old.db") as connection:
        connection.executescript((Path(__file__).with_name("schema-0001.sql")).read_text())
    connection.close()
    database = Database(str(tmp_path / "old.db"))
    database.migrate()
    first, second = runs(database, "vision")
    assert (first.attempt, first.outcome, first.displaced_by.team, first.user) == (1, "evicted", "speech", "ada")
    assert [each.standing for each in second.standings] == ["borrowing", "guaranteed"]
    assert (second.attempt, second.ended, total(database, "vision")) == (2, None, 8 * 239)


@pytest.mark.parametrize(
    "where", ["", "mysql://ada:hunter2@db/x", "host=db password=hunter2", "postgresql://a:hunter2@b:x"]
)
def test_a_bad_address_is_refused_without_its_password(where):
    with pytest.raises(BadInput, match="SQLite file's path") as refusal:
        Database(where)
    assert "hunter2" not in str(refusal.value)


def test_a_database_that_cannot_be_opened_is_one_line(tmp_path):
    (tmp_path / "text").write_text("This is not a database. " * 100)
    for where in (tmp_path / "text", tmp_path / "no" / "history.db", f"postgres://a:hunter2@/b?host={tmp_path}\n"):
        with pytest.raises(DatabaseError) as failure:
            Database(str(where)).migrate()
        assert not any(each in str(failure.value) for each in ("\n", "hunter2"))
