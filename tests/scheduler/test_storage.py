"""Storage on the sandbox. Its API server and controllers are real; the tests play only the external provisioner."""

import json
import time

from tests.build import job, pod
from tests.live import bound, reason_of
from tests.operators import ray, ray_pod
from tests.operators.playing import install
from tests.volumes import SELECTED_NODE, claim, mounting, scratch, storage_class, volume

HOSTNAME = "kubernetes.io/hostname"


def selections(cluster, count):
    """Waits until so many claims have a selected node, and gives those nodes by claim."""

    def selected():
        metas = (each["metadata"] for each in cluster.get("pvc"))
        found = {meta["name"]: host for meta in metas if (host := meta.get("annotations", {}).get(SELECTED_NODE))}
        return len(found) == count and found

    return cluster.wait(selected)


def provision(cluster, name, host):
    meta = cluster.get("pvc", name)["metadata"]
    reference = {key: meta[key] for key in ("namespace", "name", "uid")}
    cluster.apply(volume(f"pvc-{meta['uid']}", at={HOSTNAME: host}, claimRef=reference))


def shown(cluster, code, count):
    """Waits until so many pods show this reason, and gives its message."""

    def messages():
        found = [message for reason, message in map(reason_of, cluster.pods()) if reason == code]
        return len(found) == count and found

    return cluster.wait(messages)[0]


def test_no_member_binds_until_every_claim_is_bound(cluster):
    cluster.start_berth()
    cluster.apply(storage_class(), job("train", 2, 8, spec=scratch()))
    selected = selections(cluster, 2)
    first, second = selected.items()
    provision(cluster, *first)
    cluster.wait(lambda: cluster.get("pvc", first[0])["status"]["phase"] == "Bound")
    assert "disk.example.com has been asked" in shown(cluster, "Provisioning", 2)
    time.sleep(0.6)  # Three looks at the claims
    assert bound(cluster) == []

    provision(cluster, *second)
    pods = cluster.wait(lambda: len(found := bound(cluster)) == 2 and found)
    assert {f"{each['metadata']['name']}-scratch": each["spec"]["nodeName"] for each in pods} == selected


def test_optional_workers_are_bound_only_after_a_head_that_waits_for_its_volume(cluster):
    install(cluster, "RayCluster")
    cluster.start_berth()
    owner = ray("ray", 2, least=0)
    owner["spec"]["headGroupSpec"]["template"]["spec"] |= mounting("c")
    cluster.apply(storage_class(), claim("c"), owner, ray_pod(owner), ray_pod(owner, 0), ray_pod(owner, 1))
    shown(cluster, "Provisioning", 1)
    cluster.wait(lambda: cluster.berth_log().count("placed ") == 3)
    time.sleep(0.6)
    assert bound(cluster) == []
    shown(cluster, "WaitingForGang", 2)

    first = selections(cluster, 1)["c"]
    cluster.kubectl("taint", "node", first, "broken=yes:NoSchedule")
    shown(cluster, "TiedToVolume", 1)
    assert bound(cluster) == []

    cluster.kubectl("taint", "node", first, "broken-")
    provision(cluster, "c", first)
    cluster.wait(lambda: len(bound(cluster)) == 3)


def test_a_provisioner_that_never_answers_is_shown_and_holds_no_room(cluster):
    cluster.start_berth("--volume-timeout", "1s", "--node-selector", f"{HOSTNAME}=a100-0")
    gang = {"gang": "g", "gang_size": 2}
    cluster.apply(storage_class(), claim("c"), pod("g-0", 1, spec=mounting("c"), **gang), pod("g-1", 1, **gang))
    assert "disk.example.com did not provision in 1 s" in shown(cluster, "ProvisioningOverdue", 2)
    cluster.apply(pod("whole-node", 4))
    cluster.wait(lambda: bound(cluster, "whole-node"))
    assert bound(cluster, "g-") == []

    cluster.kubectl("delete", "pod", "whole-node", "--force")
    provision(cluster, "c", "a100-0")
    cluster.wait(lambda: len(bound(cluster, "g-")) == 2)


def test_a_selection_that_the_provisioner_removes_is_a_failure(cluster):
    cluster.start_berth()
    cluster.apply(storage_class(), claim("c"), pod("p", 1, spec=mounting("c")))
    selections(cluster, 1)
    cluster.kubectl("annotate", "pvc", "c", f"{SELECTED_NODE}-")
    assert f"removed {SELECTED_NODE}" in shown(cluster, "ProvisioningFailed", 1)
    assert bound(cluster) == []


def test_a_pod_follows_a_volume_that_was_made_elsewhere(cluster):
    cluster.start_berth()
    cluster.apply(storage_class(), claim("c"), pod("p", 1, spec=mounting("c")))
    elsewhere = min({"h100-a1-1", "h100-b1-0"} - {selections(cluster, 1)["c"]})
    provision(cluster, "c", elsewhere)
    assert cluster.wait(lambda: bound(cluster))[0]["spec"]["nodeName"] == elsewhere


def test_a_node_that_is_tainted_after_the_decision_gets_no_pod(cluster):
    cluster.start_berth()
    cluster.apply(storage_class(), claim("c"), pod("p", 1, spec=mounting("c")))
    host = selections(cluster, 1)["c"]
    cluster.kubectl("taint", "node", host, "broken=yes:NoSchedule")
    provision(cluster, "c", host)
    assert "the taint broken" in shown(cluster, "TiedToVolume", 1)
    assert bound(cluster) == []


def test_once_a_bind_has_been_refused_no_gang_is_bound_in_part(cluster):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}
    check = {"expression": "!object.metadata.name.startsWith('barred')"}
    specs = {
        "ValidatingAdmissionPolicy": {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]},
        "ValidatingAdmissionPolicyBinding": {"policyName": "bar", "validationActions": ["Deny"]},
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "bar"}}
    cluster.apply(*(common | {"kind": kind, "spec": spec} for kind, spec in specs.items()))
    trial = json.dumps({"metadata": {"name": "barred"}, "target": {"name": "a100-0"}})
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/barred/binding?dryRun=All"
    cluster.wait(lambda: "denied" in cluster.try_kubectl("create", "--raw", path, "-f", "-", stdin=trial).stderr)

    cluster.start_berth()
    cluster.apply(pod("barred", 1))
    shown(cluster, "BindRefused", 1)
    cluster.apply(*(pod(name, 8, gang="g", gang_size=2) for name in ("allowed", "barred-too")))
    shown(cluster, "BindRefused", 3)
    assert bound(cluster) == []
