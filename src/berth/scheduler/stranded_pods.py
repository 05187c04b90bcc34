"""Deletes pods that were pinned to a node at GKE's gate and cannot be bound, since node affinity is immutable."""

import asyncio
import logging
import time

from berth.cache.cluster import Cluster
from berth.kube.api import Api, ApiError
from berth.scheduler.restarts.requeue import Requeuer
from berth.scheduler.writes import delete_pod, tell_of
from berth.translate.objects.core import Pod

log = logging.getLogger(__name__)

_MOST_WRITES = 32


class StrandedPodDeleter:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster, self._requeuer = api, cluster, Requeuer(api, cluster)
        self._told: set[str] = set()

    async def clear(self) -> None:
        self._told &= self._cluster.gated_pods.unbound.keys()
        stranded = self._cluster.gated_pods.stranded(time.time())
        if not self._cluster.settings.evicts:
            stranded = [(pod, why) for pod, why in stranded if pod.identity not in self._told]
        await asyncio.gather(*(self._delete(*each) for each in stranded[:_MOST_WRITES]))

    async def _delete(self, pod: Pod, why: str) -> None:
        meta, job, evicts = pod.metadata, self._cluster.pods.owners.job_of(pod), self._cluster.settings.evicts
        if meta.uid not in self._told:
            self._told.add(meta.uid)
            log.warning("pod %s/%s is stranded: %s", meta.namespace, meta.name, why)
            remedy = "It is being deleted" if evicts else "Delete it"
            await tell_of(self._api, pod, "Stranded", f"{remedy}, as its pin cannot be moved. {why}")
        if not evicts or meta.uid not in self._cluster.gated_pods.unbound:  # It may have been bound after all.
            return
        try:
            if job:
                await self._requeuer.excuse(pod)
            await delete_pod(self._api, pod)
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
