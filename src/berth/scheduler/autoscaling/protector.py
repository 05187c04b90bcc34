"""Keeps autoscalers from removing the nodes that Berth needs, and lets them again afterwards."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from itertools import chain, islice

from berth.cache.autoscaling.protected import outdated_nodes, outdated_pods
from berth.cache.cluster import Cluster
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.translate.objects.core import Object, pod_path

log = logging.getLogger(__name__)

_MOST_WRITES = 64
_EVERY_SECONDS = 1
_RETRY_SECONDS = 30

_Change = tuple[str, Object, Mapping[str, str | None]]


class Protector:
    def __init__(self, api: Api, cluster: Cluster, binding: Collection[str]) -> None:
        self._api, self._cluster, self._binding = api, cluster, binding
        self._due = 0.0
        self._refused: dict[str, float] = {}
        """By path, when to try again. One object that admission refuses must not hold up the rest."""

    def outdated(self) -> list[_Change]:
        if (now := time.monotonic()) < self._due:
            return []
        self._refused = {path: until for path, until in self._refused.items() if until > now}
        nodes = outdated_nodes(self._cluster, self._binding)
        changes: chain[_Change] = chain(
            ((f"/api/v1/nodes/{node.metadata.name}", node, change) for node, change in nodes),
            ((pod_path(pod), pod, change) for pod, change in outdated_pods(self._cluster)),
        )
        due = list(islice((each for each in changes if each[0] not in self._refused), _MOST_WRITES))
        self._due = now + _EVERY_SECONDS * (len(due) < _MOST_WRITES)
        return due

    async def write(self, changes: list[_Change]) -> None:
        await asyncio.gather(*(self._write(*each) for each in changes))

    async def _write(self, path: str, item: Object, annotations: Mapping[str, str | None]) -> None:
        # The version protects an annotation that someone else has just set.
        patch = {"metadata": {"resourceVersion": item.metadata.resource_version, "annotations": annotations}}
        try:
            await self._api.request("PATCH", path, patch, content_type=MERGE_PATCH)
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
                self._refused[path] = time.monotonic() + _RETRY_SECONDS
