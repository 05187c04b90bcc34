"""The chart's admission policies. Each request that they refuse is first seen to succeed without them."""

import asyncio
import json
from collections import namedtuple

import pytest

from berth.kube.api import JSON, MERGE_PATCH, ApiError, connect
from berth.sandbox.chart import NAMESPACE, manifests, render
from berth.sandbox.lifecycle import Sandbox
from berth.translate.objects import names
from berth.translate.workloads.spec.annotations import WRITTEN_BY_BERTH
from tests.accounts import account
from tests.agents import IN_POOL, agent_node
from tests.build import cell, job, pod
from tests.claiming import resource, using, wanting, widget_class, widget_slice
from tests.live import Cluster, bound, virtual_cluster

TEAM, NODE, NEIGHBOUR = "vision", "agent-0", "agent-1"
PODS = f"/api/v1/namespaces/{TEAM}/pods"
CLAIMS = f"/apis/resource.k8s.io/v1/namespaces/{TEAM}/resourceclaims"
CONFIG_MAPS = f"/api/v1/namespaces/{TEAM}/configmaps"
JOBS = f"/apis/batch/v1/namespaces/{TEAM}/jobs"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
UNUSED_CLAIM = "berth-00000000-0000-0000-0000-000000000000"
OTHER = {"schedulerName": "elsewhere"}
GATED = {"schedulerName": "default-scheduler", "schedulingGates": [{"name": "gke.io/topology-aware-auto-g"}]}
HELD = {"schedulerName": "elsewhere", "schedulingGates": [{"name": "example.com/held"}]}
TERM = {
    "matchExpressions": [{"key": names.PINNED, "operator": "NotIn", "values": ["gate-g"]}],
    "matchFields": [{"key": "metadata.name", "operator": "In", "values": [NODE]}],
}
PIN = {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [TERM]}}}}

Request = namedtuple("Request", "who method path body", defaults=[None])
"""`<claim>`, anywhere in it, stands for the running pod's claim."""


def annotate(path, key, value="1", who="tenant", field="annotations"):
    return Request(who, "PATCH", path, {"metadata": {field: {key: value}}})


def create(*args, annotations=(), **options):
    manifest = pod("new", *args, **options)
    manifest["metadata"]["annotations"].update(annotations)
    return Request("tenant", "POST", PODS, manifest)


def bind(who, annotations, path=f"{PODS}/waiting/binding"):
    metadata = {"name": "waiting", "annotations": annotations}
    return Request(who, "POST", path, {"kind": "Binding", "metadata": metadata, "target": {"name": NODE}})


def pin(term):
    patch = {"metadata": {"annotations": {names.TERM: term}}, "spec": {**PIN, "schedulingGates": []}}
    return Request("scheduler", "PATCH", f"{PODS}/held", patch)


def join(entry, **spec):
    return create(spec={"resourceClaims": [{"name": entry, "resourceClaimName": "<claim>"}], **spec})


def claim_status(name, **status):
    return Request("controller", "PATCH", f"{CLAIMS}/{name}/status", {"status": status})


def claim(name):
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "anything"}}]
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
    return {**kind, "metadata": {"name": name, "namespace": TEAM}, "spec": {"devices": {"requests": requests}}}


def unprotect(name):
    return Request("tenant", "PATCH", f"{CLAIMS}/{name}", {"metadata": {"finalizers": None}})


def allocation(driver):
    return {"devices": {"results": [{"request": "gpu", "driver": driver, "pool": NODE, "device": "gpu-0"}]}}


def condition(node, who="agent"):
    status = {"conditions": [{"type": names.AGENT_CONDITION, "status": "False"}]}
    return Request(who, "PATCH", f"/api/v1/nodes/{node}/status", {"status": status})


def config_map(name, method="POST"):
    path = CONFIG_MAPS if method == "POST" else f"{CONFIG_MAPS}/{name}"
    return Request("webhook", method, path, {"metadata": {"name": name}, "data": {"0-0": "1"}})


RUNNING = f"{PODS}/running"
FORGED, FIXED, ONE_POD, OWN_NODE = "only Berth writes", "cannot change once", "is for one pod", "its own node"
REFUSED = {
    **{f"create with {key}": (create(spec=OTHER, annotations={key: "1"}), FORGED) for key in WRITTEN_BY_BERTH},
    **{f"set {key}": (annotate(RUNNING, key, "7"), FORGED) for key in WRITTEN_BY_BERTH},
    "create for Berth with its GPUs": (create(1, devices="0"), FORGED),
    "remove its GPUs": (annotate(RUNNING, names.GPUS, None), FORGED),
    "forge through status": (annotate(f"{RUNNING}/status", names.GPUS, "7", "controller"), FORGED),
    "forge through pods/binding": (bind("controller", {names.GPUS: "7"}), FORGED),
    "forge through bindings": (bind("controller", {names.GPUS: "7"}, f"/api/v1/namespaces/{TEAM}/bindings"), FORGED),
    "mark a Job as requeued": (annotate(f"{JOBS}/paused", names.REQUEUED_FOR), FORGED),
    **{
        f"change {key}": (annotate(RUNNING, key), FIXED)
        for key in (names.VIRTUAL_CLUSTER, names.GPU_MEMORY, names.MAX_RUNTIME, names.CAPACITY, names.GANG)
    },
    "drop its max-runtime": (annotate(RUNNING, names.MAX_RUNTIME, None), FIXED),
    "change Kueue's queue": (annotate(RUNNING, "kueue.x-k8s.io/queue-name", field="labels"), FIXED),
    "change Volcano's queue": (annotate(RUNNING, "scheduling.volcano.sh/queue-name"), FIXED),
    "create pinned": (create(spec={**OTHER, **PIN}), "only Berth pins"),
    "pin while gated": (Request("tenant", "PATCH", f"{PODS}/held", {"spec": PIN}), "only Berth pins"),
    "name its own node": (create(1, on=NODE), OWN_NODE),
    "join under another scheduler": (join(names.CLAIM, **OTHER), ONE_POD),
    "join with a node": (join("mine", nodeName=NODE, **OTHER), ONE_POD),
    "join under another entry": (join("mine"), ONE_POD),
    "join by reservation": (
        claim_status("<claim>", reservedFor=[{"resource": "pods", "name": "a", "uid": "a"}]),
        ONE_POD,
    ),
    "delete a claim": (Request("tenant", "DELETE", f"{CLAIMS}/<claim>"), FORGED),
    "delete every claim": (Request("tenant", "DELETE", CLAIMS), FORGED),
    "remove a finalizer": (Request("tenant", "PATCH", f"{CLAIMS}/<claim>", {"metadata": {"finalizers": []}}), FORGED),
    "unprotect a claim in use": (unprotect("in-use"), "its finalizer must stay"),
    "take a claim's name": (Request("tenant", "POST", CLAIMS, claim(UNUSED_CLAIM)), FORGED),
    "allocate Berth's devices": (
        claim_status("berth-own", allocation=allocation(names.DRIVER)),
        "only Berth allocates",
    ),
    "write a neighbour's status": (condition(NEIGHBOUR), OWN_NODE),
    "label its node": (annotate(f"/api/v1/nodes/{NODE}/status", "pool", who="agent", field="labels"), OWN_NODE),
    "delete a neighbour's slice": (Request("agent", "DELETE", f"{SLICES}/{NEIGHBOUR}-gpus"), OWN_NODE),
    "publish for a neighbour": (Request("agent", "POST", SLICES, agent_node("agent-2")[1]), OWN_NODE),
    "delete a pod elsewhere": (Request("agent", "DELETE", f"{PODS}/waiting"), OWN_NODE),
    "act with no node": (condition(NODE, "nodeless agent"), "names no node"),
    "create another's ConfigMap": (config_map("settings"), "berth-tpu-ids-*"),
    "overwrite another's ConfigMap": (config_map("kube-root-ca.crt", "PUT"), "berth-tpu-ids-*"),
    "bind late": (bind("scheduler", {names.TERM: "0"}), "term is over"),
    "bind with no term": (bind("scheduler", {}), "term is over"),
    "pin late": (pin("0"), "term is over"),
}
ALLOWED = {
    "annotate a running pod": annotate(RUNNING, "example.com/note"),
    "label a running pod": annotate(RUNNING, "note", field="labels"),
    "reword a pod that waits": annotate(f"{PODS}/waiting", names.CAPACITY, "borrowed"),
    "reword another scheduler's pod": annotate(f"{PODS}/foreign", "kueue.x-k8s.io/queue-name", field="labels"),
    "name a node without Berth": create(on=NODE, spec=OTHER),
    "use a claim of one's own": create(
        spec={"resourceClaims": [{"name": "a", "resourceClaimName": "berth-own"}], **OTHER}
    ),
    "delete a claim of one's own": Request("tenant", "DELETE", f"{CLAIMS}/berth-own"),
    "unprotect a claim that no pod uses": unprotect("berth-own"),
    "label a claim in use": annotate(f"{CLAIMS}/in-use", "note", field="labels"),
    "allocate other devices": claim_status("berth-own", allocation=allocation("example.com")),
    "report a status": Request("controller", "PATCH", f"{RUNNING}/status", {"status": {"message": "well"}}),
    "bind for another scheduler": bind("controller", {}),
    "release a claim": claim_status("<claim>", reservedFor=None, allocation=None),
    "collect a claim": Request("collector", "DELETE", f"{CLAIMS}/<claim>"),
    "write its own status": condition(NODE),
    "delete its own slice": Request("agent", "DELETE", f"{SLICES}/{NODE}-gpus"),
    "delete a pod on its node": Request("agent", "DELETE", RUNNING),
    "reserve TPU worker IDs": config_map("berth-tpu-ids-0"),
    "read a pod after a failed bind": Request("scheduler", "GET", RUNNING),
    "bind in this term": bind("scheduler", {names.TERM: "1"}),
    "pin in this term": pin("1"),
}


class Stage:
    """A scheduler and a webhook under their own accounts, and a tenant's pod that runs with a claim."""

    def __init__(self, cluster, directory):
        self.cluster, self._directory = cluster, directory
        values = {"image": "example", "agent": {"enabled": True, **IN_POOL}}
        chart = manifests(render(values))
        self.policies = [each for each in chart if each["kind"].startswith("ValidatingAdmissionPolicy")]
        for name in (NAMESPACE, TEAM):
            cluster.kubectl("create", "namespace", name)
        cluster.namespace = TEAM
        cluster.apply(*(each for each in chart if "Role" in each["kind"] or each["kind"] == "ServiceAccount"))
        cluster.apply(*agent_node(NODE), *agent_node(NEIGHBOUR))
        cluster.apply(
            virtual_cluster(
                TEAM, TEAM, cell(8, nodeSelector=IN_POOL["nodeSelector"]), skus=[{"name": "one", "gpus": 1}]
            ),
            virtual_cluster("speech", "speech", cell(8)),
        )
        self.users = self._make_users()
        cluster.start_webhook(f"--kubeconfig={self.users['webhook']}")
        cluster.start_berth(f"--kubeconfig={self.users['scheduler']}", "--gke-gate")
        on_node = {"nodeSelector": {"kubernetes.io/hostname": NODE}}
        cluster.apply(
            pod("running", 1, spec=on_node, max_runtime="1h"),
            pod("waiting", 16),
            pod("held", spec=HELD),
            pod("foreign", on="cpu-0", spec=OTHER),
            job("paused", 1, job_spec={"suspend": True}),
            claim("berth-own"),
            widget_class(),
            widget_slice(NEIGHBOUR, 2),
            resource("ResourceClaim", "in-use", wanting()),
            pod("widgets", spec=using(claims=["in-use"], widgets=1)),
        )
        cluster.wait(lambda: bound(cluster, "widgets"))
        (self.running,) = cluster.wait(lambda: bound(cluster, "running"))
        self.claim = self.running["spec"]["resourceClaims"][0]["resourceClaimName"]

    def refusal(self, request):
        """What the API server says against a dry run of it, or None."""
        who, method, path, body = json.loads(json.dumps(request).replace("<claim>", self.claim))
        options = {"content_type": MERGE_PATCH if method == "PATCH" else JSON, "params": {"dryRun": "All"}}

        async def send():
            async with connect(self.users[who]) as api:
                await api.request(method, path, body, **options)

        try:
            asyncio.run(send())
        except ApiError as error:
            return str(error)
        return None

    def as_tenant(self, *manifests):
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        return self.cluster.try_kubectl("create", f"--kubeconfig={self.users['tenant']}", "-f", "-", stdin=listing)

    def _make_users(self):
        def user(name, *roles, **options):
            return account(self.cluster, self._directory, name, *roles, **options)

        subresources = ["pods/status", "pods/binding", "bindings", "resourceclaims/status"]
        rule = {"apiGroups": ["*"], "resources": subresources, "verbs": ["*"]}
        kind = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole"}
        self.cluster.apply({**kind, "metadata": {"name": "subresources"}, "rules": [rule]})
        on_node = "--bound-object-kind=Node", f"--bound-object-name={NODE}"
        return {
            "tenant": user("tenant", "edit"),
            "controller": user("controller", "subresources"),
            # The sandbox's own controllers are administrators. Elsewhere they have accounts like this.
            "collector": user("namespace-controller", namespace="kube-system"),
            "scheduler": user("berth-scheduler", namespace=NAMESPACE),
            "webhook": user("berth-webhook", namespace=NAMESPACE),
            "agent": user("berth-agent", namespace=NAMESPACE, token_flags=on_node),
            "nodeless agent": user("berth-agent", namespace=NAMESPACE),
        }


@pytest.fixture(scope="module")
def stage(binaries, tmp_path_factory):
    """On a control plane of its own: an API server stops watching a policy's parameter once the policy is deleted."""
    directory = tmp_path_factory.mktemp("policies")
    sandbox = Sandbox(directory / "sandbox")
    sandbox.up(with_berth=False)
    try:
        cluster = Cluster(sandbox.kubeconfig, binaries, directory)
        try:
            stage = Stage(cluster, directory)
            stage.unguarded = {name: stage.refusal(request) for name, (request, _) in REFUSED.items()}
            cluster.apply(*stage.policies)
            cluster.wait(lambda: stage.refusal(REFUSED["bind late"][0]))
            yield stage
        finally:
            cluster._stop(*cluster._programs)
    finally:
        sandbox.down()


@pytest.mark.parametrize("name", REFUSED)
def test_refused_and_only_because_of_the_policies(stage, name):
    request, words = REFUSED[name]
    assert stage.unguarded[name] is None
    assert words in (stage.refusal(request) or "it was allowed")


@pytest.mark.parametrize("name", ALLOWED)
def test_still_allowed(stage, name):
    assert stage.refusal(ALLOWED[name]) is None


def test_a_copy_is_told_what_to_remove_and_then_gets_a_claim_of_its_own(stage):
    copy = stage.cluster.get("pod", "running")
    copy["metadata"] = {"name": "copy", "annotations": copy["metadata"]["annotations"]}
    said = stage.as_tenant(copy).stderr
    assert "if this is a copy of a pod, remove those annotations and spec.nodeName" in said

    del copy["spec"]["nodeName"]
    copy["metadata"]["annotations"] = {
        key: text for key, text in copy["metadata"]["annotations"].items() if key not in said
    }
    assert stage.as_tenant(copy).stderr == ""
    (placed,) = stage.cluster.wait(lambda: bound(stage.cluster, "copy"))
    assert placed["spec"]["resourceClaims"][0]["resourceClaimName"] != stage.claim


def test_only_the_list_of_namespaces_opens_a_virtual_cluster(stage):
    for words in ({"virtual_cluster": "speech"}, {"labels": {"kueue.x-k8s.io/queue-name": "speech"}}):
        assert "does not list namespace vision" in stage.as_tenant(pod("guest", 1, **words)).stderr
    opening = {"spec": {"namespaces": [TEAM]}}
    path = "/apis/berth.dev/v1alpha1/virtualclusters/speech"
    assert "cannot patch" in stage.refusal(Request("tenant", "PATCH", path, opening))

    # The webhook sees neither an edit nor a pod that has only GKE's gate.
    cluster = stage.cluster
    assert stage.as_tenant(pod("guest", 1, spec=GATED, gang_size=1, virtual_cluster="speech")).stderr == ""
    cluster.wait(lambda: "does not list namespace vision" in cluster.kubectl("describe", "pod", "guest"))
    assert not bound(cluster, "guest")


def test_work_runs_from_start_to_end_under_the_policies(stage):
    cluster = stage.cluster
    done = stage.as_tenant(
        job("train", 2, sku="one", sleep=1, spec=IN_POOL),
        pod("gated", 1, spec=GATED, gang_size=1),
        pod("plain", spec={"schedulerName": "default-scheduler"}),
    )
    assert done.returncode == 0, done.stderr
    cluster.wait(lambda: bound(cluster, "gated") and bound(cluster, "plain"))
    cluster.wait(lambda: cluster.get("job", "train")["status"].get("succeeded") == 2)
    workers = bound(cluster, "train")
    assert all(
        {names.SKU_APPLIED, names.GPUS, names.STANDING} <= each["metadata"]["annotations"].keys() for each in workers
    )
    claims = [each["spec"]["resourceClaims"][0]["resourceClaimName"] for each in workers]
    cluster.kubectl("delete", f"--kubeconfig={stage.users['tenant']}", "job", "train")
    cluster.wait(lambda: not bound(cluster, "train") and not any(cluster.get("resourceclaim", name) for name in claims))
    assert "denied request" not in cluster.berth_log()


def test_a_new_leader_binds_and_its_predecessor_cannot(stage):
    cluster = stage.cluster
    cluster.stop_berth()
    cluster.start_berth(f"--kubeconfig={stage.users['scheduler']}")
    assert stage.as_tenant(pod("later", 1)).returncode == 0
    (later,) = cluster.wait(lambda: bound(cluster, "later"))
    assert later["metadata"]["annotations"][names.TERM] == "2"
    assert "term is over" in stage.refusal(ALLOWED["bind in this term"])


def test_the_policy_with_a_parameter_outlasts_the_release(stage):
    kept = [each for each in stage.policies if "helm.sh/resource-policy" in each["metadata"].get("annotations", {})]
    assert kept == [each for each in stage.policies if {"paramKind", "paramRef"} & each["spec"].keys()]
    assert len(kept) == 2
