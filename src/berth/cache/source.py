"""Every difference between scheduling a live cluster and planning from files alone.

The caches ask a `Source` wherever the two differ, and nothing else reads `Settings.offline`.
"""

from dataclasses import replace

from msgspec import structs

from berth.model.gang import Gang
from berth.model.reasons import OwnerUnknown, Reason
from berth.translate.admission.facts import AdmissionFacts
from berth.translate.admission.rules import Admitted, admit, admit_devices, apply_sku
from berth.translate.admission.tpu.mutate import TpuFacts
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod, PodSpec
from berth.translate.objects.settings import Settings
from berth.translate.objects.storage import PersistentVolumeClaim
from berth.translate.volumes.claims import Mount, VolumeClaims
from berth.translate.volumes.reasons import StorageMissing
from berth.translate.workloads.operators.job import Job
from berth.translate.workloads.operators.membership import Membership
from berth.translate.workloads.pod_info import read_pod_info
from berth.translate.workloads.spec.gke_gate import pinned_to, unpinned
from berth.translate.workloads.spec.scheduler_name import is_for_berth


class Source:
    """Objects from an API server, as the scheduler, the webhook and `berth plan --live` have them."""

    assumes_agent = False
    """Whether every GPU node is taken to run Berth's agent."""
    is_complete = False
    """Whether these objects are all there is: no more pods will arrive, and no scheduler is acting on them."""
    volume_claims = VolumeClaims

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def schedules(self, spec: PodSpec) -> bool:
        """Whether such a pod is given to the engine to place."""
        return is_for_berth(spec, self.settings)

    def admits(self, spec: PodSpec) -> bool:
        """Whether such a pod goes through admission when it is created."""
        return spec.scheduler_name in self.settings.scheduler_names

    def admit(
        self,
        pod: Pod,
        job: Job | None,
        facts: AdmissionFacts,
        membership: Membership | None = None,
        tpu: TpuFacts | None = None,
        unique: str = "",
    ) -> Admitted:
        return admit(pod, job, facts, membership, tpu, unique)

    def to_schedule(self, pod: Pod) -> Pod:
        """The pod as the cache is to store it."""
        return pod

    def to_queue(self, gang: Gang, now: float) -> Gang:
        """The gang as the engine is to queue it."""
        return gang

    def is_ready(self, pod: Pod) -> bool:
        return pod.ready

    def owner_missing(self, owner: str) -> Reason | None:
        """Why a pod waits while its workload is not in the cache. The watch of that kind may only be behind."""
        return OwnerUnknown(owner)


class _FileVolumeClaims(VolumeClaims):
    """No controller has been over these claims, and none will."""

    def binding_confirmed(self, claim: PersistentVolumeClaim) -> bool:
        return True

    def is_only_planned(self, item: Object) -> bool:
        return True

    def missing(self, mount: Mount, what: str) -> Reason:
        return StorageMissing(mount.pod.metadata.name, what, "is not in the input; add it")


class FileSource(Source):
    """Objects from files, which may be written by hand or dumped from a cluster that does not run Berth."""

    assumes_agent = True
    is_complete = True
    volume_claims = _FileVolumeClaims

    def __init__(self, settings: Settings) -> None:
        super().__init__(replace(settings, gke_gate=True))

    def schedules(self, spec: PodSpec) -> bool:
        """Whichever scheduler the pod names, so that manifests can be tried before they are changed."""
        return True

    def admits(self, spec: PodSpec) -> bool:
        return True

    def admit(
        self,
        pod: Pod,
        job: Job | None,
        facts: AdmissionFacts,
        membership: Membership | None = None,
        tpu: TpuFacts | None = None,
        unique: str = "",
    ) -> Admitted:
        """Without the ResourceClaim and the node affinity, which only a kubelet and an autoscaler need."""
        info = read_pod_info(pod, job, facts.cluster, membership)
        admitted = admit_devices(info, facts, tpu)
        # A dumped pod has had its SKU applied. The SKU may have changed since, but the pod's resources cannot.
        if info.annotations.sku and names.SKU_APPLIED not in pod.metadata.annotations:
            apply_sku(admitted, info, job, facts)
        return admitted

    def to_schedule(self, pod: Pod) -> Pod:
        """A pod that was pinned to a node at GKE's gate, and is not bound yet, is placed afresh."""
        spec = pod.spec
        if not spec.node_name and not spec.scheduling_gates and pinned_to(spec):
            return structs.replace(pod, spec=unpinned(spec))
        return pod

    def to_queue(self, gang: Gang, now: float) -> Gang:
        """Everything has just arrived, so gangs queue in the order of the files, and none has room held for it."""
        return replace(gang, created=now)

    def is_ready(self, pod: Pod) -> bool:
        """A bound pod that was written by hand has no Ready condition, and stands for one that is at work."""
        if any(each.type == "Ready" for each in pod.status.conditions):
            return super().is_ready(pod)
        return bool(pod.spec.node_name) and pod.status.phase in ("", "Running")

    def owner_missing(self, owner: str) -> Reason | None:
        """A dump of pods often leaves their workloads out, so their labels have to do."""
        return None


def source_of(settings: Settings) -> Source:
    return FileSource(settings) if settings.offline else Source(settings)
