"""Writes each VirtualCluster's status, the marks on nodes, and each running pod's standing and coming maintenance."""

import asyncio
import logging
import time
from collections.abc import Iterator
from itertools import chain, islice

import msgspec

from berth.cache.cluster import Cluster
from berth.informer.watching import VIRTUAL_CLUSTERS
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.model.quantity import format_time
from berth.scheduler.writes import tell_of
from berth.translate.objects import names
from berth.translate.objects.core import Object, pod_path

log = logging.getLogger(__name__)

_MOST_WRITES = 128
_SURVEY_SECONDS = 2
_BYTES_PER_SECOND = 200_000
"""For one VirtualCluster's status. etcd keeps every version of it for five minutes or more."""


class StatusWriter:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster
        self._not_before: dict[str, float] = {}
        self._next_survey = 0.0
        self._notices: list[tuple[Object, str]] = []

    def outdated(self) -> list[tuple[str, object]]:
        """The path and patch of each object that is out of date."""
        return list(
            islice(chain(self._virtual_clusters(), self._nodes(), self._pods(), self._maintenance()), _MOST_WRITES)
        )

    async def write(self, patches: list[tuple[str, object]]) -> None:
        await asyncio.gather(*(self._write(*each) for each in patches))
        notices, self._notices = self._notices, []
        await asyncio.gather(*(tell_of(self._api, item, "Maintenance", message) for item, message in notices))

    def _virtual_clusters(self) -> Iterator[tuple[str, object]]:
        tenants, now = self._cluster.tenants, time.monotonic()
        self._not_before = {name: moment for name, moment in self._not_before.items() if now < moment}
        for name, item in tenants.items.items():
            if name not in self._not_before and (status := tenants.status(name)) != item.status:
                self._not_before[name] = now + len(msgspec.json.encode(status)) / _BYTES_PER_SECOND
                patch = {"metadata": {"uid": item.metadata.uid}, "status": msgspec.to_builtins(status)}
                yield f"{VIRTUAL_CLUSTERS}/{name}/status", patch

    def _nodes(self) -> Iterator[tuple[str, object]]:
        for name, annotations in chain.from_iterable(marks.outdated() for marks in self._cluster.node_marks):
            if name in self._cluster.nodes.items:
                yield f"/api/v1/nodes/{name}", {"metadata": {"annotations": annotations}}

    def _pods(self) -> Iterator[tuple[str, object]]:
        cluster = self._cluster
        for uid, member in cluster.pods.by_uid.items():
            pod, assignment = member.pod, cluster.pods.assignment(uid)
            if not (assignment and assignment.gang and pod.spec.node_name and member.active):
                continue
            if pod.comes_with_node or not cluster.pods.is_ours(pod):  # It counts as a borrower, but is no run.
                continue
            shown, changes = pod.metadata.annotations.get(names.STANDING, ""), dict[str, str]()
            standing = cluster.capacity_class(assignment) if shown or cluster.tenants.items else ""
            if standing != shown:
                changes |= {names.STANDING: standing, names.STANDING_SINCE: str(round(time.time()))}
            if names.RUN not in pod.metadata.annotations:  # It was bound by a release that kept no history.
                changes[names.RUN] = cluster.run_notes.run_note(assignment, shown or standing)
            if changes:
                yield pod_path(pod), {"metadata": {"uid": uid, "annotations": changes}}

    def _maintenance(self) -> Iterator[tuple[str, object]]:
        """An Event lasts an hour, so the date is on the pod too. Its program can read it there, and save its work."""
        if time.monotonic() < self._next_survey:
            return
        pod_cache, interruptions = self._cluster.pods, self._cluster.windows.interruptions()
        seen: set[str] = set()
        for uid, member in pod_cache.by_uid.items():
            pod, coming = member.pod, interruptions.get(member.gang)
            wanted = format_time(coming.start) if coming else None
            if not (pod.spec.node_name and member.active):
                continue
            is_first = member.gang not in seen
            seen.add(member.gang)
            if wanted != pod.metadata.annotations.get(names.MAINTENANCE_AT):
                if coming and is_first:
                    self._notices += [(each, str(coming)) for each in (pod, pod_cache.owners.job_of(pod)) if each]
                yield pod_path(pod), {"metadata": {"uid": uid, "annotations": {names.MAINTENANCE_AT: wanted}}}
        self._next_survey = time.monotonic() + _SURVEY_SECONDS

    async def _write(self, path: str, patch: object) -> None:
        try:
            await self._api.request("PATCH", path, patch, content_type=MERGE_PATCH)
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
