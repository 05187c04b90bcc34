"""A test's handle on the cluster with the real node."""

import json
import subprocess
import sys

from berth.sandbox.lifecycle import says_ready
from berth.translate.objects.names import AGENT_CONDITION
from tests import build
from tests.live import Cluster
from tests.node.image import IMAGE
from tests.node.machine import MEMORY_CAP, NAME, Program

IDLE = "trap exit TERM; sleep 86400 & wait"
"""A container's first process has to ask for SIGTERM, or its pod is slow to delete."""


def container(name="main", gpus=0, script=IDLE, **options):
    return build.container(name, gpus, image=IMAGE, imagePullPolicy="Never", command=["sh", "-c", script], **options)


def pod(name, gpus=0, *, script=IDLE, memory=None, spec=(), **options):
    """As `build.pod`, but one that the node can run. `memory` is a request."""
    containers = [container("main", gpus, script, memory=memory)]
    runnable = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": containers}
    return build.pod(name, spec=runnable | dict(spec), **options)


class Node(Cluster):
    name = NAME

    def __init__(self, machine, scratch):
        self.machine = machine
        super().__init__(machine.kubeconfig, machine.binaries, scratch)

    def run(self, *command):
        """What a command prints, run in the node's namespaces."""
        return subprocess.check_output(self.machine.inside(*command), text=True, timeout=60)

    def start(self, name, *command, env=None):
        """Run a command in the node's namespaces until `stop` or the end of the test. Returns its log's path."""
        assert name not in self._programs, f"the {name} is already running"
        self._logs.append(log := self._scratch / f"{name}-{len(self._logs)}.log")
        self._programs[name] = Program(self.machine.inside(*command), log, env)
        return log

    def stop(self, name):
        """It must end cleanly on SIGTERM."""
        self._stop(name)

    def kill(self, name):
        self._programs.pop(name).kill_and_wait()

    def start_agent(self, *flags, env=None):
        command = [sys.executable, "-m", "berth", "agent", "--node", NAME, "--kubeconfig", self.kubeconfig]
        # By default it would read both from the machine's /etc.
        command += ["--containerd-config", self.machine.directory / "containerd.toml", "--toolkit-dir", "/run/cdi"]
        log = self.start("agent", *command, *flags, env=env)
        self.wait(lambda: says_ready(log), timeout=60)

    def restart_kubelet(self):
        self.machine.kill("kubelet")
        self.machine.start("kubelet")
        self.wait(lambda: self.try_kubectl("get", "--raw", f"/api/v1/nodes/{NAME}/proxy/healthz").returncode == 0)

    def restart_api_server(self):
        self.machine.kill("kube-apiserver")
        self.machine.start("kube-apiserver")
        self.machine.wait_for_api_server()

    def wait_until_running(self, *names, timeout=60):
        """Those pods, by name."""

        def running():
            pods = {pod["metadata"]["name"]: pod for pod in self.pods() if pod["status"]["phase"] == "Running"}
            return set(names) <= set(pods) and {name: pods[name] for name in names}

        return self.wait(running, timeout)

    def reset(self):
        """The pods go first, because the kubelet needs the agent to let go of them."""
        try:
            for namespace in self.namespaces:
                self.try_kubectl("delete", "pods", "--all", "-n", namespace, "--grace-period=1", "--timeout=20s")
        finally:
            self.machine.cap_memory(MEMORY_CAP)
            super().reset()
            # The agent remembers a fatal Xid there until the node reboots.
            for file in self.machine.path("/run/cdi").iterdir():
                file.unlink()

    def _restore_fleet(self):
        """The Node itself stays, less what the agent has said of it."""
        if made := self._cluster_scoped().keys() - self._found.keys():
            self.kubectl("delete", *made, "--wait=false", "--ignore-not-found")
        silence = {"status": {"conditions": [{"type": AGENT_CONDITION, "$patch": "delete"}]}}
        self.kubectl("patch", "node", NAME, "--subresource=status", "--patch", json.dumps(silence))

    def _fail(self, what):
        __tracebackhide__ = True
        events = self.try_kubectl("get", "events", "--field-selector=type=Warning").stdout
        super()._fail(f"{what}\n\nWarnings:\n{events}\nThe kubelet's log:\n{self.machine.log('kubelet')[-4000:]}")
