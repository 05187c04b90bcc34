"""What containers find inside them, with a real kubelet and runtime between them and the scheduler."""

from tests.live import bound
from tests.node.gpus import SHOW, Gpus, all_of, chosen_for
from tests.node.node import container, pod

EIGHT = list(range(8))


def gang(**sizes):
    """Its pods are bound together."""
    return [pod(name, gpus, gang="-".join(sizes), gang_size=len(sizes)) for name, gpus in sizes.items()]


def test_eight_pods_bound_at_once_see_the_gpus_chosen_for_them_also_across_an_agent_restart(node, gpus):
    node.apply(*gang(**dict.fromkeys("abcdefgh", 1)))
    before = gpus.held_by(*"abcdefgh")
    assert all_of(before) == EIGHT

    node.kill("agent")
    gpus.start_agent()
    node.kubectl("delete", "pods", *"bdg")
    node.apply(*gang(x=1, y=1, z=1))

    after = gpus.held_by(*"acefhxyz")
    assert all_of(after) == EIGHT
    assert all(after[name] == before[name] for name in "acefh")


def test_pods_with_different_counts_bound_together_each_get_their_own(node, gpus):
    node.apply(*gang(one=1, four=4, two=2, none=0))

    held = gpus.held_by("one", "four", "two")
    assert {name: len(cards) for name, cards in held.items()} == {"one": 1, "four": 4, "two": 2}
    assert len(set(all_of(held))) == 7
    node.wait_until_running("none")
    assert gpus.given("none")[0] == []


def test_two_shares_see_the_same_card_and_are_told_their_size(node, gpus):
    node.apply(pod("small", 1, gpu_memory="20Gi"), pod("large", 1, gpu_memory="40Gi"), pod("whole", 1))

    held = gpus.held_by("small", "large", "whole")
    assert held["small"] == held["large"] != held["whole"]
    for name, gibibytes, fraction in (("small", 20, "0.238993"), ("large", 40, "0.490566")):
        told = {
            "BERTH_GPU_MEMORY": str(gibibytes * 2**30),
            "BERTH_GPU_FRACTION": fraction,
            "XLA_PYTHON_CLIENT_MEM_FRACTION": fraction,
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={gibibytes * 1024}M",
        }
        assert told.items() <= gpus.given(name)[1].items()
    assert not told.keys() & gpus.given("whole")[1].keys()


def test_each_container_gets_its_own_gpus_whatever_variables_it_sets(node, gpus):
    greedy = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "BERTH_GPU_UUIDS", "value": "all"}]
    spec = {
        "initContainers": [container("sidecar", 1, restartPolicy="Always"), container("init", 2, SHOW)],
        "containers": [container("first", 2, env=greedy), container("second", 1), container("plain", env=greedy[:1])],
    }
    node.apply(pod("neighbour", 2), pod("many", spec=spec))

    chosen = chosen_for(node.wait_until_running("many")["many"])
    held = {name: gpus.given("many", name)[0] for name in ("sidecar", "first", "second", "plain")}
    assert [len(cards) for cards in held.values()] == [1, 2, 1, 0]
    assert all_of(held) == chosen
    assert not set(chosen) & set(gpus.held_by("neighbour")["neighbour"])

    # It ran beside the sidecar, and ended before the others began.
    init, _ = gpus.read(node.kubectl("logs", "many", "-c", "init"))
    assert len(init) == 2
    assert set(init) <= set(chosen) - set(held["sidecar"])

    assert [gpus.given("many", name)[1]["NVIDIA_VISIBLE_DEVICES"] for name in ("first", "plain")] == ["void", "void"]


def test_a_pod_bound_while_the_agent_is_away_waits_for_it(node, gpus):
    node.stop("agent")
    node.apply(pod("patient", 2))
    node.wait(lambda: "FailedPrepareDynamicResources" in node.kubectl("get", "events"))
    assert [each["status"]["phase"] for each in bound(node)] == ["Pending"]

    gpus.start_agent()
    # The kubelet would try again in a minute or more, but does so at once for a pod that has changed.
    node.kubectl("label", "pod", "patient", "changed=yes")
    assert len(gpus.held_by("patient")["patient"]) == 2


def test_the_running_containerd_counts_for_more_than_its_file(node, tmp_path):
    edited = tmp_path / "containerd.toml"
    edited.write_text('[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = false\n')
    gpus = Gpus(node, tmp_path)
    gpus.start_agent("--containerd-config", edited)
    assert gpus.condition()["status"] == "True"
