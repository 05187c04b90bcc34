"""Runs a release on a sandbox, and prints the objects that it leaves. Run it in a checkout of that release:

PYTHONPATH=$PWD/src:$PWD python NEW/tests/upgrade/record.py > NEW/tests/upgrade/releases/VERSION.yaml
"""

import json
import sys
import tempfile
from pathlib import Path

import yaml

from berth.sandbox.binaries import fetch_binaries
from berth.sandbox.lifecycle import Sandbox
from tests.agents import IN_POOL, POOL, agent_node
from tests.build import job, pod, racks, team, tpu_slice
from tests.live import Cluster, bound
from tests.operators import definition, jobset, jobset_pod, kubeflow_pod, lws, lws_pod, pytorch, ray_pod
from tests.tpus import group, headless_service, ray_cluster, worker

VISION, SPEECH = "ns-vision", "ns-speech"
OPERATORS = "JobSet", "LeaderWorkerSet", "PyTorchJob", "RayCluster"
CENTURY = 100 * 365 * 24 * 3600
# In an order in which they can be created again: owners come before what they own.
NAMESPACED = "services jobs jobsets leaderworkersets pytorchjobs rayclusters pods resourceclaims configmaps"

# What the API server and its controllers fill in by themselves.
DEFAULTED = {
    *("creationTimestamp", "generation", "resourceVersion", "finalizers", "generateName", "managedFields"),
    *("kubectl.kubernetes.io/last-applied-configuration", "controller-uid", "job-name", "nodeInfo", "daemonEndpoints"),
    *("dnsPolicy", "enableServiceLinks", "preemptionPolicy", "priority", "serviceAccount", "serviceAccountName"),
    *("terminationGracePeriodSeconds", "terminationMessagePath", "terminationMessagePolicy", "imagePullPolicy"),
    *("volumes", "volumeMounts", "securityContext", "selector", "manualSelector", "podReplacementPolicy"),
    *("clusterIPs", "internalTrafficPolicy", "ipFamilies", "ipFamilyPolicy", "sessionAffinity"),
}


def run_workloads(cluster):
    def start(namespace, pods, *manifests):
        """One workload at a time, so that each run gives the same placements."""
        before = len(bound(cluster, namespace=namespace))
        cluster.apply(*(each | {"metadata": each["metadata"] | {"namespace": namespace}} for each in manifests))
        cluster.wait(lambda: len(bound(cluster, namespace=namespace)) == before + pods)

    cluster.apply(*map(definition, OPERATORS))
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    for namespace in (VISION, SPEECH):
        cluster.kubectl("create", "namespace", namespace)
        cluster.wait(lambda: cluster.get("serviceaccount", "default", namespace=namespace))  # noqa: B023
    cluster.kubectl("delete", "nodes,resourceslices", "--all")
    cluster.apply(*racks(3, 3, block="u", gpus=4, model="NVIDIA-L40S", mib=46068), *tpu_slice("slice"))
    shaped = [
        {"gpuType": "L40S", "gpus": 8, "within": "subblock"},
        {"gpuType": "L40S", "gpus": 4, "within": "node", "count": 2},
    ]
    others = [{"gpuType": "L40S", "gpus": 4}, {"gpus": 2, "nodeSelector": POOL}, {"tpuType": "v4-16"}]
    cluster.apply(team("vision", *shaped, namespaces=[VISION]), team("speech", *others, namespaces=[SPEECH]))
    cluster.start_webhook(f"--reserve-for={CENTURY}")  # The reserved TPU worker ID must outlast the recording.
    cluster.start_berth()

    start(VISION, 2, job("train", 2, 4, require_topology="subblock"))
    serve = lws("serve", 1, 2, gpus=1)
    start(VISION, 2, serve, *(lws_pod(serve, 0, index) for index in range(2)))
    torch = pytorch("torch", 1, gpus=1)
    start(VISION, 2, torch, kubeflow_pod(torch, "Master"), kubeflow_pod(torch, "Worker"))
    # The borrower is older than the gangs in its tenant's cell, and would fit there. Only the status says whose it is.
    start(SPEECH, 1, pod("brief", 1))
    start(SPEECH, 1, job("borrower", 1, 4))
    tune = jobset("tune", 1, 2, gpus=1)
    start(SPEECH, 2, tune, *(jobset_pod(tune, 0, index) for index in range(2)))
    cluster.kubectl("delete", "pod", "brief", "-n", SPEECH)
    start(SPEECH, 2, *(pod(f"pair-{rank}", 1, gang="pair", gang_size=2, rank=rank) for rank in range(2)))
    start(SPEECH, 1, pod("late-borrower", 4))

    hosts = group("2x2x2", 2)
    ray = ray_cluster(hosts)
    start(SPEECH, 3, ray, headless_service("peers"), ray_pod(ray), *(worker(hosts, f"tpu-{n}") for n in "ab"))
    # The webhook reserves an ID for this pod, which the API server then refuses because its name is taken.
    start(SPEECH, 0, ray_cluster(hosts, name="starting"), headless_service("starting-peers", "starting"))
    refused = json.dumps(worker(hosts, "tpu-a", cluster="starting"))
    assert "AlreadyExists" in cluster.try_kubectl("create", "-n", SPEECH, "-f", "-", stdin=refused).stderr

    cluster.apply(*agent_node("with-agent", 4))
    cluster.wait(lambda: not cluster.get("vc", "speech")["status"].get("unseated"))
    start(SPEECH, 1, pod("notebook", 1, spec=IN_POOL))
    start(SPEECH, 1, pod("share", gpu_memory="20Gi", spec=IN_POOL))
    start(VISION, 1, pod("guest", 1, spec=IN_POOL))
    cluster.wait(lambda: cluster.get("vc", "vision")["status"].get("borrowed") == 1)
    cluster.stop_berth()


def without_defaults(value):
    if isinstance(value, list):
        return [
            without_defaults(each) for each in value if not (isinstance(each, dict) and "tolerationSeconds" in each)
        ]
    if isinstance(value, dict):
        kept = {key: without_defaults(each) for key, each in value.items() if key not in DEFAULTED}
        return {key: each for key, each in kept.items() if each not in ({}, [])}
    return value


def stored_objects(cluster):
    found = [item for kind in ("nodes", "resourceslices", "virtualclusters") for item in cluster.get(kind)]
    for kind in NAMESPACED.split():
        found += [item for namespace in (VISION, SPEECH) for item in cluster.get(kind, namespace=namespace)]
    for item in found:
        if item["kind"] in ("Pod", "Job", "Service"):  # Berth does not write these statuses for a running gang.
            del item["status"]
        if item["metadata"]["name"] != "kube-root-ca.crt":
            written = {"status": item["status"]} if item["kind"] in ("VirtualCluster", "ResourceClaim") else {}
            yield without_defaults(item) | written


def main():
    with tempfile.TemporaryDirectory() as scratch:
        sandbox = Sandbox(Path(scratch, "sandbox"))
        sandbox.up(with_berth=False)
        cluster = Cluster(sandbox.kubeconfig, fetch_binaries(), Path(scratch))
        try:
            run_workloads(cluster)
            yaml.safe_dump_all(stored_objects(cluster), sys.stdout, default_flow_style=None, width=120)
        finally:
            try:
                cluster.reset()
            finally:
                sandbox.down()


if __name__ == "__main__":
    main()
