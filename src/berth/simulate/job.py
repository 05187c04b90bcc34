"""One row of a trace."""

from collections.abc import Sequence
from typing import NamedTuple

from berth.model.gang import DeviceRequest, PodRequirements

MAX_GPUS = 1_000_000
MAX_PRIORITY = 2**31 - 1
MAX_MILLICORES = 10**11
MAX_BYTES = 2**60


class TraceJob(NamedTuple):
    id: str
    tenant: str
    """Empty for none."""
    submit: float
    duration: float
    gpus: int
    priority: int = 0
    gpu_types: tuple[str, ...] = ()
    gpu_memory: int = 0
    """Bytes on each GPU, or 0 for whole ones."""
    cpu: int = 0
    """Millicores, for the whole job, as is `memory` in bytes."""
    memory: int = 0
    user: str = ""
    max_runtime: int = 0
    """The seconds that it asks for, or 0."""
    pods: int = 0
    """How many it was divided into, where the trace says."""
    recorded: bool = False
    """Whether it is from a scheduler's own records, whose names may not be this cluster's."""
    epoch: float = 0
    """In a trace with dates, the one that `submit` counts from."""

    def requirements(self, gpus: int) -> PodRequirements:
        """A pod with so many of the job's GPUs, and its part of the rest."""
        part, whole = (gpus, self.gpus) if self.gpus else (1, self.pods or 1)
        requests = {"cpu": -(-self.cpu * part // whole), "memory": -(-self.memory * part // whole), "pods": 1}
        ask = DeviceRequest()
        if gpus:
            undivided, shares = self.gpus > 1 or bool(self.gpu_types), self.gpu_memory > 0
            ask = DeviceRequest(gpus, self.gpu_memory, self.gpu_types, undivided=undivided, or_instance=shares)
        return PodRequirements(tuple((name, amount) for name, amount in requests.items() if amount), ask)


def from_first_submit(jobs: Sequence[TraceJob]) -> list[TraceJob]:
    """For jobs whose `submit` is a date."""
    first = min(job.submit for job in jobs)
    return [job._replace(submit=round(job.submit - first, 6), epoch=first) for job in jobs]
