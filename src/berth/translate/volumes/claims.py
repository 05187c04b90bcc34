"""From a pod's volumes to the claims, volumes and classes behind them."""

from typing import Any, NamedTuple, TypeAlias

from berth.model.errors import BadInput
from berth.model.quantity import parse_quantity
from berth.model.reasons import Invalid, Reason
from berth.translate.objects.core import Metadata, Object, Pod
from berth.translate.objects.decode import from_document
from berth.translate.objects.storage import (
    BIND_COMPLETED,
    DEFAULT_CLASS,
    OLD_CLASS_NAME,
    Ephemeral,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
)
from berth.translate.volumes.reasons import ClaimNotOwned, ClaimTerminating, ClaimUnbound, StorageMissing

ClaimKey: TypeAlias = tuple[str, str]


class Mount(NamedTuple):
    """One of a pod's volumes that is backed by a PersistentVolumeClaim."""

    pod: Pod
    position: int
    claim: str
    ephemeral: Any = None

    @property
    def key(self) -> ClaimKey:
        return self.pod.metadata.namespace, self.claim

    @property
    def field(self) -> str:
        return f"spec.volumes[{self.position}].{'persistentVolumeClaim' if self.ephemeral is None else 'ephemeral'}"

    @property
    def names(self) -> tuple[str, str]:
        """The pod's name and the claim's, which are the first arguments of every claim reason."""
        return self.pod.metadata.name, self.claim


class Backing(NamedTuple):
    mount: Mount
    claim: PersistentVolumeClaim
    source: PersistentVolume | StorageClass
    """The claim's volume, or the class that will make one once a node is selected."""

    @property
    def single_node(self) -> bool:
        """Kubernetes attaches by the volume's modes, which can be wider than the claim's."""
        modes = self.source.spec.access_modes if isinstance(self.source, PersistentVolume) else None
        return {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(modes or self.claim.spec.access_modes)


def mounts_of(pod: Pod) -> list[Mount]:
    mounts = []
    for position, volume in enumerate(pod.spec.volumes):
        if (source := volume.get("persistentVolumeClaim")) is not None:
            name = source.get("claimName") if isinstance(source, dict) else None
            mounts.append(Mount(pod, position, str(name or "")))
        elif (source := volume.get("ephemeral")) is not None:
            mounts.append(Mount(pod, position, f"{pod.metadata.name}-{volume.get('name')}", source))
    return mounts


class VolumeClaims:
    def __init__(self) -> None:
        self._claims: dict[ClaimKey, PersistentVolumeClaim] = {}
        self._volumes: dict[str, PersistentVolume] = {}
        self._classes: dict[str, StorageClass] = {}
        self._unclaimed: dict[str, PersistentVolume] = {}

    def put(self, item: Object) -> None:
        name = item.metadata.name
        match item:
            case PersistentVolumeClaim():
                _size(item.spec.resources.requests)  # A bad one is best reported where its object is known.
                self._claims[item.metadata.namespace, name] = item
            case PersistentVolume():
                _size(item.spec.capacity)
                self.drop(item)
                self._volumes[name] = item
                if not item.spec.claim_ref and not item.metadata.deletion_timestamp:
                    self._unclaimed[name] = item
            case StorageClass():
                self._classes[name] = item

    def drop(self, item: Object) -> None:
        name = item.metadata.name
        match item:
            case PersistentVolumeClaim():
                self._claims.pop((item.metadata.namespace, name), None)
            case PersistentVolume():
                self._volumes.pop(name, None)
                self._unclaimed.pop(name, None)
            case StorageClass():
                self._classes.pop(name, None)

    def objects(self) -> list[Object]:
        return [*self._claims.values(), *self._volumes.values(), *self._classes.values()]

    def claim(self, mount: Mount) -> PersistentVolumeClaim | Reason:
        """The mount's claim, if the pod may use it."""
        if not mount.claim:
            return Invalid(mount.pod.metadata.name, f"{mount.field}: claimName is missing; add it")
        claim = self._claims.get(mount.key)
        if claim is None:
            if mount.ephemeral is not None and self.is_only_planned(mount.pod):
                return _from_template(mount)
            return self.missing(mount, f"PersistentVolumeClaim {mount.claim}")
        if claim.metadata.deletion_timestamp:
            return ClaimTerminating(*mount.names)
        if mount.ephemeral is not None and not _owns(mount.pod, claim):
            return ClaimNotOwned(*mount.names)
        return claim

    def backing(self, mount: Mount) -> Backing | Reason:
        claim = self.claim(mount)
        if isinstance(claim, Reason):
            return claim
        source = self._volume(mount, claim) if claim.spec.volume_name else self._delaying_class(mount, claim)
        return source if isinstance(source, Reason) else Backing(mount, claim, source)

    def source(self, mount: Mount) -> PersistentVolume | StorageClass | None:
        """What is known to be behind a running pod's mount, whatever has become of its claim since."""
        claim = self._claims.get(mount.key) or self.claim(mount)
        if isinstance(claim, Reason):
            return None
        return self._volumes.get(claim.spec.volume_name) or self._classes.get(self._class_name(claim))

    def static_match(self, claim: PersistentVolumeClaim) -> PersistentVolume | None:
        """A volume that exists already, and that kube-scheduler might give the claim before provisioning one."""
        wanted = self._class_name(claim), claim.spec.volume_mode
        matching = (
            volume
            for volume in self._unclaimed.values()
            if (volume.spec.storage_class_name, volume.spec.volume_mode) == wanted
            and set(claim.spec.access_modes) <= set(volume.spec.access_modes)
            and _size(claim.spec.resources.requests) <= _size(volume.spec.capacity)
        )
        return next(matching, None)

    def binding_confirmed(self, claim: PersistentVolumeClaim) -> bool:
        """Anyone can write volumeName. Only the volume controller's annotation shows that the two are bound."""
        return BIND_COMPLETED in claim.metadata.annotations

    def is_only_planned(self, item: Object) -> bool:
        """True if the API server does not have the object, so no controller will fill in its defaults."""
        return not item.metadata.resource_version

    def missing(self, mount: Mount, what: str) -> Reason:
        return StorageMissing(mount.pod.metadata.name, what)

    def _volume(self, mount: Mount, claim: PersistentVolumeClaim) -> PersistentVolume | Reason:
        if not self.binding_confirmed(claim):
            return ClaimUnbound(*mount.names)
        name = claim.spec.volume_name
        return self._volumes.get(name) or self.missing(mount, f"PersistentVolume {name} for claim {mount.claim}")

    def _delaying_class(self, mount: Mount, claim: PersistentVolumeClaim) -> StorageClass | Reason:
        name = self._class_name(claim)
        if found := self._classes.get(name):
            return found if found.volume_binding_mode == "WaitForFirstConsumer" else ClaimUnbound(*mount.names)
        if name or claim.spec.storage_class_name is None:
            what = f"StorageClass {name}" if name else "a default StorageClass"
            return self.missing(mount, f"{what} for claim {mount.claim}")
        return ClaimUnbound(*mount.names)

    def _class_name(self, claim: PersistentVolumeClaim) -> str:
        name = claim.metadata.annotations.get(OLD_CLASS_NAME, claim.spec.storage_class_name)
        if name is not None or not self.is_only_planned(claim):
            return name or ""
        # The API server would fill in the newest default.
        defaults = (c.metadata for c in self._classes.values() if c.metadata.annotations.get(DEFAULT_CLASS) == "true")
        return max(defaults, key=lambda meta: meta.creation_timestamp or "", default=Metadata()).name


def _from_template(mount: Mount) -> PersistentVolumeClaim | Reason:
    try:
        template = from_document(mount.ephemeral, Ephemeral).volume_claim_template
        _size(template.spec.resources.requests)
    except BadInput as error:
        return Invalid(mount.pod.metadata.name, f"{mount.field}: {error}")
    return template.claim(mount.claim, mount.pod.metadata.namespace)


def _owns(pod: Pod, claim: PersistentVolumeClaim) -> bool:
    owner = "Pod", pod.metadata.name, pod.metadata.uid
    return any((each.kind, each.name, each.uid) == owner for each in claim.metadata.owner_references)


def _size(amounts: dict[str, str]) -> int:
    return parse_quantity("storage", amounts.get("storage", "0"))
