"""The fields of claims, volumes, classes and drivers that Berth reads."""

from typing import Any, ClassVar

from msgspec import field

from berth.translate.objects.core import Kind, LabelSelector, Metadata, NodeTerms, Object, Part, Resources

SELECTED_NODE = "volume.kubernetes.io/selected-node"
BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
OLD_CLASS_NAME = "volume.beta.kubernetes.io/storage-class"


class ClaimSpec(Part):
    access_modes: list[str] = field(default_factory=list)
    resources: Resources = field(default_factory=Resources)
    selector: LabelSelector | None = None
    storage_class_name: str | None = None
    """None for the default class, and empty for none."""
    volume_mode: str = "Filesystem"
    volume_name: str = ""


class PersistentVolumeClaim(Object):
    KIND: ClassVar = "PersistentVolumeClaim"

    spec: ClaimSpec = field(default_factory=ClaimSpec)

    @property
    def selected_node(self) -> str:
        return self.metadata.annotations.get(SELECTED_NODE, "")


class ClaimTemplate(Part):
    spec: ClaimSpec
    metadata: Metadata = field(default_factory=Metadata)

    def claim(self, name: str, namespace: str) -> PersistentVolumeClaim:
        meta = Metadata(name, namespace=namespace, annotations=self.metadata.annotations)
        return PersistentVolumeClaim(meta, self.spec)


class Ephemeral(Part):
    volume_claim_template: ClaimTemplate


class VolumeAffinity(Part):
    required: NodeTerms | None = None


class CsiSource(Part):
    driver: str = ""


class VolumeSpec(Part):
    access_modes: list[str] = field(default_factory=list)
    capacity: dict[str, str] = field(default_factory=dict)
    claim_ref: Any = None
    node_affinity: VolumeAffinity = field(default_factory=VolumeAffinity)
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    csi: CsiSource | None = None
    aws_elastic_block_store: Any = None
    azure_disk: Any = None
    azure_file: Any = None
    cinder: Any = None
    gce_persistent_disk: Any = None
    portworx_volume: Any = None
    vsphere_volume: Any = None


class PersistentVolume(Object):
    KIND: ClassVar = "PersistentVolume"

    spec: VolumeSpec = field(default_factory=VolumeSpec)


class TopologyLabel(Part):
    key: str
    values: list[str]


class TopologyTerm(Part):
    match_label_expressions: list[TopologyLabel] = field(default_factory=list)


class StorageClass(Object):
    KIND: ClassVar = "StorageClass"

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: list[TopologyTerm] = field(default_factory=list)


class DriverSpec(Part):
    storage_capacity: bool = False
    prevent_pod_scheduling_if_missing: bool = False


class CSIDriver(Object):
    KIND: ClassVar = "CSIDriver"

    spec: DriverSpec = field(default_factory=DriverSpec)


class AttachLimit(Part):
    count: int | None = None


class NodeDriver(Part):
    name: str
    allocatable: AttachLimit = field(default_factory=AttachLimit)


class CsiNodeSpec(Part):
    drivers: list[NodeDriver] | None = None


class CSINode(Object):
    KIND: ClassVar = "CSINode"

    spec: CsiNodeSpec = field(default_factory=CsiNodeSpec)


class AttachedVolume(Part):
    persistent_volume_name: str = ""


class AttachmentSpec(Part):
    attacher: str = ""
    node_name: str = ""
    source: AttachedVolume = field(default_factory=AttachedVolume)


class VolumeAttachment(Object):
    KIND: ClassVar = "VolumeAttachment"

    spec: AttachmentSpec = field(default_factory=AttachmentSpec)


KINDS = (
    Kind(PersistentVolumeClaim, "v1", "persistentvolumeclaims"),
    Kind(PersistentVolume, "v1", "persistentvolumes", namespaced=False),
    Kind(StorageClass, "storage.k8s.io/v1", "storageclasses", namespaced=False),
    Kind(CSIDriver, "storage.k8s.io/v1", "csidrivers", namespaced=False),
    Kind(CSINode, "storage.k8s.io/v1", "csinodes", namespaced=False),
    Kind(VolumeAttachment, "storage.k8s.io/v1", "volumeattachments", namespaced=False),
)
