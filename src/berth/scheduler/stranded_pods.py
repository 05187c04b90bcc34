"""Deletes pods that were pinned to a node at GKE's gate and cannot be bound, since node affinity is immutable."""

import asyncio
import logging
import time

from berth.cache.cluster import Cluster
from berth.kube.api import Api, ApiError
from berth.kube.events import Subject, tell
from berth.scheduler.restarts.requeue import Requeuer
from berth.translate.objects.core import Pod, pod_path

log = logging.getLogger(__name__)

_MOST_WRITES = 32


class StrandedPodDeleter:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster, self._requeuer = api, cluster, Requeuer(api, cluster)
        self._told: set[str] = set()

    async def clear(self) -> None:
        self._told &= self._cluster.gated_pods.unbound.keys()
        await asyncio.gather(
            *(self._delete(*each) for each in self._cluster.gated_pods.stranded(time.time())[:_MOST_WRITES])
        )

    async def _delete(self, pod: Pod, why: str) -> None:
        meta, job = pod.metadata, self._cluster.pods.owners.job_of(pod)
        if meta.uid not in self._told:
            self._told.add(meta.uid)
            log.warning("deleting pod %s/%s: %s", meta.namespace, meta.name, why)
            subject = Subject("Pod", meta.name, meta.uid, meta.namespace)
            await tell(self._api, subject, "Stranded", f"It is being deleted, as its pin cannot be moved. {why}")
        if meta.uid not in self._cluster.gated_pods.unbound:  # It was bound after all.
            return
        try:
            if job:
                await self._requeuer.excuse(pod)
            await self._api.request("DELETE", pod_path(pod), {"preconditions": {"uid": meta.uid}})
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
