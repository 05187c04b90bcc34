"""What controllers would make of the manifests that only describe other workloads, such as a CronJob."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from berth.model.errors import BadInput
from berth.plan import pod_clique_set, ray_job, train_job, volcano_job
from berth.plan.manifests import Catalogue, Manifest, kind_of, metadata_of
from berth.translate.objects import names
from berth.translate.objects.core import Object, Part
from berth.translate.objects.decode import from_document

_Key: TypeAlias = tuple[str, str, str]
"""Kind, namespace and name."""

CATALOGUED = train_job.RUNTIMES | pod_clique_set.TOPOLOGIES
"""The kinds that make nothing, and that workloads refer to by name. Each has its plural."""

_CRON_JOBS = {("batch", "CronJob"): "batch/v1", (volcano_job.GROUP, "CronJob"): f"{volcano_job.GROUP}/v1alpha1"}
"""Each with the apiVersion of its Jobs."""
_RAY_CRON_JOB = "ray.io", "RayCronJob"
_APP_WRAPPER = "workload.codeflare.dev", "AppWrapper"
PARENTS = (*_CRON_JOBS, _RAY_CRON_JOB, _APP_WRAPPER, ray_job.KIND, train_job.KIND, pod_clique_set.KIND)


class _Schedule(Part):
    job_template: Manifest
    suspend: bool = False


class _Periodic(Object, kw_only=True):
    spec: _Schedule


class _Component(Part):
    template: Manifest


class _Components(Part):
    components: list[_Component]
    suspend: bool = False


class _AppWrapper(Object, kw_only=True):
    spec: _Components


class Controllers:
    """Stands in for the controllers of `PARENTS`."""

    def __init__(self, manifests: Iterable[Manifest], namespace: str, notes: list[str]) -> None:
        """`namespace` is for the manifests that name none."""
        self._namespace, self._notes = namespace, notes
        self._present: set[_Key] = set()
        self._owners: set[_Key] = set()
        self._catalogue: Catalogue = {}
        for manifest in manifests:
            self._present.add(key := self._key(manifest))
            self._owners.update(self._owners_of(manifest))
            if kind_of(manifest) in CATALOGUED:
                self._catalogue[key[0], "" if key[0].startswith("Cluster") else key[1], key[2]] = manifest

    def is_at_work(self, manifest: Manifest) -> bool:
        """Whether the input has what its controller made of it, as a dump of a cluster does."""
        return self._key(manifest) in self._owners

    def has_owner(self, manifest: Manifest) -> bool:
        return not self._present.isdisjoint(self._owners_of(manifest))

    def children(self, manifest: Manifest) -> Iterator[Manifest]:
        """`manifest` has its name and namespace. Raises NotPlanned if the input does not tell what it would make."""
        if self.is_at_work(manifest):
            return
        kind = kind_of(manifest)
        if kind in _CRON_JOBS:
            cron = self._periodic(manifest, "spec.jobTemplate.metadata.annotations")
            yield _next_run(cron, _CRON_JOBS[kind], "Job", cron.spec.job_template)
        elif kind == _RAY_CRON_JOB:
            cron = self._periodic(manifest, "the pod templates")
            yield _next_run(cron, "ray.io/v1", "RayJob", {"spec": cron.spec.job_template})
        elif kind == _APP_WRAPPER:
            yield from self._components(manifest)
        elif kind == ray_job.KIND:
            yield from ray_job.submitter(manifest)
        elif kind == train_job.KIND:
            yield from train_job.children(manifest, self._catalogue)
        elif kind == pod_clique_set.KIND:
            yield from pod_clique_set.children(manifest, self._catalogue)

    def _periodic(self, manifest: Manifest, place: str) -> _Periodic:
        cron = from_document(manifest, _Periodic)
        _check_annotations(cron, place)
        self._note_suspension(manifest, cron.spec.suspend)
        return cron

    def _components(self, manifest: Manifest) -> Iterator[Manifest]:
        wrapper = from_document(manifest, _AppWrapper)
        _check_annotations(wrapper, "the components")
        self._note_suspension(manifest, wrapper.spec.suspend)
        for position, each in enumerate(wrapper.spec.components):
            if not (kind := each.template.get("kind")) or not isinstance(kind, str):
                raise BadInput(f"spec.components[{position}].template: it has no kind; add one")
            yield each.template

    def _note_suspension(self, manifest: Manifest, suspended: bool) -> None:
        if suspended:
            kind, namespace, name = self._key(manifest)
            self._notes.append(f"{kind} {namespace}/{name} is suspended, and is planned as if resumed")

    def _key(self, manifest: Manifest) -> _Key:
        meta = metadata_of(manifest)
        return manifest["kind"], str(meta.get("namespace") or self._namespace), str(meta.get("name"))

    def _owners_of(self, manifest: Manifest) -> Iterator[_Key]:
        owners = metadata_of(manifest).get("ownerReferences")
        for owner in owners if isinstance(owners, list) else ():
            if isinstance(owner, dict):
                yield str(owner.get("kind")), self._key(manifest)[1], str(owner.get("name"))


def _next_run(cron: _Periodic, api_version: str, kind: str, template: Manifest) -> Manifest:
    """A real run is named after its time."""
    name = f"{cron.metadata.name}-next"
    return {**template, "apiVersion": api_version, "kind": kind, "metadata": {**metadata_of(template), "name": name}}


def _check_annotations(item: Object, place: str) -> None:
    if key := next((key for key in item.metadata.annotations if key.startswith(names.PREFIX)), None):
        raise BadInput(f"metadata.annotations[{key}]: its controller does not pass this on; move it to {place}")
