"""What the chart renders, through `berth install --dry-run` and with no cluster."""

import json
import tomllib
from pathlib import Path

import pytest
import yaml

from berth.informer.watching import SOURCES
from berth.sandbox.binaries import fetch_helm
from berth.sandbox.chart import CHART, manifests, render
from berth.sandbox.errors import SandboxUnavailable
from berth.translate.workloads import operators
from berth.translate.workloads.kinds import KINDS
from tests.command import berth

pytestmark = pytest.mark.live

AGENT = {"enabled": True, "nodeSelector": {"pool": "berth"}}


@pytest.fixture(scope="module", autouse=True)
def _helm():
    try:
        fetch_helm()
    except SandboxUnavailable as error:
        pytest.skip(str(error))


def rendered(**values):
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests(render({"image": "x", **values}))}


def pod_spec(chart, component):
    return chart["DaemonSet" if component == "agent" else "Deployment", f"berth-{component}"]["spec"]["template"][
        "spec"
    ]


def verbs(chart, component, group, resource):
    rules = chart["ClusterRole", f"berth-{component}"]["rules"]
    return {
        verb for rule in rules if group in rule["apiGroups"] and resource in rule["resources"] for verb in rule["verbs"]
    }


def test_it_renders_the_same_every_time_and_says_that_there_is_no_image(monkeypatch):
    def rendered(hash_seed):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        return berth("install", "--dry-run", "--kubeconfig=/nowhere")

    first, second = rendered("1"), rendered("2")
    assert (first.returncode, first.stdout) == (0, second.stdout)
    assert "no image of Berth is published" in first.stderr
    kinds = [each["kind"] for each in manifests(first.stdout)]
    assert (kinds[:2], "DaemonSet" in kinds) == (["Namespace", "CustomResourceDefinition"], False)


@pytest.mark.parametrize(("guard_only", "expected"), [(False, ["--agent-nodes=a/b=c,pool=berth"]), (True, [])])
def test_the_scheduler_and_the_webhook_are_told_which_nodes_will_run_the_agent(guard_only, expected):
    chart = rendered(agent={"enabled": True, "nodeSelector": {"pool": "berth", "a/b": "c"}, "guardOnly": guard_only})
    for component in ("scheduler", "webhook"):
        args = pod_spec(chart, component)["containers"][0]["args"]
        assert [each for each in args if each.startswith("--agent-nodes")] == expected


def test_values_come_from_files_and_flags():
    values = json.dumps({"levels": "block=a/b,c", "managedNodes": "pool in (a,b)", "gkeGate": False, "image": "old"})
    done = berth(
        "install", "--dry-run", "-f", "-", "--set", "gkeGate=true", "--image", "new:1", "-n", "1", stdin=values
    )
    assert (done.returncode, done.stderr) == (0, "")
    chart = {(each["kind"], each["metadata"]["name"]): each for each in manifests(done.stdout)}
    (scheduler,), (webhook,) = (pod_spec(chart, each)["containers"] for each in ("scheduler", "webhook"))
    assert scheduler["args"][3:] == ["--levels=block=a/b,c", "--node-selector=pool in (a,b)", "--gke-gate"]
    assert (webhook["image"], webhook["args"][-3:]) == ("new:1", scheduler["args"][3:])
    assert chart["Service", "berth-webhook"]["metadata"]["namespace"] == "1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no image of Berth is published"),
        (["--set=agent.enable=true"], "'enable' not allowed"),
        (["--set=scheduler.replicas=two"], "/scheduler/replicas"),
        (["--set=agent.enabled=true"], "choose its nodes with agent.nodeSelector"),
        (["--set=agent.enabled=true,agent.nodeSelector.pool=null"], "choose its nodes with agent.nodeSelector"),
        (["--set=webhook.port=443"], "/webhook/port"),
        (["--set=webhook.port=9090"], "are the same"),
        (["--set=managedNodes=a in b"], "--node-selector"),
        (["--values=missing.yaml"], "there is no such file"),
        (["--namespace=A/b"], "is not a namespace's name"),
    ],
)
def test_bad_input_is_one_line_before_any_cluster_is_asked(flags, message):
    done = berth("install", "--kubeconfig=/nowhere", *flags)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert message in done.stderr


def test_null_takes_back_a_value():
    scheduler = {"nodeSelector": {"old": None, "role": ""}, "resources": {"limits": {"memory": None, "cpu": 2}}}
    agent = {"enabled": True, "nodeSelector": {"old": None, "pool": "berth"}}
    chart = rendered(scheduler=scheduler, webhook={"nodeSelector": None}, agent=agent)
    assert "--agent-nodes=pool=berth" in pod_spec(chart, "webhook")["containers"][0]["args"]
    spec, linux = pod_spec(chart, "scheduler"), {"kubernetes.io/os": "linux"}
    assert (spec["nodeSelector"], spec["containers"][0]["resources"]["limits"]) == (linux | {"role": ""}, {"cpu": 2})
    assert pod_spec(chart, "webhook")["nodeSelector"] == linux


def test_the_rights_follow_the_kinds_that_berth_reads():
    chart = rendered()
    for kind in (KINDS[each] for each in SOURCES):
        assert verbs(chart, "scheduler", kind.group, kind.plural) >= {"list", "watch"}, kind.plural
    for kind in operators.KINDS:
        assert verbs(chart, "webhook", kind.group, kind.plural) == {"get", "list"}, kind.plural
        stops = bool(kind.type.SUSPEND) or kind.plural == "leaderworkersets"
        assert ("patch" in verbs(chart, "scheduler", kind.group, kind.plural)) == stops, kind.plural
    # Kubernetes asks for this one only from 1.36, so no live test would miss it.
    assert verbs(chart, "scheduler", "resource.k8s.io", "resourceclaims/binding") == {"update", "patch"}
    status = "scheduler", "scheduling.volcano.sh", "podgroups/status"
    assert (verbs(chart, *status), verbs(rendered(schedulerNames=["volcano"]), *status)) == (set(), {"patch"})


def test_every_right_goes_to_one_of_berths_own_accounts():
    chart = manifests(render({"image": "x", "agent": AGENT}))
    subjects = {(each["kind"], each.get("namespace")) for item in chart for each in item.get("subjects", ())}
    assert subjects == {("ServiceAccount", "berth-system")}
    assert {item["metadata"].get("namespace") for item in chart} == {None, "berth-system", "kube-system"}


def test_only_an_agent_that_offers_gpus_runs_as_root():
    def as_root(chart):
        specs = {each: pod_spec(chart, each) for each in ("scheduler", "webhook", "recorder", "agent")}
        return [
            name for name, spec in specs.items() if not spec["containers"][0]["securityContext"].get("runAsNonRoot")
        ]

    assert as_root(rendered(agent=AGENT)) == ["agent"]
    assert as_root(rendered(agent={"enabled": True, "guardOnly": True})) == []


def test_with_cert_manager_the_webhook_only_reads_its_files():
    chart = rendered(certManager={"enabled": True})
    spec, certificate = pod_spec(chart, "webhook"), chart["Certificate", "berth-webhook"]["spec"]
    assert spec["volumes"][0]["secret"]["secretName"] == certificate["secretName"]
    assert "--cert-file=/tls/tls.crt" in spec["containers"][0]["args"]
    assert ("Issuer", certificate["issuerRef"]["name"]) in chart
    for kind in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"):
        configuration = chart[kind, "berth"]
        service = configuration["webhooks"][0]["clientConfig"]["service"]
        assert certificate["dnsNames"] == ["{name}.{namespace}.svc".format_map(service)]
        assert (
            configuration["metadata"]["annotations"]["cert-manager.io/inject-ca-from"] == "berth-system/berth-webhook"
        )
        assert verbs(chart, "webhook", "admissionregistration.k8s.io", f"{kind.lower()}s") == set()


def test_beside_another_tpu_webhook_only_berths_own_pods_are_seen():
    def conditions(**webhook):
        return json.dumps([each["webhooks"] for each in rendered(webhook=webhook).values() if "webhooks" in each])

    assert "google.com/tpu" in conditions()
    assert "google.com/tpu" not in conditions(tpu=False)


@pytest.mark.parametrize(
    ("webhook", "port"), [({}, 10250), ({"hostNetwork": True}, 9443), ({"hostNetwork": True, "apiPort": 7443}, 7443)]
)
def test_the_replicated_pods_serve_the_aggregated_api_on_a_port_that_is_open_and_free(webhook, port):
    chart = rendered(webhook=webhook, recorder={"enabled": False})
    service = chart["APIService", "v1alpha1.reports.berth.dev"]["spec"]["service"]
    assert (service["name"], service["port"]) == ("berth-webhook", port)
    assert {"name": "api", "port": port, "targetPort": "api"} in chart["Service", "berth-webhook"]["spec"]["ports"]
    assert f"--api-port={port}" in pod_spec(chart, "webhook")["containers"][0]["args"]
    assert [name for _, name in chart if "recorder" in name] == []


def test_with_postgresql_the_recorder_has_no_volume_and_its_password_stays_in_the_secret():
    assert ("PersistentVolumeClaim", "berth-recorder") in rendered()
    chart = rendered(recorder={"databaseSecret": "history"})
    (container,) = pod_spec(chart, "recorder")["containers"]
    assert ("PersistentVolumeClaim", "berth-recorder") not in chart
    assert container["env"] == [
        {"name": "BERTH_DATABASE", "valueFrom": {"secretKeyRef": {"name": "history", "key": "uri"}}}
    ]
    assert not any(each.startswith("--database") for each in container["args"])


def test_the_api_server_accepts_each_form(cluster):
    """The plain one is installed in test_lifecycle.py. cert-manager's own kinds are not served here."""
    agent = {**AGENT, "driverLibraries": "/home/kubernetes/bin/nvidia/lib64", "runtimeClassName": "nvidia"}
    values = {"image": "x", "imagePullSecrets": ["key"], "agent": agent, "webhook": {"tpu": False}}
    items = manifests(render({**values, "certManager": {"enabled": True}}, namespace=cluster.namespace))
    for namespace in (cluster.namespace, "kube-system"):
        own = [
            each
            for each in items
            if each["metadata"].get("namespace", cluster.namespace) == namespace
            and "cert-manager" not in each["apiVersion"]
        ]
        cluster.kubectl("create", "--dry-run=server", "-n", namespace, "-f", "-", stdin=yaml.safe_dump_all(own))


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (version, version)
