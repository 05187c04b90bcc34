"""From what the scheduler notes on pods, and how they end, to a run."""

import csv
import itertools
from functools import reduce

import msgspec
import pytest

from berth.translate.history.notes import EvictionNote, RunNote, read_note, write_note
from berth.translate.history.pod_runs import WatchedPod, merged, observed, vanished
from berth.translate.history.reports import Displacer, moment
from berth.translate.history.runs import GangRun
from berth.translate.objects import names
from berth.views.history import RUN_COLUMNS, csv_lines
from tests.build import H100, cell, pod, team
from tests.command import berth
from tests.history.pods import T0, seen
from tests.operators import ray, ray_pod
from tests.world import World, fleet


def stamp(seconds):
    return moment(T0 + seconds).isoformat()


def watched(
    phase="Running", *, code=0, finished=None, deleted=None, disruption=None, evicted=None, note=None, agent=None
):
    notes = {names.RUN: note or write_note(seen("a", 0).note)}
    if evicted is not None:
        notes[names.EVICTED] = write_note(EvictionNote(T0 + evicted, "reclaim"))
    meta = {"uid": "u", "creationTimestamp": stamp(0), "annotations": notes}
    if deleted:
        meta |= {"deletionTimestamp": stamp(deleted + 30), "deletionGracePeriodSeconds": 30}
    conditions = [{"type": "PodScheduled", "lastTransitionTime": stamp(10)}]
    conditions += [{"type": "DisruptionTarget", "status": "True", "reason": disruption}] * bool(disruption)
    conditions += [{"type": names.ENDED_BY_AGENT, "status": "True", "reason": agent}] * bool(agent)
    states = [{"state": {"terminated": {"exitCode": code, "finishedAt": stamp(finished)}}}] if finished else []
    status = {"phase": phase, "conditions": conditions, "containerStatuses": states}
    return msgspec.convert({"metadata": meta, "spec": {"nodeName": "n"}, "status": status}, WatchedPod)


@pytest.mark.parametrize(
    ("ending", "outcome", "cause"),
    [
        (watched("Succeeded", finished=990), "succeeded", ""),
        (watched("Succeeded", finished=980, deleted=990), "succeeded", ""),
        (watched("Succeeded", finished=990, evicted=989), "succeeded", ""),
        (watched("Succeeded", finished=990, deleted=980), "deleted", ""),
        (watched("Failed", code=143, finished=990, deleted=980), "deleted", ""),
        (watched("Failed", code=3, finished=990), "failed", "exit status 3"),
        (watched("Succeeded", finished=990, deleted=980, evicted=979), "evicted", "reclaim"),
        (watched(deleted=980, evicted=20), "deleted", ""),
        (watched(deleted=980, disruption="EvictionByEvictionAPI"), "evicted", "drain"),
        (watched("Failed", disruption="DeletionByPodGC"), "evicted", "node-lost"),
        (watched("Failed", code=137, finished=983, deleted=980, agent=names.OVER_SHARE), "evicted", "over-share"),
        (watched("Failed", code=3, finished=990, agent=names.OVER_SHARE), "failed", "exit status 3"),
        (watched(deleted=980, disruption="EvictionByEvictionAPI", agent=names.HOST_MEMORY), "evicted", "host-memory"),
    ],
)
def test_how_a_pod_ended(ending, outcome, cause):
    end = observed(ending, T0 + 1000, gone=True).end
    assert (end.outcome, end.cause) == (outcome, cause)


@pytest.mark.parametrize(
    ("ending", "heard", "charged"),
    [
        (watched("Succeeded", finished=990), 990.2, 980),
        (watched("Succeeded", finished=990), 1020, 980),
        (watched("Succeeded", finished=20), 1000, 930),  # Its node's clock is behind.
        (watched("Succeeded", finished=5000), 1000, 990),
        (watched(finished=980, deleted=990), 1000, 990),  # Another of its containers still ran.
    ],
)
def test_a_pod_is_charged_by_its_own_times_however_late_the_watcher_hears(ending, heard, charged):
    (span,) = GangRun([observed(ending, T0 + heard, gone=True)]).spans(T0 + 9000)
    assert span.end - span.start == charged


def test_the_wait_is_not_charged_when_a_pod_has_lost_its_conditions():
    ended = watched("Failed", code=1, finished=500)
    ended = msgspec.structs.replace(ended, status=msgspec.structs.replace(ended.status, conditions=[]))
    assert merged(observed(watched(), T0 + 10), observed(ended, T0 + 500)).started == T0 + 10


def test_whoever_saw_most_is_believed_in_any_order():
    running, done = observed(watched(), T0 + 10.4), watched("Succeeded", finished=500)
    late = observed(done, T0 + 9000, unwatched=8900)
    assert (late.started, late.end.at) == (T0 + 10.999, T0 + 500.999)
    guess = vanished(running, T0 + 9000, 8900)
    assert (guess.end.at, guess.end.cause) == (T0 + 160, "unseen")
    versions = running, guess, late, observed(done, T0 + 500.5), observed(done, T0 + 504)
    (result,) = {msgspec.json.encode(reduce(merged, each)) for each in itertools.permutations(versions)}
    assert result == msgspec.json.encode(merged(running, versions[3]))


@pytest.mark.parametrize(
    "change", [{"user": "a\x00"}, {"name": "\x1b[2J"}, {"devices": {"H100": -1}}, {"submitted": 1e300}]
)
def test_a_note_that_berth_cannot_have_written_is_passed_over(change):
    assert observed(watched(note=write_note(seen("a", 0, **change).note)), T0) is None
    assert observed(watched(note="[" * 3000), T0) is None


@pytest.mark.parametrize(
    ("kind", "pods", "outcome", "size"),
    [
        ("Job", [(0, 90, "succeeded"), (0, 100, "succeeded")], "succeeded", 2),
        ("Job", [(0, 90, "failed"), (0, 91, "evicted")], "failed", 2),
        ("Job", [(0, 90.8, "evicted"), (0, 90.1, "failed")], "evicted", 2),
        ("Job", [(0, 20, "failed"), (0, 100, "succeeded"), (31, 100, "succeeded")], "succeeded", 2),
        ("Job", [(0, 90, "succeeded"), (0, 100, "deleted")], "deleted", 2),
        ("Job", [(0, 1, "succeeded"), (2, 3, "succeeded")], "succeeded", 2),
        ("MPIJob", [(5, 90, "succeeded"), (0, 92, "deleted"), (0, 92, "deleted")], "succeeded", 3),
        ("MPIJob", [(5, 90, "succeeded"), (0, 900, "deleted")], "deleted", 2),
    ],
)
def test_the_first_loss_that_was_not_made_good_decides(kind, pods, outcome, size):
    members = [seen("a", start, end, uid=str(n), outcome=how, kind=kind) for n, (start, end, how) in enumerate(pods)]
    report = GangRun(members).report(1, None, T0)
    assert (report.outcome, report.pods, report.devices) == (outcome, size, 8 * size)


def notes(world, gang=None):
    texts = (each["metadata"]["annotations"].get(names.RUN) for each in world.pods(gang))
    return [read_note(text, RunNote) for text in texts if text]


def test_a_replacement_joins_the_run_under_a_new_leader_and_a_new_attempt_does_not():
    world = World(*fleet(2), team("vision", cell(16), namespaces=["default"]))
    world.submit("train", 2, 8, user="a\x1bda")
    (first, second) = notes(world)
    assert first == second
    assert (first.name, first.team, first.user, first.standing) == ("train", "vision", "a da", "guaranteed")
    assert first.devices == {H100: 8}

    world.wait(60)
    world.restart()
    world.delete("Pod", "train-1")
    world.apply(pod("train-2", 8, gang="train", gang_size=2))
    assert [each.run for each in notes(world)] == [first.run] * 2

    world.finish("train")
    world.wait(60)
    world.submit("train", 2, 8)
    assert {(each.run == first.run, each.series) for each in notes(world)} == {(False, first.series)}


def test_a_share_counts_as_its_part_of_the_card():
    world = World(*fleet(1))
    world.apply(pod("notebook", 1, gpu_memory="20Gi"))
    assert [(each.kind, each.devices, each.standing) for each in notes(world)] == [("Pod", {H100: 0.25}, "")]


def test_optional_members_are_part_of_their_gangs_run():
    owner = ray("serve", 3, least=1)
    world = World(*fleet(4), owner, ray_pod(owner), *(ray_pod(owner, n) for n in range(2)))
    world.wait(60)
    world.apply(ray_pod(owner, 2))
    assert len({(each.run, each.series, each.name) for each in notes(world)}) == 1
    assert sorted(each.optional for each in notes(world)) == [False, False, True, True]


def test_names_stay_text_in_a_spreadsheet():
    run = GangRun([seen("a", 0, 5, user=' =HYPERLINK("x"),1', team="@a", priority=-5)])
    (row,) = csv.DictReader(
        csv_lines([run.report(1, Displacer("b"), T0)], RUN_COLUMNS).decode().split("\n"), RUN_COLUMNS
    )
    assert (row["user"], row["team"], row["priority"]) == ('\' =HYPERLINK("x"),1', "'@a", "-5")
    assert (row["started"], row["cause"], row["displacedBy"]) == ("2027-01-15T00:00:00Z", "", "team b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("usage --by=team,usr", "did you mean 'user'"),
        ("usage --step=90m", "whole number of hours"),
        ("history --since=yesterday", "--since: 'yesterday' is not a time"),
        ("history --since=1d --until=2d", "swap them"),
        ("recorder --database=h.db --retention=400", "--retention"),
    ],
)
def test_bad_input_is_one_line_before_any_cluster_is_asked(arguments, message):
    done = berth(*arguments.split(), "--kubeconfig=/nowhere")
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (2, 1, True), done.stderr
