"""HiveD: the pod's scheduling spec."""

import re
from hashlib import sha1

import msgspec

from berth.formats.yaml_reader import read_yaml
from berth.model.errors import BadInput, located, quoted
from berth.model.gang import Capacity
from berth.translate.nodes.gpu_memory_sizes import card_size
from berth.translate.nodes.plugin_devices import MAX_GPUS
from berth.translate.objects.core import Part
from berth.translate.objects.decode import from_document
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field, unread_fields

_PREFIX = "hivedscheduler.microsoft.com/"
_ENABLE = _PREFIX + "pod-scheduling-enable"
PREFIXES = (_PREFIX,)
RESOURCES = (_ENABLE,)
_ISOLATION = _PREFIX + "pod-leaf-cell-isolation", _PREFIX + "pod-gpu-isolation"
RECORDS = (_PREFIX + "pod-bind-info", *_ISOLATION)
ISOLATION_FIELDS = tuple(f"metadata.annotations['{key}']" for key in _ISOLATION)
"""Where HiveD's pods read the indices of their cards, by the downward API. Berth does not write these."""

_OPPORTUNISTIC = -1


class _Member(Part):
    pod_number: int = 0
    leaf_cell_number: int = 0
    gpu_number: int = 0


class _Group(Part):
    name: str = ""
    members: list[_Member] = []


class _Spec(Part):
    virtual_cluster: str = ""
    priority: int = 0
    leaf_cell_type: str = ""
    leaf_cell_number: int = 0
    pinned_cell_id: str = ""
    lazy_preemption_enable: bool = False
    gang_release_enable: bool = False
    ignore_suggested_nodes: bool | None = msgspec.field(default=None, name="ignoreK8sSuggestedNodes")
    affinity_group: _Group | None = None
    # The spellings before HiveD 0.3.
    gpu_type: str = ""
    gpu_number: int = 0
    reservation_id: str = ""


def read(pod: PodContext) -> None:
    if not (source := pod.annotation(_PREFIX + "pod-scheduling-spec")):
        for enabled in pod.resources(_ENABLE).values():
            pod.ignore(enabled, "the pod has no pod-scheduling-spec")
        return

    def field(key: str, value: object) -> Field:
        return Field(f"{source.where}: {key}", str(value))

    spec = _parse(pod, source)
    if (group := spec.affinity_group) and not pod.has_workload_gang:
        size = field("affinityGroup.members", sum(member.pod_number for member in group.members))
        if not (name := field("affinityGroup.name", group.name)):
            raise name.error("is empty; give the name that its pods share")
        pod.annotate(name, gang=name.name())
        pod.annotate(size, gang_size=size.number())
    count = field("leafCellNumber", spec.leaf_cell_number or spec.gpu_number)
    pod.annotate(count, gpus=count.number(most=MAX_GPUS), gpu_container=next(iter(pod.resources(_ENABLE)), ""))
    if leaf := field("leafCellType", spec.leaf_cell_type or spec.gpu_type):
        pod.annotate(leaf, gpu_types=leaf._replace(text=gpu_type_of(leaf.text)).types())
    priority = field("priority", spec.priority)
    tenant = spec.virtual_cluster
    if tenant and tenant not in pod.facts.queues.namespaces and dns_name(tenant) in pod.facts.queues.namespaces:
        tenant = dns_name(tenant)
    has_team = pod.queue(field("virtualCluster", tenant))
    if priority.number(_OPPORTUNISTIC, 1000) == _OPPORTUNISTIC:
        pod.annotate(priority, capacity=Capacity.BORROWED)
    elif has_team:  # Anyone can write this number, so it counts only inside the team's own cells.
        pod.annotate(priority, capacity=Capacity.GUARANTEED, priority=spec.priority)
    elif spec.priority:
        pod.ignore(priority, "it counts only in a virtual cluster")
    pod.refuse(field("pinnedCellId", spec.pinned_cell_id or spec.reservation_id))
    if spec.lazy_preemption_enable:
        pod.ignore(field("lazyPreemptionEnable", True), "Berth always moves a cell rather than evict, where it can")
    if spec.gang_release_enable:
        pod.ignore(field("gangReleaseEnable", True), "each pod frees its GPUs as it ends")
    if spec.ignore_suggested_nodes:
        pod.ignore(field("ignoreK8sSuggestedNodes", True), "Berth always keeps a pod's constraints")


def dns_name(name: str) -> str:
    """What an import calls a virtual cluster. HiveD takes any text for a name, and Kubernetes does not."""
    label = re.sub("[^a-z0-9-]+", "-", name.lower()).strip("-")
    if label and len(label) <= 63 and name.isascii():
        return label
    digest = sha1(name.encode(errors="replace"), usedforsecurity=False).hexdigest()
    return f"{label[:54] or 'vc'}-{digest[:8]}"


def gpu_type_of(leaf_cell_type: str) -> str:
    """Administrators name these freely, as in DGX2-V100. Where a part of the name is a known card, that is the type."""
    words = re.findall("[A-Za-z0-9]+", leaf_cell_type)
    cards = [word for word in words if card_size(word)]
    sizes = [f"{size[1]}GB" for word in words if (size := re.fullmatch("([0-9]+)Gi?B?", word, re.IGNORECASE))]
    return "-".join([cards[0], *sizes[:1]]) if cards else leaf_cell_type


def _parse(pod: PodContext, source: Field) -> _Spec:
    with located(source.where):
        match list(read_yaml(source.text)):
            case [(_, dict() as document)]:
                for path in unread_fields(document, _Spec):
                    pod.ignore(source, f"HiveD has no field {quoted(path)}")
                return from_document(document, _Spec)
        raise BadInput("it must be one YAML mapping, with virtualCluster, priority and leafCellNumber")
