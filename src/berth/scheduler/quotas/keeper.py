"""Keeps gangs from splitting a ResourceQuota so that none of them can have all its pods.

A quota is charged as each pod is created, before Berth sees it. So the gangs that are stuck are suspended, which
deletes their pods, and each is resumed when the quota has room for all of it.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from berth.cache.cluster import Cluster
from berth.kube.api import Api
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, Relisting, watch
from berth.model.errors import BadInput
from berth.model.reasons import Incomplete, Reason
from berth.scheduler.quotas.demands import Amounts, Demand, Turns, demands_of, mark_of, of_all, shortage, take_turns
from berth.scheduler.restarts.requeue import Requeuer
from berth.scheduler.writes import tell_of
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.decode import from_json
from berth.translate.objects.resource_quota import KIND, ResourceQuota
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.pod_info import placed_at

log = logging.getLogger(__name__)

_REVIEW_SECONDS = 1

_STALLED_SECONDS = 3
"""A gang that has got no new pod for this long, and whose other pods would not fit, is stuck."""

_WORK_SECONDS = 60
"""A gang whose pods have run for this long has work to lose, and is suspended only once it has been stuck as long."""

_CREATING_SECONDS = 30
"""A controller has this long to create pods that fit, before their part of the quota is promised to another gang."""

_STARVING_SECONDS = 600
"""After this long, the first suspended gang is resumed, to take the quota bit by bit from a stream of small jobs."""


@dataclass(frozen=True)
class OverQuota(Incomplete):
    limit: str

    def __str__(self) -> str:
        return f"{super().__str__()} {_lack(self.limit)}"


class QuotaKeeper:
    def __init__(self, api: Api, cluster: Cluster, requeuer: Requeuer) -> None:
        self._api, self._cluster, self._requeuer = api, cluster, requeuer
        self._quotas: dict[str, ResourceQuota] = {}
        self._current = False
        self._next_review = 0.0
        self._since: dict[str, tuple[object, float]] = {}
        """For each demand: its state, and since when it has had it."""
        self._resumed: dict[str, tuple[str, Amounts, float]] = {}
        """For each demand that was resumed and has yet to show: its namespace, its needs, and when."""
        self._limits: dict[str, str] = {}
        """By the UID of each pod of a stuck gang, the limit that is in the way."""
        self._untold: list[tuple[Demand, str]] = []
        self._told: set[str] = set()

    async def follow(self) -> None:
        async for event in watch(self._api, KIND.path()):
            match event:
                case Changed(item):
                    self._put(item)
                case Deleted(item):
                    self._quotas.pop(from_json(item, Object).identity, None)
                case Listed(items):
                    self._quotas, self._current = {}, True
                    for item in items:
                        self._put(item)
                case Relisting():
                    self._current = False
                case Interrupted(error):
                    log.warning("ResourceQuotas are not read until this works: %s", error)
                    self._current = False

    def qualify(self, pod: Pod, reason: Reason) -> Reason:
        if isinstance(reason, Incomplete) and (limit := self._limits.get(pod.identity)):
            return OverQuota(reason.present, reason.size, limit)
        return reason

    def review(self) -> Turns:
        turns, now = Turns([], []), time.monotonic()
        if not self._current or now < self._next_review:
            return turns
        self._next_review, self._limits = now + _REVIEW_SECONDS, {}
        quotas: dict[str, list[ResourceQuota]] = {}
        for quota in self._quotas.values():
            quotas.setdefault(quota.metadata.namespace, []).append(quota)
        workloads: dict[str, list[Workload]] = {}
        for item in self._cluster.pods.owners.workloads.values():
            if item.metadata.namespace in quotas or names.WAITS_FOR_QUOTA in item.metadata.annotations:
                workloads.setdefault(item.metadata.namespace, []).append(item)
        before, self._since = self._since, {}
        self._resumed = {key: each for key, each in self._resumed.items() if now < each[2] + _CREATING_SECONDS}
        for namespace, items in workloads.items():
            with suppress(BadInput):  # An amount that is too large to read limits nothing.
                suspend, resume = self._review(namespace, items, quotas.get(namespace, []), before, now)
                turns.suspend.extend(suspend)
                turns.resume.extend(resume)
        self._told &= self._since.keys()
        return turns

    async def write(self, turns: Turns) -> None:
        untold, self._untold = self._untold, []
        await asyncio.gather(
            *(tell_of(self._api, demand.workloads[0], "OverQuota", _lack(limit)) for demand, limit in untold),
            *(self._suspend(demand, item) for demand in turns.suspend for item in demand.workloads),
            *map(self._resume, turns.resume),
        )

    def _review(
        self,
        namespace: str,
        items: list[Workload],
        quotas: list[ResourceQuota],
        before: dict[str, tuple[object, float]],
        now: float,
    ) -> Turns:
        left = of_all(quotas, (quota.left() for quota in quotas))
        stalled, suspended, promised = [], [], Counter[str]()
        for demand in demands_of(self._cluster, items, quotas):
            if not demand.suspended:
                self._resumed.pop(demand.key, None)
                if not demand.missing:
                    continue
            limit = demand.limit = shortage(demand.missing, left)
            state = demand.suspended or (demand.missing, bool(limit))
            old, since = before.get(demand.key, (None, now))
            self._since[demand.key] = state, (since := since if old == state else now)
            if demand.suspended:
                suspended += [demand] if demand.key not in self._resumed else []
                continue
            if limit and now >= since + _STALLED_SECONDS:
                at_work = any(
                    pod.spec.node_name and time.time() > placed_at(pod) + _WORK_SECONDS for pod in demand.pods
                )
                demand.can_yield &= not at_work or now >= since + _WORK_SECONDS
                stalled.append(demand)
                self._note(demand, limit)
            elif now < since + _CREATING_SECONDS:
                promised += demand.missing
        promised += sum((needs for where, needs, _ in self._resumed.values() if where == namespace), Counter())
        turns = take_turns(stalled, suspended, {key: amount - promised[key] for key, amount in left.items()})
        if not (stalled or promised or turns.resume):
            limits = of_all(quotas, (quota.limits() for quota in quotas))
            starving = (each for each in suspended if now >= self._since[each.key][1] + _STARVING_SECONDS)
            possible = [each for each in starving if not shortage(each.missing, limits)]
            turns.resume.extend(sorted(possible, key=lambda demand: demand.turn)[:1])
        return turns

    def _note(self, demand: Demand, limit: str) -> None:
        self._limits |= {pod.identity: limit for pod in demand.pods}
        if demand.key not in self._told:
            self._told.add(demand.key)
            self._untold.append((demand, limit))

    async def _suspend(self, demand: Demand, item: Workload) -> None:
        if await self._requeuer.suspend(item, names.WAITS_FOR_QUOTA, mark_of(demand)):
            quota = (demand.limit or "").partition("/")[0]
            why = f"It is suspended until ResourceQuota {quota} has room for all its pods, so that gangs take turns."
            log.info("%s/%s: %s", item.metadata.namespace, item.metadata.name, why)
            await tell_of(self._api, item, "OverQuota", why)

    async def _resume(self, demand: Demand) -> None:
        items = [item for item in demand.workloads if item.suspended]
        stopped = all([await self._requeuer.has_stopped(item) for item in items])
        if stopped and all([await self._requeuer.resume(item) for item in items]):
            self._resumed[demand.key] = items[0].metadata.namespace, demand.missing, time.monotonic()

    def _put(self, item: bytes) -> None:
        with suppress(BadInput):
            quota = from_json(item, ResourceQuota)
            self._quotas[quota.identity] = quota


def _lack(limit: str) -> str:
    quota, _, resource = limit.partition("/")
    return f"ResourceQuota {quota} has too little {resource} left for the rest of its pods."
