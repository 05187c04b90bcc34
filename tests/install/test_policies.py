"""The chart's admission policies. Each request that they refuse is first seen to succeed without them."""

import asyncio
import json
import re

import pytest

from berth.kube.api import JSON, MERGE_PATCH, ApiError, Term, connect
from berth.sandbox.chart import NAMESPACE, manifests, render
from berth.sandbox.lifecycle import Sandbox
from berth.scheduler.writes import delete_pod
from berth.translate.nodes.idle_pods import IDLE_PODS
from berth.translate.nodes.protection import ON_NODES
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from tests.accounts import account
from tests.agents import IN_POOL, agent_node
from tests.build import cell, job, node, pod
from tests.claiming import resource, using, wanting, widget_class, widget_slice
from tests.install.requests import (
    ALLOWED,
    GATED,
    HELD,
    JOBS,
    NEIGHBOUR,
    NODE,
    OTHER,
    OUTSIDE,
    REFUSED,
    SLICES,
    TEAM,
    UNUSED_CLAIM,
    Request,
    allocation,
    annotate,
    claim,
    evict,
)
from tests.live import Cluster, bound, virtual_cluster
from tests.operators.manifests import definition

DEFAULT = {"schedulerName": "default-scheduler"}
RBAC = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole"}


class Stage:
    """A scheduler and a webhook under their own accounts, and a tenant's pod that runs with a claim."""

    def __init__(self, cluster, directory):
        self.cluster, self._directory = cluster, directory
        values = {"image": "example", "gkeGate": True, "agent": {"enabled": True, **IN_POOL}}
        chart = manifests(render(values))
        self.policies = [each for each in chart if each["kind"].startswith("ValidatingAdmissionPolicy")]
        for name in (NAMESPACE, TEAM, OUTSIDE):
            cluster.kubectl("create", "namespace", name)
        cluster.namespace = TEAM
        cluster.apply(*(each for each in chart if "Role" in each["kind"] or each["kind"] == "ServiceAccount"))
        cluster.apply(*agent_node(NODE), *agent_node(NEIGHBOUR), node("plugin", model="L4"))
        self._make_other_kinds()
        cluster.apply(
            virtual_cluster(
                TEAM, TEAM, cell(8, nodeSelector=IN_POOL["nodeSelector"]), skus=[{"name": "one", "gpus": 1}]
            ),
            virtual_cluster("speech", "speech", cell(8)),
        )
        self.users = self._make_users()
        cluster.start_webhook(f"--kubeconfig={self.users['webhook']}")
        cluster.start_berth(f"--kubeconfig={self.users['scheduler']}", "--namespace=berth-system", "--gke-gate")
        on_node = {"nodeSelector": {"kubernetes.io/hostname": NODE}}
        cluster.apply(
            pod("running", 1, spec=on_node, max_runtime="1h"),
            pod("waiting", 16),
            pod("held", cpu=1, spec=HELD),
            pod("at-the-gate", 16, spec=GATED, gang_size=1),
            pod("foreign", 1, on="plugin", spec=OTHER),
            pod("doomed", on="cpu-0", spec=OTHER, annotations={"scheduler.berth.dev/deleted-in-term": "0"}),
            job("at-work", 1),
            claim("allocated"),
            job("paused", 1, job_spec={"suspend": True}),
            claim("berth-own"),
            *(claim(name, OUTSIDE) for name in ("berth-own", UNUSED_CLAIM)),
            widget_class(),
            widget_slice(NEIGHBOUR, 2),
            resource("ResourceClaim", "in-use", wanting()),
            pod("widgets", spec=using(claims=["in-use"], widgets=1)),
        )
        cluster.kubectl("create", "cronjob", "nightly", "--image=example", "--schedule=0 0 29 2 *")
        cluster.wait(lambda: bound(cluster, "widgets"))
        cluster.wait(lambda: cluster.get("job", "at-work")["status"].get("ready"))
        self._set_status("resourceclaim/allocated", allocation=allocation("gpu.nvidia.com"))
        self._set_status(f"resourceclaim/{UNUSED_CLAIM}", f"--namespace={OUTSIDE}", allocation=allocation(names.DRIVER))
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

    def _make_other_kinds(self):
        """A JobSet and PodGroups that say what their controllers would."""
        jobsets = definition("JobSet")
        text = json.dumps(jobsets).replace("jobset.x-k8s.io", "scheduling.volcano.sh").replace("v1alpha2", "v1beta1")
        self.cluster.apply(jobsets, json.loads(text.replace("JobSet", "PodGroup").replace("jobsets", "podgroups")))
        self.cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "spec": {"minMember": 2}}
        self.cluster.apply(
            {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": "at-work"}, "spec": {}},
            *(group | {"metadata": {"name": name}} for name in ("at-work", "waiting")),
        )
        self._set_status("jobset/at-work", replicatedJobsStatus=[{"name": "w", "ready": 1}])
        self._set_status("podgroup/at-work", phase="Running")

    def _set_status(self, name, *flags, **status):
        self.cluster.kubectl(
            "patch", name, *flags, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
        )

    def _make_users(self):
        def user(name, *roles, **options):
            return account(self.cluster, self._directory, name, *roles, **options)

        subresources = ["pods/status", "pods/binding", "bindings", "resourceclaims/status"]
        roles = {"subresources": subresources, "operated": ["jobsets", "podgroups"], "evicts": ["pods/eviction"]}
        for name, resources in roles.items():
            rule = {"apiGroups": ["*"], "resources": resources, "verbs": ["*"]}
            self.cluster.apply({**RBAC, "metadata": {"name": name}, "rules": [rule]})
        # Even an agent that was given the right is refused.
        self.cluster.kubectl(
            "create", "rolebinding", "evicts", "--clusterrole=evicts", f"--serviceaccount={NAMESPACE}:berth-agent"
        )
        on_node = "--bound-object-kind=Node", f"--bound-object-name={NODE}"
        return {
            "tenant": user("tenant", "edit", "operated"),
            "operator": self.cluster.kubeconfig,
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
            # The API server looks for new kinds of parameter only twice a minute.
            for name in ("bind late", "edit a running PodGroup", "take a GPU by naming a node"):
                cluster.wait(lambda name=name: stage.refusal(REFUSED[name][0]), timeout=60)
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
    cluster.wait(lambda: set(ON_NODES) <= cluster.get("node", NODE)["metadata"].get("annotations", {}).keys())
    assert not re.search("denied request|is forbidden", cluster.berth_log())


def test_an_agent_reports_idle_pods_for_its_own_node_alone(stage):
    def report(node):
        found = stage.cluster.get("resourceslice", f"{node}-gpus")
        found["metadata"].setdefault("annotations", {})[IDLE_PODS] = "{}"
        return stage.refusal(Request("agent", "PUT", f"{SLICES}/{node}-gpus", found))

    assert report(NODE) is None
    assert "its own node" in report(NEIGHBOUR)


def test_what_a_team_runs_through_kube_scheduler_does_not_keep_another_from_its_seat(stage):
    cluster, here = stage.cluster, {"nodeSelector": {"kubernetes.io/hostname": "seat"}}
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    owner = cluster.new_namespace()
    cluster.apply(urgent, node("seat"), virtual_cluster("audio", owner, cell(8, **here)))

    def events(name):
        return cluster.kubectl("get", "events", f"--field-selector=involvedObject.name={name}")

    template = pod("daemon", 1, labels={"app": "daemon"}, spec={**DEFAULT, **here, "restartPolicy": "Always"})
    spec = {
        "selector": {"matchLabels": {"app": "daemon"}},
        "template": {key: template[key] for key in ("metadata", "spec")},
    }
    daemons = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "daemon"}, "spec": spec}
    assert stage.as_tenant(daemons, job("hog", 1, cpu=60, spec=DEFAULT | here)).stderr == ""
    cluster.wait(lambda: "only Berth gives out" in events("daemon") and bound(cluster, "hog"))

    cluster.apply(pod("owner", 8, cpu=60, namespace=owner))
    (placed,) = cluster.wait(lambda: bound(cluster, namespace=owner))
    assert (placed["spec"]["nodeName"], placed["metadata"]["annotations"][names.STANDING]) == ("seat", "guaranteed")
    assert not bound(cluster, "hog")
    cluster.wait(lambda: "Insufficient cpu" in cluster.kubectl("describe", "pods", "-l", "job-name=hog"))

    assert stage.as_tenant(pod("bully", cpu=60, spec={**DEFAULT, **here, "priorityClassName": "urgent"})).stderr == ""
    log = cluster.kubeconfig.parent / "logs" / "kube-scheduler.log"
    cluster.wait(lambda: "no other scheduler may preempt" in log.read_text())
    assert "deletionTimestamp" not in cluster.get("pod", "owner", namespace=owner)["metadata"]
    cluster.kubectl("delete", "pod/bully", "daemonset/daemon", "job/hog")


def test_a_tenant_cannot_grow_a_running_pod(stage):
    assert (
        stage.cluster.try_kubectl(
            "auth", "can-i", "patch", "pods", "--subresource=resize", f"--kubeconfig={stage.users['tenant']}"
        ).stdout
        == "no\n"
    )


def test_a_new_leader_binds_and_evicts_and_its_predecessor_cannot(stage):
    cluster = stage.cluster
    cluster.stop_berth()
    cluster.start_berth(f"--kubeconfig={stage.users['scheduler']}", "--namespace=berth-system")
    assert stage.as_tenant(pod("later", 1)).returncode == 0
    (later,) = cluster.wait(lambda: bound(cluster, "later"))
    assert later["metadata"]["annotations"][names.TERM] == "2"
    assert "term is over" in stage.refusal(ALLOWED["bind in this term"])

    async def eviction(api):
        await api.request(*evict("scheduler", "later")[1:])

    async def deletion(api):
        await delete_pod(api, from_document(later, Pod))

    async def in_term(number, write):
        """As a leader whose clock says that it has time left."""
        async with connect(stage.users["scheduler"], term=Term(number, lambda: 30)) as api:
            await write(api)

    for write in (eviction, deletion):
        with pytest.raises(ApiError, match="term is over"):
            asyncio.run(in_term(1, write))
    assert "deletionTimestamp" not in cluster.get("pod", "later")["metadata"]
    asyncio.run(in_term(2, deletion))
    assert stage.as_tenant(pod("brief", 1, max_runtime="1s")).returncode == 0
    cluster.wait(lambda: not cluster.get("pod", "later") and not cluster.get("pod", "brief"))


def test_a_workloads_user_stays_whether_or_not_the_webhook_answers(stage):
    cluster, path = stage.cluster, f"{JOBS}/paused"
    user = cluster.get("job", "paused")["metadata"]["annotations"][names.USER]
    cluster.kubectl("annotate", f"--kubeconfig={stage.users['tenant']}", "--overwrite", "job/paused", f"{names.USER}=1")
    assert cluster.get("job", "paused")["metadata"]["annotations"][names.USER] == user
    cluster.stop_webhook()
    for value in ("1", None):
        cluster.wait(
            lambda value=value: "says who created this" in (stage.refusal(annotate(path, names.USER, value)) or "")
        )


def test_the_policy_that_reads_the_lease_outlasts_the_release(stage):
    kept = [each for each in stage.policies if "helm.sh/resource-policy" in each["metadata"].get("annotations", {})]
    assert kept == [each for each in stage.policies if each["metadata"]["name"].startswith("berth-term")]
    assert len(kept) == 2


def test_a_team_is_held_before_its_namespace_is_labelled_and_while_no_virtual_cluster_can_be_listed(stage):
    cluster = stage.cluster

    def all_refused():
        tried = (REFUSED[name] for name in ("take a GPU by naming a node", "edit a running PodGroup"))
        return all(words in (stage.refusal(request) or "") for request, words in tried)

    def label():
        return cluster.get("namespace", TEAM)["metadata"]["labels"].get(names.TEAM_LABEL)

    assert (label(), names.TEAM_LABEL in cluster.get("namespace", OUTSIDE)["metadata"]["labels"]) == (TEAM, False)
    cluster._stop(*cluster._programs)
    cluster.kubectl("label", "namespace", TEAM, f"{names.TEAM_LABEL}-")
    cluster.wait(all_refused, timeout=60)
    cluster.kubectl("delete", "crd", "virtualclusters.berth.dev")
    cluster.wait(lambda: not stage.refusal(REFUSED["take a GPU by naming a node"][0]))
    cluster.kubectl("label", "namespace", TEAM, f"{names.TEAM_LABEL}={TEAM}")
    cluster.wait(all_refused)
