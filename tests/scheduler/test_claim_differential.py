"""Berth and the real kube-scheduler are given the same random claim cases in turn, and must bind the same pods."""

import asyncio
import json
import time
from collections import Counter

import pytest

from berth.kube.api import connect
from berth.sandbox.lifecycle import Sandbox
from berth.sandbox.state import StateDirectory
from tests.claiming import API, consumers
from tests.live import Cluster, reason_of
from tests.scheduler.claim_cases import Case

SEED, CASES = 1, 520
NAMESPACE = "cases"
PATHS = {
    "Node": "/api/v1/nodes",
    "Pod": f"/api/v1/namespaces/{NAMESPACE}/pods",
    "DeviceClass": f"/apis/{API}/deviceclasses",
    "ResourceSlice": f"/apis/{API}/resourceslices",
    "ResourceClaim": f"/apis/{API}/namespaces/{NAMESPACE}/resourceclaims",
}
FEATURES = (
    *("selectors", "count", "allocationMode", "firstAvailable", "constraints", "consumesCounters", "requestPolicy"),
    *("taints", "tolerations", "adminAccess", "allocation", "nodeSelectorTerms", "perDeviceNodeSelection", "allNodes"),
    "extendedResourceName",
)
GAVE_UP = "because a claim constraint would not be satisfied"
"""On `All` devices that break a constraint, kube-scheduler stops searching, even if another alternative would do."""


@pytest.fixture
def cluster(binaries, tmp_path):
    """Starting a sandbox is quicker than deleting the thousands of objects that this test leaves."""
    sandbox = Sandbox(tmp_path / "sandbox")
    sandbox.up(with_berth=False)
    try:
        cluster = Cluster(sandbox.kubeconfig, binaries, tmp_path)
        labels = {"resource.kubernetes.io/admin-access": "true"}
        cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}})
        cluster.wait(lambda: cluster.get("serviceaccount", "default", namespace=NAMESPACE))
        # From here on these two would only add writes that no verdict depends on.
        kill(sandbox.directory, "kubelet", "kube-controller-manager")
        yield cluster
    finally:
        sandbox.down()


def kill(directory, *names):
    for process in StateDirectory(directory).read().processes:
        if process.name in names:
            process.kill()


def for_each(cluster, write, manifests):
    async def work(api, left):
        for manifest in left:
            await write(api, manifest)

    async def run():
        async with connect(cluster.kubeconfig) as api:
            await asyncio.gather(*(work(api, left) for left in [iter(manifests)] * 16))

    asyncio.run(run())


async def create(api, manifest):
    made = json.loads(await api.request("POST", PATHS[manifest["kind"]], manifest))
    if manifest["kind"] == "ResourceClaim" and "status" in manifest:
        await put_status(api, made | {"status": manifest["status"]})


async def put_status(api, claim):
    await api.request("PUT", f"{PATHS['ResourceClaim']}/{claim['metadata']['name']}/status", claim)


def answers(cluster, cases):
    """For each case "" if its pod was bound, and otherwise why it was not."""

    def settled():
        time.sleep(1)
        pods = {each["metadata"]["name"]: each for each in cluster.pods(NAMESPACE)}
        found = ["" if "nodeName" in pods[case.name]["spec"] else _refusal(pods[case.name]) for case in cases]
        return None not in found and found

    return cluster.wait(settled, timeout=400)


def _refusal(pod):
    reason, message = reason_of(pod)
    return message if reason == "Unschedulable" or GAVE_UP in message else None


def manifests_of(case):
    return [*case.cluster, *case.in_use, *case.claims, case.pod]


@pytest.mark.timeout(900)
def test_berth_and_kube_scheduler_agree_on_whether_claims_fit(cluster):
    cases = [Case(f"{SEED}/{n}", f"c{n}") for n in range(CASES)]
    for_each(cluster, create, [each for case in cases for each in manifests_of(case)[:-1]])
    pods = [case.pod | {"spec": case.pod["spec"] | {"schedulerName": "default-scheduler"}} for case in cases]
    for_each(cluster, create, pods)
    theirs = answers(cluster, cases)

    kill(cluster.kubeconfig.parent, "kube-scheduler")
    cluster.kubectl("delete", "--raw", f"{PATHS['Pod']}?gracePeriodSeconds=0")
    allocated = filter(consumers, cluster.get("resourceclaims", namespace=NAMESPACE))
    for_each(cluster, put_status, [each | {"status": {}} for each in allocated])
    for_each(cluster, create, [case.pod for case in cases])
    cluster.start_berth()
    try:
        compared = list(zip(cases, answers(cluster, cases), theirs, strict=True))
    finally:
        cluster.stop_berth()
    compared = [(case, berth, kube) for case, berth, kube in compared if berth or GAVE_UP not in kube]
    differing = [(case, berth, kube) for case, berth, kube in compared if bool(berth) != bool(kube)]
    report = [{"berth": berth, "kube": kube, "case": manifests_of(case)} for case, berth, kube in differing[:1]]
    assert not differing, f"{[case.name for case, *_ in differing]} differ, such as {json.dumps(report)}"
    assert len(compared) >= 500
    seen = Counter(
        (feature, bool(kube))
        for case, _, kube in compared
        for feature in FEATURES
        if f'"{feature}"' in json.dumps(manifests_of(case))
    )
    assert [(feature, refused) for feature in FEATURES for refused in (False, True) if seen[feature, refused] < 3] == []
