"""The objects in files of manifests, each with where it came from."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from berth.formats.documents import read_documents
from berth.model.errors import BadInput, located, quoted
from berth.plan import volcano_job
from berth.plan.budget_status import check_budget
from berth.plan.field_spelling import check_pod_specs, check_spelling
from berth.translate.objects.core import Object, Pod, PodDisruptionBudget, seconds
from berth.translate.objects.decode import from_document
from berth.translate.workloads.compat import POD_GROUPS
from berth.translate.workloads.compat.fields import unread_fields
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, check_job

_KINDS = {(kind.group, kind.type.KIND): kind.type for kind in KINDS.values()}
_VERSIONS = {(kind.api_version, kind.type.KIND): kind.type for kind in KINDS.values()}
_GROUPS = {kind: group for group, kind in _KINDS}
_KINDS[volcano_job.GROUP, "Job"] = volcano_job.Job

SKIPPED = "skipped"
"""The start of the note that lists the kinds which were not read."""


class Entry(NamedTuple):
    where: str
    item: Object


def read_entries(files: Iterable[tuple[str, str]], notes: list[str], namespace: str) -> list[Entry]:
    """`namespace` is for the objects that name none."""
    entries: dict[tuple[str, str, str], Entry] = {}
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
                    item = from_document(document, _VERSIONS.get((version, kind)) or _KINDS[group, kind])
                    _check_document(document, item)
                    if not (document.get("metadata") or {}).get("namespace"):
                        item.metadata.namespace = namespace
                    key = f"{group}/{kind}", *_settle_name(item, len(entries))
                    if key in entries and entries[key].item != item:
                        raise BadInput(f"it differs from {entries[key].where}; rename or remove one of them")
                if key not in entries and item.metadata.uid in uids:  # It was copied from another, and renamed.
                    item.metadata.uid = ""
                uids.add(item.metadata.uid)
                entries.setdefault(key, Entry(f"{file}: {title}", item))
    if skipped:
        counted = ", ".join(f"{number} {quoted(kind)}" for kind, number in skipped.most_common(10))
        notes.append(f"{SKIPPED} {counted}")
    return list(entries.values())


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
    elif isinstance(item, Workload):
        check_pod_specs(document.get("spec"), "spec")
    with located("metadata.creationTimestamp"):
        seconds(item.metadata.creation_timestamp)


def _title(document: dict[str, Any], number: int) -> str:
    meta = document.get("metadata")
    meta = meta if isinstance(meta, dict) else {}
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
