"""Gives like pods of a gang one model of device, since a synchronous job runs at the speed of its slowest rank."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Any

from berth.engine.actions.plan import Plan, Planner
from berth.engine.actions.proposal import Proposal
from berth.engine.state.cluster_state import ClusterState
from berth.model.gang import DeviceRequest, Gang, PodRequirements
from berth.model.node_info import Device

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
        devices.setdefault(each.pod_set.requirements.gpus, set()).update(gpus[gpu] for gpu in each.gpus)
    return not all(_models_of(devices[request], cluster.layout.models) for request in _like_requests(cluster, gang))


def for_each_model(cluster: ClusterState, gang: Gang) -> Iterator[Gang]:
    """The gang, with each way of giving one model to each kind of pod."""
    layout, in_use, requests = cluster.layout, _in_use(cluster, gang), _like_requests(cluster, gang)
    options = []
    for request in requests:
        offered = {device.model for device in layout.devices if request.accepts(device)}
        options.append(_models_of(in_use.get(request, ()), (model for model in layout.models if model in offered)))
    for models in islice(product(*options), _MOST_CHOICES):
        chosen = dict(zip(requests, models, strict=True))

        def narrowed(each: PodRequirements, chosen: dict[DeviceRequest, str] = chosen) -> PodRequirements:
            return replace(each, gpus=each.gpus._replace(model=chosen.get(each.gpus, "")))

        yield replace(gang, group=gang.group.changed(narrowed))


def _like_requests(cluster: ClusterState, gang: Gang) -> list[DeviceRequest]:
    """Those that several members make. Where the members that run are mixed already, there is nothing to keep."""
    pods: Counter[DeviceRequest] = Counter()
    for pod_set in gang.group.pod_sets():
        pods[pod_set.requirements.gpus] += pod_set.pods
    in_use, models = _in_use(cluster, gang), cluster.layout.models
    several = (request for request, number in pods.items() if request.count and (number > 1 or request in in_use))
    return [request for request in several if _models_of(in_use.get(request, ()), models)]


def _in_use(cluster: ClusterState, gang: Gang) -> dict[DeviceRequest, set[Device]]:
    """The devices of its running members, and of those of the gang that it is an optional member of."""
    devices: dict[DeviceRequest, set[Device]] = {}
    for pod in (*cluster.of_gang(gang.key), *cluster.of_gang(cluster.main_gang.get(gang.key))):
        if pod.running and not pod.kept and pod.node in cluster.nodes:
            gpus = cluster.nodes[pod.node].devices.gpus
            devices.setdefault(pod.requirements.gpus, set()).update(gpus[gpu] for gpu in pod.gpus if gpu < len(gpus))
    return devices


def _models_of(devices: Iterable[Device], models: Iterable[str]) -> list[str]:
    """The models that all these devices are."""
    return [model for model in models if all(device.is_model(model) for device in devices)]
