"""The JobSet that Kubeflow Trainer would make of a TrainJob and its runtime."""

from collections.abc import Iterator

from msgspec import field

from berth.formats.documents import as_typed_text
from berth.model.errors import BadInput, located, quoted
from berth.plan.field_spelling import check_resources
from berth.plan.manifests import Catalogue, Manifest, NotPlanned, merged, metadata_of
from berth.translate.objects.core import Object, Part
from berth.translate.objects.decode import from_document
from berth.translate.workloads.compat.volcano import GROUP_NAME
from berth.translate.workloads.operators.jobset import JobSet
from berth.translate.workloads.operators.trainer import GROUP, TrainJob

KIND = GROUP, TrainJob.KIND
RUNTIMES = {
    (GROUP, "ClusterTrainingRuntime"): "clustertrainingruntimes",
    (GROUP, "TrainingRuntime"): "trainingruntimes",
}

_POD_GROUP = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
_STEP = f"{GROUP}/trainjob-ancestor-step"
_NODE = "node"
"""The name of the container that trains, and of an MPI runtime's workers."""


class _Reference(Part):
    name: str
    kind: str = "ClusterTrainingRuntime"


class _Trainer(Part):
    num_nodes: int | None = None
    resources_per_node: Manifest = {}


class _RuntimePatch(Part):
    template: Manifest = {}


class _Patch(Part):
    training_runtime_spec: _RuntimePatch = field(default_factory=_RuntimePatch)


class _JobSpec(Part):
    runtime_ref: _Reference
    trainer: _Trainer = field(default_factory=_Trainer)
    runtime_patches: list[_Patch] = []
    suspend: bool = False

    # Earlier versions of Trainer have these in place of runtimePatches.
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    pod_template_overrides: list[Manifest] = []
    pod_spec_overrides: list[Manifest] = []


class _Job(Object, kw_only=True):
    spec: _JobSpec


class _Target(Part):
    name: str


class _Override(Part):
    target_jobs: list[_Target]


class _Mpi(Part):
    run_launcher_as_node: bool = False


class _MlPolicy(Part):
    num_nodes: int = 1
    mpi: _Mpi | None = None


class _PodGroupPolicy(Part):
    volcano: Manifest = {}


class _RuntimeSpec(Part):
    template: Manifest
    ml_policy: _MlPolicy | None = None
    pod_group_policy: _PodGroupPolicy = field(default_factory=_PodGroupPolicy)


class _Runtime(Object, kw_only=True):
    spec: _RuntimeSpec


def children(manifest: Manifest, catalogue: Catalogue) -> Iterator[Manifest]:
    if from_document(manifest, TrainJob).finished:
        return
    job = from_document(as_typed_text(manifest), _Job)
    check_resources(job.spec.trainer.resources_per_node, "spec.trainer.resourcesPerNode")
    runtime, name = _runtime(job.spec.runtime_ref, job.metadata.namespace, catalogue), job.metadata.name
    jobset = runtime.template
    for patch in _patches(job.spec):
        jobset = merged(jobset, patch)
    with located("its JobSet"):
        roles = from_document(jobset, JobSet).spec.replicated_jobs
        if not all(role.name for role in roles):
            raise BadInput("spec.replicatedJobs: one has no name; add it")
    for role in roles:
        step, containers = role.template.metadata.labels.get(_STEP), role.template.spec.template.spec.containers
        jobset = merged(jobset, _sized(role.name, step, job.spec.trainer, runtime.ml_policy))
        if _takes_resources(role.name, step, runtime.ml_policy) and any(each.name == _NODE for each in containers):
            main = {"name": _NODE, "resources": job.spec.trainer.resources_per_node}
            jobset = merged(jobset, _for_pods(role.name, {"spec": {"containers": [main]}}))
        if runtime.pod_group_policy.volcano:
            jobset = merged(jobset, _for_pods(role.name, {"metadata": {"annotations": {GROUP_NAME: name}}}))
    if spec := runtime.pod_group_policy.volcano:
        yield {**_POD_GROUP, "metadata": {"name": name}, "spec": spec}
    owner = {"apiVersion": manifest["apiVersion"], "kind": TrainJob.KIND, "name": name}
    own = {"name": name, "ownerReferences": [owner]}
    made = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": JobSet.KIND, "spec": {"suspend": job.spec.suspend}}
    yield merged(jobset, made) | {"metadata": merged(metadata_of(jobset), own)}


def _runtime(reference: _Reference, namespace: str, catalogue: Catalogue) -> _RuntimeSpec:
    kind, name = reference.kind, reference.name
    if not (found := catalogue.get((kind, "" if kind.startswith("Cluster") else namespace, name))):
        raise NotPlanned(f"its {kind} {quoted(name)} is not in the input; add `kubectl get {kind.lower()}s -o yaml`")
    with located(f"{kind} {quoted(name)}"):
        return from_document(as_typed_text(found), _Runtime).spec


def _patches(spec: _JobSpec) -> Iterator[Manifest]:
    yield {"metadata": {"labels": spec.labels, "annotations": spec.annotations}}
    yield from (each.training_runtime_spec.template for each in spec.runtime_patches)
    for override in (*spec.pod_template_overrides, *spec.pod_spec_overrides):
        template = override if override in spec.pod_template_overrides else {"spec": override}
        yield from (_for_pods(target.name, template) for target in from_document(override, _Override).target_jobs)


def _sized(name: str, step: str | None, trainer: _Trainer, policy: _MlPolicy | None) -> Manifest:
    """A patch that gives a replicated Job its number of pods."""
    pods = policy.num_nodes if policy and step == "trainer" else None
    if trainer.num_nodes is not None:
        if not (policy and policy.mpi):
            pods = trainer.num_nodes if step == "trainer" else pods
        elif name == _NODE:
            pods = max(1, trainer.num_nodes - 1) if policy.mpi.run_launcher_as_node else trainer.num_nodes
    sizes = {} if pods is None else {"parallelism": pods, "completions": pods}
    role = {"name": name, "template": {"spec": sizes}, **({"replicas": 1} if step else {})}
    return {"spec": {"replicatedJobs": [role]}}


def _takes_resources(name: str, step: str | None, policy: _MlPolicy | None) -> bool:
    return bool(policy and (step == "trainer" or (policy.mpi and policy.mpi.run_launcher_as_node and name == _NODE)))


def _for_pods(name: str, template: Manifest) -> Manifest:
    return {"spec": {"replicatedJobs": [{"name": name, "template": {"spec": {"template": template}}}]}}
