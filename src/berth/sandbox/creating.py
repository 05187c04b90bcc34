"""Creates the objects that a sandbox is filled with."""

from collections.abc import Iterable

from berth.informer.watching import VIRTUAL_CLUSTERS
from berth.kube.api import Api
from berth.sandbox.fleet import Manifest

_COLLECTIONS = {
    "Node": "/api/v1/nodes",
    "ResourceSlice": "/apis/resource.k8s.io/v1/resourceslices",
    "DeviceClass": "/apis/resource.k8s.io/v1/deviceclasses",
    "CustomResourceDefinition": "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
    "MutatingWebhookConfiguration": "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
    "ValidatingWebhookConfiguration": "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
    "Namespace": "/api/v1/namespaces",
    "Secret": "/api/v1/namespaces/{namespace}/secrets",
    "ServiceAccount": "/api/v1/namespaces/{namespace}/serviceaccounts",
    "Service": "/api/v1/namespaces/{namespace}/services",
    "APIService": "/apis/apiregistration.k8s.io/v1/apiservices",
    "ClusterRole": "/apis/rbac.authorization.k8s.io/v1/clusterroles",
    "RoleBinding": "/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings",
    "VirtualCluster": VIRTUAL_CLUSTERS,
    "MaintenanceWindow": "/apis/berth.dev/v1alpha1/maintenancewindows",
    "Job": "/apis/batch/v1/namespaces/{namespace}/jobs",
}


async def create(api: Api, manifests: Iterable[Manifest]) -> None:
    for manifest in manifests:
        await api.request("POST", _COLLECTIONS[manifest["kind"]].format_map(manifest["metadata"]), manifest)
