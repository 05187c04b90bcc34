"""Workloads that operators and controllers turn into pods, each read as sets of identical pods."""

from berth.translate.objects.core import Kind, Pod
from berth.translate.workloads.operators import grove
from berth.translate.workloads.operators.apps import Deployment, ReplicaSet, StatefulSet
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job
from berth.translate.workloads.operators.jobset import JobSet
from berth.translate.workloads.operators.kubeflow import (
    JAXJob,
    MPIJob,
    MPIJobV1,
    PaddleJob,
    PyTorchJob,
    TFJob,
    XGBoostJob,
)
from berth.translate.workloads.operators.lws import LeaderWorkerSet
from berth.translate.workloads.operators.ray import RayCluster, RayJob, RayService
from berth.translate.workloads.operators.trainer import TrainJob

# The outermost come first: a LeaderWorkerSet's pods belong to StatefulSets too, and an MPIJob's launcher to a Job.
KINDS = (
    Kind(TrainJob, "trainer.kubeflow.org/v1alpha1", "trainjobs"),
    Kind(JobSet, "jobset.x-k8s.io/v1alpha2", "jobsets"),
    Kind(LeaderWorkerSet, "leaderworkerset.x-k8s.io/v1", "leaderworkersets"),
    Kind(PyTorchJob, "kubeflow.org/v1", "pytorchjobs"),
    Kind(TFJob, "kubeflow.org/v1", "tfjobs"),
    Kind(JAXJob, "kubeflow.org/v1", "jaxjobs"),
    Kind(XGBoostJob, "kubeflow.org/v1", "xgboostjobs"),
    Kind(PaddleJob, "kubeflow.org/v1", "paddlejobs"),
    Kind(MPIJobV1, "kubeflow.org/v1", "mpijobs"),
    Kind(MPIJob, "kubeflow.org/v2beta1", "mpijobs"),
    Kind(RayCluster, "ray.io/v1", "rayclusters"),
    Kind(grove.PodGang, grove.API_VERSION, "podgangs"),
    Kind(StatefulSet, "apps/v1", "statefulsets"),
    Kind(ReplicaSet, "apps/v1", "replicasets"),
)

WRAPPERS = (
    Kind(Deployment, "apps/v1", "deployments"),
    Kind(RayJob, "ray.io/v1", "rayjobs"),
    Kind(RayService, "ray.io/v1", "rayservices"),
)
"""These make one of the kinds above and pass their annotations on to it. Of them, only RayJobs are watched."""

_OWNERS = tuple(kind.type for kind in KINDS if issubclass(kind.type, Workload))

WorkloadKey = tuple[type[Workload], str, str]
"""Kind, namespace and name."""


def key_of(workload: Workload) -> WorkloadKey:
    return type(workload), workload.metadata.namespace, workload.metadata.name


def job_key(pod: Pod) -> WorkloadKey | None:
    return (Job, pod.metadata.namespace, name) if (name := Job.owner_of(pod)) else None


def owner_key(pod: Pod) -> WorkloadKey | None:
    """The outermost workload that the pod is part of, leaving its Job aside."""
    for kind in _OWNERS if pod.metadata.labels or pod.metadata.owner_references else ():
        if name := kind.owner_of(pod):
            return kind, pod.metadata.namespace, name
    return None
