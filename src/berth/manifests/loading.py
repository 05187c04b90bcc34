"""Files of manifests, loaded into a cluster as if they had just been applied."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from berth.manifests.admission import admit, check_workload
from berth.manifests.annotations import MAX_PODS
from berth.manifests.cluster import Cluster
from berth.manifests.documents import read_documents
from berth.manifests.jobs import check_job, owning_job, pods_to_create, pods_wanted
from berth.manifests.kinds import KINDS
from berth.manifests.schema import (
    Job,
    Node,
    Object,
    Pod,
    PriorityClass,
    from_document,
    seconds,
)
from berth.manifests.settings import Settings
from berth.manifests.spelling import check_spelling
from berth.model.errors import BadInput, located, quoted

_KINDS = {(kind.group, kind.type.__name__): kind.type for kind in KINDS.values()}
_GROUPS = {kind: group for group, kind in _KINDS}
_SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class _Entry(NamedTuple):
    where: str
    item: Object


@dataclass
class Loaded:
    cluster: Cluster
    unbound: list[Pod] = field(default_factory=list)
    """In input order, with those that Jobs would create."""
    notes: list[str] = field(default_factory=list)


def load(files: Iterable[tuple[str, str]], settings: Settings) -> Loaded:
    """`files` are pairs of name and text."""
    loaded = Loaded(Cluster(settings))
    cluster, notes = loaded.cluster, loaded.notes
    entries = _read(files, notes)
    for where, item in entries:
        if not isinstance(item, Pod):
            with located(where):
                cluster.put(item)
    for _, item in entries:  # In a file, a name is enough to tell a pod's Job.
        if isinstance(item, Pod) and (owner := owning_job(item)):
            job = cluster.workloads.jobs.get((item.metadata.namespace, owner.name))
            owner.uid = job.metadata.uid if job else owner.uid
    owners = {
        f"{item.metadata.namespace}/{owner.name}"
        for _, item in entries
        if isinstance(item, Pod) and (owner := owning_job(item))
    }
    for where, item in entries:
        if isinstance(item, Job) and pods_wanted(item) != 0 and _name(item) not in owners:
            with located(where):
                check_workload(item, cluster)
            if item.spec.suspend:
                notes.append(f"Job {_name(item)} is suspended, and is planned as if it had been resumed")
    classes = {item.metadata.name: item for _, item in entries if isinstance(item, PriorityClass)}
    running = []
    for where, pod in _pods(entries):
        _apply_priority_class(pod, classes, notes)
        with located(where):
            if pod.spec.node_name:
                running += [pod] if _is_active(pod) else []
            elif _is_active(pod):
                admitted = admit(pod, cluster.workloads.job_of(pod), cluster)
                notes += admitted.warnings
                loaded.unbound.append(pod := admitted.pod)
            cluster.put(pod)
    cluster.budgets.work_out_statuses(running)
    return loaded


def _name(item: Object) -> str:
    return f"{item.metadata.namespace}/{item.metadata.name}"


def _is_active(pod: Pod) -> bool:
    return pod.status.phase not in ("Succeeded", "Failed") and not pod.metadata.deletion_timestamp


def _read(files: Iterable[tuple[str, str]], notes: list[str]) -> list[_Entry]:
    entries: dict[tuple[str, str, str], _Entry] = {}
    skipped: Counter[str] = Counter()
    uids: set[str] = set()
    for file, text in files:
        with located(file):
            for number, document in enumerate(read_documents(text), 1):
                kind = document["kind"]
                version = str(document.get("apiVersion") or "")
                group = version.rpartition("/")[0] if version else _GROUPS.get(kind, "")
                if (group, kind) not in _KINDS:
                    if meant := next((k for k in _GROUPS if k != kind and k.lower() == kind.lower()), None):
                        raise BadInput(f"{_title(document, number)}: kind: did you mean {meant!r}?")
                    skipped[f"{kind} ({version})" if kind in _GROUPS else kind] += 1
                    continue
                title = _title(document, number)
                with located(title):
                    item = from_document(document, _KINDS[group, kind])
                    _check_document(document, item)
                    key = kind, *_settle_name(item, len(entries))
                    if key in entries and entries[key].item != item:
                        raise BadInput(f"it differs from {entries[key].where}; rename or remove one of them")
                if key not in entries and item.metadata.uid in uids:  # It was copied from another, and renamed.
                    item.metadata.uid = ""
                uids.add(item.metadata.uid)
                entries.setdefault(key, _Entry(f"{file}: {title}", item))
    if skipped:
        counted = ", ".join(f"{number} {quoted(kind)}" for kind, number in skipped.most_common(10))
        notes.append(f"skipped {counted}: of workloads, only Pods and batch/v1 Jobs are planned")
    if not any(isinstance(item, Node) for _, item in entries.values()):
        notes.append("the input has no nodes; add the output of `kubectl get nodes -o yaml`")
    return list(entries.values())


def _check_document(document: dict[str, Any], item: Object) -> None:
    if isinstance(item, Pod) and item.spec.containers:
        check_spelling(document["spec"])
    elif isinstance(item, Job):
        check_job(item)
        if item.spec.template.spec.containers:
            with located("spec.template"):
                check_spelling(document["spec"]["template"]["spec"])
    with located("metadata.creationTimestamp"):
        seconds(item.metadata.creation_timestamp)


def _title(document: dict[str, Any], number: int) -> str:
    meta = document.get("metadata")
    meta = meta if isinstance(meta, dict) else {}
    name = "/".join(str(part) for part in (meta.get("namespace"), meta.get("name") or meta.get("generateName")) if part)
    return f"{document['kind']} {(name if name.isprintable() else quoted(name)) or f'(object {number})'}"


def _settle_name(item: Object, serial: int) -> tuple[str, str]:
    meta = item.metadata
    meta.namespace = (meta.namespace or "default") if KINDS[type(item)].namespaced else ""
    meta.name = meta.name or (meta.generate_name and f"{meta.generate_name}{serial}")
    for path, name in (("name", meta.name), ("namespace", meta.namespace or "-")):
        if not name or len(name) > 253 or "/" in name or not name.isprintable():
            raise BadInput(f"metadata.{path}: {quoted(name)} is not a name; give 1 to 253 characters, without /")
    return meta.namespace, meta.name


def _pods(entries: list[_Entry]) -> list[tuple[str, Pod]]:
    """The pods of the input, and in each Job's place those that it would still create."""
    taken = {_name(item) for _, item in entries if isinstance(item, Pod)}
    active: dict[str, list[Pod]] = {}
    for _, item in entries:
        if isinstance(item, Pod) and _is_active(item) and (owner := owning_job(item)):
            active.setdefault(f"{item.metadata.namespace}/{owner.name}", []).append(item)
    wanted = 0
    for where, item in entries:
        wanted += pods_wanted(item) if isinstance(item, Job) else 0
        if wanted > MAX_PODS:
            raise BadInput(
                f"{where}: spec.parallelism: the Jobs so far are past the limit of {MAX_PODS} pods; plan fewer"
            )
    pods = []
    for where, item in entries:
        if isinstance(item, Pod):
            pods.append((where, item))
        elif isinstance(item, Job):
            for pod in pods_to_create(item, active.get(_name(item), [])):
                while pod.identity in taken:
                    pod.metadata.name += "x"
                taken.add(pod.identity)
                pods.append((f"{where}: spec.template", pod))
    return pods


def _apply_priority_class(pod: Pod, classes: dict[str, PriorityClass], notes: list[str]) -> None:
    spec, name = pod.spec, pod.spec.priority_class_name
    if spec.priority is not None:
        return
    defaults = sorted((each for each in classes.values() if each.global_default), key=lambda each: each.value)
    if found := classes.get(name) if name else next(iter(defaults), None):
        spec.priority, spec.preemption_policy = found.value, spec.preemption_policy or found.preemption_policy
        return
    spec.priority = _SYSTEM_PRIORITIES.get(name, 0)
    if name and name not in _SYSTEM_PRIORITIES:
        notes.append(f"PriorityClass {quoted(name)} is not in the input, so its pods have priority 0")
