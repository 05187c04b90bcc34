"""One installation from start to end, on a control plane of its own. The tests are its steps, in order."""

import asyncio
import json
import shutil
import ssl
import tempfile
from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import pytest
import yaml

from berth.kube.api import Term, connect
from berth.sandbox.chart import CHART, helm
from berth.sandbox.control_plane import LOOPBACK, free_ports
from berth.sandbox.fleet import cpu_node
from berth.sandbox.lifecycle import Sandbox
from berth.scheduler import api_service
from berth.serving.certificates import Authority, expiry
from berth.translate.nodes.marks import SUSPECT
from berth.translate.nodes.protection import ON_NODES, ON_PODS, node_changes
from berth.translate.objects.names import AGENT_CONDITION, CERTIFICATE_EXPIRES, GPUS, SKU_APPLIED, TEAM_LABEL
from berth.translate.objects.reports_api import API_SERVICE
from tests.accounts import account, reader
from tests.agent.cgroup_trees import Tree
from tests.agent.test_agent import DRA, encode
from tests.build import job, pod
from tests.command import berth
from tests.fake_nvml.machines import FakeNvml, dgx1
from tests.install.pods import NAMESPACE, LocalPods
from tests.live import Cluster, bound, names_of, virtual_cluster

NODE = "with-agent"
DEFINITION = "virtualclusters.berth.dev"
UNNAMED = {"schedulerName": "default-scheduler"}
ON_THE_NODE = {"nodeSelector": {"kubernetes.io/hostname": NODE}}


class Installation:
    def __init__(self, cluster, directory):
        self.cluster, self.pods = cluster, LocalPods(cluster, directory)
        *self.ports, self.api_port = free_ports(3)
        self.tree = Tree(self.pods.host("/host/cgroup"))
        self.tree.write(self.tree.kubepods, 0, cap=1000)
        self.values = directory / "values.yaml"
        agent = {"enabled": True, **ON_THE_NODE}
        webhook = {"url": f"https://{LOOPBACK}:{self.ports[0]}", "apiPort": self.api_port}
        self.values.write_text(json.dumps({"agent": agent, "webhook": webhook}))

    def run(self, *arguments):
        return berth(*arguments, "--kubeconfig", self.cluster.kubeconfig)

    def install(self, *flags):
        return self.run("install", "--image=example.com/berth:1", "--values", self.values, *flags)

    def helm(self, *arguments):
        return helm(*arguments, f"--namespace={NAMESPACE}", f"--kubeconfig={self.cluster.kubeconfig}")

    def start_webhooks(self):
        for number, (each, port) in enumerate(zip(self.pods.of("webhook"), self.ports, strict=True)):
            own = [f"--api-port={free_ports(1)[0]}"] * number  # The API server calls the first.
            self.pods.start(f"webhook-{number}", each, f"--host={LOOPBACK}", f"--port={port}", *own)

    def finding(self, check):
        findings = json.loads(self.run("doctor", "-ojson").stdout)["findings"]
        return next((each["text"] for each in findings if each["check"] == check), "")

    def start_scheduler(self):
        self.pods.start("scheduler", self.pods.of("scheduler")[0])

    def start_agent(self):
        self.pods.start("agent", *self.pods.of("agent"), f"--node={NODE}")

    def served(self):
        """Each replica's certificate."""
        return {ssl.get_server_certificate((LOOPBACK, port), timeout=10).encode() for port in self.ports}

    def secret(self):
        data = self.cluster.get("secret", "berth-webhook", namespace=NAMESPACE)["data"]
        return {key: b64decode(value) for key, value in data.items()}

    def agents_condition(self):
        conditions = self.cluster.get("node", NODE)["status"]["conditions"]
        return next((each for each in conditions if each["type"] == AGENT_CONDITION), None)


@pytest.fixture(scope="module")
def site(binaries, tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.up(with_berth=False)
    try:
        cluster = Cluster(sandbox.kubeconfig, binaries, tmp_path_factory.mktemp("logs"))
        cluster.kubectl("delete", "crd", DEFINITION)
        cluster.apply(cpu_node(NODE))
        status = {"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://2.1.0"}}}
        cluster.kubectl("patch", "node", NODE, "--subresource=status", "-p", json.dumps(status))
        with tempfile.TemporaryDirectory() as short_enough_for_a_socket:
            yield Installation(cluster, Path(short_enough_for_a_socket))
            cluster._stop(*cluster._programs)
    finally:
        sandbox.down()


def is_complete(cluster, name):
    conditions = cluster.get("job", name)["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Complete", "True") for each in conditions)


def test_a_berth_that_helm_did_not_install_is_left_alone(site):
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    site.cluster.apply({**kind, "metadata": {"name": "berth"}})
    refused = site.install()
    site.cluster.kubectl("delete", "mutatingwebhookconfiguration", "berth")
    assert (refused.returncode, "Helm did not install" in refused.stderr) == (1, True), refused.stderr
    assert not site.cluster.get("crd", DEFINITION)


def test_install_fails_until_berth_is_at_work_and_can_be_run_again(site, monkeypatch):
    early = site.install("--timeout=1s")
    assert early.returncode == 1, early.stderr
    assert "berth: not ready after 1s: " in early.stderr

    nvml = FakeNvml(site.pods.host("nvml.json"), dgx1())
    for name, value in nvml.env.items():
        monkeypatch.setenv(name, value)
    site.pods.host("/etc/cdi").mkdir(parents=True)
    spec = {"kind": "nvidia.com/gpu", "devices": [{"name": uuid} for uuid in nvml.uuids]}
    site.pods.host("/etc/cdi/nvidia.yaml").write_text(yaml.safe_dump(spec))
    site.start_agent()
    site.start_scheduler()
    site.start_webhooks()

    pods, secret = names_of(site.cluster.pods(NAMESPACE)), site.secret()
    again = site.install()
    assert (again.returncode, again.stderr.splitlines()[-1]) == (0, "Berth is ready."), again.stderr
    assert (names_of(site.cluster.pods(NAMESPACE)), site.secret()) == (pods, secret)
    assert "Berth is installed in berth-system; give" in site.install("--namespace=second").stderr


def test_with_only_their_own_tokens_the_parts_run_a_job_through_an_eviction(site):
    cluster = site.cluster
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    team = virtual_cluster("vision", cluster.namespace, skus=[{"name": "half", "gpus": 4, "cpu": 1, "memory": "1Gi"}])
    cluster.apply(urgent, team, job("train", 2, sku="half", spec=ON_THE_NODE, job_spec={"backoffLimit": 0}))
    first, _ = cluster.wait(lambda: len(found := bound(cluster, "train")) == 2 and found)
    assert first["metadata"]["annotations"][SKU_APPLIED] == "1 x half"

    claim = cluster.get("resourceclaim", first["spec"]["resourceClaims"][0]["resourceClaimName"])["metadata"]
    request = encode((1, encode(*enumerate((claim[key].encode() for key in ("namespace", "uid", "name")), 1))))
    with grpc.insecure_channel(f"unix:{site.pods.host('/var/lib/kubelet/plugins_registry/gpu.berth.dev.sock')}") as to:
        answer = to.unary_unary(DRA + "NodePrepareResources")(request, timeout=20)
    assert answer.count(b"nvidia.com/gpu=GPU-") == len(first["metadata"]["annotations"][GPUS].split(",")) == 4

    cluster.apply(job("urgent", 1, 8, sleep=1, spec={**ON_THE_NODE, "priorityClassName": "urgent"}))
    cluster.wait(lambda: is_complete(cluster, "urgent"))
    resumed = cluster.wait(lambda: len(found := bound(cluster, "train")) == 2 and found)
    assert first["metadata"]["name"] not in names_of(resumed)
    cluster.kubectl("delete", "job", "train")
    assert "status" in cluster.get("virtualcluster", "vision")
    assert [line for line in cluster.berth_log().splitlines() if "forbidden" in line or "denied" in line] == []


def test_with_no_storage_class_doctor_says_so_and_the_runs_are_there_once_the_recorder_is(site, tmp_path):
    cluster, address = site.cluster, f"{LOOPBACK}:{free_ports(1)[0]}"
    assert "the cluster has no default StorageClass" in site.finding("recorder")

    volume = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "10Gi"}, "hostPath": {"path": "/unused"}}
    volume["claimRef"] = {"namespace": NAMESPACE, "name": "berth-recorder"}
    cluster.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "history"}, "spec": volume})
    site.pods.start("recorder", *site.pods.of("recorder"), f"--listen={address}", f"--url=https://{address}")
    tenant = account(cluster, tmp_path, "ada", "view")

    def outcomes():
        runs = json.loads(berth("history", "-ojson", "--kubeconfig", tenant).stdout or "{}").get("runs", ())
        return [(each["name"], each["outcome"]) for each in runs]

    cluster.wait(lambda: outcomes() == [("train", "evicted"), ("urgent", "succeeded"), ("train", "deleted")])
    assert site.finding("recorder") == "History is being recorded."
    site.pods.stop("recorder")
    assert [line for line in cluster.berth_log().splitlines() if "forbidden" in line or "denied" in line] == []


def test_the_status_is_for_those_who_may_view_a_namespace_and_needs_no_recorder(site, tmp_path):
    def may(verb, name, namespace):
        return site.cluster.try_kubectl("auth", "can-i", "--as=someone", verb, name, "-n", namespace).returncode == 0

    assert site.cluster.get("configmap", "berth-status", namespace=NAMESPACE)
    assert not may("get", "lease/berth", "kube-system")
    assert not may("get", "configmap/berth-status", NAMESPACE)
    assert not may("list", "summaries.reports.berth.dev", site.cluster.namespace)
    shown = berth("status", "--kubeconfig", account(site.cluster, tmp_path, "bo", "edit"))
    assert (shown.returncode, "vision" in shown.stdout) == (0, True), shown.stderr


def test_the_lease_is_renewed_at_the_priority_of_leader_election(site, tmp_path):
    kubeconfig = account(site.cluster, tmp_path, "berth-scheduler", namespace=NAMESPACE)
    level = site.cluster.get("prioritylevelconfiguration", "leader-election")["metadata"]["uid"]

    def headers(path):
        return site.cluster.try_kubectl("get", "--raw", path, "-v=8", f"--kubeconfig={kubeconfig}").stderr

    assert level in headers("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/berth")
    assert level not in headers("/api/v1/nodes")


def test_a_labelled_namespace_sends_its_pods_to_berth(site):
    cluster, labelled = site.cluster, site.cluster.new_namespace()
    cluster.kubectl("label", "namespace", labelled, "kube-system", NAMESPACE, "berth.dev/enabled=true")

    def scheduler_of(item, namespace=labelled):
        options = "--dry-run=server", "-o=jsonpath={.spec.schedulerName}"
        return cluster.kubectl("create", "-n", namespace, "-f", "-", *options, stdin=json.dumps(item))

    plain, daemon = pod("plain", spec=UNNAMED), pod("daemon", spec=UNNAMED)
    daemon["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1"}]
    gated = pod("gated", spec={**UNNAMED, "schedulingGates": [{"name": "gke.io/topology-aware-auto-x"}]})
    assert {scheduler_of(plain, each) for each in (cluster.namespace, "kube-system", NAMESPACE)} == {
        "default-scheduler"
    }
    assert {scheduler_of(each) for each in (daemon, gated, pod("static", on=NODE, spec=UNNAMED))} == {
        "default-scheduler"
    }
    assert scheduler_of(pod("other", spec={"schedulerName": "other"})) == "other"

    cluster.apply(job("adopted", 2, 8, namespace=labelled, sleep=1, spec=UNNAMED))
    for each in cluster.wait(lambda: len(found := bound(cluster, namespace=labelled)) == 2 and found):
        assert (each["spec"]["schedulerName"], len(each["spec"]["resourceClaims"])) == ("berth", 1)


def test_a_certificate_near_its_end_is_renewed_and_no_call_fails(site):
    cluster, authority = site.cluster, Authority("ageing", timedelta(days=2))
    before, ageing = site.secret(), authority.server("webhook", LOOPBACK)
    assert site.served() == {before["tls.crt"]}
    data = {"tls.crt": b64encode(ageing.certificate).decode(), "tls.key": b64encode(ageing.key).decode()}
    cluster.kubectl("patch", "secret", "-n", NAMESPACE, "berth-webhook", "-p", json.dumps({"data": data}))

    def renewed():
        cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod("meanwhile")))
        return site.served() == {site.secret()["tls.crt"]}

    cluster.wait(renewed)
    after = site.secret()
    ends = expiry(after["tls.crt"])
    assert after["ca.crt"] != before["ca.crt"]
    assert ends > datetime.now(UTC) + timedelta(days=300)
    configuration = cluster.get("mutatingwebhookconfiguration", "berth")
    assert datetime.fromisoformat(configuration["metadata"]["annotations"][CERTIFICATE_EXPIRES]) == ends
    for each in (*configuration["webhooks"], *cluster.get("validatingwebhookconfiguration", "berth")["webhooks"]):
        assert b64decode(each["clientConfig"]["caBundle"]) == after["ca.crt"] + before["ca.crt"]
    metric = site.pods.fetch("webhook-1", "/metrics").partition("\nberth_webhook_certificate_expiry_timestamp_seconds ")
    assert float(metric[2].split()[0]) == ends.timestamp()


def test_an_upgrade_changes_the_pods_and_the_definition_and_keeps_the_certificate(site):
    cluster, secret = site.cluster, site.secret()
    cluster.apply(pod("holder", 1, spec=ON_THE_NODE))
    cluster.wait(lambda: bound(cluster, "holder"))
    site.pods.stop("scheduler")  # Under the older definition, its next write of a status would prune the SKUs.
    older = [{"op": "remove", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/skus"}]
    cluster.kubectl("patch", "crd", DEFINITION, "--type=json", "-p", json.dumps(older))
    done = site.install("--no-wait", "--set=schedulerNames={volcano},gkeGate=true")
    assert done.returncode == 0, done.stderr
    assert '"skus"' in json.dumps(cluster.get("crd", DEFINITION)["spec"])
    assert site.secret() == secret
    assert {"--scheduler-name=volcano", "--gke-gate"} < set(
        site.pods.of("scheduler")[0]["spec"]["containers"][0]["args"]
    )
    assert cluster.get("mutatingwebhookconfiguration", "berth")["webhooks"][0]["clientConfig"]["caBundle"]


def test_neither_an_upgrade_nor_uninstalling_takes_the_agent_from_a_pod_that_needs_it(site):
    cluster = site.cluster
    for values in ("agent.guardOnly=true", "agent.nodeSelector.pool=another"):
        refused = site.install("--no-wait", f"--set={values}")
        assert (refused.returncode, f"without it: {cluster.namespace}/holder;" in refused.stderr) == (1, True)

    site.pods.stop("webhook-0", "webhook-1")
    protected = [f"{key}={value}" for key, value in node_changes({}, protect=True).items()]
    cluster.kubectl("annotate", "--overwrite", "node", NODE, *protected, f"{SUSPECT}=2100-01-01T00:00:00Z")
    kept = site.run("uninstall", "--force")
    assert (kept.returncode, "its agent stays" in kept.stderr) == (0, True), kept.stderr
    assert [each["metadata"]["name"] for each in cluster.get("deployments,daemonsets", namespace=NAMESPACE)] == [
        "berth-recorder",
        "berth-agent",
    ]
    assert not cluster.get("apiservice", "v1alpha1.reports.berth.dev")
    assert site.agents_condition()["status"] == "True"
    assert not cluster.get("node", NODE)["metadata"].get("annotations", {}).keys() & {*ON_NODES, SUSPECT}
    cluster.wait(lambda: not gpu_refusal(cluster))

    cluster.kubectl("delete", "pod", "holder")
    site.pods.stop("agent")
    assert "Berth is removed" in site.run("uninstall", "--force").stderr
    assert (cluster.get("daemonset", "berth-agent", namespace=NAMESPACE), site.agents_condition()) == (None, None)


def test_with_the_webhook_down_berth_and_the_system_can_still_start_pods(site):
    cluster = site.cluster
    assert site.install("--no-wait", "--set=schedulerNames={volcano},agent.guardOnly=true").returncode == 0
    assert "failed calling webhook" in cluster.refusal(pod("ours", spec={"schedulerName": "volcano"}))
    cluster.wait(lambda: "namespaces finish deleting only while" in site.finding("aggregated-api"))
    cluster.apply(pod("theirs", sleep=1, spec=UNNAMED))
    add_on = cluster.new_namespace()
    cluster.kubectl("label", "namespace", add_on, "kubernetes.azure.com/managedby=aks")
    for namespace in ("kube-system", NAMESPACE, add_on):
        cluster.kubectl("create", "--dry-run=server", "-n", namespace, "-f", "-", stdin=json.dumps(pod("any")))
    for kind in ("mutating", "validating"):
        notes = cluster.get(f"{kind}webhookconfiguration", "berth")["metadata"]["annotations"]
        assert notes["admissions.enforcer/disabled"] == "true"
    assert [each["status"]["phase"] for each in site.pods.of("webhook")] == ["Running"] * 2


def test_with_the_webhook_down_a_namespace_is_deleted_and_the_api_service_comes_back(site, tmp_path, monkeypatch):
    cluster, doomed = site.cluster, site.cluster.new_namespace()
    monkeypatch.setattr(api_service, "_PATIENCE_SECONDS", 0)
    kubeconfig = account(cluster, tmp_path, "berth-scheduler", namespace=NAMESPACE)

    def registered():
        return json.loads(cluster.try_kubectl("get", "--raw", API_SERVICE).stdout or "null")

    async def a_new_leaders_turn():
        async with connect(kubeconfig, term=Term(1000, lambda: 10)) as api:
            await api_service.ApiServiceKeeper(api, NAMESPACE).reconcile()

    before = registered()
    asyncio.run(a_new_leaders_turn())
    assert registered()["metadata"]["uid"] == before["metadata"]["uid"]
    cluster.kubectl("delete", "namespace", doomed, "--wait=false")
    cluster.wait(lambda: asyncio.run(a_new_leaders_turn()) or not cluster.get("namespace", doomed), timeout=60)
    after = cluster.wait(lambda: asyncio.run(a_new_leaders_turn()) or registered())

    def own(item):
        meta = item["metadata"]
        managers = {each["manager"] for each in meta["managedFields"] if "subresource" not in each}
        return item["spec"], meta["labels"], meta["annotations"], managers

    assert (own(after), after["metadata"]["uid"] == before["metadata"]["uid"]) == (own(before), False)


def test_the_guard_evicts_with_its_own_token(site):
    cluster = site.cluster
    site.start_webhooks()
    site.start_scheduler()
    site.start_agent()
    assert site.served() == {site.secret()["tls.crt"]}
    cluster.wait(lambda: not cluster.get("resourceslice", f"{NODE}-gpus"))

    cluster.apply(pod("greedy", memory="10Mi", spec={**ON_THE_NODE, "schedulerName": "volcano"}))
    cluster.wait(lambda: cluster.get("pod", "greedy")["status"]["phase"] == "Running")
    tree = site.tree
    tree.write(tree.pod(cluster.get("pod", "greedy")["metadata"]["uid"]), 990)
    tree.write(tree.kubepods, 990, cap=1000)
    cluster.wait(lambda: not cluster.get("pod", "greedy"))
    tree.write(tree.kubepods, 0, cap=1000)
    assert "forbidden" not in cluster.berth_log()


def test_uninstall_lists_what_names_berth_and_leaves_it_running(site):
    cluster = site.cluster
    cluster.apply(job("long", 2, 1, gang_size=2), pod("notebook", 1, spec={"schedulerName": "volcano"}))
    running = names_of(cluster.wait(lambda: len(found := bound(cluster, ("long", "notebook"))) == 3 and found))

    def protected():
        return [each for each in cluster.pods() if each["metadata"].get("annotations", {}).keys() & ON_PODS.keys()]

    assert len(protected()) == 2
    refused = site.run("uninstall")
    assert refused.returncode == 1, refused.stderr
    assert refused.stdout.splitlines() == [f"Job {cluster.namespace}/long", f"Pod {cluster.namespace}/notebook"]
    assert cluster.get("mutatingwebhookconfiguration", "berth")

    assert site.run("uninstall", "--force").returncode == 0
    kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,clusterroles,roles,deployments,secrets"
    assert cluster.kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/name=berth", "-o", "name") == ""
    assert (cluster.get("lease", "berth", namespace="kube-system"), site.agents_condition()) == (None, None)
    assert {cluster.get("pod", name)["status"]["phase"] for name in running} == {"Running"}
    assert protected() == []
    assert cluster.kubectl("get", "namespaces", "-l", TEAM_LABEL, "-oname") == ""
    assert not cluster.get("configmap", "berth-status", namespace=NAMESPACE)
    assert cluster.get("virtualcluster", "vision")["spec"]["skus"]
    assert "deletionTimestamp" not in cluster.get("pvc", "berth-recorder", namespace=NAMESPACE)["metadata"]
    cluster.apply(pod("afterwards"))
    again = site.run("uninstall")
    assert (again.returncode, "nothing to remove" in again.stderr) == (0, True)


def given(site):
    return json.loads(site.helm("get", "values", "berth", "--output=json"))


def test_it_can_be_installed_again_and_an_upgrade_keeps_the_earlier_values(site):
    cluster = site.cluster
    site.pods.stop("scheduler", "agent", "webhook-0", "webhook-1")
    assert site.install("--no-wait", "--set=agent.guardOnly=true,scheduler.nodeSelector.pool=gone").returncode == 0
    done = site.run("install", "--no-wait", "--set=logFormat=text,scheduler.nodeSelector.pool=null")
    assert done.returncode == 0, done.stderr
    (agent,) = cluster.get("daemonset", "berth-agent", namespace=NAMESPACE)["spec"]["template"]["spec"]["containers"]
    assert (agent["image"], {"--no-devices", "--log-format=text"} < set(agent["args"])) == ("example.com/berth:1", True)
    site.start_scheduler()
    cluster.wait(lambda: bound(cluster, "afterwards"))
    assert "only Berth gives out" in cluster.wait(lambda: gpu_refusal(cluster), timeout=60)


def gpu_refusal(cluster):
    taker = json.dumps(pod("taker", 1, namespace=cluster.namespace, spec=UNNAMED))
    return cluster.try_kubectl("create", "--dry-run=server", "-f", "-", stdin=taker).stderr


def test_another_versions_image_and_public_summary_are_not_kept_and_values_are_dropped_on_request(site, tmp_path):
    shutil.copytree(CHART, older := tmp_path / "older")
    public = "-n", "kube-public"
    grant = "--clusterrole=view", "--group=system:authenticated", "--dry-run=client", "-oyaml"
    (older / "templates" / "readers.yaml").write_text(
        site.cluster.kubectl("create", "rolebinding", "berth-status-reader", *public, *grant)
    )
    site.cluster.kubectl("create", "configmap", "berth-status", *public)
    site.helm("package", older, "--version=0.0.1", f"--destination={tmp_path}")
    site.helm("upgrade", "berth", tmp_path / "berth-0.0.1.tgz", "--reuse-values", "--force-conflicts")
    assert site.cluster.get("rolebinding", "berth-status-reader", namespace="kube-public")
    refused = site.run("install", "--no-wait")
    assert (refused.returncode, "name it with --image" in refused.stderr) == (2, True), refused.stderr

    done = site.run(
        "install", "--no-wait", "--reset-values", "--image=example.com/berth:2", "--set=webhook.hostNetwork=true"
    )
    assert done.returncode == 0, done.stderr
    assert "berth" not in site.cluster.kubectl("get", "rolebindings,configmaps", *public, "-oname")
    assert given(site) == {"image": "example.com/berth:2", "webhook": {"hostNetwork": True}}
    assert not site.cluster.get("daemonset", "berth-agent", namespace=NAMESPACE)


def test_webhooks_on_the_hosts_network_each_have_a_node_and_roll_without_a_spare_one(site):
    hosts = {each["spec"]["nodeName"] for each in site.pods.of("webhook") if each["spec"]["hostNetwork"]}
    assert len(hosts) == 2
    site.cluster.kubectl("label", "node", *hosts, "pool=webhooks")
    done = site.run("install", "--no-wait", "--set=webhook.nodeSelector.pool=webhooks")
    assert done.returncode == 0, done.stderr
    assert {
        each["spec"]["nodeName"] for each in site.pods.of("webhook") if "pool" in each["spec"]["nodeSelector"]
    } == hosts


def test_values_that_cannot_be_read_are_not_taken_for_none(site, tmp_path):
    without_secrets = reader(
        site.cluster,
        tmp_path,
        ["clusterroles", *(f"{each}webhookconfigurations" for each in ("mutating", "validating"))],
    )
    refused = berth("install", "--image=example.com/berth:3", "--kubeconfig", without_secrets)
    assert (refused.returncode, "cannot read the earlier values" in refused.stderr) == (1, True), refused.stderr
