"""Gives like pods of a gang one model of device, since a synchronous job runs at the speed of its slowest rank."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any, TypeAlias

from berth.engine.actions.plan import Plan, Planner
from berth.engine.actions.proposal import Proposal
from berth.engine.state.cluster_state import ClusterState
from berth.model.gang import DeviceRequest, Gang, PodRequirements
from berth.model.node_info import Device

_Kind: TypeAlias = tuple[DeviceRequest, object]
"""Pods are alike if they ask for the same devices, on the same nodes. Their CPU and memory may differ."""

_MOST_CHOICES = 32
"""Of a model for each kind of pod in one gang."""


def on_one_model(cluster: ClusterState, gang: Gang, plan: Planner, cost: Callable[[Plan], Any]) -> Plan | None:
    """Most plans have one model anyway, so the models are tried one by one only for a plan that does not."""
    found = plan(gang)
    if not found or not mixes_models(cluster, gang, found.proposal):
        return found
    best = min(filter(None, map(plan, for_each_model(cluster, gang))), key=cost, default=None)
    return best and best.as_asked_by(gang)


def mixes_models(cluster: ClusterState, gang: Gang, proposal: Proposal) -> bool:
    if gang.policy.mixes_models or len(cluster.layout.models) < 2:
        return False
    devices = _in_use(cluster, gang)
    for each in proposal:
        gpus = cluster.nodes[each.node].devices.gpus
        devices.setdefault(_kind(each.pod_set.requirements), set()).update(gpus[gpu] for gpu in each.gpus)
    return not all(_models_of(devices[kind], cluster.layout.models) for kind in _kinds_of(cluster, gang))


def for_each_model(cluster: ClusterState, gang: Gang) -> Iterator[Gang]:
    """The gang, with each way of giving one model to each kind of pod."""
    layout, in_use, kinds = cluster.layout, _in_use(cluster, gang), _kinds_of(cluster, gang)
    options = []
    for kind in kinds:
        offered = {device.model for device in layout.devices if kind[0].accepts(device)}
        options.append(_models_of(in_use.get(kind, ()), (model for model in layout.models if model in offered)))
    for models in islice(product(*options), _MOST_CHOICES):
        chosen = dict(zip(kinds, models, strict=True))

        def narrowed(each: PodRequirements, chosen: dict[_Kind, str] = chosen) -> PodRequirements:
            return replace(each, gpus=each.gpus._replace(model=chosen.get(_kind(each), "")))

        yield replace(gang, group=gang.group.changed(narrowed))


def _kind(requirements: PodRequirements) -> _Kind:
    return requirements.gpus, (requirements.rules.selector, requirements.rules.affinity)


def _kinds_of(cluster: ClusterState, gang: Gang) -> list[_Kind]:
    """Those of which it has several members. Where the members that run are mixed already, there is nothing to keep."""
    pods: Counter[_Kind] = Counter()
    for pod_set in gang.group.pod_sets():
        pods[_kind(pod_set.requirements)] += pod_set.pods
    in_use, models = _in_use(cluster, gang), cluster.layout.models
    several = (kind for kind, number in pods.items() if kind[0].count and (number > 1 or kind in in_use))
    return [kind for kind in several if _models_of(in_use.get(kind, ()), models)]


def _in_use(cluster: ClusterState, gang: Gang) -> dict[_Kind, set[Device]]:
    """The devices of its running members, and of those of the gang that it is an optional member of."""
    devices: dict[_Kind, set[Device]] = {}
    for pod in (*cluster.of_gang(gang.key), *cluster.of_gang(cluster.main_gang.get(gang.key))):
        if pod.running and not pod.kept and pod.node in cluster.nodes:
            gpus = cluster.nodes[pod.node].devices.gpus
            devices.setdefault(_kind(pod.requirements), set()).update(gpus[gpu] for gpu in pod.gpus if gpu < len(gpus))
    return devices


def _models_of(devices: Iterable[Device], models: Iterable[str]) -> list[str]:
    """The models that all these devices are."""
    return [model for model in models if all(device.is_model(model) for device in devices)]
