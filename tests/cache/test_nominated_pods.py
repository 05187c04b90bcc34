"""Room that another scheduler is clearing, by preemption, for a pod of its own."""

import pytest

from tests.build import pod
from tests.world import World, fleet


def nominee(node, gpus=0, **options):
    return pod("urgent", gpus, spec={"schedulerName": "default-scheduler"}, **options) | {
        "status": {"nominatedNodeName": node}
    }


@pytest.mark.parametrize(
    ("need", "stays", "goes"), [({"cpu": 40}, {"cpu": 1}, {"cpu": 40}), ({"gpus": 4}, {"gpus": 4}, {"gpus": 4})]
)
def test_a_preempted_pods_replacement_leaves_the_room_to_the_nominee(need, stays, goes):
    world = World(*fleet(1))
    world.submit("stays", **stays)
    world.submit("victim", **goes)
    world.apply(nominee("a0-0", **need))
    world.submit("replacement", **goes)
    world.finish("victim")
    assert not world.runs("replacement")
    world.restart()
    assert not world.runs("replacement")


@pytest.mark.parametrize("end", ["withdrawn", "moved", "bound elsewhere", "deleted"])
def test_the_room_is_free_again_when_the_nomination_ends(end):
    world = World(*fleet(2), nominee("a0-0", 8))
    world.submit("waits", 1, 8, spec={"nodeSelector": {"kubernetes.io/hostname": "a0-0"}})
    assert not world.runs("waits")
    if end == "deleted":
        world.delete("Pod", "urgent")
    else:
        changes = {"withdrawn": nominee(""), "moved": nominee("a0-1"), "bound elsewhere": nominee("a0-0", on="a0-1")}
        world.apply(changes[end])
    assert world.runs("waits")


def test_only_a_bound_pod_satisfies_affinity():
    def labelled(**options):
        manifest = nominee("a0-0", **options)
        manifest["metadata"]["labels"] = {"app": "cache"}
        return manifest

    term = {"labelSelector": {"matchLabels": {"app": "cache"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    world = World(*fleet(2), labelled())
    world.submit("follower", spec={"affinity": affinity})
    assert not world.runs("follower")
    world.apply(labelled(on="a0-0"))
    assert world.nodes("follower") == ["a0-0"]
