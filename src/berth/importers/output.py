"""What every import gives: VirtualClusters, and notes on what they leave out."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from berth.model.errors import located, quoted
from berth.translate.objects.decode import from_document
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.tenants.spec import read_tenant_spec


class Imported(NamedTuple):
    manifests: list[dict[str, Any]]
    notes: list[str]


class Notes:
    """Says each thing once, with the names of all the objects that it is true of."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    def add(self, name: str, text: str) -> None:
        self._names.setdefault(text, {})[name] = None

    def not_carried(self, name: str, what: str, instead: str = "") -> None:
        self.add(name, f"not carried over: {what}" + (f"; {instead}" if instead else ""))

    def __iter__(self) -> Iterator[str]:
        return (f"{listed(names)}: {text}" for text, names in self._names.items())


def virtual_cluster(name: str, spec: dict[str, Any]) -> dict[str, Any]:
    """A manifest that the scheduler is sure to accept."""
    manifest = {"apiVersion": "berth.dev/v1alpha1", "kind": "VirtualCluster", "metadata": {"name": name}, "spec": spec}
    with located("as a VirtualCluster"):
        read_tenant_spec(from_document(manifest, VirtualCluster), None)
    return manifest


def listed(words: Iterable[str]) -> str:
    first, *others = map(quoted, words)
    return ", ".join([first, *others[:9]]) + (f" and {len(others) - 9} more" if others[9:] else "")
