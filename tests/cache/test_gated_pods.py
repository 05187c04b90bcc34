"""Pods behind GKE's topology gate, in a plan and in a cluster that is fed by hand."""

import json

import pytest
from msgspec.structs import replace

from berth.cache.cluster import Cluster
from berth.engine.cycle.decisions import Cause, Start
from berth.plan.drain import drain
from berth.plan.planner import make_plan
from berth.translate.objects.core import REQUIRED, Node, Pod
from berth.translate.objects.decode import from_json
from berth.translate.objects.settings import Settings
from berth.translate.workloads.spec.gke_gate import GATE, pinned
from tests.build import cell, job, loaded, node, nodes_of, plan, pod, racks, team
from tests.operators import jobset, jobset_pod


def gated(name, *others, **spec):
    """The part of a pod's spec that xpk writes for `--scheduler gke.io/topology-aware-auto`."""
    gates = [{"name": each} for each in (*others, GATE + name)]
    return {"schedulerName": "default-scheduler", "schedulingGates": gates, **spec}


def on_nodes(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}


def pinned_by_hand(name, host, **spec):
    mark = {"key": "berth.dev/pinned", "operator": "NotIn", "values": [f"gate-{name}"]}
    term = {"matchExpressions": [mark], "matchFields": [{"key": "metadata.name", "operator": "In", "values": [host]}]}
    return {"schedulerName": "default-scheduler", "affinity": on_nodes(term), **spec}


def read(manifest):
    return from_json(json.dumps(manifest).encode(), Node if manifest["kind"] == "Node" else Pod)


def live(*manifests, gke_gate=True):
    cluster = Cluster(Settings(gke_gate=gke_gate))
    for each in manifests:
        cluster.put(read(each))
    return cluster


def starts(cluster, now=0):
    found = [each for each in cluster.decide(now) if isinstance(each, Start)]
    cluster.engine.validate()
    return {
        assignment.uid.removeprefix("default/"): assignment.node for each in found for assignment in each.assignments
    }


@pytest.mark.parametrize(
    "manifests",
    [
        [job("train", 2, 8, indexed=False, spec=gated("train"))],
        [jobset("train", 2, 1, spec=gated("train"))],
        [pod(f"p{n}", 8, spec=gated("train")) for n in range(2)],
    ],
    ids=["Job", "JobSet", "bare pods"],
)
def test_gated_pods_are_a_gang_that_takes_the_rack_which_fits(manifests):
    planned = plan(*racks(4, 2), *manifests)
    assert nodes_of(planned) == ["a1-0", "a1-1"]
    assert {each.gang for each in planned.values()} == {"train"}
    assert nodes_of(plan(node("only"), *manifests)) == [None, None]


def test_nodes_need_no_topology_labels():
    planned = plan(node("bare-0"), node("bare-1"), *racks(1), job("train", 3, 8, spec=gated("train")))
    assert sorted(nodes_of(planned)) == ["a0-0", "bare-0", "bare-1"]


def test_one_gate_in_two_namespaces_is_two_gangs():
    planned = plan(node("n"), *(pod(name, 8, namespace=name, spec=gated("train")) for name in "ab"))
    assert nodes_of(planned) == ["n", None]


def test_another_gate_on_one_pod_holds_the_gang():
    planned = plan(node("n"), pod("a", 1, spec=gated("g")), pod("b", 1, spec=gated("g", "example.com/quota")))
    assert {each.reason for each in planned.values()} == {"Pod b is held by example.com/quota in spec.schedulingGates."}


def test_a_gated_gang_is_guaranteed():
    planned = plan(node("n"), team("default", cell(8)), job("train", 1, 8, spec=gated("train")))
    assert planned["train-0"].guaranteed


def test_a_drain_moves_a_pod_that_was_pinned():
    result = loaded(node("a"), node("b"), pod("p", 8, on="a", spec=pinned_by_hand("p", "a")))
    drain(result, ["a"])
    assert [each.node for each in make_plan(result).pods] == ["b"]


def test_without_the_flag_they_are_left_alone():
    cluster = live(node("n"), pod("p", 8, gang_size=1, spec=gated("p")), gke_gate=False)
    assert (starts(cluster, 0), starts(cluster, 60), cluster.pods.by_uid) == ({}, {}, {})


def test_a_gang_of_unknown_size_starts_once_no_more_pods_come():
    cluster = live(*racks(2), pod("a", 8, spec=gated("g")))
    assert starts(cluster, 100) == {}
    cluster.put(read(pod("b", 8, spec=gated("g"))))
    assert (starts(cluster, 104), starts(cluster, 108)) == ({}, {})
    assert starts(cluster, 109) == {"a": "a0-0", "b": "a0-1"}


def test_a_gang_of_known_size_starts_as_soon_as_it_is_whole():
    cluster = live(*racks(2), pod("a", 8, gang_size=2, spec=gated("g")))
    assert (starts(cluster, 0), starts(cluster, 60)) == ({}, {})
    cluster.put(read(pod("b", 8, gang_size=2, spec=gated("g"))))
    assert len(starts(cluster, 60)) == 2


def test_a_pin_from_before_a_restart_holds_its_room_and_draws_its_peer():
    first = pod("a", 8, gang_size=2, spec=pinned_by_hand("g", "a1-0"))
    cluster = live(*racks(1, 3), first, pod("b", 8, gang_size=2, spec=gated("g")))
    assert starts(cluster) == {"b": "a1-1"}
    assert cluster.pods.assignment("default/a").gang == cluster.pods.assignment("default/b").gang


def test_the_wait_of_a_pin_from_before_a_restart_is_not_runtime():
    waited = pod("p", 8, max_runtime="1h", spec=pinned_by_hand("p", "n"))
    waited["metadata"]["creationTimestamp"] = "1970-01-01T01:00:00Z"
    cluster, day = live(node("n"), waited), 86400
    assert list(cluster.decide(day)) == []
    assert [each.cause for each in cluster.decide(day + 3601)] == [Cause.OVERTIME]


def test_a_forged_pin_holds_no_room():
    cluster = live(node("n"))
    starts(cluster)
    cluster.put(read(pod("forged", 8, spec=pinned_by_hand("forged", "n"))))
    cluster.put(read(pod("honest", 8)))
    assert starts(cluster) == {"honest": "n"}


def test_a_pin_is_stranded_when_its_time_is_up_or_its_node_goes():
    cluster = live(node("n"), pod("p", 8, gang_size=1, spec=gated("p")))
    assert starts(cluster) == {"p": "n"}
    waiting = cluster.pods.by_uid["default/p"].pod
    cluster.put(replace(waiting, spec=pinned(waiting.spec, "n")))
    starts(cluster, 10)
    assert cluster.gated_pods.stranded(129) == []
    assert [why for _, why in cluster.gated_pods.stranded(130)] == [
        "default-scheduler did not bind it to node n within 120 s."
    ]
    cluster.drop(read(node("n")))
    assert [why for _, why in cluster.gated_pods.stranded(10)] == ["It is pinned to node n, which has gone."]


@pytest.mark.parametrize("in_a_jobset", [False, True])
def test_a_pod_whose_gate_someone_else_lifts_is_given_up(in_a_jobset):
    owner = jobset("set", 1, 1, spec=gated("set"))
    manifest = jobset_pod(owner, 0, 0) if in_a_jobset else pod("p", 8, gang_size=1, spec=gated("p"))
    cluster = live(node("n"), manifest)
    starts(cluster)
    assert cluster.pods.by_uid
    cluster.put(read(manifest | {"spec": manifest["spec"] | {"schedulingGates": []}}))
    cluster.put(read(pod("next", 8)))
    assert starts(cluster) == {"next": "n"}
    assert list(cluster.pods.by_uid) == ["default/next"]


@pytest.mark.parametrize("labelled", [False, True], ids=["by name", "by label"])
def test_bare_pods_rank_by_their_number_and_not_as_kubectl_lists_them(labelled):
    def bare(n):
        labels = {"training.kubeflow.org/replica-index": str(11 - n)} if labelled else {}
        return pod(f"w-{n}", 8, spec=gated("w"), labels=labels)

    planned = plan(*racks(12), *map(bare, sorted(range(12), key=str)))
    assert [planned[f"w-{n}"].rank for n in range(12)] == sorted(range(12), reverse=labelled)
