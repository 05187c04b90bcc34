"""The fields of Kueue's objects that an import reads, in v1beta1 and v1beta2."""

from typing import Any, ClassVar

from msgspec import field

from berth.translate.objects.core import LabelSelector, Object, Part, Taint, Toleration


class ResourceQuota(Part):
    name: str
    nominal_quota: str = "0"
    borrowing_limit: str | None = None
    lending_limit: str | None = None


class _FlavorQuotas(Part):
    name: str
    resources: list[ResourceQuota] = []


class _ResourceGroup(Part):
    covered_resources: list[str] = []
    flavors: list[_FlavorQuotas] = []


class _FairSharing(Part):
    weight: str = "1"


class QuotaSpec(Part):
    resource_groups: list[_ResourceGroup] = []
    fair_sharing: _FairSharing = field(default_factory=_FairSharing)


class _BorrowWithinCohort(Part):
    policy: str = "Never"


class _Preemption(Part):
    reclaim_within_cohort: str = "Never"
    within_cluster_queue: str = "Never"
    borrow_within_cohort: _BorrowWithinCohort = field(default_factory=_BorrowWithinCohort)


class _ClusterQueueSpec(QuotaSpec):
    cohort_name: str = ""
    cohort: str = ""
    namespace_selector: LabelSelector | None = None
    preemption: _Preemption = field(default_factory=_Preemption)
    queueing_strategy: str = "BestEffortFIFO"
    stop_policy: str = "None"
    flavor_fungibility: dict[str, Any] = {}


class ClusterQueue(Object):
    KIND: ClassVar = "ClusterQueue"

    spec: _ClusterQueueSpec = field(default_factory=_ClusterQueueSpec)


class _CohortSpec(QuotaSpec):
    parent_name: str = ""
    parent: str = ""


class Cohort(Object):
    KIND: ClassVar = "Cohort"

    spec: _CohortSpec = field(default_factory=_CohortSpec)


class FlavorSpec(Part):
    node_labels: dict[str, str] = {}
    node_taints: list[Taint] = []
    tolerations: list[Toleration] = []


class ResourceFlavor(Object):
    KIND: ClassVar = "ResourceFlavor"

    spec: FlavorSpec = field(default_factory=FlavorSpec)


class _LocalQueueSpec(Part):
    cluster_queue: str
    stop_policy: str = "None"


class LocalQueue(Object, kw_only=True):
    KIND: ClassVar = "LocalQueue"

    spec: _LocalQueueSpec
