"""`berth doctor`, always with the right to read and no other."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from berth.install.doctor import preflight
from berth.kube.api import connect
from berth.translate.nodes.marks import SUSPECT
from berth.translate.objects import names
from tests.accounts import reader
from tests.agents import agent_node
from tests.build import cell, job, node, pod
from tests.command import berth
from tests.live import virtual_cluster

KUEUE = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "workloads.kueue.x-k8s.io"},
    "spec": {
        "group": "kueue.x-k8s.io",
        "names": {"kind": "Workload", "plural": "workloads"},
        "scope": "Namespaced",
        "versions": [
            {"name": "v1beta1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    },
}
RIVAL = {
    "apiVersion": "admissionregistration.k8s.io/v1",
    "kind": "MutatingWebhookConfiguration",
    "metadata": {"name": "kuberay-tpu-mutating-webhook-cfg"},
    "webhooks": [
        {
            "name": "pods.example.com",
            "clientConfig": {"service": {"name": "absent", "namespace": "default"}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
            "objectSelector": {"matchLabels": {"app.kubernetes.io/name": "kuberay"}},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
    ],
}


class Report:
    def __init__(self, done):
        assert done.stdout, done.stderr
        self.status, self.findings = done.returncode, json.loads(done.stdout)["findings"]
        assert all(bool(each["fix"]) == (each["severity"] != "ok") for each in self.findings)

    def says(self, check, severity):
        return " ".join(
            each["text"] for each in self.findings if (each["check"], each["severity"]) == (check, severity)
        )


@pytest.fixture
def doctor(cluster, tmp_path):
    return lambda may_read=("*",): Report(
        berth("doctor", "-o", "json", "--kubeconfig", reader(cluster, tmp_path, may_read))
    )


def test_a_cluster_without_berth(cluster, doctor):
    refusing, _ = agent_node("refusing")
    refusing["metadata"].setdefault("annotations", {})[SUSPECT] = "2100-01-01T00:00:00Z"
    refusing["status"]["conditions"].append({"type": names.AGENT_CONDITION, "status": "False", "message": "no CDI"})
    agent, inventory = agent_node("agent-0", failed=[3])
    agent["metadata"]["labels"] |= {
        "cloud.google.com/gke-accelerator": "a",
        "nvidia.com/gpu.deploy.device-plugin": "false",
    }
    inventory["metadata"]["annotations"][names.SHARE_ENFORCEMENT] = "counted"
    cluster.apply(
        agent,
        inventory,
        refusing,
        node("sliced", at="a/a1", labels={"nvidia.com/gpu.replicas": "4"}),
        node("cut", 0, "a/a1", more={"nvidia.com/mig-1g.10gb": "7"}),
        node("garbled", links="not a table"),
        job("both", 1, 1, job_spec={"suspend": True}),
        job("only-berth", 1, 1, job_spec={"suspend": True}),
        RIVAL,
        KUEUE,
    )
    try:
        cluster.kubectl("label", "job", "both", "kueue.x-k8s.io/queue-name=research")
        cluster.wait(lambda: cluster.try_kubectl("get", "--raw", "/apis/kueue.x-k8s.io").returncode == 0)
        report = doctor()
    finally:
        cluster.kubectl("delete", "crd", KUEUE["metadata"]["name"], "--wait=false")
    assert report.status == 1
    assert "not running" in report.says("scheduler", "error")
    assert "not registered" in report.says("webhook", "warning")
    assert "missing" in report.says("policies", "warning")
    assert "with Dynamic Resource Allocation" in report.says("kubernetes", "ok")
    assert "zone, block, subblock, node" in report.says("topology", "ok")
    assert "No block or subblock is known for a100-0, agent-0," in report.says("topology", "warning")
    assert "on agent-0." in report.says("gpus", "ok")
    for words in ("no GPUs on refusing", "out of use on agent-0", "MIG mode on cut.", "time-sliced on sliced.",
                  "chooses the GPUs on sliced,", "cannot use Node garbled", "only counted on agent-0,",
                  "takes agent-0 as unready", "a device plugin on agent-0, which stalls"):  # fmt: skip
        assert words in report.says("gpus", "warning")
    assert "lately failed on refusing," in report.says("failing-nodes", "warning")
    assert f"manages Job {cluster.namespace}/both." in report.says("kueue", "warning")
    assert RIVAL["metadata"]["name"] in report.says("tpu-webhooks", "warning")


def test_a_running_berth_and_what_goes_wrong_around_it(cluster, doctor):
    cluster.apply(pod("before-the-webhook", 1), virtual_cluster("vision", "vision", cell(4, gpuType="A100")))
    cluster.start_webhook()
    cluster.start_berth()
    cluster.apply(pod("after-the-webhook", 1))

    def expire_in(days):
        when = (datetime.now(UTC) + timedelta(days)).isoformat()
        cluster.kubectl(
            "annotate", "--overwrite", "mutatingwebhookconfiguration/berth", f"berth.dev/certificate-expires={when}"
        )

    def status(name):
        return cluster.get("virtualcluster", name).get("status", {})

    expire_in(3)
    cluster.wait(lambda: status("vision"))
    report = doctor()
    assert report.status == 0
    assert "is scheduling" in report.says("scheduler", "ok")
    assert "vision" in report.says("guarantees", "ok")
    assert "has not been renewed" in report.says("webhook", "warning")
    assert report.says("missed-admission", "warning").endswith(f": {cluster.namespace}/before-the-webhook.")

    expire_in(-1)
    other = {"schedulerName": "default-scheduler"}
    cluster.kubectl("delete", "pods", "--all", "--force")
    cluster.apply(
        pod("squatter", 2, on="a100-0", spec=other),
        pod("harmless", 8, on="h100-a1-0", spec=other),
        virtual_cluster("speech", "speech", cell(8, gpuType="B200")),
    )
    cluster.wait(lambda: status("vision").get("problems") and status("speech").get("problems"))
    report = doctor()
    assert report.status == 1
    assert "expired on" in report.says("webhook", "error")
    assert "VirtualCluster speech" in report.says("guarantees", "error")
    blocked = f"Other schedulers' pods block a guarantee of VirtualCluster vision: {cluster.namespace}/squatter."
    assert report.says("foreign-pods", "error") == blocked


def test_a_missing_right_spoils_only_its_own_check(doctor):
    report = doctor(["nodes", "resourceslices"])
    assert report.says("topology", "ok")
    assert 'cannot list resource "virtualclusters"' in report.says("guarantees", "warning")


def test_preflight_finds_no_error_in_a_cluster_that_could_take_berth(cluster):
    async def check():
        async with connect(cluster.kubeconfig) as api:
            return await preflight(api)

    findings = asyncio.run(check())
    assert {(each.check, each.severity) for each in findings} == {
        ("kubernetes", "ok"),
        ("topology", "ok"),
        ("topology", "warning"),
    }
