"""Today's scheduler and webhook take over a running cluster from an earlier release.

Each file in `releases` holds the objects that a release left on a sandbox. `record.py` writes one; never edit it.
"""

import itertools
import json
from pathlib import Path

import pytest
import yaml

from berth.model.gang_digest import nameless
from berth.translate.nodes.protection import ON_PODS, SET_BY_BERTH
from berth.translate.objects.names import RUN
from tests.build import pod
from tests.operators import definition
from tests.tpus import env_of, group, worker

RELEASES = sorted(Path(__file__).with_name("releases").glob("*.yaml"))
OPERATORS = "JobSet", "LeaderWorkerSet", "PyTorchJob", "RayCluster"
STANDING = "berth.dev/standing"


class Recording:
    """A release's objects. The API server gives each a new UID, which replaces the old one wherever that appears."""

    def __init__(self, file, cluster):
        self._cluster = cluster
        self._objects = list(yaml.load_all(file.read_text(), yaml.CSafeLoader))
        self.vision, self.speech = cluster.namespace, cluster.new_namespace()
        self._renamed = {"ns-vision": self.vision, "ns-speech": self.speech}

    def objects(self, kind):
        return [self._translated(item) for item in self._objects if item["kind"] == kind]

    def restore(self):
        for (_kind, namespace), items in itertools.groupby(self._translated(self._objects), _kind_and_namespace):
            items = self._translated(list(items))
            old_uids = [item["metadata"].pop("uid") for item in items]
            listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(map(_creatable, items))})
            options = "-n", namespace or self.vision, "--validate=false", "-o=jsonpath={.metadata.uid} "
            new_uids = self._cluster.kubectl("create", *options, "-f", "-", stdin=listing).split()
            self._renamed |= zip(old_uids, new_uids, strict=True)
        for claim in self.objects("ResourceClaim"):
            self._set_status(claim, claim["status"])
        for tenant in self.objects("VirtualCluster"):
            # The scheduler works this figure out afresh. Its return shows that the status has been written again.
            self._set_status(tenant, tenant["status"] | {"used": 0})

    def _set_status(self, item, status):
        kind, namespace = _kind_and_namespace(item)
        options = "-n", namespace or self.vision, "--subresource=status", "--type=merge"
        self._cluster.kubectl("patch", kind, item["metadata"]["name"], *options, "-p", json.dumps({"status": status}))

    def _translated(self, value):
        text = json.dumps(value)
        for old, new in self._renamed.items():
            text = text.replace(old, new)
        return json.loads(text)


def _kind_and_namespace(item):
    return item["kind"], item["metadata"].get("namespace")


def _creatable(item):
    if item["kind"] == "Job":
        # Its pods are in the recording, so the Job controller must not make more.
        item["spec"]["managedBy"] = "example.com/nobody"
        del item["metadata"]["labels"], item["spec"]["template"]["metadata"]["labels"]
    return item


@pytest.fixture(params=RELEASES, ids=lambda file: file.stem)
def recording(request, cluster):
    definitions = [definition(kind) for kind in OPERATORS]
    names = [f"crd/{each['metadata']['name']}" for each in definitions]
    cluster.apply(*definitions)
    cluster.kubectl("wait", "--for=condition=Established", *names)
    cluster.kubectl("delete", "nodes,resourceslices", "--all", "--wait=false")
    recording = Recording(request.param, cluster)
    recording.restore()
    yield recording
    cluster.kubectl("delete", *names)


def placements(pods):
    """The UID, node and annotations of each pod that is not being deleted, less its protection and history's note."""

    def annotations(meta):
        return {
            key: value for key, value in meta.get("annotations", {}).items() if key not in (*ON_PODS, SET_BY_BERTH, RUN)
        }

    return {
        meta["name"]: (meta["uid"], each["spec"].get("nodeName"), annotations(meta))
        for each in pods
        if "deletionTimestamp" not in (meta := each["metadata"])
    }


def allocations(claims):
    return {each["metadata"]["uid"]: each["status"] for each in claims}


def test_an_upgrade_evicts_nothing_and_keeps_every_standing(cluster, recording):
    vision, speech = recording.vision, recording.speech

    def current(kind):
        return cluster.get(kind, namespace=vision) + cluster.get(kind, namespace=speech)

    def start(name, gpus):
        cluster.apply(pod(name, gpus, namespace=vision))
        cluster.wait(lambda: cluster.get("pod", name, namespace=vision)["spec"].get("nodeName"))
        return cluster.get("pod", name, namespace=vision)["metadata"]["annotations"]

    def next_worker_id(ray_cluster):
        manifest = json.dumps(worker(group("2x2x2", 2), "next", cluster=ray_cluster))
        admitted = cluster.kubectl("create", "-n", speech, "--dry-run=server", "-o=json", "-f", "-", stdin=manifest)
        return env_of(json.loads(admitted))["TPU_WORKER_ID"]

    cluster.start_webhook()
    cluster.start_berth()

    # The same gangs are in the same seats. A later release may add fields to the status.
    for tenant in recording.objects("VirtualCluster"):
        name, recorded = tenant["metadata"]["name"], tenant["status"]
        cluster.wait(lambda name=name: cluster.get("virtualcluster", name)["status"]["used"])
        for cell in recorded["cells"]:
            cell["gangs"] = sorted(map(nameless, cell["gangs"]))
        status = cluster.get("virtualcluster", name)["status"]
        assert {field: status.get(field) for field in recorded} == recorded

    # Once a new pod is bound, the scheduler has been through every pod that it found.
    start("newcomer", 0)
    before = placements(recording.objects("Pod"))
    assert placements(current("pods")).items() >= before.items()
    assert allocations(current("resourceclaims")) == allocations(recording.objects("ResourceClaim"))

    # The gangs that were already running are protected from scale-down too.
    cluster.wait(
        lambda: any(each["metadata"].get("annotations", {}).keys() >= ON_PODS.keys() for each in current("pods"))
    )

    # The guarantee still holds: to use its idle cell, a tenant evicts one borrower and nobody else.
    assert start("owner", 4)[STANDING] == "guaranteed"
    now = placements(current("pods"))
    assert [annotations[STANDING] for name, (_, _, annotations) in before.items() if name not in now] == ["borrowing"]

    # TPU worker ID 0 is taken in both RayClusters: reserved for a pod that has yet to appear, and held by tpu-a.
    assert next_worker_id("starting") == "1"
    cluster.kubectl("delete", "pod", "tpu-b", "-n", speech, "--force")
    assert next_worker_id("test-cluster") == "1"
