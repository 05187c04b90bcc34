"""A sandbox of its own, with teams, the webhook, imitations of operators, and the chart's rights and term policy."""

import json
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from berth.sandbox.binaries import fetch_binaries
from berth.sandbox.chart import NAMESPACE, manifests, render
from berth.sandbox.control_plane import free_ports
from berth.sandbox.fleet import default_fleet
from berth.sandbox.lifecycle import Sandbox
from berth.sandbox.nvl72 import device_classes, tray
from berth.sandbox.state import StateDirectory
from tests import claims
from tests.agents import agent_node
from tests.build import cell, team, tpu_slice
from tests.faults.checker import BARRED
from tests.faults.pod import CLAIM_TEMPLATES
from tests.live import Cluster
from tests.operators.playing import playing
from tests.volumes import storage_class

TEAMS = [team("vision", cell(32, "subblock"), cell(8, "node")), team("speech", cell(16, "subblock", 2)), team("lab")]
"""Faults give `lab` guarantees, and take them away."""

NAMESPACES = "vision", "speech", "lab", "guests"
RACK = {"cloud.google.com/gce-topology-block": "rack"}

_TRAYS = [each for number in range(2) for each in tray("rack", f"rack-{number}")]
_TPU_HOSTS = [*tpu_slice("tpu-a"), *tpu_slice("tpu-b")]
_H100S = [each for each in default_fleet() if each["kind"] == "Node" and "h100" in each["metadata"]["name"]]
NODES = [*_H100S, *_TPU_HOSTS, *(each for each in _TRAYS if each["kind"] == "Node")]
"""Those that faults strike."""


class Stage:
    """The checker has a second API server on the same etcd, so that it misses nothing when the first restarts."""

    def __init__(self, directory, cleanup):
        self.directory, self._cleanup = directory, cleanup
        sandbox = Sandbox(directory / "sandbox")
        cleanup.callback(sandbox.down)
        sandbox.up(with_berth=False)
        state = StateDirectory(sandbox.directory)
        self.keys, self._binaries = state.data, fetch_binaries()
        self._server = next(each for each in state.read().processes if each.name == "kube-apiserver")
        self._command = Path(f"/proc/{self._server.pid}/cmdline").read_text().split("\0")[:-1]
        self._flags = dict(flag.removeprefix("--").partition("=")[::2] for flag in self._command[1:])
        self.port, (self.witness_port,) = int(self._flags["secure-port"]), free_ports(1)
        self._start_api_server(self.witness_port)
        self.cluster = Cluster(sandbox.kubeconfig, self._binaries, directory)
        self._furnish()
        self._await_api_server(self.witness_port)
        self.cluster.namespaces += NAMESPACES
        witness = self.kubeconfig(self.witness_port, account=None)
        cleanup.enter_context(
            playing(self.cluster, directory, "RayCluster", "JobSet", "PyTorchJob", kubeconfig=witness, rest=0.25)
        )

    def restart_api_server(self):
        self._server.kill()
        if isinstance(self._server, subprocess.Popen):
            self._server.wait()
        self._server = self._start_api_server(self.port)
        self._await_api_server(self.port)

    def compact(self, revision):
        names = {"endpoints": "servers", "cacert": "cafile", "cert": "certfile", "key": "keyfile"}
        flags = [f"--{flag}={self._flags[f'etcd-{name}']}" for flag, name in names.items()]
        command = [self._binaries / "etcdctl", *flags, "--dial-timeout=30s", "--command-timeout=60s"]
        done = subprocess.run([*command, "compact", revision], capture_output=True, text=True, env={})
        assert done.returncode == 0 or "has been compacted" in done.stderr, done.stderr

    def kubeconfig(self, port, account="scheduler"):
        """For one of the chart's accounts or else the administrator's, by way of that port."""
        config = json.loads(self.cluster.kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{port}"
        if account:
            config["users"][0]["user"] = {"token": self._tokens[account]}
        (path := self.keys / f"kubeconfig-{port}").write_text(json.dumps(config))
        return path

    def _furnish(self):
        cluster = self.cluster
        templates = (
            f"--show-only=templates/{name}.yaml"
            for name in ("scheduler-rights", "recorder-rights", "stand-ins", "policies")
        )
        chart = [
            each
            for each in manifests(render({"image": "unused"}, *templates))
            if "Policy" not in each["kind"] or each["metadata"]["name"].startswith("berth-term")
        ]
        assert any("Policy" in each["kind"] for each in chart), "the chart has no policy for terms"
        spaces = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": n}} for n in (NAMESPACE, *NAMESPACES)]
        cluster.apply(*spaces, *chart, *TEAMS, *agent_node("agent-0"), *agent_node("agent-1"))
        cluster.apply(*device_classes(), *_TRAYS, *_TPU_HOSTS, storage_class(), *_priorities(), *_bar())
        for name, (driver, count) in CLAIM_TEMPLATES.items():
            request = claims.request(of=driver, count=count)
            cluster.apply(*(claims.template(name, request, namespace=each) for each in NAMESPACES))
        self._tokens = {
            name: cluster.kubectl("create", "token", f"berth-{name}", "-n", NAMESPACE, "--duration=24h").strip()
            for name in ("scheduler", "recorder")
        }
        self._cleanup.callback(cluster.stop_webhook)
        cluster.start_webhook(with_reports=True)

    def _start_api_server(self, port):
        with (self.directory / f"kube-apiserver-{port}.log").open("ab") as log:
            command = [*self._command, f"--secure-port={port}"]
            server = subprocess.Popen(command, stdout=log, stderr=log, env={}, start_new_session=True)
        self._cleanup.callback(server.wait)
        self._cleanup.callback(server.kill)
        return server

    def _await_api_server(self, port):
        deadline = time.monotonic() + 180
        while self.cluster.try_kubectl(f"--server=https://127.0.0.1:{port}", "get", "--raw=/api/v1/nodes").returncode:
            assert time.monotonic() < deadline, f"the API server on port {port} did not start"
            time.sleep(0.5)


def _priorities():
    common = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return [common | {"metadata": {"name": name}, "value": value} for name, value in (("low", 0), ("high", 10))]


def _bar():
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}
    check = {"expression": f"!object.metadata.name.startsWith('{BARRED}')"}
    specs = {
        "ValidatingAdmissionPolicy": {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]},
        "ValidatingAdmissionPolicyBinding": {"policyName": "bar", "validationActions": ["Deny"]},
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "bar"}}
    return [common | {"kind": kind, "spec": spec} for kind, spec in specs.items()]


@contextmanager
def staged(directory):
    with ExitStack() as cleanup:
        yield Stage(directory, cleanup)
