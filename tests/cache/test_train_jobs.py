"""A TrainJob's annotations, which Trainer does not pass on to its JobSet."""

from tests.operators import jobset, jobset_pod, workload
from tests.world import World, fleet

TOGETHER = {"berth.dev/require-topology": "subblock"}


def made_by_trainer():
    owner = jobset("t", 1, 2)
    reference = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "name": "t", "uid": "t"}
    owner["metadata"]["ownerReferences"] = [reference]
    return [owner, jobset_pod(owner, 0, 0), jobset_pod(owner, 0, 1)]


def test_they_hold_until_they_are_removed():
    world = World(*fleet(1, 1), workload("TrainJob", "t", {}, TOGETHER), *made_by_trainer())
    assert world.nodes(None) == [None, None]
    world.apply(workload("TrainJob", "t", {}))
    assert all(world.nodes(None))


def test_its_pods_wait_until_it_has_been_seen():
    world = World(*fleet(1, 2), *made_by_trainer())
    assert world.nodes(None) == [None, None]
    world.apply(workload("TrainJob", "t", {}, TOGETHER))
    assert sorted(world.nodes(None)) == ["a1-0", "a1-1"]
