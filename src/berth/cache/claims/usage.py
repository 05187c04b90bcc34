"""Tells the engine which of other drivers' devices are in use.

A claim's devices are part of the assignment of one of its pods, the holder, if Berth could evict to free them.
Otherwise the claim is an assignment of its own. An allocation counts from when it is decided until the API server
shows that it is cleared.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple

from berth.cache.claims.inventory import Inventory
from berth.cache.claims.store import ClaimStore, Key, entries_of, made_for, pools_of, unnamed
from berth.cache.nodes import NodeCache
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment, State
from berth.model.claims import Allocation
from berth.model.gang import DeviceRequest, PodRequirements
from berth.translate.dra.slices import PoolId
from berth.translate.objects.core import Pod
from berth.translate.workloads.pod_info import PodInfo

_CLEARED_WITHIN = 30
"""Seconds that Kubernetes is given to clear the claim of a pod that has gone."""


class Assumed(NamedTuple):
    """An allocation that has been decided, and that the API server does not show yet."""

    allocation: Allocation
    node: str


class _Booking(NamedTuple):
    allocation: Allocation
    node: str
    """Empty if no pod has it, and its devices are no one node's."""
    holder: str | None
    """The pod whose assignment has it."""
    cleared_by: float = inf


class Usage:
    def __init__(self, engine: Engine, nodes: NodeCache, store: ClaimStore, pods: Mapping[str, PodInfo]) -> None:
        self._engine, self._nodes, self._store, self._pods = engine, nodes, store, pods
        self._inventory: Inventory = nodes.inventory
        self.assumed: dict[Key, Assumed] = {}
        self.users: dict[Key, set[str]] = {}
        """The pods that name each claim and have a node."""
        self.freed: Counter[PoolId] = Counter()
        """Counts the allocations that have ended."""
        self._keys: dict[str, dict[Key, str]] = {}
        """For each of those pods, its claims and its names for them."""
        self._bookings: dict[Key, _Booking] = {}
        self._booked_in: dict[PoolId, set[Key]] = {}
        self._copied_to: dict[PoolId, set[str]] = {}
        self._reached_by: dict[PoolId, set[str]] = {}
        self._changed_pods: set[str] = set()
        self._changed_claims: set[Key] = set()
        self._labels_seen = 0
        self._now = 0.0

    def add(self, pod: Pod) -> None:
        assignment, uid = self._engine.assignment(pod.identity), pod.identity
        if assignment and assignment.requirements.claims and not pod.spec.node_name and uid not in self._keys:
            self._assume(pod, assignment)
        elif any(entries_of(pod)) or uid in self._store.extended:
            self._changed_pods.add(uid)

    def remove(self, uid: str) -> None:
        if uid in self._keys:
            self._set_keys(uid, {})

    def _assume(self, pod: Pod, assignment: Assignment) -> None:
        keys = {entry.name: entry.key for entry in entries_of(pod)}
        by_claim: dict[Key, Allocation] = {
            keys[claim.name]: () for claim in assignment.requirements.claims if claim.name in keys
        }
        for each in assignment.allocation or ():
            key = keys.get(each.claim) or unnamed(pod)
            by_claim[key] = (*by_claim.get(key, ()), each)
        for key, allocation in by_claim.items():
            if key not in self._store.allocations:
                self.assumed[key] = Assumed(allocation, assignment.node)
                self._changed_claims.add(key)
        self._changed_pods.add(pod.identity)
        self._read_pod(pod.identity)

    def claim_changed(self, key: Key) -> None:
        self._changed_claims.add(key)
        if (claim := self._store.claims.get(key)) and (pod := made_for(claim)):
            self._changed_pods.add(pod)

    def allocation_of(self, uid: str) -> Allocation:
        """All the devices of the pod's claims, even those that it shares."""
        claims = ((self._allocation(key), name) for key, name in self._keys.get(uid, {}).items())
        return tuple(each._replace(claim=name or each.claim) for some, name in claims for each in some)

    def claims_of(self, uid: str) -> list[Key]:
        return list(self._keys.get(uid, ()))

    def holder_of(self, key: Key) -> Assignment | None:
        """The assignment that has the claim's devices."""
        booking = self._bookings.get(key)
        return self._engine.assignment(booking.holder or _own_uid(key)) if booking else None

    def gpus_of(self, key: Key) -> tuple[int, ...]:
        return self._nodes.claimable.indices(self._bookings[key].node, self._bookings[key].allocation)

    def is_one_gangs(self, key: Key) -> bool:
        return len({each.gang or each.uid for each in self._assignments_using(key)}) <= 1

    def sync(self, now: float | None) -> set[Key]:
        """Returns the claims that have changed."""
        self._now = now = self._now if now is None else now
        pools, self._inventory.changed_pools = self._inventory.changed_pools, set()
        renumbered, self._nodes.claimable.renumbered = self._nodes.claimable.renumbered, set()
        for node in renumbered:
            pools |= {pool for each in self._engine.assignments_on(node) for pool in pools_of(each.allocation or ())}
        for pool in pools:
            self._reached_by.pop(pool, None)
            self._changed_claims.update(self._booked_in.get(pool, ()))
        if self._labels_seen != self._nodes.relabelled:
            self._labels_seen = self._nodes.relabelled
            self._reached_by.clear()
            pools |= self._inventory.spanning
        for uid in sorted(self._changed_pods):
            self._read_pod(uid)
        pods, claims = self._changed_pods, self._changed_claims
        self._changed_pods, self._changed_claims = set(), set()
        for key in sorted(claims):
            for booking in filter(None, (self._bookings.get(key), self._book(key, now))):
                pods.add(booking.holder or "")
                pools |= pools_of(booking.allocation)
            pods.update(self.users.get(key, ()))
        for uid in sorted(pods):
            self._update_assignment(uid)
        for pool in sorted(pools):
            if pool in self._inventory.spanning or pool in self._copied_to:
                self._copy_to_other_nodes(pool)
        return claims

    def _read_pod(self, uid: str) -> None:
        keys: dict[Key, str] = {}
        if uid in self._pods and self._engine.assignment(uid):
            pod = self._pods[uid].pod
            for entry in entries_of(pod):
                keys[entry.key] = entry.name
                if (early := unnamed(pod, entry.name)) != entry.key and early in self.assumed:
                    self.assumed[entry.key] = self.assumed.pop(early)
            keys |= dict.fromkeys(sorted(self._store.extended.get(uid, ())), "")
            if assumed := self.assumed.get(unnamed(pod)):
                devices = {each.device for each in assumed.allocation}
                if all({each.device for each in self._allocation(key)} != devices for key in keys if not keys[key]):
                    keys[unnamed(pod)] = ""
        self._set_keys(uid, keys)

    def _set_keys(self, uid: str, keys: dict[Key, str]) -> None:
        before = self._keys.pop(uid, {})
        for key in before.keys() - keys.keys():
            self.users[key].remove(uid)
            if not self.users[key]:
                del self.users[key]
        for key in keys.keys() - before.keys():
            self.users.setdefault(key, set()).add(uid)
        self._changed_claims |= before.keys() ^ keys.keys()
        if keys:
            self._keys[uid] = keys

    def _allocation(self, key: Key) -> Allocation:
        if key in self._store.allocations:
            return self._store.allocations[key]
        return self.assumed[key].allocation if key in self.assumed else ()

    def _book(self, key: Key, now: float) -> _Booking | None:
        before = self._bookings.pop(key, None)
        if key in self._store.allocations or key not in self.users:
            self.assumed.pop(key, None)
        elif before and any(self._pods[uid].pod.spec.node_name for uid in self.users[key]):
            # The watch of claims can be ahead of that of pods, and a pod must not lose its GPUs before it has ended.
            self.assumed[key] = Assumed(before.allocation, before.node)
        allocation, booking = self._allocation(key), None
        for pool in pools_of(before.allocation if before else ()):
            self._booked_in[pool].remove(key)
            if not self._booked_in[pool]:
                del self._booked_in[pool]
        if allocation:
            self._bookings[key] = booking = self._booking(key, allocation, before, now)
            for pool in pools_of(allocation):
                self._booked_in.setdefault(pool, set()).add(key)
        elif before:
            self.freed.update(pools_of(before.allocation))
        self._put_own_assignment(_own_uid(key), booking)
        return booking

    def _booking(self, key: Key, allocation: Allocation, before: _Booking | None, now: float) -> _Booking:
        users, others = self._assignments_using(key), self._other_consumers(key)
        if users and not others:
            if self.is_one_gangs(key):
                return _Booking(allocation, users[0].node, users[0].uid)
            # A guarantee must get its GPUs back whoever shares them. Other devices are not worth several gangs.
            if all(each.gang for each in users) and self._nodes.claimable.indices(users[0].node, allocation):
                holder = max(users, key=lambda each: self._protection(each, before))
                return _Booking(allocation, holder.node, holder.uid)
        devices = (self._inventory.devices.get(each.device) for each in allocation)
        node = next((device.reach.node for device in devices if device and device.reach.node), "")
        if users or not before or any(map(self._engine.assignment, others)):
            return _Booking(allocation, node, None)
        # Its pod has gone. A gang that has evicted that pod must wait for these devices, and not look for others.
        return _Booking(allocation, before.node, None, now + _CLEARED_WITHIN if before.holder else before.cleared_by)

    def _assignments_using(self, key: Key) -> list[Assignment]:
        return list(filter(None, map(self._engine.assignment, sorted(self.users.get(key, ())))))

    def _other_consumers(self, key: Key) -> list[str]:
        """The UIDs of those that the claim is reserved for, and that are not among its users here."""
        claim, pods = self._store.claims.get(key), [self._pods[each.uid].pod for each in self._assignments_using(key)]
        # A pod that was written by hand has no UID, and is known by its name.
        known = {pod.metadata.uid or pod.metadata.name for pod in pods} | {pod.identity for pod in pods}
        consumers = claim.status.reserved_for if claim else ()
        return [each.uid for each in consumers if known.isdisjoint((each.uid, each.name))]

    def _protection(self, user: Assignment, before: _Booking | None) -> tuple[bool, bool, int, bool]:
        """Shared GPUs are as hard to take as from the best protected of their users."""
        holds = before is not None and before.holder == user.uid
        return user.running, holds and self._engine.in_seat(user.uid), user.policy.priority, holds

    def _put_own_assignment(self, uid: str, booking: _Booking | None) -> None:
        if not booking or booking.holder or not booking.node:
            self._engine.release(uid)
            return
        gpus = self._nodes.claimable.indices(booking.node, booking.allocation)
        assignment = Assignment(
            uid,
            booking.node,
            PodRequirements((), DeviceRequest(len(gpus))),
            gpus,
            # To the engine, a claim that is about to be cleared is a borrower on its way out.
            gang=None if booking.cleared_by == inf else uid,
            state=State.ASSUMED if booking.cleared_by == inf else State.TERMINATING,
            grace_ends=booking.cleared_by,
            allocation=booking.allocation,
        )
        if (known := self._engine.assignment(uid)) and (known.gpus, known.grace_ends) != (gpus, booking.cleared_by):
            self._engine.release(uid)
        self._engine.put_assignment(assignment)

    def _update_assignment(self, uid: str) -> None:
        assignment, keys = self._engine.assignment(uid), self._keys.get(uid, {})
        if not assignment or not (keys or assignment.allocation):
            return
        held = ((self._bookings.get(key), name) for key, name in keys.items())
        allocation = tuple(
            each._replace(claim=name or each.claim)
            for booking, name in held
            if booking and booking.holder == uid
            for each in booking.allocation
        )
        updated = assignment._replace(allocation=allocation)
        if self._nodes.claimable.has_gpus(assignment.node):
            gpus, requirements = self._nodes.claimable.indices(assignment.node, allocation), assignment.requirements
            request = self._nodes.claimable.request_for(assignment.node, gpus, requirements.gpus)
            if (gpus, request, None) != (assignment.gpus, requirements.gpus, assignment.recorded):
                updated = updated._replace(requirements=replace(requirements, gpus=request), gpus=gpus, recorded=None)
        if updated.gpus != assignment.gpus and assignment.state is State.ASSUMED:
            self._engine.release(uid)  # Its seat, if it had one, was for the other GPUs.
        self._engine.put_assignment(updated)

    def _copy_to_other_nodes(self, pool: PoolId) -> None:
        """The engine counts node by node, so each that reaches a pool is told of its use on the others."""
        bookings = [self._bookings[key] for key in sorted(self._booked_in.get(pool, ()))]
        uses = [(b.node, each) for b in bookings for each in b.allocation if each.device[:2] == pool]
        everything, homes = tuple(each for _, each in uses), {node for node, _ in uses}
        nodes = self._reaching(pool) if uses and pool in self._inventory.spanning else set()
        for node in sorted(nodes | self._copied_to.pop(pool, set())):
            uid = f"pool/{pool[0]}/{pool[1]}/{node}"
            allocation = tuple(each for home, each in uses if home != node) if node in homes else everything
            if node in nodes and allocation:
                self._engine.put_assignment(Assignment(uid, node, PodRequirements(()), allocation=allocation))
            else:
                self._engine.release(uid)
        if nodes:
            self._copied_to[pool] = nodes

    def _reaching(self, pool: PoolId) -> set[str]:
        if pool not in self._reached_by:
            covers = self._inventory.pools[pool].covers
            self._reached_by[pool] = {node for node in self._engine.nodes if covers(node, self._nodes.labels_of(node))}
        return self._reached_by[pool]


def _own_uid(key: Key) -> str:
    return f"devices/{key[0]}/{key[1]}"
