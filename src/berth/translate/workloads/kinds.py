"""The kinds of object that Berth's view of a cluster is made from."""

from berth.translate.objects import pod_defaults, storage
from berth.translate.objects.core import Kind, Namespace, Node, Pod, PodDisruptionBudget, PriorityClass, ResourceSlice
from berth.translate.objects.maintenance_window import MaintenanceWindow
from berth.translate.objects.resource_claims import DeviceClass, DeviceTaintRule, ResourceClaim, ResourceClaimTemplate
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.workloads import compat, operators
from berth.translate.workloads.operators.job import Job

KINDS = {
    kind.type: kind
    for kind in (
        Kind(Node, "v1", "nodes", namespaced=False),
        Kind(ResourceSlice, "resource.k8s.io/v1", "resourceslices", namespaced=False),
        Kind(ResourceClaim, "resource.k8s.io/v1", "resourceclaims"),
        Kind(ResourceClaimTemplate, "resource.k8s.io/v1", "resourceclaimtemplates"),
        Kind(DeviceClass, "resource.k8s.io/v1", "deviceclasses", namespaced=False),
        Kind(DeviceTaintRule, "resource.k8s.io/v1", "devicetaintrules", False, older=("v1beta2", "v1alpha3")),
        Kind(VirtualCluster, "berth.dev/v1alpha1", "virtualclusters", namespaced=False),
        Kind(MaintenanceWindow, "berth.dev/v1alpha1", "maintenancewindows", namespaced=False),
        Kind(PriorityClass, "scheduling.k8s.io/v1", "priorityclasses", namespaced=False),
        *pod_defaults.KINDS,
        Kind(PodDisruptionBudget, "policy/v1", "poddisruptionbudgets"),
        Kind(Job, "batch/v1", "jobs"),
        Kind(Pod, "v1", "pods"),
        *operators.KINDS,
        *operators.WRAPPERS,
        *compat.KINDS,
        Kind(Namespace, "v1", "namespaces", namespaced=False),
        *storage.KINDS,
    )
}

OPTIONAL = frozenset(
    kind.type for kind in (*operators.KINDS, *operators.WRAPPERS, *compat.KINDS) if kind.group != "apps"
)
"""Other projects' workloads, and PodGroups. Only their own pods depend on them."""
