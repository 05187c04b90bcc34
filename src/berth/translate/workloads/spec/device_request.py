"""The accelerators that a pod asks for by extended resources and annotations."""

from collections import Counter
from collections.abc import Mapping

from berth.model.gang import DeviceRequest
from berth.model.node_info import DeviceClass
from berth.model.node_rules import DerivedNodeRule, Requirement
from berth.translate.nodes import neuron
from berth.translate.nodes.tpu_shapes import LONE_HOST, hosts_per_slice
from berth.translate.nodes.vendors import NEURON, NVIDIA, TPU, class_of, division_in, vendor_of
from berth.translate.objects.core import Pod
from berth.translate.workloads.spec.annotations import Annotations
from berth.translate.workloads.spec.gpu_claim import NO_AGENT, claim_of, has_one_gpu_per_container

_MOST_DEVICES = 2**16
_MULTI_HOST = DerivedNodeRule("being a single-host TPU slice", ((Requirement(LONE_HOST, "DoesNotExist"),),))
_ONE_CLASS = DerivedNodeRule(
    "having Berth's agent, which serves no pod that asks for another kind of device too", NO_AGENT.alternatives
)


def device_resources(requests: Mapping[str, int]) -> dict[str, int]:
    return {name: min(amount, _MOST_DEVICES) for name, amount in requests.items() if amount and vendor_of(name)}


def device_annotations(said: Annotations) -> object:
    """Every annotation that `read_device_request` reads."""
    return said.gpus, said.gpu_memory, said.gpu_fraction, said.gpu_types, said.gpu_link


def read_device_request(
    pod: Pod, requests: Mapping[str, int], annotations: Annotations
) -> tuple[DeviceRequest, tuple[DerivedNodeRule, ...]]:
    """The request, and what it demands of a node besides free devices."""
    limits = device_resources(requests)
    shares = bool(annotations.gpu_memory or annotations.gpu_fraction)
    asked = limits or {NVIDIA.resource: min(annotations.gpus, _MOST_DEVICES) or int(shares)}
    # A launcher inherits its workload's GPU annotations too. They do not apply to a pod that has no GPU.
    if not (count := sum(asked.values())):
        return DeviceRequest(), ()
    per_class: Counter[DeviceClass] = Counter()
    for resource, amount in sorted(asked.items()):
        per_class[class_of(resource)] += amount
    request = DeviceRequest(count, types=annotations.gpu_types, classes=tuple(per_class))
    if len(per_class) > 1:
        request = request._replace(per_class=tuple(per_class.items()))
    elif TPU.resource in asked:  # Its nodeSelector names the type.
        request = request._replace(types=())
    elif asked.keys() == {NEURON.core_resource}:
        request = request._replace(cores=True, stacks=True)
    else:
        link = annotations.gpu_link if count > 1 else 0
        request = request._replace(
            memory=annotations.gpu_memory,
            fraction=annotations.gpu_fraction,
            link=link,
            undivided=(count > 1 or bool(request.types)) and not any(map(division_in, asked)),
            stacks=shares and count > 1 and not link and has_one_gpu_per_container(pod.spec),
            or_instance=shares and bool(limits),
        )
    return request, _demands(pod, asked)


def _demands(pod: Pod, asked: Mapping[str, int]) -> tuple[DerivedNodeRule, ...]:
    demands = [neuron.size_rule(name, count) for name, count in sorted(asked.items()) if name in NEURON.resources]
    if NVIDIA.resource in asked and (len(asked) > 1 or not claim_of(pod)):
        demands.append(_ONE_CLASS if len(asked) > 1 else NO_AGENT)
    if TPU.resource in asked and hosts_per_slice(pod.spec) > 1:
        demands.append(_MULTI_HOST)
    return tuple(demands)
