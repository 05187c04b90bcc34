"""Watches the API server, and keeps a Cluster equal to what it says."""

import asyncio
import logging
from collections.abc import Callable

from berth.kube.api import Api
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, watch
from berth.manifests import names
from berth.manifests.cluster import Cluster
from berth.manifests.schema import Job, Node, Object, Pod, ResourceSlice, from_json
from berth.model.errors import BadInput

log = logging.getLogger(__name__)

SOURCES: dict[type[Object], tuple[str, dict[str, str]]] = {
    Node: ("/api/v1/nodes", {}),
    ResourceSlice: (
        "/apis/resource.k8s.io/v1/resourceslices",
        {"fieldSelector": f"spec.driver={names.DRIVER}"},
    ),
    Job: ("/apis/batch/v1/jobs", {}),
    Pod: ("/api/v1/pods", {}),
}


class Mirror:
    def __init__(self, api: Api, cluster: Cluster, changed: asyncio.Event) -> None:
        self._api, self._cluster, self._changed = api, cluster, changed
        self._stale = set(SOURCES)

    @property
    def current(self) -> bool:
        """Whether every list has been applied and is being followed. Nothing may be decided otherwise."""
        return not self._stale

    async def follow(self, kind: type[Object]) -> None:
        async for event in watch(self._api, *SOURCES[kind]):
            match event:
                case Changed(item):
                    self._apply(self._cluster.put, from_json(item, kind))
                case Deleted(item):
                    self._apply(self._cluster.drop, from_json(item, kind))
                case Listed(items):
                    self._replace(kind, [from_json(item, kind) for item in items])
                    self._stale.discard(kind)
                case Interrupted(error):
                    log.warning("not scheduling until this works: %s", error)
                    self._stale.add(kind)
            self._changed.set()

    def _replace(self, kind: type[Object], items: list[Object]) -> None:
        listed = {item.identity for item in items}
        for known in self._cluster.known(kind):
            if known.identity not in listed:
                self._apply(self._cluster.drop, known)
        for item in items:
            self._apply(self._cluster.put, item)

    def _apply(self, change: Callable[[Object], None], item: Object) -> None:
        try:
            change(item)
        except BadInput as error:
            log.warning("cannot use %s %s: %s", type(item).__name__, item.metadata.name, error)
