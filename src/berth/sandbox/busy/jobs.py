"""The kinds of job that the generated teams run, in their past week and in the flow alike."""

from dataclasses import dataclass, field
from random import Random

from berth.model.quantity import MIB
from berth.sandbox.busy.teams import GENERATED, INTERNS, LANGUAGE, RANKING, SERVING, SPEECH, USERS, VISION
from berth.sandbox.fleet import Manifest
from berth.sandbox.kubelet import EXIT_CODE
from berth.translate.objects import names

TEMPLATE = "sandbox.berth.dev/template"
"""The label that names a Job's template."""

CPU_PER_DEVICE, MEMORY_PER_DEVICE = 8, 64 * 1024 * MIB

_KEPT_SECONDS = 300
_FAILURE_RATE = 0.07


@dataclass(frozen=True, slots=True)
class DeviceType:
    gpu_type: str
    model: str
    """As history names it."""
    resource: str = names.GPU
    part_of_card: float = 1


H100 = DeviceType("H100", "NVIDIA-H100-80GB-HBM3")
A100 = DeviceType("A100", "NVIDIA-A100-PCIE-40GB")
GB200 = DeviceType("GB200", "NVIDIA GB200")
MI300X = DeviceType("MI300X", "AMD_Instinct_MI300X_OAM", "amd.com/gpu")
MIG = DeviceType("1g.10gb", "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb", "nvidia.com/mig-1g.10gb", 0.143)
A100_SHARE = DeviceType("A100", A100.model, "", 0.25)


@dataclass(frozen=True, slots=True)
class Template:
    team: str
    name: str
    device: DeviceType
    pods: int
    devices_per_pod: int
    minutes: int | None
    """The longest that one runs. None for a server, which runs until it is deleted."""
    at_once: int = 1
    """How many are submitted and not finished. This bounds the flow."""
    cells_hold: int = 0
    """If set, it waits for its team's cells instead of borrowing, and they have room for this many."""
    pause_seconds: int = 20
    """The mean time from the end of one to the next. An owner's pause is when others borrow its cells."""
    starts_paused: bool = False
    borrows: bool = False
    states_limit: bool = True
    annotations: dict[str, str] = field(default_factory=dict)

    def draw_name(self, random: Random) -> str:
        return f"{self.name}-{''.join(random.choices('bcdfghjklmnpqrstvwxz2456789', k=5))}"

    def draw_user(self, random: Random) -> str:
        return random.choices(USERS[self.team], (2, 1))[0]

    def draw_failure(self, random: Random) -> bool:
        return self.minutes is not None and random.random() < _FAILURE_RATE


_SUBBLOCK, _RACK = {names.REQUIRE_TOPOLOGY: "subblock"}, {names.REQUIRE_TOPOLOGY: "nvlink-domain"}

TEMPLATES = (
    Template(LANGUAGE, "pretrain", GB200, 8, 4, 720, pause_seconds=5, annotations=_RACK),
    Template(LANGUAGE, "finetune", H100, 4, 8, 25, pause_seconds=90, annotations=_SUBBLOCK),
    Template(VISION, "diffusion", H100, 2, 8, 180, annotations=_SUBBLOCK),
    # Two more than the team's cells have room for, so there is always a queue.
    Template(VISION, "ablation", H100, 1, 8, 12, at_once=4, cells_hold=2),
    Template(SPEECH, "transcribe", H100, 1, 4, 20, at_once=2),
    Template(SPEECH, "evaluate", H100, 1, 1, 6, at_once=5, states_limit=False),
    Template(SPEECH, "vocoder", A100, 1, 2, 30, annotations={names.GPU_LINK: "NVLINK"}),
    # It comes once the borrowers have filled the cluster, so a reclaim is seen in the first minute.
    Template(RANKING, "retrain", H100, 2, 8, 8, pause_seconds=150, starts_paused=True),
    Template(RANKING, "embed", MI300X, 1, 2, 15, at_once=3),
    Template(SERVING, "endpoint", MIG, 1, 1, None, at_once=5),
    Template(SERVING, "notebook", A100_SHARE, 1, 1, 45, at_once=6, annotations={names.GPU_MEMORY: "10Gi"}),
    Template(LANGUAGE, "rollout", GB200, 2, 4, 20, at_once=2, borrows=True),
    Template(INTERNS, "distill", H100, 2, 8, 30, at_once=2, borrows=True),
    Template(INTERNS, "sweep", H100, 1, 4, 10, at_once=5, borrows=True),
)
"""Owners come first."""


def job(template: Template, random: Random) -> Manifest:
    """A Job that Kubernetes deletes soon after it has finished."""
    device, count = template.device, template.devices_per_pod
    annotations = {names.GPU_TYPE: device.gpu_type, **template.annotations}
    if template.minutes and template.states_limit:
        annotations[names.MAX_RUNTIME] = f"{template.minutes}m"
    if template.borrows or template.cells_hold:
        annotations[names.CAPACITY] = "borrowed" if template.borrows else "guaranteed"
    if template.pods > 1:
        annotations[names.RESTART] = "gang"
    seconds = round(template.minutes * 60 * random.uniform(0.3, 0.9)) if template.minutes else "infinity"
    amount = count * device.part_of_card
    container = {
        "name": "main",
        "image": "generated",
        "command": ["sleep", str(seconds)],
        "resources": {
            "requests": {
                "cpu": f"{amount * CPU_PER_DEVICE:.0f}",
                "memory": f"{amount * MEMORY_PER_DEVICE / MIB:.0f}Mi",
            },
            "limits": {device.resource: count} if device.resource else {},
        },
    }
    pod = {
        "metadata": {"labels": GENERATED, "annotations": {EXIT_CODE: "1"} if template.draw_failure(random) else {}},
        "spec": {
            "schedulerName": names.SCHEDULER,
            "restartPolicy": "Never",
            "tolerations": [{"key": names.GPU, "operator": "Exists"}],
            "containers": [container],
        },
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": template.draw_name(random),
            "namespace": template.team,
            "labels": GENERATED | {TEMPLATE: template.name},
            "annotations": annotations,
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": template.pods,
            "parallelism": template.pods,
            "backoffLimit": 1,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": pod,
        },
    }
