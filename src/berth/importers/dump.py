"""Another scheduler's objects, as `kubectl get -o yaml` prints them or as people write them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from berth.formats.documents import read_documents
from berth.importers.output import Notes
from berth.model.errors import BadInput, located, quoted
from berth.translate.objects.core import Object
from berth.translate.objects.decode import from_document
from berth.translate.workloads.compat.fields import unread_fields

KUEUE, KAI, VOLCANO = "kueue.x-k8s.io", "scheduling.run.ai", "scheduling.volcano.sh"

_T = TypeVar("_T", bound=Object)
_COMMANDS = {("ClusterQueue", KUEUE): "kueue", ("Queue", KAI): "kai", ("Queue", VOLCANO): "volcano"}
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


class Dump:
    def __init__(self, text: str, group: str, notes: Notes) -> None:
        """`group` is the scheduler's API group."""
        self._documents, self._group, self._notes = list(read_documents(text)), group, notes
        self._read: set[str] = set()

    def require(self, kind: str, how_to_get: str) -> None:
        found = {(each["kind"], _group_of(each, self._group)) for each in self._documents}
        if (kind, self._group) not in found:
            other = next((command for key, command in _COMMANDS.items() if key in found), None)
            fix = f"use `berth import {other}`" if other else f"give the output of `{how_to_get}`"
            raise BadInput(f"this has no {kind} of {self._group}; {fix}")

    def objects(self, kind: type[_T], *, namespaced: bool = False, group: str | None = None) -> list[_T]:
        """The fields of their specs that `kind` lacks are noted."""
        self._read.add(kind.KIND)
        group = self._group if group is None else group
        found: dict[str, _T] = {}
        for document in self._documents:
            if document["kind"] == kind.KIND and _group_of(document, group) == group:
                with located(_title(document)):
                    item = from_document(document, kind)
                    meta = item.metadata
                    check_name(meta.name)
                    key = f"{meta.namespace}/{meta.name}" if namespaced else meta.name
                    if found.setdefault(key, item) != item:
                        raise BadInput("it is here twice, with different contents; remove one")
                    for path in unread_fields({"spec": document.get("spec")}, kind) if group == self._group else ():
                        if path != "spec":
                            self._notes.not_carried(key, quoted(re.sub(r"\[\d+\]", "[]", path)))
        return list(found.values())

    def note_the_rest(self) -> None:
        """The scheduler's objects of the kinds that were not asked for."""
        own = Counter(each["kind"] for each in self._documents if _group_of(each, "") == self._group)
        for kind in sorted(own.keys() - self._read - {"PodGroup", "Workload"}):
            self._notes.not_carried(kind, "objects of this kind")

    def users(self, queues_of: Callable[[dict[str, Any]], Iterator[object]]) -> dict[str, set[str]]:
        """For each queue, the namespaces of the jobs that name it. `queues_of` reads one job, or a template in it."""
        users: dict[str, set[str]] = {}
        for document in self._documents:
            for queue in (queue for part in _with_metadata(document) for queue in queues_of(part)):
                if queue and isinstance(queue, str):
                    with located(_title(document)):
                        meta = from_document(document, Object).metadata
                    users.setdefault(queue, set()).add(meta.name if document["kind"] == "Namespace" else meta.namespace)
        return users


def at(value: object, *path: str) -> object:
    """None where the path leads nowhere."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_namespace(name: str) -> bool:
    return len(name) <= 63 and bool(re.fullmatch(_LABEL, name))


def check_name(name: str) -> None:
    if len(name) > 253 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        raise BadInput(f"{quoted(name)} is not a name; use lower-case letters, digits and hyphens")


def _group_of(document: dict[str, Any], default: str) -> str:
    return str(version).rpartition("/")[0] if (version := document.get("apiVersion")) else default


def _title(document: dict[str, Any]) -> str:
    kind = document["kind"]
    return f"{kind if kind.isalnum() else quoted(kind)} {quoted(str(at(document, 'metadata', 'name') or ''))}"


def _with_metadata(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if "metadata" in value:
            yield value
        value = [item for key, item in value.items() if key not in ("metadata", "status")]
    if isinstance(value, list):
        for item in value:
            yield from _with_metadata(item)
