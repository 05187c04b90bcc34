"""The workloads of a run. Each fits the cluster."""

import itertools
from dataclasses import dataclass, field

from tests.build import job, on_tpus
from tests.claims import using
from tests.faults.checker import BARRED
from tests.faults.client import collection
from tests.faults.pod import CLAIM_TEMPLATES, SIZE, WORKLOAD
from tests.faults.stage import RACK
from tests.operators import jobset, pytorch, ray, template
from tests.volumes import scratch

_KINDS = *["gang"] * 5, "solo", "share", "share", "sweep", "elastic", "jobset", "torch", "tpu", "claims", "volumes"
_SUBMITTERS = [
    ("vision", "guaranteed", ["low"]),
    ("vision", "borrowed", ["low"]),
    ("speech", "any", ["low", "low", "high"]),
    ("guests", "any", ["low", "low", "high"]),
    ("lab", "any", ["low"]),
]
_IN_RACK = {"nodeSelector": RACK, "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
_BARRED_EVERY = 30

_serial = itertools.count()


@dataclass
class Workload:
    manifest: dict
    seconds: float | None
    """How long it must run whole, or if it is barred how long it waits. None if it is left to end by itself."""
    will_fail: bool = False
    doomed: set = field(default_factory=set)
    """It gets no further while one of these pods runs: a failed member and, with `restart: gang`, all the others."""

    @property
    def name(self):
        return self.manifest["metadata"]["name"]

    @property
    def collection(self):
        return collection(self.manifest["kind"], self.manifest["metadata"]["namespace"])


def drawn(random):
    kinds = (kind for _ in itertools.count() for kind in random.sample(_KINDS, len(_KINDS)))
    for number, kind in enumerate(kinds, 1):
        yield draw(kind, random)
        if number % _BARRED_EVERY == 0:
            yield plain_job(BARRED, "vision", 4, 8, 30, capacity="guaranteed")


def plain_job(kind, namespace, pods, gpus, seconds=None, **options):
    name = f"{kind}-{next(_serial)}"
    marks = {"labels": {WORKLOAD: name}, "annotations": {SIZE: str(pods)}}
    return Workload(job(name, pods, gpus, namespace=namespace, **marks, **options), seconds)


def draw(kind, random):
    pick, name = random.choice, f"{kind}-{next(_serial)}"
    namespace, capacity, priorities = pick(_SUBMITTERS)
    will_fail = kind in ("gang", "tpu", "claims") and pick([True, False, False])
    pods = pick([2, 2, 3, 4]) if kind in ("gang", "sweep") else 1 if kind in ("solo", "share") else 2
    gpus = {"gang": pick([4, 8, 8]), "share": 0, "tpu": 0, "claims": 0}.get(kind, pick([1, 2, 4]))
    notes = {SIZE: str({"sweep": 1, "jobset": 4}.get(kind, pods)), "sandbox.berth.dev/stop-seconds": pick("001")}
    spec = {"priorityClassName": pick(priorities)}
    options = {"capacity": capacity, "annotations": notes, "labels": {WORKLOAD: name}, "spec": spec}
    sized = options | {"cpu": 16 * gpus or 1}
    # Only the failure that the flow itself causes may cost a retry.
    job_spec = {"backoffLimit": int(will_fail)}
    match kind:
        case "share":
            sized["gpu_memory"] = pick(["10Gi", "20Gi", "30Gi"])
        case "sweep":
            sized["sleep"], job_spec["completions"] = 1, 2 * pods
        case "gang":
            sized |= pick([{}, {"require_topology": "subblock"}]) | pick([{}, {"restart": "gang"}])
        case "tpu" | "claims":  # No team is guaranteed such devices.
            sized["capacity"] = "any"
            spec |= on_tpus() if kind == "tpu" else using(*pick([CLAIM_TEMPLATES] * 2 + [["nics"]]), **_IN_RACK)
        case "volumes":
            spec |= scratch()
    match kind:
        case "elastic":  # Its head needs a whole node, so there is often room for its workers alone.
            manifest = ray(name, 3, least=1)
            manifest["spec"]["headGroupSpec"]["template"] = template(8, **sized)
            manifest["spec"]["workerGroupSpecs"][0]["template"] = template(gpus, **sized)
        case "jobset":
            manifest = jobset(name, 2, 2, gpus, **sized)
            manifest["spec"]["replicatedJobs"][0]["template"]["spec"] |= job_spec
        case "torch":
            manifest = pytorch(name, 1, gpus, pod_options=options)
        case _:
            manifest = job(name, pods, gpus, job_spec=job_spec, **sized)
    manifest["metadata"]["namespace"] = namespace
    return Workload(manifest, None if kind == "sweep" else random.uniform(2, 12), will_fail)
