"""CSI drivers on nodes, and how many more volumes each can attach."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from berth.model.node_info import ATTACHABLE, NodeInfo, Volumes
from berth.model.node_rules import NODE_NAME, DerivedNodeRule, Requirement
from berth.translate.nodes.vendors import vendor_of
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.pod_resources import Amounts, pod_requests
from berth.translate.objects.storage import (
    CSIDriver,
    CSINode,
    DriverSpec,
    PersistentVolume,
    StorageClass,
    VolumeAttachment,
)
from berth.translate.volumes.claims import Backing, Mount, VolumeClaims, mounts_of

# The old in-tree disks are served by CSI drivers: the field, the provisioner, and the driver.
_MIGRATED = (
    ("awsElasticBlockStore", "kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("azureDisk", "kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("azureFile", "kubernetes.io/azure-file", "file.csi.azure.com"),
    ("cinder", "kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("gcePersistentDisk", "kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("portworxVolume", "kubernetes.io/portworx-volume", "pxd.portworx.com"),
    ("vsphereVolume", "kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com"),
)
_BY_FIELD = {field: driver for field, _, driver in _MIGRATED}
_BY_PROVISIONER = {provisioner: driver for _, provisioner, driver in _MIGRATED}

INLINE_DISKS = (*_BY_FIELD, "iscsi", "rbd")
"""These tie a pod to a zone or a node, or count towards a node's limit, with no claim to say how."""

_UNLIMITED = 1 << 30


class Demand(NamedTuple):
    rules: list[DerivedNodeRule]
    volumes: Mapping[str, int]
    """By UID, how many each pod requests. As requests they are spread over nodes, and evicted for, like CPUs."""
    shared: Mapping[str, Volumes] = {}
    """By UID, those that are named instead, since to count them for each pod could keep the gang off a node."""


def driver_of(source: PersistentVolume | StorageClass) -> str:
    if isinstance(source, StorageClass):
        return _BY_PROVISIONER.get(source.provisioner, source.provisioner)
    spec = source.spec
    if spec.csi:
        return spec.csi.driver
    fields = zip(spec.__struct_fields__, spec.__struct_encode_fields__, strict=True)
    return next((_BY_FIELD[field] for name, field in fields if field in _BY_FIELD and getattr(spec, name)), "")


class Attachments:
    def __init__(self, claims: VolumeClaims) -> None:
        self._claims = claims
        self._drivers: dict[str, CSIDriver] = {}
        self._nodes: dict[str, CSINode] = {}
        self._limits: dict[str, dict[str, int]] = {}
        self._pods: dict[str, dict[str, Pod]] = {}
        self._attachments: dict[str, dict[str, VolumeAttachment]] = {}
        """By node. One outlasts its pod until the volume has been detached, which can take minutes."""
        self._volumes: Counter[str] = Counter()
        """The pods' volumes of any kind, by node."""
        self.most_wanted = 0
        self.limited: set[str] = set()
        """The drivers that have had a limit on any node."""

    def put(self, item: CSIDriver | CSINode) -> None:
        name = item.metadata.name
        if isinstance(item, CSIDriver):
            self._drivers[name] = item
        else:
            self._nodes[name] = item
            counts = ((driver.name, driver.allocatable.count) for driver in item.spec.drivers or ())
            self._limits[name] = {driver: count for driver, count in counts if count is not None}
            self.limited.update(self._limits[name])

    def drop(self, item: CSIDriver | CSINode) -> None:
        for store in (self._drivers,) if isinstance(item, CSIDriver) else (self._nodes, self._limits):
            store.pop(item.metadata.name, None)

    def attach(self, item: VolumeAttachment) -> None:
        self._attachments.setdefault(item.spec.node_name, {})[item.metadata.name] = item

    def detach(self, item: VolumeAttachment) -> None:
        on_node = self._attachments.get(item.spec.node_name, {})
        if on_node.pop(item.metadata.name, None) and not on_node:
            del self._attachments[item.spec.node_name]

    def on(self, host: str) -> Collection[VolumeAttachment]:
        return self._attachments.get(host, {}).values()

    def objects(self) -> list[Object]:
        attachments = (each for on_node in self._attachments.values() for each in on_node.values())
        return [*self._drivers.values(), *self._nodes.values(), *attachments]

    def spec(self, driver: str) -> DriverSpec:
        return self._drivers[driver].spec if driver in self._drivers else DriverSpec()

    def add(self, pod: Pod, host: str) -> None:
        self._pods.setdefault(host, {})[pod.identity] = pod
        self._volumes[host] += len(pod.spec.volumes)

    def remove(self, pod: Pod, host: str) -> None:
        del self._pods[host][pod.identity]
        self._volumes[host] -= len(pod.spec.volumes)
        if not self._pods[host]:
            del self._pods[host], self._volumes[host]

    def is_tight(self, host: str) -> bool:
        """Whether the node is so near an attach limit that some pending gang's volumes might not fit."""
        return any(self._at_most(host) + self.most_wanted > limit for limit in self._limits.get(host, {}).values())

    def tight_hosts(self) -> list[str]:
        return list(filter(self.is_tight, self._pods.keys() | self._attachments.keys()))

    def allocatable(self, host: str) -> dict[str, int]:
        """An amount for each driver that any node limits."""
        return {ATTACHABLE + driver: self._limits.get(host, {}).get(driver, _UNLIMITED) for driver in self.limited}

    def users(self, host: str) -> Iterator[tuple[str, Hashable, list[str]]]:
        """Each volume that counts against one of the node's limits: its driver, itself, and the pods that use it."""
        for driver in self._limits.get(host, ()):
            users: dict[Hashable, list[str]] = {}
            for volume, uid in self._attached(host, driver):
                users.setdefault(volume, []).extend([uid] if uid else ())
            yield from ((driver, volume, uids) for volume, uids in users.items())

    def demand(
        self, driver: str, backings: Collection[Backing], hosts: Mapping[str, NodeInfo], shares_gpus: bool
    ) -> Demand:
        """What a gang needs, to attach these volumes of one driver."""
        rules, by_pod = [], dict[str, set[Hashable]]()
        if self.spec(driver).prevent_pod_scheduling_if_missing:
            lacking = [name for name in hosts if not self._runs(name, driver)]
            rules.append(_avoid(f"lacking the CSI driver {driver}", lacking))
        if driver not in self.limited:
            return Demand(rules, {})
        for backing in backings:
            by_pod.setdefault(backing.mount.pod.identity, set()).add(_volume_key(backing.mount, backing.source))
        counts = {uid: len(volumes) for uid, volumes in by_pod.items()}
        wanted, total, per_pod = set().union(*by_pod.values()), sum(counts.values()), max(counts.values())
        self.most_wanted = max(self.most_wanted, total)
        least = _least_requests([backing.mount.pod for backing in backings])
        if shares_gpus:
            least.pop(names.GPU, None)
        shared: set[Hashable] = set()
        common = {volume for volume, users in Counter(chain(*by_pod.values())).items() if users > 1}
        for name, limits in self._limits.items():
            if driver in limits and name in hosts and self._at_most(name) + total > limits[driver]:
                attached = {volume for volume, _ in self._attached(name, driver)}
                pods, room = min(len(counts), _most_pods(hosts[name], least)), limits[driver] - len(attached)
                if per_pod * pods > room:
                    shared |= (wanted & attached) | (common if pods > 1 else set())
        # Pods that name different volumes are unlike, and harder to place, so no more are named than must be.
        named = {uid: frozenset((ATTACHABLE + driver, each) for each in own & shared) for uid, own in by_pod.items()}
        return Demand(rules, {uid: count - len(named[uid]) for uid, count in counts.items()}, named)

    def _at_most(self, host: str) -> int:
        """With this upper bound on its volumes, most nodes need no exact count."""
        return self._volumes[host] + len(self._attachments.get(host, ()))

    def _runs(self, host: str, driver: str) -> bool:
        return host in self._nodes and any(each.name == driver for each in self._nodes[host].spec.drivers or ())

    def _attached(self, host: str, driver: str) -> Iterator[tuple[Hashable, str]]:
        """Each volume, with the UID of a pod that uses it, or with none for its VolumeAttachment."""
        for spec in (each.spec for each in self._attachments.get(host, {}).values()):
            if spec.attacher == driver and spec.source.persistent_volume_name:
                yield spec.source.persistent_volume_name, ""
        for uid, pod in self._pods.get(host, {}).items():
            for mount in mounts_of(pod):
                if (source := self._claims.source(mount)) and driver_of(source) == driver:
                    yield _volume_key(mount, source), uid
            for position, volume in enumerate(pod.spec.volumes):
                if any(_BY_FIELD.get(field) == driver for field in volume):
                    yield (uid, str(position)), uid


def _volume_key(mount: Mount, source: PersistentVolume | StorageClass) -> Hashable:
    """A volume that is still to be provisioned is known by its claim."""
    return source.metadata.name if isinstance(source, PersistentVolume) else mount.key


def _avoid(title: str, hosts: list[str]) -> DerivedNodeRule:
    return DerivedNodeRule(title, ((Requirement(NODE_NAME, "NotIn", tuple(sorted(hosts))),),))


def _least_requests(pods: list[Pod]) -> Amounts:
    first, *others = map(pod_requests, pods)
    return {name: min([amount, *(other.get(name, 0) for other in others)]) for name, amount in first.items()}


def _most_pods(host: NodeInfo, requests: Amounts) -> int:
    devices = sum(gpu.cores or 1 for gpu in host.devices.gpus)
    has = {**host.allocatable, **{name: devices for name in requests if vendor_of(name)}}
    return min(has.get(name, 0) // amount for name, amount in (requests | {"pods": 1}).items() if amount)
