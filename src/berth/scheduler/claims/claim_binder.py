"""Settles a placed gang's claims on other drivers' devices before any member is bound, and undoes that if one fails.

The API server does not check devices, so another scheduler can give out the same ones at the same moment. Its watch of
claims is in order, though: once that shows Berth's write, it has shown every earlier one.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from berth.cache.claims.store import Key, entries_of, key_of
from berth.cache.claims.writes import ExtendedClaim, PodWrites, abandoned, has_writes, rival_of, writes_for
from berth.cache.cluster import Cluster
from berth.kube.api import Api, ApiError
from berth.model.reasons import BindRefused, ClaimNotReady, Reason
from berth.scheduler.claims.reasons import DeviceTaken, PreparingDevices, PreparingDevicesFailed
from berth.scheduler.claims.requests import ClaimRequests, extended_key
from berth.scheduler.claims.trial_writes import trial_writes
from berth.scheduler.volume_binder import REFUSALS
from berth.translate.objects.core import Pod
from berth.translate.objects.resource_claims import ResourceClaim

log = logging.getLogger(__name__)

BINDING_SECONDS = 600
"""How long devices have to meet their binding conditions, as under kube-scheduler."""

_WATCH_SECONDS = 60
_SWEEP_SECONDS = 5
_MOST_TRIES = 20


@dataclass
class Placement:
    """One try at a gang's claims."""

    pods: Sequence[tuple[Pod, str]]
    """Each member that has claims, with its node."""
    versions: dict[Key, int] = field(default_factory=dict)
    """Of the claims that have been written."""
    extended: dict[Key, Pod] = field(default_factory=dict)
    """The claims for extended resources that may have been created."""
    contested: set[Key] = field(default_factory=set)
    """Those whose allocation is so new that another scheduler may not have known of it."""


class ClaimBinder:
    def __init__(self, api: Api, cluster: Cluster, slots: asyncio.Semaphore) -> None:
        self._requests, self._dry_runs = ClaimRequests(api), ClaimRequests(api, dry_run=True)
        self._cluster, self._claims, self._store, self._slots = cluster, cluster.claims, cluster.claims.store, slots
        self._sweeping: set[str] = set()
        """The pods whose claims a sweep is undoing."""

    def has_claims(self, pod: Pod) -> bool:
        return has_writes(self._claims, pod) or pod.identity in self._store.extended

    async def write(self, placement: Placement) -> Reason | None:
        """Allocate each claim and reserve it for its pods. Returns once the watch has shown that."""
        await _until(lambda: self._sweeping.isdisjoint(pod.identity for pod, _ in placement.pods), float("inf"))
        if isinstance(planned := self._planned(placement), Reason):
            return planned
        users: dict[Key, list[tuple[Pod, str]]] = {}
        for (pod, node), writes in zip(placement.pods, planned, strict=True):
            for each in writes.claims:
                users.setdefault(key_of(each.claim), []).append((pod, node))
        extended = ((pod, writes.extended) for (pod, _), writes in zip(placement.pods, planned, strict=True))
        results = await asyncio.gather(
            *(self._retry(pods[0][0], partial(self._write, placement, key, pods)) for key, pods in users.items()),
            *(
                self._retry(pod, partial(self._write_extended, placement, pod, claim))
                for pod, claim in extended
                if claim or pod.identity in self._store.extended
            ),
        )
        if refusal := next(filter(None, results), None):
            return refusal
        if await _until(lambda: self._shows(placement.versions, placement.extended), _WATCH_SECONDS):
            return None
        return ClaimNotReady(placement.pods[0][0].metadata.name, "its claims", "the API server's watch does not show")

    def obstacle(self, placement: Placement) -> Reason | None:
        """After `write`: nothing if the gang can be bound now, and `PreparingDevices` if it may be later."""
        named = [(pod, node, entry.key) for pod, node in placement.pods for entry in entries_of(pod)]
        named += [(pod, "", key) for key, pod in placement.extended.items()]
        waits: list[Reason] = []
        for pod, node, key in named:
            claim, what = self._store.claims.get(key), f"ResourceClaim {key[1]}"
            if not claim or claim.metadata.deletion_timestamp:
                return ClaimNotReady(pod.metadata.name, what, "was deleted")
            is_reserved = any(each.uid == pod.identity for each in claim.status.reserved_for)
            if not is_reserved or (node and not self._claims.can_be_used_on(key, node)):
                return ClaimNotReady(pod.metadata.name, what, "has lost the devices that were chosen for it")
            if key in placement.contested and rival_of(self._claims, *key):
                return DeviceTaken(key[1])
            waits += _unmet_conditions(claim)
        return min(waits, key=lambda each: isinstance(each, PreparingDevices), default=None)

    async def withdraw(self, placement: Placement) -> None:
        """Leave no claim reserved for these pods, unless they are bound. What fails is left to the next sweep."""
        pods = [pod for pod, _ in placement.pods if self._is_unbound(pod.identity)]
        uids, versions = {pod.identity for pod in pods}, dict[Key, int]()
        shared = {entry.key: pod for pod in pods for entry in entries_of(pod) if entry.key in self._store.claims}
        extended = {key: pod for key, pod in placement.extended.items() if pod.identity in uids}
        extended |= {key: pod for pod in pods for key in self._store.extended.get(pod.identity, ())}

        async def release(key: Key, _: bool) -> None:
            versions[key] = await self._requests.release(key, uids)

        async def delete(key: Key, _: bool) -> None:
            await self._requests.delete_extended(extended[key], key)
            deleted.add(key)

        deleted: set[Key] = set()
        await asyncio.gather(
            *(self._retry(pod, partial(release, key)) for key, pod in shared.items()),
            *(self._retry(pod, partial(delete, key)) for key, pod in extended.items()),
        )

        def is_seen() -> bool:
            return self._shows(versions) and not any(
                key in self._store.claims and self._is_unbound(extended[key].identity) for key in deleted
            )

        await _until(is_seen, _WATCH_SECONDS)

    async def check(self, nodes: Mapping[str, str]) -> Reason | None:
        """Whether the API server would take the claims of these nominated pods, which are given by UID."""

        async def dry_run(pod: Pod, writes: PodWrites, repeated: bool) -> None:
            for claim, allocation in writes.claims:
                try:
                    if allocation:
                        await self._dry_runs.allocate(claim, allocation, [pod])
                    else:
                        await self._dry_runs.reserve(claim, [pod])
                except ApiError as error:
                    if not error.outdated:
                        raise
            if writes.extended:
                may_exist = repeated or pod.identity in self._store.extended
                await self._dry_runs.allocate_extended(pod, writes.extended, may_exist)

        checks = []
        for uid, node in nodes.items():
            if info := self._cluster.pods.by_uid.get(uid):
                if isinstance(writes := trial_writes(self._cluster, info.pod, node), Reason):
                    return writes
                if writes.claims or writes.extended:
                    checks.append((info.pod, partial(dry_run, info.pod, writes)))
        return next(filter(None, await asyncio.gather(*(self._retry(*each) for each in checks))), None)

    async def sweep(self) -> None:
        """Undo what a former leader left half done, or what an earlier withdrawal could not."""
        pods = self._cluster.pods
        self._sweeping = abandoned(pods, self._cluster.engine)
        try:
            if self._sweeping:
                log.info("undoing the claims of %d pods that are not being bound", len(self._sweeping))
                await self.withdraw(Placement([(pods.by_uid[uid].pod, "") for uid in self._sweeping]))
        except Exception:  # Raising would stop all scheduling.
            log.exception("cannot undo claims")
        finally:
            self._sweeping = set()

    async def keep_sweeping(self, is_current: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            if is_current():
                await self.sweep()
                try:
                    await self._delete_spent()
                except Exception:  # Raising would stop all scheduling.
                    log.exception("cannot delete the claims of finished pods")

    async def _delete_spent(self) -> None:
        """Kubernetes 1.34 leaves a finished pod's claim for extended resources allocated until the pod is deleted."""
        pods, deletions = self._cluster.pods, []
        for uid, keys in self._store.extended.items():
            if (info := pods.by_uid.get(uid)) and info.finished and pods.is_ours(info.pod):
                spent = (key for key in keys if not self._store.claims[key].metadata.deletion_timestamp)
                deletions += [self._retry(info.pod, partial(self._delete, key)) for key in spent]
        await asyncio.gather(*deletions)

    async def _delete(self, key: Key, _: bool) -> None:
        await self._requests.delete(key)

    def _planned(self, placement: Placement) -> list[PodWrites] | Reason:
        planned = []
        for pod, node in placement.pods:
            if isinstance(writes := writes_for(self._claims, pod, node), Reason):
                return writes
            planned.append(writes)
        return planned

    async def _write(self, placement: Placement, key: Key, users: list[tuple[Pod, str]], _: bool) -> Reason | None:
        """It goes by the claim as it is now, which may have changed while this waited for its turn."""
        if isinstance(writes := writes_for(self._claims, *users[0]), Reason):
            return writes
        claim, allocation = next(each for each in writes.claims if key_of(each.claim) == key)
        pods, consumers = [pod for pod, _ in users], claim.status.reserved_for
        if allocation or (consumers and all(self._is_unbound(each.uid) for each in consumers)):
            placement.contested.add(key)
        request = (
            self._requests.allocate(claim, allocation, pods) if allocation else self._requests.reserve(claim, pods)
        )
        placement.versions[key] = await request
        return None

    async def _write_extended(
        self, placement: Placement, pod: Pod, claim: ExtendedClaim | None, repeated: bool
    ) -> Reason | None:
        # If the pod has gone since the last try, its devices may have been given to another.
        info = self._cluster.pods.by_uid.get(pod.identity)
        if not (info and info.active and self._cluster.pods.assignment(pod.identity)):
            return ClaimNotReady(pod.metadata.name, "its claim for extended resources", "is no longer wanted")
        key, existing = extended_key(pod, claim) if claim else None, self._store.extended.get(pod.identity, set())
        for stale in sorted(existing - {key}):  # It was made for another node.
            await self._requests.delete_extended(pod, stale)
        if claim and key:
            placement.extended[key] = pod
            placement.contested.add(key)
            placement.versions[key] = await self._requests.allocate_extended(pod, claim, repeated or key in existing)
        return None

    async def _retry(self, pod: Pod, write: Callable[[bool], Awaitable[Reason | None]]) -> Reason | None:
        """`write` is told whether it has been tried before."""
        failures = 0
        while True:
            try:
                async with self._slots:
                    return await write(failures > 0)
            except ApiError as error:
                failures += 1
                if not error.outdated:
                    log.warning("%s", error)
                if error.status in REFUSALS or failures >= _MOST_TRIES:
                    return BindRefused(pod.metadata.name, str(error))
            await asyncio.sleep(min(1, 0.02 * 2**failures))

    def _shows(self, versions: Mapping[Key, int], created: Iterable[Key] = ()) -> bool:
        """A claim that is missing has been deleted, unless it was only just created."""
        seen = ((self._store.claims.get(key), key, version) for key, version in versions.items())
        return all(
            int(claim.metadata.resource_version) >= version if claim else key not in created
            for claim, key, version in seen
        )

    def _is_unbound(self, uid: str) -> bool:
        info = self._cluster.pods.by_uid.get(uid)
        return info is not None and not info.pod.spec.node_name


def _unmet_conditions(claim: ResourceClaim) -> Iterator[Reason]:
    for result in claim.devices.results:
        if not result.binding_conditions:
            continue
        same = result.driver, result.pool, result.device, result.share_id
        statuses = (
            each for each in claim.status.devices if (each.driver, each.pool, each.device, each.share_id) == same
        )
        true = {each.type: each.message for status in statuses for each in status.conditions if each.status == "True"}
        device = f"{result.driver}/{result.pool}/{result.device}"
        for failure in filter(true.__contains__, result.binding_failure_conditions):
            said = f" ({true[failure]})" if true[failure] else ""
            yield PreparingDevicesFailed(claim.metadata.name, device, f"reports {failure}{said}")
        for condition in result.binding_conditions:
            if condition not in true:
                yield PreparingDevices(claim.metadata.name, device, condition)


async def _until(holds: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.005
    while not holds():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(pause := min(2 * pause, 0.2))
    return True
