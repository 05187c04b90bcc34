"""What KubeRay runs besides a cluster's own templates: a RayJob's submitter, and the head's autoscaler."""

from collections.abc import Iterator

from msgspec import field

from berth.plan.manifests import Manifest, describes_pods, kind_of, merged
from berth.translate.objects.core import Object, Part
from berth.translate.objects.decode import from_document

KIND = "ray.io", "RayJob"

_SUBMITTER = {
    "name": "ray-job-submitter",
    "resources": {"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
}
_AUTOSCALER = {"limits": {"cpu": "500m", "memory": "512Mi"}}


class _Autoscaler(Part):
    resources: Manifest | None = None


class _Cluster(Part):
    head_group_spec: Manifest = {}
    enable_in_tree_autoscaling: bool = False
    autoscaler_options: _Autoscaler = field(default_factory=_Autoscaler)


class _Spec(_Cluster):
    ray_cluster_spec: _Cluster | None = None
    ray_cluster_config: _Cluster | None = None
    cluster_selector: dict[str, str] = {}
    submission_mode: str = "K8sJobMode"
    submitter_pod_template: Manifest | None = None


class _Status(Part):
    job_deployment_status: str = ""


class _Ray(Object):
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


def uses_another_cluster(manifest: Manifest) -> bool:
    return kind_of(manifest) == KIND and bool(from_document(manifest, _Ray).spec.cluster_selector)


def submitter(manifest: Manifest) -> Iterator[Manifest]:
    """KubeRay's own template names no scheduler, so it is planned only for a RayJob that has no other pod."""
    job = from_document(manifest, _Ray)
    spec, over = job.spec, job.status.job_deployment_status in ("Complete", "Failed")
    if spec.submission_mode == "K8sJobMode" and not over and (spec.submitter_pod_template or spec.cluster_selector):
        template = spec.submitter_pod_template or {"spec": {"containers": [_SUBMITTER]}}
        meta = {"name": job.metadata.name}
        yield {"apiVersion": "batch/v1", "kind": "Job", "metadata": meta, "spec": {"template": template}}


def with_sidecars(manifest: Manifest) -> Manifest:
    """A RayCluster, RayJob or RayService, with the containers that KubeRay adds to its head."""
    spec = from_document(manifest, _Ray).spec
    key, cluster = ("rayClusterSpec", spec.ray_cluster_spec)
    if cluster is None:
        key, cluster = ("rayClusterConfig", spec.ray_cluster_config) if spec.ray_cluster_config else ("", spec)
    sidecars = [_SUBMITTER] if spec.submission_mode == "SidecarMode" else []
    if cluster.enable_in_tree_autoscaling:
        sidecars.append({"name": "autoscaler", "resources": cluster.autoscaler_options.resources or _AUTOSCALER})
    if not sidecars or not describes_pods(cluster.head_group_spec):
        return manifest
    patch = {"headGroupSpec": {"template": {"spec": {"containers": sidecars}}}}
    return dict(merged(manifest, {"spec": {key: patch} if key else patch}))
