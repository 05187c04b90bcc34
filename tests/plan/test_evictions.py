"""Whom `berth plan` evicts, and when it evicts nobody."""

import json
import subprocess
import sys

import pytest

from tests.build import cell, job, node, pod, team
from tests.command import berth

NOW = "2027-01-08T00:00:00Z"


def run(*manifests, flags=("--now", NOW)):
    """The planned pods by name, and the victims' names."""
    done = berth("plan", "-", "-o", "json", *flags, stdin=json.dumps(manifests))
    result = json.loads(done.stdout)
    return {each["name"]: each for each in result["pods"]}, sorted(each["name"] for each in result["evictions"])


def nodes(names):
    return [node(name) for name in names]


def at(priority):
    return {"priority": priority}


def since(manifest, time):
    return manifest | {"status": {"conditions": [{"type": "PodScheduled", "lastTransitionTime": time}]}}


def test_two_gangs_of_a_low_priority_go_before_one_of_a_higher():
    running = pod("serving", 8, on="a", spec=at(50)), *(pod(f"batch-{n}", 4, on="b") for n in range(2))
    planned, victims = run(*nodes("ab"), *running, pod("urgent", 8, spec=at(100)))
    assert (planned["urgent"]["node"], victims) == ("b", ["batch-0", "batch-1"])


def test_victims_are_found_that_a_disruption_budget_allows():
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"}, "spec": spec}
    running = *(pod(f"db-{host}", 8, on=host, labels={"app": "db"}) for host in "ab"), pod("sweep", 8, on="c")
    planned, victims = run(*nodes("abc"), budget, *running, job("urgent", 2, 8, spec=at(1)))
    assert all(each["node"] for each in planned.values())
    assert victims in (["db-a", "sweep"], ["db-b", "sweep"])


def test_the_team_furthest_over_its_share_pays_for_a_reclaim():
    teams = team("owner", cell(8)), team("modest", borrowing={"weight": 10}), team("greedy", borrowing={"weight": 0})
    running = [pod(host, 8, on=host, namespace="modest" if host == "a" else "greedy") for host in "abcd"]
    planned, victims = run(*nodes("abcd"), *teams, *running, pod("own", 8, namespace="owner"))
    assert victims == [planned["own"]["node"]] != ["a"]


@pytest.mark.parametrize(("wanted", "other"), ["ab", "ba"])
def test_an_owner_reclaims_on_the_node_that_it_selects(wanted, other):
    fleet = node(wanted, labels={"disk": "fast"}), node(other)
    own = pod("own", 8, namespace="owner", spec={"nodeSelector": {"disk": "fast"}})
    planned, victims = run(*fleet, team("owner", cell(8)), pod("guest", 8, on=wanted), own)
    assert (planned["own"]["node"], planned["own"]["guaranteed"], victims) == (wanted, True, ["guest"])


@pytest.mark.parametrize("preemptor", [{"namespace": "owner"}, {"spec": at(1)}], ids=["owner", "priority"])
@pytest.mark.parametrize(
    ("grace_ends", "outcome"),
    [("2027-01-07T12:00:00Z", ("b", ["guest"])), ("2027-01-08T00:00:20Z", (None, []))],
    ids=["stuck", "still in its grace period"],
)
def test_a_terminating_pod_is_waited_for_unless_it_is_stuck(preemptor, grace_ends, outcome):
    leaving = pod("leaving", 8, on="a")
    leaving["metadata"]["deletionTimestamp"] = grace_ends
    teams = [team("owner", cell(8, "node"))] * ("namespace" in preemptor)
    planned, victims = run(*nodes("ab"), *teams, leaving, pod("guest", 8, on="b"), pod("next", 8, **preemptor))
    assert (planned["next"]["node"], victims) == outcome


def test_no_victim_goes_that_could_be_spared():
    halves = pod("left", 4, on="a", devices="0,1,2,3"), pod("right", 4, on="a", devices="4,5,6,7")
    planned, victims = run(*nodes("ab"), *halves, pod("whole", 8, on="b"), job("urgent", 3, 4, spec=at(1)))
    assert all(each["node"] for each in planned.values())
    assert victims in (["left", "whole"], ["right", "whole"])


@pytest.mark.parametrize(
    ("pair_started", "expected"),
    [("2027-01-07T23:59:00Z", ["pair-0", "pair-1"]), ("2026-12-01T00:00:00Z", ["single"])],
)
def test_the_victims_are_those_that_lose_the_least_work(pair_started, expected):
    single = since(pod("single", 8, on="a"), "2027-01-01T00:00:00Z")
    pair = (since(pod(f"pair-{n}", 4, on="b"), pair_started) for n in range(2))
    assert run(*nodes("ab"), team("owner", cell(8)), single, *pair, pod("own", 8, namespace="owner"))[1] == expected


def test_an_owner_takes_an_idle_node_before_it_evicts_beside_its_own_work():
    running = pod("first", 4, on="a", namespace="owner", devices="0,1,2,3"), pod("guest", 4, on="a", devices="4,5,6,7")
    planned, victims = run(*nodes("ab"), team("owner", cell(8)), *running, pod("second", 4, namespace="owner"))
    assert (planned["second"]["node"], planned["second"]["guaranteed"], victims) == ("b", True, [])


@pytest.mark.parametrize(("borrowing", "evicts"), [({}, False), ({"maxPriority": 1}, True)])
def test_priority_counts_against_another_team_only_up_to_max_priority(borrowing, evicts):
    train = [pod(f"train-{host}", 8, on=host, namespace="big", gang="train", gang_size=2) for host in "ab"]
    teams = team("big"), team("small", borrowing=borrowing)
    planned, victims = run(*nodes("ab"), *teams, *train, pod("grab", 1, namespace="small", spec=at(1000)))
    assert (bool(planned["grab"]["node"]), victims) == (evicts, ["train-a", "train-b"] * evicts)


def test_a_lending_limit_keeps_idle_devices_back():
    owner = team("owner", cell(8), lending={"limits": {"H100": 2}})
    planned, _ = run(node("a"), owner, pod("first", 2), pod("second", 1))
    assert (planned["first"]["node"], planned["second"]["node"]) == ("a", None)
    assert "lending limit of owner" in planned["second"]["reason"]


def test_a_gang_in_a_file_has_just_arrived_and_so_holds_no_room():
    large = job("large", 2, 8)
    large["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    planned, _ = run(*nodes("ab"), pod("running", 1, on="a"), large, pod("small", 8))
    assert [each["node"] for each in planned.values()] == [None, None, "b"]


@pytest.mark.parametrize(
    ("status", "expected"),
    [({}, []), ({"startTime": "2027-01-07T23:30:00Z"}, []), ({"startTime": "2027-01-07T22:30:00Z"}, ["timed"])],
    ids=["no start", "in time", "overdue"],
)
def test_max_runtime_counts_from_a_pods_start(status, expected):
    assert run(node("a"), pod("timed", 8, on="a", max_runtime="1h") | {"status": status})[1] == expected


def test_the_time_is_the_present_by_default():
    leaving = pod("leaving", 8, on="a")
    leaving["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    manifests = *nodes("ab"), leaving, pod("guest", 8, on="b"), pod("urgent", 8, spec=at(1))
    assert (run(*manifests, flags=())[1], run(*manifests, flags=("--now", "2019-12-31T23:59:50Z"))[1]) == (
        ["guest"],
        [],
    )


def test_the_output_does_not_depend_on_the_hash_seed(monkeypatch):
    train = [pod(f"train-{host}", 8, on=host, gang="train", gang_size=6) for host in "abcdef"]
    manifests, outputs = json.dumps([*nodes("abcdef"), *train, job("urgent", 2, 8, spec=at(1))]), set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)  # A forked command would keep its parent's seed.
        command = [sys.executable, "-m", "berth", "plan", "-", "-o", "json", "--now", NOW]
        outputs.add(subprocess.run(command, input=manifests, capture_output=True, text=True, check=True).stdout)
    assert [len(json.loads(output)["evictions"]) for output in outputs] == [6]


@pytest.mark.parametrize("time", ["tomorrow", "", "9999-12-31T23:59:59Z"])
def test_a_bad_time_is_explained(time):
    done = berth("plan", "-", "--now", time, stdin=json.dumps([node("a")]))
    assert (done.returncode, "--now" in done.stderr, "write it like 2026-01-31T08" in done.stderr) == (2, True, True)
