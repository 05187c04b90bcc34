"""A claim's `status.allocation`: how Berth writes one, and how it reads anybody's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from berth.model.claims import AllocatedDevice, Allocation, DeviceId
from berth.model.node_rules import NODE_NAME, Requirement
from berth.model.quantity import format_quantity, parse_thousandths
from berth.translate.dra.claims import ClaimSpec, alternatives_of
from berth.translate.dra.slices import SliceDevice, qualified
from berth.translate.objects import names
from berth.translate.objects.resource_claims import ResourceClaim
from berth.translate.objects.selectors import read_node_term


def read_allocation(claim: ResourceClaim) -> Allocation:
    """Without the agent's devices, and without the name that a pod gives the claim."""
    allocation = []
    read_node_selector(claim)  # A bad one is refused here, where the object is known.
    for each in claim.devices.results:
        if each.driver != names.DRIVER:
            amounts = ((qualified(each.driver, k), parse_thousandths(v)) for k, v in each.consumed_capacity.items())
            consumed = tuple(sorted(amounts)) if each.share_id or each.consumed_capacity else None
            device = DeviceId(each.driver, each.pool, each.device)
            allocation.append(AllocatedDevice("", each.request, device, consumed, each.admin_access))
    return tuple(allocation)


def read_node_selector(claim: ResourceClaim) -> tuple[tuple[Requirement, ...], ...] | None:
    """The alternatives, or None if any node can use the claim."""
    selector = claim.status.allocation and claim.status.allocation.node_selector
    return tuple(filter(None, map(read_node_term, selector.node_selector_terms))) if selector else None


def write_allocation(
    spec: ClaimSpec, allocation: Allocation, devices: Mapping[DeviceId, SliceDevice], node: str
) -> dict[str, Any]:
    """All but `allocationTimestamp`, and each `shareID`, which is empty where one is needed."""
    wanted = {name: each for request in spec.written.requests for name, each in alternatives_of(request)}
    results = []
    for each in allocation:
        device = devices[each.device]
        optional = {
            "adminAccess": each.admin_access,
            "tolerations": msgspec.to_builtins(wanted[each.request].tolerations),
            "bindingConditions": list(device.binding_conditions),
            "bindingFailureConditions": list(device.binding_failure_conditions),
            "consumedCapacity": {device.spelling(name): _quantity(amount) for name, amount in each.consumed or ()},
        }
        result = dict(zip(("request", "driver", "pool", "device"), (each.request, *each.device), strict=True))
        shared = {} if each.consumed is None else {"shareID": ""}
        results.append({**result, **shared, **{key: value for key, value in optional.items() if value}})
    chosen = {each.request: wanted[each.request].device_class_name for each in allocation}
    written: dict[str, Any] = {"devices": {"results": results, "config": list(_config(spec, chosen))}}
    if requirements := nodes_of([devices[each.device] for each in allocation], node):
        written["nodeSelector"] = {"nodeSelectorTerms": [_term(requirements)]}
    return written


def nodes_of(devices: Sequence[SliceDevice], node: str) -> tuple[Requirement, ...]:
    """What a node must meet to use these devices, once they have been allocated for a pod on this one."""
    if any(device.reach.node or device.binds_to_node for device in devices):
        return (Requirement(NODE_NAME, "In", (node,)),)
    return tuple(dict.fromkeys(each for device in devices for each in device.reach.requirements))


def _config(spec: ClaimSpec, chosen: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Drivers read only this copy. `chosen` has the class of each request or alternative that was met."""
    for name in dict.fromkeys(chosen.values()):
        requests = [request for request, its_class in chosen.items() if its_class == name]
        for config in spec.classes[name].config:
            yield {"source": "FromClass", "requests": requests, "opaque": msgspec.to_builtins(config.opaque)}
    met = {*chosen, *(request.partition("/")[0] for request in chosen)}
    for config in spec.written.config:
        if not config.requests or not met.isdisjoint(config.requests):
            yield {"source": "FromClaim", **msgspec.to_builtins(config)}


def _term(requirements: Iterable[Requirement]) -> dict[str, Any]:
    term: dict[str, Any] = {}
    for key, operator, values in requirements:
        written = {"key": key or "metadata.name", "operator": operator, **({"values": list(values)} if values else {})}
        term.setdefault("matchFields" if key == NODE_NAME else "matchExpressions", []).append(written)
    return term


def _quantity(thousandths: int) -> str:
    return f"{thousandths}m" if thousandths % 1000 else format_quantity("memory", thousandths // 1000)
