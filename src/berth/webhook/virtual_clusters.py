"""Warns of what a new or edited VirtualCluster will do. It only warns, as the hardware may be on its way."""

import asyncio
import logging
import time

from berth.cache.cluster import Cluster
from berth.informer.snapshot import RUNNING_PODS, list_kind
from berth.kube.api import Api, ApiError, if_allowed
from berth.plan.edit_preview import warnings_for
from berth.translate.objects.core import Node, Object, Pod, ResourceSlice
from berth.translate.objects.maintenance_window import MaintenanceWindow
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.workloads import operators
from berth.translate.workloads.operators.job import Job

log = logging.getLogger(__name__)

_SECONDS = 8
"""The API server waits 10 seconds for a webhook, and would then apply the object with no word to the user."""


class VirtualClusterChecker:
    def __init__(self, api: Api, cluster: Cluster, settings: Settings) -> None:
        """`cluster` has the nodes, and `settings` are the scheduler's."""
        self._api, self._cluster, self._settings = api, cluster, settings
        self._one_at_a_time = asyncio.Lock()
        """Each check holds every running pod in memory."""

    async def warnings(self, edited: VirtualCluster) -> list[str]:
        try:
            async with asyncio.timeout(_SECONDS), self._one_at_a_time:
                # In a thread, because new pods cannot be created while the event loop is busy.
                return await asyncio.to_thread(warnings_for, edited, await self._stored(), self._settings, time.time())
        except TimeoutError:
            cause = f"it took more than {_SECONDS} seconds"
        except ApiError as error:
            log.warning("%s", error)
            cause = error.cause
        return [f"Berth could not check these guarantees ({cause}); see `kubectl get virtualclusters`"]

    async def _stored(self) -> list[Object]:
        """VirtualClusters are listed afresh, because a watch may not yet have the earlier ones of the same file."""
        api = self._api
        tenants, pods = await asyncio.gather(list_kind(api, VirtualCluster, []), list_kind(api, Pod, [], RUNNING_PODS))
        # A pod's workload says which gang it is in. Those are listed after the pods, so that none is missing.
        kinds: list[type[Object]] = [MaintenanceWindow, Job, *(kind.type for kind in operators.KINDS)]
        others = await asyncio.gather(*(if_allowed(list_kind(api, kind, [])) for kind in kinds))
        nodes = [*self._cluster.objects(Node), *self._cluster.objects(ResourceSlice)]
        return [*nodes, *tenants, *(item for some in others for item in some or ()), *pods]
