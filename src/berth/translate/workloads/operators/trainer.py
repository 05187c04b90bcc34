"""Kubeflow Trainer's TrainJob. Its pods are those of the JobSet that it makes, which has the same name."""

from typing import ClassVar

from msgspec import field
from msgspec.structs import replace

from berth.translate.objects.core import Condition, Part
from berth.translate.workloads.operators.base import Deadline, Workload, deadline_of

GROUP = "trainer.kubeflow.org"


class _Spec(Part):
    suspend: bool = False
    active_deadline_seconds: int | None = None


class _Status(Part):
    conditions: list[Condition] = []


class TrainJob(Workload):
    KIND: ClassVar = "TrainJob"
    SUSPEND: ClassVar = ("suspend",)

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @classmethod
    def maker_of(cls, workload: Workload) -> str | None:
        """The name of the TrainJob that made this JobSet."""
        owners = workload.metadata.owner_references
        return next((o.name for o in owners if o.kind == cls.KIND and o.api_version.startswith(f"{GROUP}/")), None)

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def finished(self) -> bool:
        return any(each.type in ("Complete", "Failed") and each.status == "True" for each in self.status.conditions)

    @property
    def deadline(self) -> Deadline | None:
        resumed = (each for each in self.status.conditions if (each.type, each.status) == ("Suspended", "False"))
        start = next((each.last_transition_time for each in resumed), self.metadata.creation_timestamp)
        deadline = deadline_of(self.spec.active_deadline_seconds, start)
        return deadline._replace(expiry=None) if deadline else None

    def passed_on(self, jobset: Workload) -> Workload:
        """Its JobSet, with its labels and annotations. Trainer passes on only the runtime's, which many jobs share."""
        own, meta = self.metadata, jobset.metadata
        merged = replace(meta, labels=meta.labels | own.labels, annotations=meta.annotations | own.annotations)
        return replace(jobset, metadata=merged)
