"""The memory guard on a real kubelet. All the pressure is under the node's own cgroup cap, none on the machine."""

import time

from berth.model.quantity import MIB
from tests.live import names_of
from tests.node.node import pod


def holder(node, name, request, holds, first="true"):
    """dd keeps its buffer while nobody reads the pipe. The pod ignores SIGTERM, and asks for an hour to stop."""
    script = f"{first}; dd if=/dev/zero bs={holds}M count=1 | sleep 3600"
    spec = {"terminationGracePeriodSeconds": 3600}
    return pod(name, script=script, memory=f"{request}Mi", on=node.name, labels={"app": name}, spec=spec)


def anonymous_mib(cgroup):
    stat = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    return int(stat["total_rss"]) // MIB


def evictions(node):
    return {e["involvedObject"]["name"]: e["message"] for e in node.get("events") if e["reason"] == "Evicted"}


def test_a_pod_may_exceed_its_request_until_another_needs_the_room(node):
    cgroup = node.machine.cgroups["memory"]
    node.apply(
        holder(node, "largest", request=16, holds=140),
        holder(node, "lesser", request=16, holds=40),
        holder(node, "within", request=256, holds=200, first="until [ -e /dev/shm/go ]; do sleep 0.2; done"),
    )
    node.kubectl("create", "poddisruptionbudget", "keep", "--selector=app=largest", "--min-available=1")
    node.wait_until_running("largest", "lesser", "within")
    node.wait(lambda: anonymous_mib(cgroup / "kubepods") >= 180)
    node.wait(lambda: node.get("poddisruptionbudget", "keep")["status"].get("currentHealthy"))

    # That leaves about 320Mi, then 120Mi when `within` has grown, and 260Mi when `largest` has gone.
    node.machine.cap_memory((anonymous_mib(cgroup) + 340) * MIB)
    node.start_agent("--memory-threshold", "180Mi")
    time.sleep(3)
    assert not any("deletionTimestamp" in each["metadata"] for each in node.pods())

    node.restart_api_server()
    node.wait(lambda: node.try_kubectl("exec", "within", "--", "touch", "/dev/shm/go").returncode == 0)
    assert "above its request of 16Mi" in node.wait(lambda: evictions(node))["largest"]
    node.wait(lambda: not node.get("pod", "largest"))
    time.sleep(3)
    assert list(evictions(node)) == ["largest"]
    assert names_of(each for each in node.pods() if each["status"]["phase"] == "Running") == ["lesser", "within"]
    assert anonymous_mib(cgroup / "kubepods") >= 240
