"""Where a pod's volumes let it run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

from berth.cache.nodes import NodeCache
from berth.cache.source import Source
from berth.cache.volumes.attached import AttachedVolumes, with_volumes
from berth.engine.engine import Engine
from berth.model.affinity import HOSTNAME
from berth.model.gang import PodRequirements
from berth.model.node_rules import NODE_NAME, DerivedNodeRule, Requirement
from berth.model.reasons import Reason, Unsupported
from berth.model.topology import NODE
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.storage import (
    CSIDriver,
    CSINode,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
from berth.translate.volumes.attach_limits import INLINE_DISKS, Attachments, Demand, driver_of
from berth.translate.volumes.claims import Backing, ClaimKey, Mount, mounts_of
from berth.translate.volumes.node_affinity import affinity_terms, reach
from berth.translate.volumes.reasons import ClaimInUse, ClaimShared, Provisioning, TiedToVolume

_DISKS = frozenset({"persistentVolumeClaim", "ephemeral", *INLINE_DISKS})
_NO_PROVISIONER = ("", "kubernetes.io/no-provisioner")


@dataclass
class _GangMounts:
    """What a gang mounts. It is worked out once for all of its members."""

    gang: Sequence[Pod]
    sharers: dict[ClaimKey, dict[str, Pod]] = field(default_factory=dict)
    by_driver: dict[str, list[Backing]] = field(default_factory=dict)
    demands: dict[tuple[str, bool], Demand] = field(default_factory=dict)


class VolumeCache:
    def __init__(self, engine: Engine, nodes: NodeCache, source: Source) -> None:
        self._engine, self._nodes = engine, nodes
        self.claims = source.volume_claims()
        self._attachments = Attachments(self.claims)
        self.attached = AttachedVolumes(engine, self._attachments)
        self._placed: dict[str, tuple[Pod, str]] = {}
        self._users: dict[ClaimKey, set[str]] = {}
        self._waiting: dict[str, set[ClaimKey]] = {}
        """The claims of each pending pod that `constrain` has seen."""
        self._pinned: set[str] = set()
        self._stalled: dict[str, tuple[str, Reason]] = {}
        self._gang_mounts: _GangMounts | None = None
        self._outdated = False
        self._labels_seen = 0
        nodes.attach_limits = self._attachments.allocatable

    def put(self, item: Object) -> None:
        if isinstance(item, VolumeAttachment):
            self._attachments.attach(item)
            self._attachments_changed(item.spec.node_name)
            return
        if isinstance(item, PersistentVolume) and item.spec.node_affinity.required:
            affinity_terms(item.spec.node_affinity.required)  # Bad ones are refused here, where the object is known.
        if isinstance(item, PersistentVolumeClaim) and (item.spec.volume_name or not item.selected_node):
            self._stalled.pop(item.identity, None)
        if isinstance(item, CSIDriver | CSINode):
            known = len(self._attachments.limited)
            self._attachments.put(item)
            self._limits_changed(item, everywhere=len(self._attachments.limited) > known)
        else:
            self.claims.put(item)
        self.attached.changed()
        self._changed()

    def drop(self, item: Object) -> None:
        if isinstance(item, VolumeAttachment):
            self._attachments_changed(item.spec.node_name)  # While the node still counts as full.
            self._attachments.detach(item)
            return
        self._stalled.pop(item.identity, None)
        if isinstance(item, CSIDriver | CSINode):
            self._attachments.drop(item)
            self._limits_changed(item, everywhere=False)
        else:
            self.claims.drop(item)
        self.attached.changed()
        self._changed()

    def objects(self, kind: type[Object]) -> list[Object]:
        return [item for item in (*self.claims.objects(), *self._attachments.objects()) if isinstance(item, kind)]

    def add(self, pod: Pod, node: str) -> None:
        """Record a pod that is bound or being bound. Called again at each update of the pod."""
        uid = pod.identity
        if not _has_disks(pod) or (uid in self._placed and self._placed[uid][1] == node):
            return
        self.remove(uid)
        self._placed[uid] = pod, node
        self._attachments.add(pod, node)
        for mount in mounts_of(pod):
            self._users.setdefault(mount.key, set()).add(uid)
        self._users_changed(pod, node)

    def remove(self, uid: str) -> None:
        self._waiting.pop(uid, None)
        self._pinned.discard(uid)
        if uid in self._placed:
            pod, node = self._placed.pop(uid)
            self._users_changed(pod, node)
            self._attachments.remove(pod, node)
            for key in {mount.key for mount in mounts_of(pod)}:
                self._users[key].remove(uid)
                if not self._users[key]:
                    del self._users[key]

    def attachments_only_of(self, pod: Pod) -> list[VolumeAttachment]:
        """Those that count against a limit, and will go once this pod has."""
        node = pod.spec.node_name
        own = {volume for _, volume, users in self._attachments.users(node) if set(users) == {pod.identity}}
        return [each for each in self._attachments.on(node) if each.spec.source.persistent_volume_name in own]

    def stall(self, claim: PersistentVolumeClaim, reason: Reason) -> None:
        """Provisioning timed out. The claim's pods stay pending until it is bound or its selected node changes."""
        self._stalled[claim.identity] = claim.selected_node, reason
        self._changed()

    def refresh(self) -> bool:
        """Whether `constrain` may answer differently since the last call."""
        outdated = self._outdated or self._labels_seen != self._nodes.relabelled
        self._outdated, self._labels_seen, self._gang_mounts = False, self._nodes.relabelled, None
        return outdated and bool(self._waiting)

    def constrain(self, pod: Pod, requirements: PodRequirements, gang: Sequence[Pod]) -> PodRequirements | Reason:
        """The requirements, limited to the nodes that can use the pod's volumes. `gang` includes the pod."""
        if not _has_disks(pod):
            return requirements
        if inline := next(_inline_disks(pod), None):
            return Unsupported(pod.metadata.name, inline)
        mounts, needs = mounts_of(pod), self._mounts_of_gang(gang)
        self._waiting[pod.identity] = {mount.key for mount in mounts}
        demands: list[DerivedNodeRule] = []
        for mount in mounts:
            for finding in self._rules_for(mount, needs, shares_gpus=requirements.gpus.shares):
                if isinstance(finding, Reason):
                    return finding
                demands.append(finding)
        self._pinned.discard(pod.identity)
        if any(map(_names_its_nodes, demands)):
            self._pinned.add(pod.identity)
        shares = requirements.gpus.shares
        own = {driver: each for (driver, of_shares), each in needs.demands.items() if of_shares == shares}
        counts = {driver: each.volumes.get(pod.identity, 0) for driver, each in own.items()}
        named = frozenset(volume for each in own.values() for volume in each.shared.get(pod.identity, ()))
        requirements = with_volumes(requirements, named, counts) if named or any(counts.values()) else requirements
        return reduce(PodRequirements.also, dict.fromkeys(demands), requirements)

    def qualify(self, pod: Pod, reason: Reason) -> Reason:
        """Keeps an autoscaler from buying nodes for a pod whose storage would keep it off them."""
        return TiedToVolume(reason) if reason.more_nodes_would_help and pod.identity in self._pinned else reason

    def _rules_for(self, mount: Mount, needs: _GangMounts, shares_gpus: bool) -> Iterator[DerivedNodeRule | Reason]:
        backing = self.claims.backing(mount)
        if isinstance(backing, Reason):
            yield backing
            return
        sharers = list(needs.sharers[mount.key].values())
        if isinstance(backing.source, StorageClass):
            yield from self._provisioning(backing, backing.source, len(sharers))
        yield from reach(backing)
        yield from self._access(backing, sharers)
        if driver := driver_of(backing.source):
            if (driver, shares_gpus) not in needs.demands:
                found = self._attachments.demand(driver, needs.by_driver[driver], self._engine.nodes, shares_gpus)
                needs.demands[driver, shares_gpus] = found
            yield from needs.demands[driver, shares_gpus].rules

    def _provisioning(
        self, backing: Backing, storage_class: StorageClass, sharers: int
    ) -> Iterator[DerivedNodeRule | Reason]:
        mount, claim, _ = backing
        if not claim.selected_node:
            if need := self._unsupported_need(claim, storage_class):
                yield Unsupported(mount.pod.metadata.name, f"{mount.field}, whose claim {mount.claim} needs {need}")
            return
        node, reason = self._stalled.get(claim.identity, ("", None))
        if reason and node == claim.selected_node:
            yield reason
        elif sharers > 1 and not backing.single_node:  # The other pods' nodes depend on where the volume is made.
            yield Provisioning(*mount.names, storage_class.provisioner)
        else:
            yield _only_on(f"the node selected for claim {mount.claim}", [claim.selected_node])

    def _unsupported_need(self, claim: PersistentVolumeClaim, storage_class: StorageClass) -> str | None:
        if storage_class.provisioner in _NO_PROVISIONER:
            return f"matching to a static volume (StorageClass {storage_class.metadata.name} has no provisioner)"
        if claim.spec.selector:
            return "matching to a static volume (it has a selector)"
        if volume := self.claims.static_match(claim):
            return f"matching to a static volume ({volume.metadata.name} is available)"
        if self._attachments.spec(driver := driver_of(storage_class)).storage_capacity:
            return f"capacity tracking (storageCapacity of CSIDriver {driver})"
        return None

    def _access(self, backing: Backing, sharers: list[Pod]) -> Iterator[DerivedNodeRule | Reason]:
        mount, claim, _ = backing
        exclusive = "ReadWriteOncePod" in claim.spec.access_modes
        if not exclusive and not backing.single_node:
            return
        users = [self._placed[uid] for uid in sorted(self._users.get(mount.key, ())) if uid != mount.pod.identity]
        if exclusive:
            others = [pod for pod, _ in users] or [pod for pod in sharers if pod.identity != mount.pod.identity]
            if others:
                yield ClaimInUse(*mount.names, others[0].metadata.name)
        elif users:
            yield _only_on(f"ReadWriteOnce claim {mount.claim} being in use elsewhere", [node for _, node in users])
        elif len(sharers) > 1 and not _keeps_to_one_node(backing) and not _stay_together(sharers):
            yield ClaimShared(*mount.names)

    def _mounts_of_gang(self, gang: Sequence[Pod]) -> _GangMounts:
        if self._gang_mounts is None or self._gang_mounts.gang is not gang:
            self._gang_mounts = needs = _GangMounts(gang)
            for mount in (mount for pod in gang for mount in mounts_of(pod)):
                needs.sharers.setdefault(mount.key, {})[mount.pod.identity] = mount.pod
                if isinstance(backing := self.claims.backing(mount), Backing):
                    needs.by_driver.setdefault(driver_of(backing.source), []).append(backing)
        return self._gang_mounts

    def _users_changed(self, pod: Pod, node: str) -> None:
        keys = {mount.key for mount in mounts_of(pod)}
        self._attachments_changed(node)
        if any(not keys.isdisjoint(wanted) for wanted in self._waiting.values()):
            self._changed()

    def _limits_changed(self, item: CSIDriver | CSINode, everywhere: bool) -> None:
        if isinstance(item, CSINode):
            self._nodes.read_again(self._nodes.items if everywhere else [item.metadata.name])
            self.attached.changed(item.metadata.name)

    def _attachments_changed(self, node: str) -> None:
        if self._attachments.is_tight(node):
            self.attached.changed(node)
            self._changed()

    def _changed(self) -> None:
        self._outdated, self._gang_mounts = True, None


def _has_disks(pod: Pod) -> bool:
    return any(not _DISKS.isdisjoint(volume) for volume in pod.spec.volumes)


def _inline_disks(pod: Pod) -> Iterator[str]:
    for position, volume in enumerate(pod.spec.volumes):
        yield from (f"spec.volumes[{position}].{kind}" for kind in INLINE_DISKS if volume.get(kind) is not None)


def _only_on(title: str, nodes: list[str]) -> DerivedNodeRule:
    return DerivedNodeRule(title, ((Requirement(NODE_NAME, "In", tuple(sorted(set(nodes)))),),))


def _names_its_nodes(demand: DerivedNodeRule) -> bool:
    return all(
        any(rule.key in (NODE_NAME, HOSTNAME) and rule.operator == "In" for rule in term)
        for term in demand.alternatives
    )


def _keeps_to_one_node(backing: Backing) -> bool:
    """As a local volume does, or a claim whose node has been selected."""
    if isinstance(backing.source, StorageClass):
        return bool(backing.claim.selected_node)
    terms = (demand.alternatives[0] for demand in reach(backing) if len(demand.alternatives) == 1)
    return any((rule.key, rule.operator, len(rule.values)) == (HOSTNAME, "In", 1) for term in terms for rule in term)


def _stay_together(pods: list[Pod]) -> bool:
    hostnames = {pod.spec.node_selector.get(HOSTNAME) for pod in pods}
    return (len(hostnames) == 1 and None not in hostnames) or all(
        NODE.answers_to(pod.metadata.annotations.get(names.REQUIRE_TOPOLOGY, "")) for pod in pods
    )
