"""Berth's aggregated API, through which people read what is not stored in Kubernetes."""

GROUP, VERSION = "reports.berth.dev", "v1alpha1"
ROOT = f"/apis/{GROUP}/{VERSION}"
API_SERVICE = f"/apis/apiregistration.k8s.io/v1/apiservices/{VERSION}.{GROUP}"


def path(plural: str, namespace: str = "") -> str:
    """An empty namespace means all namespaces."""
    return f"{ROOT}/namespaces/{namespace}/{plural}" if namespace else f"{ROOT}/{plural}"
