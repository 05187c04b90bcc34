"""One row of a trace."""

from typing import NamedTuple

from berth.model.gang import DeviceRequest, PodRequirements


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

    def requirements(self, gpus: int) -> PodRequirements:
        """A pod with so many of the job's GPUs, and its part of the rest."""
        part, whole = (gpus, self.gpus) if self.gpus else (1, 1)
        requests = {"cpu": -(-self.cpu * part // whole), "memory": -(-self.memory * part // whole), "pods": 1}
        ask = DeviceRequest()
        if gpus:
            undivided, shares = self.gpus > 1 or bool(self.gpu_types), self.gpu_memory > 0
            ask = DeviceRequest(gpus, self.gpu_memory, self.gpu_types, undivided=undivided, or_instance=shares)
        return PodRequirements(tuple((name, amount) for name, amount in requests.items() if amount), ask)
