"""Pods that were written for other schedulers, on the sandbox."""

import json

import pytest

from berth.translate.workloads.compat.volcano import GROUP_NAME
from tests.agents import IN_POOL, agent_node
from tests.build import job, pod
from tests.live import bound, reason_of
from tests.scheduler.test_operators import hosts

GROUPS = "podgroups.scheduling.volcano.sh"


def install_pod_groups(cluster, subresources):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1beta1", "served": True, "storage": True, "schema": schema, "subresources": subresources}
    names = {"kind": "PodGroup", "plural": "podgroups"}
    spec = {"group": "scheduling.volcano.sh", "scope": "Namespaced", "names": names, "versions": [version]}
    kind = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    cluster.apply({**kind, "metadata": {"name": GROUPS}, "spec": spec})
    cluster.kubectl("wait", "--for=condition=Established", f"crd/{GROUPS}")


def pod_group(name, least):
    kind = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
    return {**kind, "metadata": {"name": name}, "spec": {"minMember": least}}


def member(group, index):
    made = pod(f"{group}-{index}", 8, spec={"schedulerName": "volcano"})
    made["metadata"]["annotations"][GROUP_NAME] = group
    return made


def phase(cluster, name):
    return cluster.get(GROUPS, name).get("status", {}).get("phase")


def test_hami_pods_share_a_card_and_are_told_what_was_ignored(cluster):
    cluster.apply(*agent_node("n", 1))
    cluster.start_webhook(scheduler_names=["hami-scheduler"])
    cluster.start_berth("--scheduler-name=hami-scheduler")
    for name in "ab":
        made = pod(name, 1, spec={"schedulerName": "hami-scheduler", **IN_POOL})
        made["spec"]["containers"][0]["resources"]["limits"] |= {"nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30}
        cluster.apply(made)
    cluster.wait(lambda: [each["status"]["phase"] for each in cluster.pods()] == ["Running"] * 2)
    for each in cluster.pods():
        annotations = each["metadata"]["annotations"]
        assert (annotations["berth.dev/gpus"], annotations["berth.dev/gpu-memory"]) == ("0", "3000Mi")
        assert annotations["berth.dev/ignored"] == "resources[nvidia.com/gpucores]: Berth does not divide compute"


def test_the_webhook_sees_only_the_names_that_it_is_given(cluster):
    cluster.start_webhook(scheduler_names=["volcano"])
    for name in ("berth", "volcano"):
        assert "gpu-link" in cluster.refusal(pod("p", 2, gpu_link="fast", spec={"schedulerName": name}))
        assert "gpu-link" in cluster.refusal(job("j", 1, 2, gpu_link="fast", spec={"schedulerName": name}))
    cluster.apply(pod("p", 2, gpu_link="fast", spec={"schedulerName": "another"}))


def test_a_pod_group_is_a_gang_whether_it_comes_before_its_pods_or_after(cluster):
    install_pod_groups(cluster, {})
    cluster.start_berth("--scheduler-name=volcano")
    cluster.apply(pod_group("early", 2), member("early", 0), member("late", 0), member("late", 1))
    cluster.wait(lambda: reason_of(cluster.get("pod", "early-0"))[1] == "Only 1 of the gang's 2 pods exist.")
    cluster.wait(lambda: "PodGroup late, which has not been seen" in reason_of(cluster.get("pod", "late-1"))[1])
    assert not bound(cluster)
    cluster.apply(member("early", 1), pod_group("late", 2))
    assert [len({host[:-2] for host in hosts(cluster, group, 2)}) for group in ("early", "late")] == [1, 1]
    cluster.wait(lambda: {each["status"]["phase"] for each in cluster.pods()} == {"Running"})


@pytest.mark.parametrize("subresources", [{"status": {}}, {}], ids=["status subresource", "none"])
def test_under_volcanos_name_pending_groups_are_let_in(cluster, subresources):
    install_pod_groups(cluster, subresources)
    cluster.apply(pod_group("done", 1), pod_group("pending", 1))
    for name, stated in (("done", "Completed"), ("pending", "Pending")):
        patch = json.dumps({"status": {"phase": stated}})
        cluster.kubectl(
            "patch", GROUPS, name, "--type=merge", "-p", patch, *["--subresource=status"] * len(subresources)
        )
    cluster.start_berth("--scheduler-name=volcano")
    cluster.apply(pod_group("new", 1))
    cluster.wait(lambda: phase(cluster, "new") == phase(cluster, "pending") == "Inqueue")
    assert phase(cluster, "done") == "Completed"


def test_an_unknown_controllers_gang_is_warned_of_and_keeps_its_variables(cluster):
    cluster.start_webhook()
    cluster.start_berth()
    made, env = pod("p", 8), [{"name": "HOME", "value": "/"}, {"name": "MASTER_ADDR", "value": "t-0"}]
    made["spec"]["containers"][0]["env"] = env
    made["metadata"]["ownerReferences"] = [{"apiVersion": "example.com/v1", "kind": "Train", "name": "t", "uid": "1"}]
    assert "MASTER_ADDR suggests a gang" in cluster.try_kubectl("create", "-f", "-", stdin=json.dumps(made)).stderr
    (placed,) = cluster.wait(lambda: bound(cluster))
    assert "MASTER_ADDR suggests a gang" in placed["metadata"]["annotations"]["berth.dev/ignored"]
    assert placed["spec"]["containers"][0]["env"] == env
