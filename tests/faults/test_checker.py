"""The checker on made-up changes, for the rules that no broken scheduler of tests/test_faults.py shows."""

import itertools
import json

import pytest

from tests import claims, volumes
from tests.build import cell, job, node, on_tpus, pod, team, tpu_slice
from tests.faults import rules
from tests.faults.checker import Checker
from tests.faults.pod import NIC_DRIVER, SIZE, WORKLOAD

NOW, STAMP = 1_800_000_000, "2027-01-15T08:00:00Z"


class Changes:
    def __init__(self):
        self.checker, self.now, self._versions = Checker(10), NOW, itertools.count()
        self.see(node("n"), claims.published("n", claims.devices(8), "gpu.berth.dev"), *tpu_slice("a"), *tpu_slice("b"))

    def see(self, *items, gone=False):
        for item in items:
            meta = item["metadata"]
            meta |= {"uid": meta["name"], "resourceVersion": next(self._versions), "creationTimestamp": STAMP}
            self.checker.see(self.now, item["kind"], gone, item)

    def wait(self, seconds, led=True):
        for _ in range(seconds):
            self.now += 1
            if led:
                self.checker.see(self.now, "Lease", False, {})
            self.checker.see(self.now, "Time", False, 1)

    def broken(self):
        self.checker.conclude(drained=False)
        return {rule for rule, _ in self.checker.violations}


@pytest.fixture
def changes():
    return Changes()


def member(name, host, gpus=0, *, priority=0, spec=(), notes=(), **options):
    """Of the workload that its name starts with."""
    workload = name.partition("-")[0]
    options |= {"labels": {WORKLOAD: workload, "job-name": workload}, "annotations": {SIZE: "1", **dict(notes)}}
    options |= {"devices": ",".join(map(str, range(gpus))), "spec": {"priority": priority, **dict(spec)}}
    scheduled = {"type": "PodScheduled", "lastTransitionTime": STAMP}
    status = {"phase": "Running", "conditions": [scheduled]}
    return pod(name, gpus, namespace="lab", on=host, **options) | {"status": status}


def promised(generation, *guarantees):
    made = team("lab", *guarantees)
    made["metadata"]["generation"] = generation
    return made


def nics(name, host, *devices):
    return claims.allocated(claims.claim(name), host, *devices, driver=NIC_DRIVER)


@pytest.mark.parametrize(("device", "broken"), [("d0", {rules.OVERBOOKED}), ("d1", set())])
def test_two_claims_may_not_have_one_device(changes, device, broken):
    changes.see(nics("first", "n", "d0"), nics("second", "n", device))
    assert changes.broken() == broken


@pytest.mark.parametrize(
    ("second", "host", "broken"),
    [
        ("one-1", "a-1", set()),
        ("two-0", "b-0", set()),
        ("two-0", "a-1", {rules.OVERBOOKED}),
        ("one-1", "a-0", {rules.OVERBOOKED}),
        ("one-1", "b-0", {rules.MISPLACED}),
    ],
)
def test_a_job_has_one_slice_to_itself(changes, second, host, broken):
    changes.see(member("one-0", "a-0", spec=on_tpus()), member(second, host, spec=on_tpus()))
    assert changes.broken() == broken


@pytest.mark.parametrize(("host", "in_time"), [("n", True), ("n", False), ("elsewhere", True)])
@pytest.mark.parametrize("of_a_volume", [False, True])
def test_a_claim_is_met_on_the_pods_node_before_the_bind(changes, of_a_volume, host, in_time):
    claim = volumes.claim("p-scratch", volumeName=f"{host}.1") if of_a_volume else nics("nics", host, "d0", "d1")
    user = member("p", "n", spec=volumes.scratch() if of_a_volume else claims.using("nics"))
    changes.see(*((claim, user) if in_time else (user, claim)))
    assert changes.broken() == (set() if host == "n" and in_time else {rules.MISPLACED})


@pytest.mark.parametrize(
    ("dates", "broken"),
    [
        ({"from": "2027-01-15T08:00:30Z"}, set()),
        ({"from": "2027-01-15T09:00:00Z"}, {rules.UNPROMISED}),
        ({"until": "2027-01-15T08:00:10Z"}, {rules.UNPROMISED}),
    ],
)
def test_a_guarantee_holds_only_between_its_dates(changes, dates, broken):
    changes.see(promised(1, cell(8, **dates)))
    changes.wait(60)
    changes.see(member("p", "n", 8, standing="guaranteed"))
    assert changes.broken() == broken


@pytest.mark.parametrize(
    ("excuse", "broken"),
    [
        (member("peer", None), {rules.EVICTED}),
        (member("urgent", None, priority=1), set()),
        (promised(2, cell(4)), set()),
    ],
)
def test_only_a_higher_priority_or_an_edit_takes_a_guaranteed_pod(changes, excuse, broken):
    changes.see(promised(1, cell(8)), owner := member("p", "n", 8, standing="guaranteed"), excuse)
    changes.see(owner, gone=True)
    assert changes.broken() == broken


@pytest.mark.parametrize(
    ("evictions", "starts", "broken"), [(1, False, set()), (2, True, set()), (2, False, {rules.IN_VAIN})]
)
def test_a_gang_that_evicts_the_same_victim_twice_must_start(changes, evictions, starts, broken):
    note = json.dumps({"series": "s"})
    for attempt in range(evictions):
        changes.see(victim := member(f"victim-{attempt}", "n", 8, notes={"scheduler.berth.dev/evicted": note}))
        changes.see(victim, gone=True)
    changes.see(member("winner", "n" if starts else None, 8, notes={"scheduler.berth.dev/run": note}))
    assert changes.broken() == broken


def test_a_workload_that_the_run_did_not_delete_is_lost(changes):
    changes.see(job("j", 1), gone=True)
    assert changes.broken() == {rules.ABANDONED}


def test_only_time_in_which_a_replica_leads_counts(changes):
    changes.see(job("j", 1, 8), member("j-0", None, 8))
    changes.wait(60, led=False)
    assert changes.broken() == set()
    changes.wait(7)
    assert changes.broken() == {rules.IDLE}


def test_a_history_of_what_never_ran(changes):
    changes.checker.judge_history(0.01, [{"name": "ghost", "ended": "2027-01-01T00:00:00Z"}])
    assert changes.checker.violations.keys() == {(rules.MISCOUNTED, "usage"), (rules.MISCOUNTED, "ghost")}
