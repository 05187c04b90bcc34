"""Makes the agent's own CDI spec of the cards, on a node that has no current one."""

import asyncio
import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import msgspec

from berth.agent.driver.host import GKE_DRIVER, Host, Installation
from berth.agent.driver.specs import OWN_KIND, CardDevices, Spec, card_devices, parse_spec, read_specs
from berth.agent.paths import Paths, replace_file
from berth.model.errors import BadInput
from berth.model.machine import Machine

log = logging.getLogger(__name__)

_TOOLKIT_DIRECTORIES = ("/usr/local/nvidia/toolkit", "/usr/bin", "/usr/local/bin")
"""The GPU Operator's, and those of the host's own packages."""

_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    # The toolkit prints by way of a file. The host's root is mounted read-only, but /run is a mount of its own.
    "TMPDIR": "/run",
}
_RUN_SECONDS = 60
_RETRY_SECONDS = 10


class SpecKeeper:
    def __init__(self, paths: Paths) -> None:
        self._paths, self._host = paths, Host(paths.host)
        self._next_try = 0.0
        self._failure = ""

    async def devices(self, machine: Machine) -> CardDevices:
        """The CDI device of each sound card. A spec is made if one lacks it."""
        found = card_devices(specs := self._specs(), machine, self._host)
        if found.problem and time.monotonic() >= self._next_try:
            try:
                replace_file(self._paths.card_spec, await self._generate(machine, specs.values()))
                log.info("wrote %s, because a GPU had no usable CDI device: %s", self._paths.card_spec, found.problem)
                found, self._failure = card_devices(self._specs(), machine, self._host), ""
            except BadInput as error:
                self._failure = f", and the agent cannot make a spec: {error}"
            self._next_try = time.monotonic() + _RETRY_SECONDS
        return found._replace(problem=found.problem and found.problem + self._failure)

    def _specs(self) -> dict[Path, Spec]:
        return read_specs((self._paths.toolkit, self._paths.cdi))

    async def _generate(self, machine: Machine, others: Iterable[Spec]) -> bytes:
        if (driver := self._host.find_driver()) is None:
            raise BadInput(f"it finds no NVIDIA driver under {self._host.root}; check --host-root")
        if driver.root == GKE_DRIVER:
            return _as_on_gke(machine, self._host)
        # A spec's hooks show where the GPU Operator was told to install the toolkit.
        hooks = (os.path.dirname(hook.path) for spec in others for hook in spec.container_edits.hooks)
        for directory in (*_TOOLKIT_DIRECTORIES, *hooks):
            if self._host.has(f"{directory}/nvidia-ctk"):
                return await self._with_toolkit(directory, driver)
        raise BadInput("the node has no nvidia-ctk; install the NVIDIA Container Toolkit")

    async def _with_toolkit(self, directory: str, driver: Installation) -> bytes:
        program, hook = f"{directory}/nvidia-ctk", f"{directory}/nvidia-cdi-hook"
        if driver.root == "/" and not self._host.has("/dev/nvidia-uvm"):
            # On a host's own driver nothing makes this file until root first runs CUDA.
            with suppress(BadInput):
                await self._run(program, "system", "create-device-nodes", "--control-devices", "--load-kernel-modules")
        vendor, kind = OWN_KIND.split("/")
        options = {
            "vendor": vendor,
            "class": kind,
            "device-name-strategy": "uuid",
            "driver-root": driver.root,
            "dev-root": driver.dev_root,
            "nvidia-cdi-hook-path": hook if self._host.has(hook) else program,
        }
        spec = await self._run(program, "cdi", "generate", *(f"--{name}={value}" for name, value in options.items()))
        if parse_spec(spec) is None:
            raise BadInput(f"{program} printed no CDI spec")
        return spec

    async def _run(self, *command: str) -> bytes:
        """It runs under the host's root, so that the paths which it prints are the host's."""
        enter = () if self._host.root == Path("/") else ("chroot", str(self._host.root))
        try:
            process = await asyncio.create_subprocess_exec(
                *enter, *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=_ENVIRONMENT
            )
        except OSError as error:
            raise BadInput(f"{command[0]} cannot be run: {error}") from None
        try:
            output, errors = await asyncio.wait_for(process.communicate(), _RUN_SECONDS)
        except TimeoutError:
            raise BadInput(f"{command[0]} did not finish in {_RUN_SECONDS} s") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        if process.returncode:
            # Without the log line's time, or the Node's condition would change at each try.
            last = errors.decode(errors="replace").strip().rpartition("\n")[2].rpartition("msg=")[2]
            raise BadInput(f"{command[0]} failed: {last[:500] or process.returncode}")
        return output


def _as_on_gke(machine: Machine, host: Host) -> bytes:
    """GKE's nodes have no toolkit. This gives a container what GKE's device plugin does."""
    for needed in ("/dev/nvidiactl", "/dev/nvidia-uvm"):
        if not host.has(needed):
            raise BadInput(f"the driver's installer has not yet made {needed}")
    controls = filter(host.has, ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"))
    mounts = {GKE_DRIVER: "/usr/local/nvidia", f"{GKE_DRIVER}/vulkan/icd.d": "/etc/vulkan/icd.d"}
    spec = {
        "cdiVersion": "0.5.0",
        "kind": OWN_KIND,
        "devices": [
            {"name": card.uuid, "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{card.minor}"}]}}
            for card in machine.cards
            if card.uuid and card.minor is not None
        ],
        "containerEdits": {
            "deviceNodes": [{"path": path} for path in controls],
            "mounts": [
                {"hostPath": source, "containerPath": target, "options": ["ro", "nosuid", "nodev", "bind"]}
                for source, target in mounts.items()
                if host.has(source)
            ],
        },
    }
    return msgspec.yaml.encode(spec)
