"""Extended resources that a DeviceClass serves. The scheduler makes one claim for all that a pod asks of them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from berth.model.quantity import parse_quantity
from berth.translate.objects import names
from berth.translate.objects.core import Pod, PodSpec, seconds
from berth.translate.objects.resource_claims import DeviceClass

MARK = "resource.kubernetes.io/extended-resource-claim"
"""The annotation on such a claim."""

_BY_CLASS = "deviceclass.resource.kubernetes.io/"


class Use(NamedTuple):
    container: str
    resource: str
    request: str
    devices: int


def served_resources(classes: Iterable[DeviceClass]) -> dict[str, str]:
    """Each resource's class. Of two that state one name the newer wins, and then the first by name."""
    served: dict[str, str] = {}
    for each in sorted(classes, key=lambda each: (-seconds(each.metadata.creation_timestamp), each.metadata.name)):
        if (name := each.metadata.name) != names.DRIVER:
            served[_BY_CLASS + name] = name
            if resource := each.spec.get("extendedResourceName"):
                served.setdefault(str(resource), name)
    return served


def uses_of(spec: PodSpec, resources: Collection[str]) -> list[Use]:
    """An init container that ends before the others start is given the devices of one of them, if any has enough."""
    uses: list[Use] = []
    passing: list[Use] = []
    for position, container in enumerate(spec.all_containers):
        amounts = container.resources.limits | container.resources.requests
        for number, resource in enumerate(sorted(name for name in amounts if name in resources)):
            if devices := parse_quantity(resource, amounts[resource]):
                ends = position < len(spec.init_containers) and container.restart_policy != "Always"
                use = Use(container.name, resource, f"container-{position}-request-{number}", devices)
                (passing if ends else uses).append(use)
    for use in sorted(passing, key=lambda use: -use.devices):
        enough = (each for each in uses if each.resource == use.resource and each.devices >= use.devices)
        uses.append(min(enough, key=lambda each: each.devices, default=use)._replace(container=use.container))
    return uses


def claim_spec(uses: Iterable[Use], served: Mapping[str, str]) -> dict[str, Any]:
    requests = {
        use.request: {"deviceClassName": served[use.resource], "allocationMode": "ExactCount", "count": use.devices}
        for use in uses
    }
    return {"devices": {"requests": [{"name": name, "exactly": exactly} for name, exactly in requests.items()]}}


def new_claim(pod: Pod, spec: Mapping[str, Any]) -> dict[str, Any]:
    meta = pod.metadata
    owner = {"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid, "controller": True}
    metadata = {
        "generateName": f"{meta.name[:200]}-extended-resources-",
        "namespace": meta.namespace,
        "annotations": {MARK: "true"},
        "ownerReferences": [owner],
        "finalizers": ["resource.kubernetes.io/delete-protection"],
    }
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": metadata, "spec": spec}


def request_mappings(uses: Iterable[Use]) -> list[dict[str, str]]:
    return [{"containerName": use.container, "resourceName": use.resource, "requestName": use.request} for use in uses]
