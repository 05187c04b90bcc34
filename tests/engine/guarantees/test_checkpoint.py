"""What the scheduler knows of running pods must outlast edits, gaps in the inventory and restarts."""

from tests.build import job, pod
from tests.world import World, fleet


def gpus(world, name):
    return world.cluster.pods.assignment(name).gpus


def owned(name, **options):
    manifest = pod(name, **options)
    manifest["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j"}]
    return manifest


def test_recorded_devices_outlast_a_gap_in_the_inventory():
    host, inventory = fleet(1)
    world = World(host, inventory, pod("x", 4, on="a0-0", devices="4,5,6,7"))
    world.delete("ResourceSlice", inventory["metadata"]["name"])
    world.apply(host | {"status": {"allocatable": {"cpu": "1"}}})
    world.apply(host, inventory, pod("p", 4))
    assert gpus(world, "p") == (0, 1, 2, 3)


def test_a_later_annotation_on_its_job_does_not_shrink_a_running_pod():
    manifest = job("j", 1, 8, indexed=False)
    world = World(*fleet(1), manifest, owned("x", gpus=8))
    manifest["metadata"]["annotations"] = {"berth.dev/gpu-memory": "1Gi"}
    world.restart()
    world.submit("share", gpus=0, gpu_memory="1Gi")
    assert not world.runs("share")


def test_the_pods_of_a_deleted_job_are_not_placed():
    world = World(*fleet(1), job("j", 2, 8), *(owned(name, gpus=8) for name in "pq"))
    world.delete("Job", "j")
    world.delete("Pod", "p")
    assert world.cluster.pods.assignment("q") is None


def test_an_earlier_runs_successes_do_not_complete_a_gang():
    done = [pod(name, 1, on="a0-0", gang="g", gang_size=2) | {"status": {"phase": "Succeeded"}} for name in "xy"]
    world = World(*fleet(1), *done, pod("g-0", 1, gang="g", gang_size=2))
    assert world.why("g") == "Only 1 of the gang's 2 pods exist."
