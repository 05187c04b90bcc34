"""Where a pod's volumes let it run."""

from collections.abc import Sequence

from berth.engine.core import Engine
from berth.manifests.inventory import Inventory
from berth.manifests.schema import Kind, Object, Pod
from berth.manifests.settings import Settings
from berth.model.gang import Shape
from berth.model.reasons import Reason, Unsupported

KINDS: tuple[Kind, ...] = ()

# These tie a pod to a zone or a node, or count towards a node's limit on attached disks.
_PLACED_VOLUMES = (
    "persistentVolumeClaim",
    "ephemeral",
    "awsElasticBlockStore",
    "azureDisk",
    "azureFile",
    "cinder",
    "gcePersistentDisk",
    "iscsi",
    "portworxVolume",
    "rbd",
    "vsphereVolume",
)


class Storage:
    def __init__(self, engine: Engine, inventory: Inventory, settings: Settings) -> None:
        pass

    def put(self, item: Object) -> None:
        raise TypeError(f"{type(item).__name__} is not one of its kinds")

    drop = put

    def known(self, kind: type[Object]) -> list[Object]:
        return []

    def add(self, pod: Pod, host: str) -> None:
        """A pod is bound, or is being bound. It is told again whenever the pod changes."""

    def remove(self, uid: str) -> None:
        pass

    def refresh(self) -> bool:
        """Whether `confine` may answer differently since the last call."""
        return False

    def confine(self, pod: Pod, shape: Shape, gang: Sequence[Pod]) -> Shape | Reason:
        for position, volume in enumerate(pod.spec.volumes):
            if kind := next((kind for kind in _PLACED_VOLUMES if volume.get(kind) is not None), None):
                return Unsupported(pod.metadata.name, f"spec.volumes[{position}].{kind}")
        return shape
