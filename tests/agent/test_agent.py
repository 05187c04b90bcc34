"""`berth agent` against a real API server, with the test in the kubelet's place and a fake NVML."""

import asyncio
import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
import yaml
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from berth.kube import credentials
from berth.kube.api import ApiError, connect
from berth.sandbox.fleet import cpu_node
from berth.serving.certificates import Authority
from berth.translate.nodes.reader import read_published
from berth.translate.objects.core import ResourceSlice
from berth.translate.objects.decode import from_json
from berth.translate.objects.names import AGENT_CONDITION
from tests import build
from tests.agent.cgroup_trees import Tree
from tests.agent.hosts import install_driver, install_gke_driver, write
from tests.command import berth
from tests.fake_nvml.machines import FakeNvml, dgx1

NODE = "with-agent"
DRA = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/"


def encode(*fields):
    """Protobuf's wire format for short texts and messages, so that the agent's field numbers are tested too."""
    return b"".join(bytes([number << 3 | 2, len(value)]) + value for number, value in fields)


def field(message, number):
    return [each.data for each in UnknownFieldSet(Empty.FromString(message)) if each.field_number == number]


class Host:
    def __init__(self, cluster, root, nvml):
        self.cluster, self.root, self.nvml = cluster, root, nvml
        self.socket = root / "plugins_registry/gpu.berth.dev.sock"
        for directory in ("plugins_registry", "device-plugins", "toolkit", "host"):
            (root / directory).mkdir()
        self.cgroups = Tree(root / "cgroup")
        spec = {"kind": "nvidia.com/gpu", "devices": [{"name": uuid} for uuid in nvml.uuids]}
        (root / "toolkit/nvidia.yaml").write_text(yaml.safe_dump(spec))
        cluster.apply(cpu_node(NODE))
        self.set_status(nodeInfo={"containerRuntimeVersion": "containerd://2.1.0"})

    def set_status(self, **fields):
        self.cluster.kubectl("patch", "node", NODE, "--subresource=status", "-p", json.dumps({"status": fields}))

    def start(self, *flags, name="agent"):
        paths = {"kubelet-dir": "", "cdi-dir": "cdi", "toolkit-dir": "toolkit", "containerd-config": "config.toml"}
        paths |= {"host-root": "host", "cgroup-root": "cgroup"}
        flags = [*flags, *(f"--{flag}={self.root / path}" for flag, path in paths.items())]
        common = f"--node={NODE}", f"--kubeconfig={self.cluster.kubeconfig}", "--memory-threshold=off"
        self.cluster._start("agent", *common, *flags, name=name)

    def stop(self):
        self.cluster._stop("agent")

    def inventory(self):
        return self.cluster.get("resourceslice", f"{NODE}-gpus")

    def condition(self):
        conditions = self.cluster.get("node", NODE)["status"]["conditions"]
        return next(each for each in conditions if each["type"] == AGENT_CONDITION)

    def claim(self, name, *gpus, share=None):
        request = {"name": "gpus", "exactly": {"deviceClassName": "any"}}
        kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
        self.cluster.apply({**kind, "metadata": {"name": name}, "spec": {"devices": {"requests": [request]}}})
        devices = [self.nvml.uuids[gpu].lower() for gpu in gpus]
        results = [{"request": "gpus", "driver": "gpu.berth.dev", "pool": NODE, "device": each} for each in devices]
        config = {"source": "FromClaim", "opaque": {"driver": "gpu.berth.dev", "parameters": {"memory": share}}}
        allocation = {"devices": {"results": results, "config": [config] if share else []}}
        patch = json.dumps({"status": {"allocation": allocation}})
        options = ["--subresource=status", "--type=merge", "-o=jsonpath={.metadata.uid}"]
        return self.cluster.kubectl("patch", "resourceclaim", name, "-p", patch, *options)

    def call(self, method, request=b""):
        with grpc.insecure_channel(f"unix:{self.socket}") as channel:
            return channel.unary_unary(method)(request, timeout=20, wait_for_ready=True)

    def ask(self, method, **uids):
        """The answer for each claim, by its UID."""
        namespace = self.cluster.namespace.encode()
        claims = [(1, encode((1, namespace), (2, uid.encode()), (3, name.encode()))) for name, uid in uids.items()]
        entries = field(self.call(DRA + method, encode(*claims)), 1)
        return {field(entry, 1)[0].decode(): field(entry, 2)[0] for entry in entries}

    def files(self):
        return {path.name: yaml.safe_load(path.read_text()) for path in (self.root / "cdi").glob("*.yaml")}


@pytest.fixture
def host(cluster, tmp_path, monkeypatch):
    nvml = FakeNvml(tmp_path / "nvml.json", dgx1())
    for name, value in nvml.env.items():
        monkeypatch.setenv(name, value)
    with tempfile.TemporaryDirectory() as short_enough_for_a_socket:
        host = Host(cluster, Path(short_enough_for_a_socket), nvml)
        yield host
        cluster._stop(*cluster._programs)


def test_the_inventory_follows_the_cards_and_is_written_only_on_change(host, cluster):
    host.start()
    first = host.inventory()
    devices = read_published(from_json(json.dumps(first).encode(), ResourceSlice))
    assert [(gpu.healthy, gpu.memory) for gpu in devices.gpus] == [(True, 32 * 2**30)] * 8
    assert devices.links.names()[0][:4] == ["X", "NV1", "NV1", "NV2"]
    assert first["metadata"]["ownerReferences"][0]["uid"] == cluster.get("node", NODE)["metadata"]["uid"]
    assert host.condition()["status"] == "True"
    assert host.condition()["message"] == "8 of 8 GPUs are offered; shares are watched"

    cluster.kubectl("delete", "resourceslice", f"{NODE}-gpus")
    assert cluster.wait(host.inventory)["spec"] == first["spec"]

    host.nvml.xid(3, 79)
    cluster.wait(lambda: f"GPU 3 ({host.nvml.uuids[3]}) reported Xid 79" in host.condition()["message"])
    before = host.inventory(), cluster.get("node", NODE)
    assert [device["attributes"]["index"]["int"] for device in before[0]["spec"]["devices"]] == [0, 1, 2, 4, 5, 6, 7]
    assert before[0]["spec"]["pool"]["generation"] == 2
    cluster.wait(lambda: "reported Xid 79" in cluster.kubectl("describe", "node", NODE).partition("Events:")[2])

    host.stop()
    host.start()
    assert (host.inventory(), cluster.get("node", NODE)) == before


def test_claims_become_cdi_devices_and_a_bad_one_fails_alone(host, cluster):
    host.nvml.change(7, mig=[1, 1])
    host.start()
    info = host.call("/pluginregistration.Registration/GetInfo")
    assert [field(info, number) for number in (1, 2, 4)] == [[b"DRAPlugin"], [b"gpu.berth.dev"], [b"v1.DRAPlugin"]]

    uids = {"good": host.claim("good", 5, 2), "faulty": host.claim("faulty", 7), "gone": host.claim("gone", 0)}
    host.claim("renewed", 1)
    answers = host.ask("NodePrepareResources", **uids, renewed="earlier")
    good, two, five = uids["good"], host.nvml.uuids[2], host.nvml.uuids[5]
    assert [[b" ".join(field(each, n)).decode() for n in (1, 2, 3, 4)] for each in field(answers[good], 1)] == [
        ["gpus", NODE, two.lower(), f"nvidia.com/gpu={two}"],
        ["gpus", NODE, five.lower(), f"nvidia.com/gpu={five} gpu.berth.dev/claim={good}-0"],
    ]
    assert b"MIG mode" in field(answers[uids["faulty"]], 2)[0]
    assert b"no longer such a claim" in field(answers["earlier"], 2)[0]
    name, variables = f"gpu.berth.dev-{good}.yaml", ["NVIDIA_VISIBLE_DEVICES=void", f"BERTH_GPU_UUIDS={two},{five}"]
    assert len(host.files()) == 2
    assert host.files()[name]["devices"] == [{"name": f"{good}-0", "containerEdits": {"env": variables}}]

    host.stop()
    cluster.kubectl("delete", "resourceclaim", "gone")
    host.start()
    cluster.wait(lambda: list(host.files()) == [name])
    assert host.ask("NodePrepareResources", good=good) == {good: answers[good]}

    host.socket.unlink()
    for _ in range(2):
        assert host.ask("NodeUnprepareResources", good=good) == {good: b""}
    assert not host.files()


def test_the_offer_is_withdrawn_while_the_stock_plugin_is_there(host, cluster):
    host.start()
    host.set_status(capacity={"nvidia.com/gpu": "8"})
    cluster.wait(lambda: host.condition()["reason"] == "StockDevicePlugin")
    assert (host.condition()["status"], host.inventory()) == ("False", None)
    uid = host.claim("late", 0)
    assert b"offers no GPUs: NVIDIA's device plugin" in field(host.ask("NodePrepareResources", late=uid)[uid], 2)[0]

    host.set_status(capacity={"nvidia.com/gpu": None})
    cluster.wait(lambda: host.condition()["status"] == "True" and host.inventory())

    host.stop()
    host.start("--no-devices")
    assert (host.condition()["reason"], host.inventory(), host.socket.exists()) == ("SwitchedOff", None, False)


def test_it_makes_its_own_spec_and_lets_the_driver_be_upgraded_and_a_card_be_reset(host, cluster):
    def label(*labels):
        cluster.kubectl("label", "node", NODE, "--overwrite", *labels)

    def offers(count):
        return host.condition()["message"].startswith(f"{count} of 8")

    (host.root / "toolkit/nvidia.yaml").unlink()
    install_gke_driver(host.root / "host", "580.82.07")
    host.start()
    uid = host.claim("share", 0, share="4Gi")
    assert f"gpu.berth.dev/card={host.nvml.uuids[0]}".encode() in host.ask("NodePrepareResources", share=uid)[uid]
    cluster.kubectl("create", "configmap", "owner")
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner"}
    owner["uid"] = cluster.get("configmap", "owner")["metadata"]["uid"]
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "share"}]}
    asks = {"budgeted": 0, "unseen": 0, "seen": 1, "bare": 0}
    pods = [build.pod(name, gpus, on=NODE, spec=claims) for name, gpus in asks.items()]
    for pod in pods[:3]:
        pod["metadata"] |= {"ownerReferences": [owner], "labels": {"app": pod["metadata"]["name"]}}
    cluster.apply(*pods)
    cluster.kubectl("create", "pdb", "keep", "--selector=app=budgeted", "--min-available=1")
    cluster.kubectl("patch", "pod", "budgeted", "--subresource=status", "-p", '{"status": {"phase": "Running"}}')

    # The operator's steps, as its upgrade controller and its driver manager take them.
    label("nvidia.com/gpu-driver-upgrade-state=pod-deletion-required")
    label("nvidia.com/gpu-driver-upgrade-state=pod-restart-required")
    evicted = cluster.wait(lambda: [each for each in cluster.get("events") if each["reason"] == "Evicted"])
    label("nvidia.com/gpu.deploy.container-toolkit=paused-for-driver-upgrade")
    cluster.wait(lambda: host.condition()["reason"] == "Maintenance" and not host.nvml.in_use)
    assert [each["involvedObject"]["name"] for each in evicted] == ["unseen"]
    assert not any("deletionTimestamp" in cluster.get("pod", name)["metadata"] for name in asks.keys() - {"unseen"})
    assert host.ask("NodeUnprepareResources", share=uid) == {uid: b""}
    install_driver(host.root / "host", "/home/kubernetes/bin/nvidia", "595.45.04", "lib64")
    host.nvml.change_machine(driver="595.45.04")
    label("nvidia.com/gpu.deploy.container-toolkit=true", "nvidia.com/gpu-driver-upgrade-state=upgrade-done")
    cluster.wait(lambda: offers(8))
    loaded = Path(f"/proc/{cluster._programs['agent'].pid}/maps").read_text()
    assert ("libnvidia-ml.so.595.45.04" in loaded, "libnvidia-ml.so.580.82.07" in loaded) == (True, False)

    host.nvml.xid(3, 119)
    cluster.wait(lambda: offers(7))
    label("berth.dev/gpu-maintenance=reset")
    cluster.wait(lambda: not host.nvml.in_use)
    label("berth.dev/gpu-maintenance-")
    cluster.wait(lambda: offers(8))


def test_the_drivers_limit_is_asked_for_only_where_it_would_be_kept(host, cluster):
    def prepare(name):
        uid = host.claim(name, 0, share="4Gi")
        host.ask("NodePrepareResources", **{name: uid})
        return uid

    def has_limit(uid):
        (device,) = host.files()[f"gpu.berth.dev-{uid}.yaml"]["devices"]
        return "NVIDIA_GPU_MEMORY_LIMIT=4096" in device["containerEdits"]["env"]

    write(host.root / "host", "/usr/bin/nvidia-cdi-hook")
    hook = {"path": "/usr/bin/nvidia-cdi-hook", "args": ["nvidia-cdi-hook", "apply-cuda-memory-limits"]}
    devices = [{"name": uuid, "containerEdits": {"hooks": [hook]}} for uuid in host.nvml.uuids]
    (host.root / "toolkit/nvidia.yaml").write_text(yaml.safe_dump({"kind": "nvidia.com/gpu", "devices": devices}))
    host.nvml.change_machine(driver="615.71.09")
    host.start()
    assert host.condition()["message"].endswith("shares are limited")
    assert host.inventory()["metadata"]["annotations"]["berth.dev/share-enforcement"] == "limited"
    first = prepare("first")

    (host.cgroups.root / "cgroup.controllers").unlink()
    cluster.wait(lambda: "shares are counted: " in host.condition()["message"])
    assert host.inventory()["spec"]["pool"]["generation"] == 1
    host.ask("NodePrepareResources", first=first)
    assert (has_limit(first), has_limit(prepare("second"))) == (True, False)


def test_nothing_is_offered_while_no_claim_could_be_written(host, cluster):
    (host.root / "cdi").write_text("a file, in the directory's place")
    host.start()
    assert (host.condition()["reason"], host.inventory()) == ("CannotHandOver", None)
    (host.root / "cdi").unlink()
    cluster.wait(host.inventory)


def test_two_agents_on_one_node_say_so_and_undo_each_other_only_slowly(host, cluster):
    def writes():
        return cluster.berth_log().count("GPUsOffered: ")

    host.start()
    host.start("--no-devices", name="rival")
    cluster.wait(lambda: "run only one agent on it" in cluster.berth_log())
    began, before = time.monotonic(), writes()
    cluster.wait(lambda: writes() >= before + 4, timeout=120)
    assert time.monotonic() - began >= 3


def test_without_a_driver_it_runs_on_and_says_so(host):
    host.nvml.change_machine(installed=False)
    host.start()
    assert (host.condition()["status"], host.condition()["reason"], host.inventory()) == ("False", "NoDriver", None)


def test_a_pods_service_account_is_used_and_renewed(cluster, tmp_path, monkeypatch):
    config = json.loads(cluster.kubectl("config", "view", "--flatten", "-o", "json"))["clusters"][0]["cluster"]
    (tmp_path / "ca.crt").write_bytes(base64.b64decode(config["certificate-authority-data"]))
    (tmp_path / "token").write_text("expired")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", urlsplit(config["server"]).hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(urlsplit(config["server"]).port))

    async def who_am_i():
        review = "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}
        async with connect(None) as api:
            with pytest.raises(ApiError, match="401"):
                await api.request(*review)
            (tmp_path / "token").write_text(cluster.kubectl("create", "token", "default"))
            return json.loads(await api.request(*review))["status"]["userInfo"]["username"]

    assert asyncio.run(who_am_i()) == f"system:serviceaccount:{cluster.namespace}:default"


def test_in_a_pod_the_agent_imports_nothing_heavy(tmp_path):
    (tmp_path / "ca.crt").write_bytes(Authority("test").certificate)
    (tmp_path / "token").write_text("token")
    program = (
        "import asyncio, pathlib, sys, berth.agent.loop; from berth.kube import credentials; "
        "credentials.SERVICE_ACCOUNT = pathlib.Path(sys.argv[1]); "
        "asyncio.run(credentials.load_credentials(None, None)); print(*sys.modules)"
    )
    in_a_pod = os.environ | {"KUBECONFIG": str(tmp_path / "absent"), "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    loaded = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True, env=in_a_pod)
    assert not {"numpy", "berth.engine", "kubernetes_asyncio"} & set(loaded.split())


def test_without_its_extra_it_says_what_to_install():
    program = "import sys; sys.modules['grpc'] = None; from berth.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "agent"], capture_output=True, text=True)
    assert (done.returncode, "pip install 'berth-scheduler[agent]'" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--memory-threshold=120%", "--memory-threshold: '120%' is not a percentage"),
        ("--topology=absent.txt", "absent.txt: there is no such file"),
        ("--ignore-xids=94,x", "--ignore-xids: '94,x' is not a list of Xids"),
        ("--node=a", "check --kubelet-dir"),
    ],
)
def test_bad_flags(tmp_path, flag, message):
    done = berth("agent", flag, f"--kubelet-dir={tmp_path}", f"--kubeconfig={tmp_path / 'absent'}")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
