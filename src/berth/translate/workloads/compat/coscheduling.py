"""The coscheduling plugin: PodGroups."""

from typing import ClassVar

import msgspec

from berth.translate.objects.core import Object, Part
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import group_fields

_GROUP = "scheduling.x-k8s.io/pod-group"
_OLD = "pod-group.scheduling.sigs.k8s.io/"
PREFIXES = (_GROUP, _OLD)


class _Spec(Part):
    min_member: int = 0
    min_resources: dict[str, str] = {}
    schedule_timeout_seconds: int | None = None


class PodGroup(Object):
    KIND: ClassVar = "PodGroup"

    spec: _Spec = msgspec.field(default_factory=_Spec)


def read(pod: PodContext) -> None:
    if (name := pod.label(_GROUP)) and (group := pod.pod_group(PodGroup, name)):
        read_group(pod, name.text, group)
    elif (name := pod.label(_OLD + "name")) and (least := pod.label(_OLD + "min-available")):
        pod.join(least, name.name(), least.number(least=0))
    elif not pod.label(_GROUP):
        pod.ignore(name, f"it needs the label {_OLD}min-available")


def read_group(pod: PodContext, name: str, group: PodGroup) -> None:
    field, spec = group_fields(name), group.spec
    least = field("minMember", spec.min_member)
    pod.join(least, name, least.number(least=0))
    pod.ignore(field("minResources", spec.min_resources or ""), "the pods' own requests count")
    pod.ignore(field("scheduleTimeoutSeconds", spec.schedule_timeout_seconds or ""), "a gang is bound whole or waits")
