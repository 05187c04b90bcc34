"""A sandbox of its own, with teams, the webhook, an imitation of KubeRay, and the chart's rights and term policy."""

import json
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from berth.sandbox.binaries import fetch_binaries
from berth.sandbox.chart import NAMESPACE, manifests, render
from berth.sandbox.control_plane import free_ports
from berth.sandbox.lifecycle import Sandbox
from berth.sandbox.state import StateDirectory
from tests.agents import agent_node
from tests.build import cell, team
from tests.live import Cluster
from tests.operators.playing import playing

TEAMS = [team("vision", cell(32, "subblock"), cell(8, "node")), team("speech", cell(16, "subblock", 2))]
NAMESPACES = "vision", "speech", "guests"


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
        cleanup.enter_context(playing(self.cluster, directory, "RayCluster", kubeconfig=witness))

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
            f"--show-only=templates/{name}.yaml" for name in ("scheduler-rights", "recorder-rights", "policies")
        )
        chart = [
            each
            for each in manifests(render({"image": "unused"}, *templates))
            if "Policy" not in each["kind"] or each["metadata"]["name"].startswith("berth-term")
        ]
        assert any("Policy" in each["kind"] for each in chart), "the chart has no policy for terms"
        spaces = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": n}} for n in (NAMESPACE, *NAMESPACES)]
        cluster.apply(*spaces, *chart, *TEAMS, *agent_node("agent-0"), *agent_node("agent-1"))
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


@contextmanager
def staged(directory):
    with ExitStack() as cleanup:
        yield Stage(directory, cleanup)
