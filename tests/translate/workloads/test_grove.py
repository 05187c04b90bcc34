"""Grove's PodGangs in a cluster, and its PodCliqueSets in a plan."""

import pytest

from berth.model.errors import BadInput
from tests.build import SUBBLOCK, loaded, node, nodes_of, plan, pod, racks
from tests.operators import template
from tests.world import World, fleet

GATED = {"schedulingGates": [{"name": "grove.io/podgang-pending-creation"}]}


def pod_gang(**least):
    groups = [{"name": name, "minReplicas": count, "podReferences": []} for name, count in least.items()]
    metadata, spec = {"name": "s-0"}, {"podgroups": groups}
    return {"apiVersion": "scheduler.grove.io/v1alpha1", "kind": "PodGang", "metadata": metadata, "spec": spec}


def member(clique, index, spec=()):
    labels = {"podgang": "s-0", "podclique": clique, "podclique-pod-index": str(index)}
    return pod(f"{clique}-{index}", 8, labels={f"grove.io/{key}": value for key, value in labels.items()}, spec=spec)


def clique(name, replicas, least=None, **fields):
    return {
        "name": name,
        "spec": {"replicas": replicas, "minAvailable": least, "podSpec": template(8)["spec"]},
        **fields,
    }


def clique_set(*cliques, replicas=1, annotations=(), **fields):
    metadata = {"name": "s", "annotations": dict(annotations)}
    spec = {"replicas": replicas, "template": {"cliques": list(cliques), **fields}}
    return {"apiVersion": "grove.io/v1alpha1", "kind": "PodCliqueSet", "metadata": metadata, "spec": spec}


def test_a_gang_starts_once_grove_has_made_and_released_each_groups_minimum():
    world = World(*fleet(3), pod_gang(leader=1, worker=2), member("worker", 0), member("worker", 1))
    assert not any(world.nodes(None))
    world.apply(member("leader", 0, GATED))
    assert not any(world.nodes(None))
    world.apply(member("leader", 0), member("worker", 2))
    assert list(map(bool, world.nodes(None))) == [True, True, True, False]


def test_each_replica_of_a_set_is_a_gang():
    planned = plan(*racks(5), clique_set(clique("a", 1), clique("b", 2), replicas=2))
    assert [(each.gang, bool(each.node)) for each in planned.values()] == [("s-0", True)] * 3 + [("s-1", False)] * 3


def test_a_scaling_groups_replicas_above_its_minimum_are_gangs_of_their_own():
    group = {"name": "g", "cliqueNames": ["b"], "replicas": 3, "minAvailable": 2}
    planned = plan(*racks(6), clique_set(clique("a", 1), clique("b", 2), podCliqueScalingGroups=[group]))
    assert [(each.gang, bool(each.node)) for each in planned.values()] == [("s-0", True)] * 5 + [("s-0-g-0", False)] * 2


def test_a_clique_starts_with_its_minimum():
    assert list(map(bool, nodes_of(plan(*racks(2), clique_set(clique("a", 3, 2)))))) == [True, True, False]


def test_the_sets_annotations_reach_its_pods():
    owner = clique_set(clique("a", 2), annotations={"berth.dev/require-topology": "subblock"})
    assert nodes_of(plan(*racks(1, 1), owner)) == [None] * 2


@pytest.mark.parametrize(
    ("manifest", "why"),
    [
        (pod_gang(a=1), "give its pods too"),
        (clique_set(clique("a", 1), replicas=None), "no pods without spec.replicas"),
        (clique_set(clique("a", 1), topologyConstraint={"packDomain": "rack"}), "which node label is its 'rack'"),
    ],
)
def test_what_cannot_be_worked_out_is_reported(manifest, why):
    (reported,) = loaded(*racks(1), manifest).unplanned
    assert why in reported


def test_a_scaling_group_must_name_cliques_of_the_set():
    with pytest.raises(BadInput, match="cliqueNames: name one or more of 'a'"):
        loaded(clique_set(clique("a", 1), podCliqueScalingGroups=[{"name": "g", "cliqueNames": ["b"]}]))


def topology(**levels):
    spec = {"levels": [{"domain": domain, "key": key} for domain, key in levels.items()]}
    return {
        "apiVersion": "grove.io/v1alpha1",
        "kind": "ClusterTopologyBinding",
        "metadata": {"name": "t"},
        "spec": spec,
    }


def within(domain):
    return {"topologyConstraint": {"topologyName": "t", "pack": {"required": domain}}}


def test_the_constraints_of_a_set_a_scaling_group_and_a_clique_nest():
    keys = {"block": "example.com/hall", "rack": "example.com/rack", "tray": "example.com/tray"}
    group = {"name": "g", "cliqueNames": ["a", "b"], "replicas": 2, "minAvailable": 2, **within("rack")}
    cliques = clique("a", 1), clique("b", 2, **within("tray"))
    manifests = topology(**keys), clique_set(*cliques, podCliqueScalingGroups=[group], **within("block"))

    def placed(places):
        """Each place is a hall, a rack and a tray."""
        labels = [{key: place[:depth] for depth, key in enumerate(keys.values(), 1)} for place in places.split()]
        return all(nodes_of(plan(*(node(f"n{n}", labels=each) for n, each in enumerate(labels)), *manifests)))

    assert placed("xaa xaa xab xba xba xbb")
    assert not placed("xaa xaa xab yba yba ybb")
    assert not placed("xaa xaa xcb xba xba xbb")
    assert not placed("xaa xac xab xba xba xbb")


def test_pods_above_a_minimum_are_not_let_out_of_a_required_domain():
    owner = clique_set(clique("a", 3, 2, **within("rack")))
    assert nodes_of(plan(*racks(2, 2), topology(rack=SUBBLOCK), owner)) == [None] * 3
    assert sorted(nodes_of(plan(*racks(2, 3), topology(rack=SUBBLOCK), owner))) == ["a1-0", "a1-1", "a1-2"]
