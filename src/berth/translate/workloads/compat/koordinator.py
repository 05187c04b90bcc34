"""Koordinator: gangs, quotas and network topology."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from berth.model.topology import NODE
from berth.translate.objects.core import Part
from berth.translate.workloads.compat import coscheduling
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field

_SCHEDULING = "scheduling.koordinator.sh/"
_GANG, _QUOTA = f"gang.{_SCHEDULING}", f"quota.{_SCHEDULING}"
_GROUP = "pod-group.scheduling.sigs.k8s.io"
PREFIXES = (_GANG, _QUOTA, _SCHEDULING, _GROUP)
RECORDS = (
    _GANG + "timeout",
    *(_SCHEDULING + key for key in ("device-allocated", "resource-status", "reservation-allocated")),
)
RESOURCES = tuple(f"koordinator.sh/gpu{part}" for part in ("", ".shared", "-core", "-memory", "-memory-ratio"))

_IS_HARD: dict[str, Callable[[dict[str, Any]], object]] = {
    "reservation-affinity": bool,
    "device-allocate-hint": bool,
    "device-joint-allocate": lambda spec: spec.get("requiredScope"),
    "gpu-partition-spec": lambda spec: spec.get("allocatePolicy") == "Restricted" or spec.get("ringBusBandwidth"),
    "numa-topology-spec": lambda spec: spec.get("numaTopologyPolicy") in ("Restricted", "SingleNUMANode"),
    "resource-spec": lambda spec: spec.get("requiredCPUBindPolicy"),
}
"""Annotations that hold a JSON object, and whether it rules any place out."""


class PodGroup(coscheduling.PodGroup):
    """The coscheduling plugin's, in the API group that it had when Koordinator copied it."""

    KIND: ClassVar = "PodGroup"


class _Gather(Part):
    layer: str
    strategy: Literal["MustGather", "PreferGather"] = "PreferGather"
    pod_count_multiple: int = 0


class _Topology(Part):
    gather_strategy: list[_Gather] = []


def read(pod: PodContext) -> None:
    _read_gang(pod)
    pod.queue(pod.label(_QUOTA + "name"))
    preemptible = pod.label(_QUOTA + "preemptible")
    pod.preemptibility(preemptible, protected=preemptible.text == "false")
    for key, is_hard in _IS_HARD.items():
        if (source := pod.annotation(_SCHEDULING + key)) and is_hard(source.json(dict[str, Any], "{}")):
            pod.refuse(source)
        else:
            pod.ignore(source, "it is only a preference")
    for name in RESOURCES:
        if pod.requests.get(name):
            pod.refuse(Field(f"resources[{name}]", name))
    if (mode := pod.label(_SCHEDULING + "operating-mode")).text == "Reservation":
        pod.refuse(mode)
    if (policy := pod.label(_SCHEDULING + "preemption-policy")).text == "Never" != pod.pod.spec.preemption_policy:
        pod.refuse(policy)


def _read_gang(pod: PodContext) -> None:
    name, least = pod.label(_GROUP) or pod.annotation(_GANG + "name"), pod.annotation(_GANG + "min-available")
    if not name:
        pod.ignore(least, f"it needs {_GANG}name")
    elif least:
        _read_rules(pod, name.text, pod.annotation)
        pod.join(least, name.name(), least.number(least=0))
    elif group := pod.pod_group(PodGroup, name):
        said = group.metadata.annotations
        _read_rules(pod, name.text, lambda key: Field(f"PodGroup {name.text}: {key}", said.get(key, "")))
        _read_rules(pod, name.text, pod.annotation)
        coscheduling.read_group(pod, name.text, group)
    elif pod.has_workload_gang:
        _read_rules(pod, name.text, pod.annotation)
    if name and (index := pod.annotation(_GANG + "network-topology-index")) and not pod.has_workload_gang:
        pod.annotate(index, rank=index.number(least=0))
    for key in ("total-number", "waiting-time", "mode", "match-policy"):
        pod.ignore(pod.annotation(_GANG + key), "a gang is bound whole or waits")


def _read_rules(pod: PodContext, name: str, annotation: Callable[[str], Field]) -> None:
    """They are on the PodGroup if there is one, and otherwise on each pod."""
    own = f"{pod.pod.metadata.namespace}/{name}"
    if (bundle := annotation(_GANG + "groups")) and set(bundle.json(list[str], f'["{own}"]')) - {own}:
        pod.refuse(bundle)
    if not (source := annotation(_GANG + "network-topology-spec")):
        return
    example = '{"gatherStrategy": [{"layer": "spineLayer", "strategy": "PreferGather"}]}'
    for rule in source.json(_Topology, example).gather_strategy:
        # Any other layer is defined in a ClusterNetworkTopology, which is not read.
        known = rule.layer in ("NodeTopologyLayer", "ClusterTopologyLayer")
        if rule.pod_count_multiple > 1 or (rule.strategy == "MustGather" and not known):
            pod.refuse(source)
        elif rule.strategy == "PreferGather":
            pod.ignore(source, "a gang gets the tightest placement there is anyway")
        elif rule.layer == "NodeTopologyLayer":
            pod.annotate(source, require=NODE.name)
