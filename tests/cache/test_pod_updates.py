"""Which updates make the cache parse a pod again."""

import pytest

from berth.cache import read_pod
from tests.build import job, pod
from tests.operators import POOL, jobset, jobset_pod
from tests.world import World, fleet


@pytest.fixture
def parsed(monkeypatch):
    """The name of each pod, every time that it is parsed."""
    names, parse = [], read_pod.read_pod_info

    def counting(item, *rest):
        names.append(item.metadata.name)
        return parse(item, *rest)

    monkeypatch.setattr(read_pod, "read_pod_info", counting)
    return names


def update_status(world, manifest, **status):
    meta = manifest["metadata"]
    meta["resourceVersion"] = str(int(meta.get("resourceVersion", 0)) + 1)
    manifest["status"] = manifest.get("status", {}) | status
    world.apply(manifest)


def using_cpu(manifest, amount):
    (container,) = manifest["spec"]["containers"]
    return [{"name": container["name"], "resources": {"requests": {"cpu": amount}}}]


def test_a_pod_that_starts_running_is_not_parsed_again(parsed):
    running = pod("p", 1, cpu=2)
    world = World(*fleet(1), running)
    parsed.clear()
    update_status(world, running, phase="Running", containerStatuses=using_cpu(running, "2"))
    assert (parsed, world.cluster.pods.by_uid["p"].pod.status.phase) == ([], "Running")


def test_nor_are_a_jobsets_pods_when_it_is_updated_after_them(parsed):
    owner = jobset("s", 1, 2, exclusive=POOL)
    members = [jobset_pod(owner, 0, index) for index in range(2)]
    world = World(*fleet(2, labels={POOL: "a"}), owner, *members)
    assert all(world.nodes(None))
    parsed.clear()
    for member in members:
        update_status(world, member, phase="Running")
    update_status(world, owner, conditions=[{"type": "Suspended", "status": "False"}])
    assert parsed == []


def test_a_pod_that_succeeds_frees_its_gpus():
    first = pod("first", 8)
    world = World(*fleet(1), first, pod("second", 8))
    assert world.nodes(None) == ["a0-0", None]
    update_status(world, first, phase="Succeeded")
    assert world.nodes(None) == ["a0-0", "a0-0"]


def test_a_resize_that_shows_only_in_the_status_is_counted():
    resized = pod("resized", 1, cpu=2)
    world = World(*fleet(1, cpu=8), resized)
    update_status(world, resized, containerStatuses=using_cpu(resized, "7"))
    world.apply(pod("next", 1, cpu=4))
    assert world.nodes(None) == ["a0-0", None]
    update_status(world, resized, containerStatuses=using_cpu(resized, "2"))
    assert world.nodes(None) == ["a0-0", "a0-0"]


def test_an_edit_to_the_annotations_of_a_pod_or_its_job_takes_effect():
    owner, member = job("j", 1, 8), pod("j-0", 8)
    member["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j"}]
    world = World(owner, member)
    for manifest, runtime, seconds in ((owner, "1h", 3600), (member, "2h", 7200)):
        manifest["metadata"].setdefault("annotations", {})["berth.dev/max-runtime"] = runtime
        world.apply(manifest)
        assert world.cluster.pods.by_uid["j-0"].policy.max_runtime == seconds
