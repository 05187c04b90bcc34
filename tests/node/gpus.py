"""Eight cards on the real node: a fake NVML, and a stand-in for the CDI spec of NVIDIA's Container Toolkit."""

import json
import re
from contextlib import contextmanager

from berth.translate.objects.names import AGENT_CONDITION, GPUS
from tests.fake_nvml.machines import FakeNvml, hgx_h100

RESERVED = 512 * 2**20
SHOW = "ls /dev; env"
"""Prints what a container was given."""


class Gpus:
    def __init__(self, node, scratch):
        self._node = node
        self.nvml = FakeNvml(scratch / "nvml.json", hgx_h100(reserved=RESERVED))
        devices = [
            {"name": uuid, "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{n}", "hostPath": "/dev/null"}]}}
            for n, uuid in enumerate(self.nvml.uuids)
        ]
        spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
        node.machine.path("/run/cdi/nvidia.json").write_text(json.dumps(spec))

    def start_agent(self, *flags):
        with self.registering():
            self._node.start_agent(*flags, env=self.nvml.env)

    @contextmanager
    def registering(self):
        """Ends when the kubelet has found the agent anew. A pod that arrives sooner waits a minute or more."""

        def registrations():
            return self._node.berth_log().count("registered with the kubelet")

        before = registrations()
        yield
        self._node.wait(lambda: registrations() > before)

    def offered(self):
        """The indices of the cards in the node's slice."""
        names = [uuid.lower() for uuid in self.nvml.uuids]
        slices = self._node.get("resourceslices")
        return sorted(names.index(device["name"]) for each in slices for device in each["spec"].get("devices", ()))

    def condition(self):
        conditions = self._node.get("node", self._node.name)["status"]["conditions"]
        return next(each for each in conditions if each["type"] == AGENT_CONDITION)

    def given(self, pod, container="main"):
        """The cards and the variables that a running container has."""
        return self.read(self._node.kubectl("exec", pod, "-c", container, "--", "sh", "-c", SHOW))

    def read(self, shown):
        """From the output of SHOW. The device files and the variable must name the same cards."""
        cards = sorted(map(int, re.findall(r"^nvidia(\d+)$", shown, re.MULTILINE)))
        variables = dict(re.findall(r"^(\w+)=(.*)$", shown, re.MULTILINE))
        assert variables.get("BERTH_GPU_UUIDS", "") == ",".join(self.nvml.uuids[card] for card in cards), shown
        return cards, variables

    def held_by(self, *names):
        """The cards of each of those pods, once it runs. They must be the ones that the scheduler chose."""
        pods = self._node.wait_until_running(*names)
        held = {name: self.given(name)[0] for name in names}
        chosen = {name: chosen_for(pod) for name, pod in pods.items()}
        assert held == chosen, f"the pods hold {held}, but the scheduler chose {chosen}"
        return held


def chosen_for(pod):
    return sorted(map(int, pod["metadata"]["annotations"][GPUS].split(",")))


def all_of(held):
    return sorted(card for cards in held.values() for card in cards)
