"""The objects in files of manifests, each with where it came from."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple
from unicodedata import normalize

import msgspec

from berth.formats.documents import read_documents
from berth.formats.window import Text, peek
from berth.model.errors import BadInput, located, quoted
from berth.plan import ray_job, volcano_job
from berth.plan.budget_status import check_budget
from berth.plan.children import CATALOGUED, PARENTS, Controllers
from berth.plan.field_spelling import check_pod_specs, check_spelling
from berth.plan.manifests import Manifest, NotPlanned, describes_pods, kind_of, metadata_of
from berth.translate.objects.core import Metadata, Node, Object, Pod, PodDisruptionBudget, seconds
from berth.translate.objects.decode import from_document
from berth.translate.objects.sharing import with_shared_parts
from berth.translate.workloads.compat import POD_GROUPS
from berth.translate.workloads.compat.fields import unread_fields
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.grove import PodGang
from berth.translate.workloads.operators.job import Job, check_job
from berth.translate.workloads.operators.jobset import JobSet
from berth.translate.workloads.operators.ray import RayCluster, RayJob, RayService
from berth.translate.workloads.operators.trainer import TrainJob
from berth.translate.workloads.spec.annotations import MAX_PODS

_KINDS = {(kind.group, kind.type.KIND): kind.type for kind in KINDS.values()}
_VERSIONS = {(kind.api_version, kind.type.KIND): kind.type for kind in KINDS.values()}
_GROUPS = {kind: group for group, kind in _KINDS}
_KINDS[volcano_job.GROUP, "Job"] = volcano_job.Job

_BULKY: dict[str, type[Object]] = {Node.KIND: Node, Pod.KIND: Pod}
_NAMING = "name", "generateName", "namespace", "ownerReferences"
_RAY = (RayCluster, RayJob, RayService)
_EMPTY_LIST = re.compile(r"^[^#\n]*\bitems\b|^[ \t]*\[", re.MULTILINE)
"""What kubectl prints when it finds nothing is an answer, and so is not an empty file."""

TOO_MANY_PODS = f"the workloads so far are past the limit of {MAX_PODS} pods; plan fewer"

SKIPPED = "skipped"
"""The start of the note that lists the kinds which were not read."""


class Entry(NamedTuple):
    where: str
    item: Object


class Unplanned(Object):
    """Stands for a workload whose pods cannot be worked out."""

    why: str = ""


class _Decoded(Manifest):
    """What names a manifest and its owners, with the object that all of it was decoded into and checked as."""

    __slots__ = ("item",)
    item: Object


def read_entries(
    files: Iterable[tuple[str, Text]], notes: list[str], namespace: str, stored: Iterable[Manifest] = ()
) -> list[Entry]:
    """`namespace` is for the objects that name none. `stored` are a cluster's objects of the kinds in `CATALOGUED`."""
    manifests: list[tuple[str, int, Manifest]] = []
    for file, text in files:
        with located(file):
            first, pieces = peek(text)
            found = [(file, number, each) for number, each in enumerate(read_documents(pieces, _trimmed), 1)]
            if not found and not _EMPTY_LIST.search(first):
                raise BadInput("it is empty; check the command that made it, or leave it out")
        manifests += found
    reader = _Reader(Controllers([*stored, *(each for _, _, each in manifests)], namespace, notes))
    for file, number, manifest in manifests:
        reader.read(manifest, file, number, namespace)
    if reader.skipped:
        counted = ", ".join(f"{number} {quoted(kind)}" for kind, number in reader.skipped.most_common(10))
        notes.append(f"{SKIPPED} {counted}")
    return list(reader.entries.values())


def _trimmed(manifest: Manifest) -> Manifest:
    """Without what Berth does not read, which is most of a dump. A fault is left for when its place can be named."""
    meta = metadata_of(manifest)
    if (kind := _BULKY.get(manifest["kind"])) and manifest.get("apiVersion") == "v1":
        with suppress(BadInput):
            _check_document(manifest, item := from_document(manifest, kind))
            naming = {key: meta[key] for key in _NAMING if key in meta}
            decoded = _Decoded(apiVersion="v1", kind=kind.KIND, metadata=naming)
            decoded.item = with_shared_parts(item)
            return decoded
    return manifest | {"metadata": meta | {"managedFields": None}} if "managedFields" in meta else manifest


class _Reader:
    def __init__(self, controllers: Controllers) -> None:
        self._controllers = controllers
        self.entries: dict[tuple[str, str, str], Entry] = {}
        self.skipped: Counter[str] = Counter()
        self._uids: set[str] = set()
        self._children = 0

    def read(self, manifest: Manifest, source: str, number: int, namespace: str) -> None:
        """`source` is its file, and the objects that it was made from."""
        kind, version = manifest["kind"], str(manifest.get("apiVersion") or "")
        group = version.rpartition("/")[0] if version else _GROUPS.get(kind, "")
        where = f"{source}: {_title(manifest, number)}"
        is_parent, known = kind_of(manifest) in PARENTS, _VERSIONS.get((version, kind)) or _KINDS.get((group, kind))
        if not known and not is_parent:
            self._skip(manifest, where, version)
            return
        with located(where):
            if isinstance(manifest, _Decoded):
                item = manifest.item
            else:
                item = from_document(ray_job.with_sidecars(manifest) if known in _RAY else manifest, known or Object)
            if not metadata_of(manifest).get("namespace"):
                item.metadata.namespace = namespace
            key = f"{group}/{kind}", *_settle_name(item, len(self.entries))
            if known and not ray_job.uses_another_cluster(manifest):
                if not isinstance(manifest, _Decoded):
                    _check_document(manifest, item)
                self._add(key, Entry(where, item))
        if is_parent:
            self._read_children(manifest, where, item.metadata)

    def _read_children(self, manifest: Manifest, where: str, meta: Metadata) -> None:
        named = manifest | {"metadata": metadata_of(manifest) | {"name": meta.name, "namespace": meta.namespace}}
        try:
            with located(where):
                children = list(self._controllers.children(named))
                self._children += len(children)
                if self._children > MAX_PODS:
                    raise BadInput(TOO_MANY_PODS)
        except NotPlanned as error:
            self._leave_unplanned(where, str(error))
            return
        for number, child in enumerate(children, 1):
            self.read(child, where, number, meta.namespace)

    def _add(self, key: tuple[str, str, str], entry: Entry) -> None:
        if key in self.entries:
            if self.entries[key].item != entry.item:
                raise BadInput(f"it differs from {self.entries[key].where}; rename or remove one of them")
            return
        meta = entry.item.metadata
        if meta.uid in self._uids:  # It was copied from another, and renamed.
            meta.uid = ""
        self._uids.add(meta.uid)
        self.entries[key] = entry

    def _skip(self, manifest: Manifest, where: str, version: str) -> None:
        kind, controllers = manifest["kind"], self._controllers
        letters = re.sub(r"\W", "", normalize("NFKC", kind)).lower()
        if meant := next((each for each in _GROUPS if each != kind and each.lower() == letters), None):
            raise BadInput(f"{where}: kind: did you mean {meant!r}?")
        if kind_of(manifest) in CATALOGUED:
            return
        self.skipped[f"{kind} ({version})" if kind in _GROUPS else kind] += 1
        # A DaemonSet that is in a cluster already has had its pods placed.
        running = controllers.is_at_work(manifest) or (kind == "DaemonSet" and metadata_of(manifest).get("uid"))
        if not running and not controllers.has_owner(manifest) and describes_pods(manifest.get("spec")):
            unread = f"this kind in {quoted(version)}" if kind in _GROUPS else "this kind"
            self._leave_unplanned(where, f"Berth does not read {unread}; plan the pods or Jobs that it makes")

    def _leave_unplanned(self, where: str, why: str) -> None:
        self.entries["", "", where] = Entry(where, Unplanned(why=why))


def _check_document(document: dict[str, Any], item: Object) -> None:
    if isinstance(item, (volcano_job.Job, *POD_GROUPS)):
        list(unread_fields({"spec": document.get("spec")}, type(item)))  # For its errors, which are misspellings.
    if isinstance(item, Pod) and item.spec.containers:
        check_spelling(document["spec"])
    elif isinstance(item, Job):
        check_job(item)
        if item.spec.template.spec.containers:
            with located("spec.template"):
                check_spelling(document["spec"]["template"]["spec"])
    elif isinstance(item, volcano_job.Job):
        item.check()
        check_pod_specs(document.get("spec"), "spec")
    elif isinstance(item, PodDisruptionBudget):
        check_budget(item)
    elif isinstance(item, Workload) and not isinstance(item, TrainJob | PodGang):
        check_pod_specs(document.get("spec"), "spec")
        if not item.metadata.uid and not describes_pods(msgspec.to_builtins(item)) and not item.pod_sets():
            raise BadInput(f"spec: no pod template is where a {item.KIND} has one; check the spelling and indentation")
    for position, role in enumerate(item.spec.replicated_jobs) if isinstance(item, JobSet) else ():
        with located(f"spec.replicatedJobs[{position}].template"):
            check_job(role.template)
    with located("metadata.creationTimestamp"):
        seconds(item.metadata.creation_timestamp)


def _title(document: dict[str, Any], number: int) -> str:
    meta = metadata_of(document)
    name = "/".join(str(part) for part in (meta.get("namespace"), meta.get("name") or meta.get("generateName")) if part)
    return f"{document['kind']} {(name if name.isprintable() else quoted(name)) or f'(object {number})'}"


def _settle_name(item: Object, serial: int) -> tuple[str, str]:
    meta = item.metadata
    namespaced = type(item) not in KINDS or KINDS[type(item)].namespaced
    meta.namespace = meta.namespace if namespaced else ""
    meta.name = meta.name or (meta.generate_name and f"{meta.generate_name}{serial}")
    for path, name in (("name", meta.name), ("namespace", meta.namespace or "-")):
        if not name or len(name) > 253 or "/" in name or not name.isprintable():
            raise BadInput(f"metadata.{path}: {quoted(name)} is not a name; give 1 to 253 characters, without /")
    return meta.namespace, meta.name
