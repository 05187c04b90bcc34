"""Worker IDs for pods that KubeRay has not numbered.

A pod does not exist until after its review, and may never, so the pods alone cannot say which IDs are free. Each
group's IDs in flight are kept in a ConfigMap, which every webhook process changes by compare-and-swap. An ID leaves it
once a pod holds the ID, or when it expires.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from http import HTTPStatus
from typing import ClassVar

from berth.kube.api import Api, ApiError
from berth.translate.admission.tpu.worker_ids import RayGroup, WorkerId, held_ids, next_id
from berth.translate.objects.core import Kind, Object, Pod
from berth.translate.workloads.operators.ray import CLUSTER, GROUP, RayCluster
from berth.webhook.lookup import Lookup

log = logging.getLogger(__name__)

_ATTEMPTS = 20
_CONFIRM_EVERY = 0.5


class ConfigMap(Object):
    KIND: ClassVar = "ConfigMap"

    data: dict[str, str] = {}  # noqa: RUF012  # msgspec copies it.


_CONFIG_MAPS = Kind(ConfigMap, "v1", "configmaps")
_Expiries = dict[WorkerId, float]


class NoFreeId(Exception):
    def __init__(self, group: RayGroup) -> None:
        super().__init__(
            f"every TPU worker ID of group {group.name} is held, by a pod that may be terminating or by one that "
            "was admitted and has not appeared; try again"
        )


@dataclass
class _Queue:
    """A burst is served in batches, so it costs a few writes and not one for each pod."""

    hosts: int
    waiting: list[asyncio.Future[WorkerId]] = field(default_factory=list)
    arrival: asyncio.Event = field(default_factory=asyncio.Event)


class Reservations:
    def __init__(self, api: Api, lifetime: float) -> None:
        self._api, self._lookup, self._lifetime = api, Lookup(api), lifetime
        self._queues: dict[RayGroup, _Queue] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def reserve(self, group: RayGroup, hosts: int) -> WorkerId:
        if group not in self._queues:
            self._queues[group] = _Queue(hosts)
            self._tasks.add(task := asyncio.create_task(self._serve(group)))
            task.add_done_callback(self._tasks.discard)
        queue, answer = self._queues[group], asyncio.get_running_loop().create_future()
        queue.hosts = hosts
        queue.waiting.append(answer)
        queue.arrival.set()
        worker: WorkerId = await answer
        return worker

    async def preview(self, group: RayGroup, hosts: int) -> WorkerId:
        """The ID that `reserve` would give now."""
        _, owner, held, reserved = await self._read(group)
        if worker := next_id(held | set(reserved), hosts, _replicas(owner, group)):
            return worker
        raise NoFreeId(group)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, group: RayGroup) -> None:
        """Polls until nothing is reserved. Or a pod that was created and deleted unseen would keep its ID reserved."""
        queue, unconfirmed = self._queues[group], False
        while queue.waiting or unconfirmed:
            with suppress(TimeoutError):
                await asyncio.wait_for(queue.arrival.wait(), _CONFIRM_EVERY)
            batch, queue.waiting = queue.waiting, []
            queue.arrival.clear()
            failure: Exception = NoFreeId(group)
            try:
                workers, unconfirmed = await self._take(group, queue.hosts, len(batch))
            except Exception as error:  # Whatever it is, the reviews that wait must hear of it.
                log.warning("cannot reserve TPU worker IDs for %s: %s", "/".join(group), error)
                workers, unconfirmed, failure = [], False, error
            for answer in (each for each in batch if not each.done()):
                if workers:
                    answer.set_result(workers.pop(0))
                else:
                    answer.set_exception(failure)
        del self._queues[group]

    async def _take(self, group: RayGroup, hosts: int, wanted: int) -> tuple[list[WorkerId], bool]:
        """Up to `wanted` IDs, and whether any reservation remains."""
        for _ in range(_ATTEMPTS):
            record, owner, held, reserved = await self._read(group)
            taken, replicas = held | set(reserved), _replicas(owner, group)
            workers: list[WorkerId] = []
            while len(workers) < wanted and (worker := next_id(taken, hosts, replicas)):
                taken.add(worker)
                workers.append(worker)
            reserved |= dict.fromkeys(workers, time.time() + self._lifetime)
            if await self._swap(group, owner, record, reserved):
                return workers, bool(reserved)
        raise ApiError(HTTPStatus.CONFLICT.value, f"ConfigMap {_name(group)} keeps changing")

    async def _read(self, group: RayGroup) -> tuple[ConfigMap | None, RayCluster | None, set[WorkerId], _Expiries]:
        """Reads the ConfigMap and the clock before the pods, so an ID that moves to a pod meanwhile is still seen."""
        record, now = await self._lookup.get(ConfigMap, _path(group)), time.time()
        owner = await self._lookup.named(RayCluster, group.namespace, group.cluster)
        labels = {CLUSTER: group.cluster, GROUP: group.name}
        held = held_ids(await self._lookup.labelled("pods", Pod, group.namespace, labels))
        expiries = _parsed(record.data if record else {})
        return record, owner, held, {worker: at for worker, at in expiries.items() if at > now and worker not in held}

    async def _swap(self, group: RayGroup, owner: RayCluster | None, old: ConfigMap | None, new: _Expiries) -> bool:
        """False if another process has written since `old` was read."""
        data = {f"{worker.replica}-{worker.host}": str(at) for worker, at in new.items()}
        if data == (old.data if old else {}):
            return True
        metadata: dict[str, object] = {"name": _name(group), "labels": {CLUSTER: group.cluster, GROUP: group.name}}
        if owner:
            reference = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": group.cluster}
            metadata["ownerReferences"] = [reference | {"uid": owner.metadata.uid}]
        method, path = "POST", _CONFIG_MAPS.path(group.namespace)
        if old:
            method, path, metadata["resourceVersion"] = "PUT", _path(group), old.metadata.resource_version
        try:
            await self._api.request(method, path, {"metadata": metadata, "data": data})
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT or (old and error.status == HTTPStatus.NOT_FOUND):
                return False
            raise
        return True


def _name(group: RayGroup) -> str:
    return "berth-tpu-ids-" + sha256(f"{group.cluster}/{group.name}".encode()).hexdigest()[:16]


def _path(group: RayGroup) -> str:
    return f"{_CONFIG_MAPS.path(group.namespace)}/{_name(group)}"


def _replicas(owner: RayCluster | None, group: RayGroup) -> int | None:
    groups = owner.spec.worker_group_specs if owner else []
    return next((each.wanted for each in groups if each.group_name == group.name), None)


def _parsed(data: dict[str, str]) -> _Expiries:
    expiries = {}
    for key, at in data.items():
        with suppress(ValueError):  # The namespace's owner can edit it.
            replica, host = map(int, key.split("-"))
            expiries[WorkerId(replica, host)] = float(at)
    return expiries
