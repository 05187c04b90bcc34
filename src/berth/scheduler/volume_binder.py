"""Has a placed gang's WaitForFirstConsumer claims provisioned, before any of it is bound."""

import asyncio
import logging
from http import HTTPStatus
from typing import NamedTuple

from berth.cache.cluster import Cluster
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.model.reasons import Reason
from berth.translate.objects.storage import SELECTED_NODE, PersistentVolume, PersistentVolumeClaim, StorageClass
from berth.translate.volumes.claims import Backing, Mount
from berth.translate.volumes.node_affinity import reaches
from berth.translate.volumes.reasons import Provisioning, ProvisioningFailed, ProvisioningOverdue, VolumeOutOfReach
from berth.translate.workloads.kinds import KINDS

log = logging.getLogger(__name__)

REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
"""Answers that asking again at once would not change."""


class _Pending(NamedTuple):
    mount: Mount
    claim: PersistentVolumeClaim
    node: str
    provisioner: str


class VolumeBinder:
    """The storage of one placement. Each call of `advance` takes it as far as it can go for now."""

    def __init__(self, api: Api, cluster: Cluster, slots: asyncio.Semaphore, mounts: list[tuple[Mount, str]]) -> None:
        self._api, self._cluster, self._slots, self._mounts = api, cluster, slots, mounts
        self._storage = cluster.pods.storage
        self._pending: dict[str, _Pending] = {}
        self._patched_versions: dict[str, str] = {}
        """By claim, the resourceVersion that was patched. A later one without a selected node means failure."""

    async def advance(self) -> Reason | None:
        """Nothing once every volume is there, `Provisioning` until then, and any other reason for a failure."""
        self._pending.clear()
        for mount, node in self._mounts:
            if failure := self._inspect(mount, node):
                return failure
        unselected = (
            each
            for uid, each in self._pending.items()
            if not each.claim.selected_node and uid not in self._patched_versions
        )
        failures = filter(None, await asyncio.gather(*map(self._select, unselected)))
        waits = (Provisioning(*each.mount.names, each.provisioner) for each in self._pending.values())
        return next(failures, None) or next(waits, None)

    def give_up(self, seconds: float) -> Reason:
        """The selected-node annotations stay, because a slow provisioner may still be acting on them."""
        reasons = []
        for mount, claim, _, provisioner in self._pending.values():
            reasons.append(ProvisioningOverdue(*mount.names, provisioner, seconds))
            self._storage.stall(claim, reasons[-1])
        return reasons[0]

    def _inspect(self, mount: Mount, node: str) -> Reason | None:
        claim = self._storage.claims.claim(mount)
        if isinstance(claim, Reason):
            return claim
        backing = self._storage.claims.backing(mount)
        if isinstance(backing, Backing) and isinstance(backing.source, PersistentVolume):
            reached = reaches(backing, self._cluster.nodes.labels_of(node))
            return None if reached else VolumeOutOfReach(*mount.names, node)
        if isinstance(backing, Reason) and not claim.spec.volume_name:
            return backing
        # If the claim names a volume, it is provisioned, and only the controller or the watch is lagging.
        source = self._storage.claims.source(mount)
        provisioner = source.provisioner if isinstance(source, StorageClass) else "its provisioner"
        version = claim.metadata.resource_version
        if not claim.selected_node and self._patched_versions.get(claim.identity, version) != version:
            return ProvisioningFailed(*mount.names, f"{provisioner} removed {SELECTED_NODE}; see the claim's events")
        self._pending.setdefault(claim.identity, _Pending(mount, claim, node, provisioner))
        return None

    async def _select(self, pending: _Pending) -> Reason | None:
        meta = pending.claim.metadata
        path = f"{KINDS[PersistentVolumeClaim].path(meta.namespace)}/{meta.name}"
        # The version keeps this from overwriting another scheduler's selection.
        patch = {"metadata": {"resourceVersion": meta.resource_version, "annotations": {SELECTED_NODE: pending.node}}}
        try:
            async with self._slots:
                await self._api.request("PATCH", path, patch, content_type=MERGE_PATCH)
            self._patched_versions[pending.claim.identity] = meta.resource_version
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
            if error.status in REFUSALS:
                return ProvisioningFailed(*pending.mount.names, str(error))
        return None
