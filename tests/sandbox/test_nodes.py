"""The simulated nodes, as the real controllers and a user of kubectl see them."""

import time

from berth.sandbox.fleet import default_fleet
from berth.sandbox.kubelet import STOP_SECONDS


def pod_spec(container=None, **spec):
    return {
        "restartPolicy": "Never",
        "containers": [{"name": "main", "image": "none", **(container or {})}],
        **spec,
    }


def pod(name, container=None, annotations=None, **spec):
    metadata = {"name": name, "annotations": annotations or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec(container, **spec)}


def phases(cluster):
    return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in cluster.pods()}


def test_the_fleet_is_ready_and_publishes_its_gpus(cluster):
    nodes = {node["metadata"]["name"]: node for node in cluster.get("nodes")}
    devices = {each["spec"]["nodeName"]: len(each["spec"]["devices"]) for each in cluster.get("resourceslices")}
    assert len(nodes) == 18
    assert sum(devices.values()) == 16 * 8 + 4
    for name, node in nodes.items():
        assert "taints" not in node["spec"]
        assert [(each["type"], each["status"]) for each in node["status"]["conditions"]] == [("Ready", "True")]
        assert int(node["status"]["allocatable"].get("nvidia.com/gpu", 0)) == devices.get(name, 0)


def test_the_a100s_are_bridged_in_pairs():
    inventory = next(each for each in default_fleet() if each["metadata"]["name"] == "a100-0-gpus")
    assert inventory["metadata"]["annotations"]["berth.dev/gpu-topology"].splitlines()[:3] == [
        "\tGPU0\tGPU1\tGPU2\tGPU3",
        "GPU0\t X \tPHB\tNV12\tPHB",
        "GPU1\tPHB\t X \tPHB\tNV12",
    ]


def test_kube_scheduler_binds_an_ordinary_pod_and_it_becomes_ready(cluster):
    cluster.apply(pod("plain", {"resources": {"limits": {"nvidia.com/gpu": 8}}}))
    cluster.kubectl("wait", "--for=condition=Ready", "pod/plain")
    assert cluster.get("pod", "plain")["spec"]["nodeName"].startswith("h100-")
    assert cluster.kubectl("get", "pod", "plain", "--no-headers").split()[1:3] == ["1/1", "Running"]


def test_only_a_bound_pod_runs_and_only_a_sleep_ends(cluster):
    cluster.apply(
        pod("unbound", {"command": ["sleep", "0"]}, schedulerName="nobody"),
        pod("server", {"command": ["sleep", "infinity"]}, nodeName="cpu-0"),
        pod("long", {"command": ["sleep", "600"]}, nodeName="cpu-0"),
        pod("short", {"command": ["sleep"], "args": ["0.5"]}, nodeName="cpu-0"),
    )
    cluster.wait(lambda: phases(cluster)["short"] == "Succeeded")
    assert phases(cluster) == {
        "unbound": "Pending",
        "server": "Running",
        "long": "Running",
        "short": "Succeeded",
    }


def test_a_job_completes(cluster):
    spec = {"completions": 3, "parallelism": 3, "template": {"spec": pod_spec({"command": ["sleep", "0"]})}}
    cluster.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "three"}, "spec": spec})
    cluster.kubectl("wait", "--for=condition=Complete", "job/three")
    assert list(phases(cluster).values()) == ["Succeeded"] * 3


def test_a_deleted_pod_fails_before_it_goes(cluster):
    kept = pod("kept", nodeName="cpu-0")
    kept["metadata"]["finalizers"] = ["berth.test/look"]
    cluster.apply(kept)
    cluster.wait(lambda: phases(cluster) == {"kept": "Running"})
    cluster.kubectl("delete", "pod", "kept", "--wait=false")
    cluster.wait(lambda: cluster.get("pod", "kept")["metadata"]["deletionGracePeriodSeconds"] == 0)
    seen = phases(cluster)
    cluster.kubectl("patch", "pod", "kept", "--type=merge", "-p", '{"metadata": {"finalizers": null}}')
    assert seen == {"kept": "Failed"}
    assert cluster.pods() == []


def test_a_pod_takes_its_stop_seconds_but_no_more_than_its_grace(cluster):
    cluster.apply(
        pod("slow", annotations={STOP_SECONDS: "2"}, nodeName="cpu-0"),
        pod("stubborn", annotations={STOP_SECONDS: "600"}, nodeName="cpu-0", terminationGracePeriodSeconds=600),
    )
    cluster.wait(lambda: set(phases(cluster).values()) == {"Running"})
    began = time.monotonic()
    cluster.kubectl("delete", "pods", "--all", "--wait=false")
    cluster.wait(lambda: phases(cluster) == {"stubborn": "Running"})
    assert time.monotonic() - began >= 2
    cluster.kubectl("delete", "pod", "stubborn", "--grace-period=1", "--wait=false")
    cluster.wait(lambda: not cluster.pods(), timeout=10)


def test_a_reset_gives_the_next_test_the_cluster_as_it_was(cluster):
    elsewhere = pod("stubborn", annotations={STOP_SECONDS: "600"}, nodeName="cpu-0")
    elsewhere["metadata"]["namespace"] = cluster.new_namespace()
    cluster.apply(elsewhere)
    cluster.kubectl("create", "job", "endless", "--image=none")
    cluster.kubectl("create", "deployment", "web", "--image=none")
    cluster.kubectl("cordon", "cpu-0")
    cluster.kubectl("delete", "node", "h100-b2-3")
    cluster.wait(lambda: len(cluster.pods()) == 2)
    cluster.reset()
    assert cluster.kubectl("get", "pods", "-A", "-o", "name") == ""
    assert [node["spec"] for node in cluster.get("nodes")] == [{}] * 18
