"""The sandbox's control plane, and one real node in namespaces and cgroups of its own."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from berth.sandbox import control_plane
from berth.sandbox.extensions import definitions
from tests.node import cgroups
from tests.node.image import IMAGE, image_archive

NAME = "real-node"
ADDRESS = "192.0.2.1"
"""The kubelet refuses 127.0.0.1. This one is reserved for documentation, and sits on the private loopback."""
MEMORY_CAP = 2**30

_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]

[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
cdi_spec_dirs = ["/run/cdi"]
sandbox_image = "{image}"
# These four let it run inside another container.
containerd.snapshotter = "native"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni.bin_dir = "{plugins}"
cni.conf_dir = "{networks}"
"""


class Program(subprocess.Popen):
    """A process that logs to a file. Signals go to its whole group, to get past nsenter."""

    def __init__(self, command, log, env=None):
        with log.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            super().__init__(command, env=os.environ | (env or {}), start_new_session=True, **streams)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def kill_and_wait(self):
        """For the whole group: nsenter ends at once, while a kubelet under it may hold its port for a while yet."""
        self.kill()
        self.wait()
        deadline = time.monotonic() + 60
        with suppress(ProcessLookupError):
            while True:
                os.killpg(self.pid, 0)
                assert time.monotonic() < deadline, f"what {self.args} started has outlived SIGKILL"
                time.sleep(0.02)


class Machine:
    def __init__(self, directory):
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self.binaries = Path(shutil.which("kubectl")).parent
        self.cgroups = cgroups.named(directory.name)
        self.programs = {}
        (directory / "data").mkdir()
        self._commands = control_plane.configure(self.binaries, directory / "data", self.kubeconfig)
        # For `kubectl logs` and `kubectl exec`.
        self._commands["kube-apiserver"] += [
            f"--kubelet-client-certificate={directory}/data/admin.crt",
            f"--kubelet-client-key={directory}/data/admin.key",
            "--kubelet-preferred-address-types=InternalIP",
        ]

    def up(self):
        self.start("etcd", "kube-apiserver")
        self._boot_node()
        self.wait_for_api_server()
        self.start("kube-controller-manager", "kube-scheduler", "kubelet")
        definition = json.dumps({"apiVersion": "v1", "kind": "List", "items": definitions()})
        self._wait(lambda: self._kubectl("apply", "-f", "-", stdin=definition))
        self._wait(lambda: self._kubectl("wait", "--for=condition=Ready", "--timeout=5s", f"node/{NAME}"))

    def down(self):
        self.kill(*reversed(self.programs))

    def start(self, *names):
        for name in names:
            self.programs[name] = Program(self._commands[name], self.directory / f"{name}.log")

    def kill(self, *names):
        for name in names:
            self.programs.pop(name).kill_and_wait()

    def wait_for_api_server(self):
        self._wait(lambda: self._kubectl("get", "--raw", "/readyz", "--request-timeout=2s"))

    def log(self, name):
        return (self.directory / f"{name}.log").read_text(errors="replace")

    def path(self, inside):
        """Where a file of the node's can be reached from outside it."""
        return Path(f"/proc/{self.programs['node'].pid}/root{inside}")

    def inside(self, *command):
        """The command line that runs a command in the node's namespaces, but outside its memory cap."""
        spaces = f"/proc/{self.programs['node'].pid}/ns"
        entered = [f"--{flag}={spaces}/{flag}" for flag in ("cgroup", "ipc", "uts")]
        entered += [f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        # nsenter outlives a SIGTERM to its group, so that it can report how the command ended.
        enter = ["env", "--ignore-signal=TERM", "nsenter", *entered, "env", "--default-signal=TERM"]
        return [*enter, f"--chdir={Path.cwd()}", *map(str, command)]

    def cap_memory(self, size):
        """For containerd, the kubelet and all pods together."""
        (self.cgroups["memory"] / "memory.limit_in_bytes").write_text(str(size))

    def _boot_node(self):
        self._configure_node()
        self.cap_memory(MEMORY_CAP)
        unshare = ["unshare", "--cgroup", "--ipc", "--uts", "--pid", "--kill-child", "--mount-proc"]
        init = [Path(__file__).with_name("init.sh"), NAME, self.directory, *self.cgroups.values()]
        self._commands["node"] = self._in_cgroups(*unshare, *init)
        self.start("node")
        self._wait(lambda: "the image is imported" in self.log("node"))
        flags = f"--config={self.directory}/kubelet.json", f"--kubeconfig={self.kubeconfig}", f"--node-ip={ADDRESS}"
        self._commands["kubelet"] = self._in_cgroups(*self.inside("kubelet", *flags))

    def _in_cgroups(self, *command):
        join = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
        return ["sh", "-ec", join, "sh", *self.cgroups.values(), "--", *command]

    def _configure_node(self):
        (networks := self.directory / "networks").mkdir()
        # The bridge is in the run's own network namespace, and leads nowhere. Its addresses are for documentation too.
        addresses = {"type": "host-local", "subnet": "198.51.100.0/24"}
        bridge = {"cniVersion": "0.3.1", "name": "pods", "type": "bridge", "ipam": addresses}
        (networks / "pods.conf").write_text(json.dumps(bridge))
        plugins = Path(shutil.which("runc")).parents[1] / "lib/cni"
        containerd = _CONTAINERD.format(image=IMAGE, plugins=plugins, networks=networks)
        (self.directory / "containerd.toml").write_text(containerd)
        (self.directory / "image.tar").write_bytes(image_archive())
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": str(self.directory / "data/ca.crt")}},
            "featureGates": {"DRAExtendedResource": True},
            # It leaves the machine alone.
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            # And the state of the machine's disk and memory is not its concern.
            "failSwapOn": False,
            "localStorageCapacityIsolation": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": dict.fromkeys(("memory.available", "nodefs.available", "imagefs.available"), "0%"),
        }
        (self.directory / "kubelet.json").write_text(json.dumps(kubelet))

    def _kubectl(self, *arguments, stdin=""):
        command = ["kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory}/data/kubectl"]
        return subprocess.run([*command, *arguments], input=stdin, capture_output=True, text=True).returncode == 0

    def _wait(self, ready):
        deadline = time.monotonic() + 180
        while not ready():
            ended = [name for name, program in self.programs.items() if program.poll() is not None]
            if ended or time.monotonic() > deadline:
                logs = "".join(f"\n\n{name}:\n{self.log(name)[-3000:]}" for name in ended or self.programs)
                raise RuntimeError(f"the cluster did not come up{logs}")
            time.sleep(0.3)
