"""Moves Volcano's PodGroups to Inqueue, without which Volcano's and Kubeflow's controllers create no pods."""

import logging
from contextlib import suppress

import msgspec

from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.kube.watch import Changed, Deleted, Listed, watch
from berth.model.errors import BadInput
from berth.translate.objects.core import Object, Part
from berth.translate.objects.decode import from_json
from berth.translate.workloads.compat.volcano import PodGroup
from berth.translate.workloads.kinds import KINDS

log = logging.getLogger(__name__)

VOLCANO = "volcano"

_MOST_WRITES = 32


class _Status(Part):
    phase: str = ""


class _Group(Object):
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def pending(self) -> bool:
        return self.status.phase in ("", "Pending")


class Enqueuer:
    """Every PodGroup is enqueued at once, since Berth does its queueing after the pods exist."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._pending: dict[str, _Group] = {}
        self._refusals: set[int] = set()

    async def follow(self) -> None:
        async for event in watch(self._api, KINDS[PodGroup].path()):
            match event:
                case Changed(item):
                    self._track(item)
                case Deleted(item):
                    self._pending.pop(from_json(item, Object).identity, None)
                case Listed(items):
                    self._pending.clear()
                    for item in items:
                        self._track(item)

    async def write(self) -> None:
        for uid in list(self._pending)[:_MOST_WRITES]:
            if group := self._pending.pop(uid, None):
                await self._enqueue(group)

    def _track(self, item: bytes) -> None:
        self._pending.pop(from_json(item, Object).identity, None)
        with suppress(BadInput):  # A status that Volcano could not read either.
            if (group := from_json(item, _Group)).pending:
                self._pending[group.identity] = group

    async def _enqueue(self, group: _Group) -> None:
        meta = group.metadata
        path = f"{KINDS[PodGroup].path(meta.namespace)}/{meta.name}"
        patch = {"metadata": {"resourceVersion": meta.resource_version}, "status": {"phase": "Inqueue"}}
        try:
            # Where the definition has a status subresource, the first request changes nothing.
            if from_json(await self._api.request("PATCH", path, patch, content_type=MERGE_PATCH), _Group).pending:
                await self._api.request("PATCH", f"{path}/status", patch, content_type=MERGE_PATCH)
            self._refusals.clear()
        except ApiError as error:
            if not error.outdated:
                self._pending.setdefault(group.identity, group)
                if error.status not in self._refusals:
                    log.warning("no pods are created for a PodGroup until this works: %s", error)
                self._refusals.add(error.status)
