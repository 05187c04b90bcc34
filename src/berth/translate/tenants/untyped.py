"""Whose devices a guarantee is for when it names no type. A pod runs on one vendor's, so a mix would be no promise."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from berth.model.node_info import DeviceClass, NodeInfo
from berth.model.tenant import CellRecord, Guarantee, Tenant
from berth.translate.nodes.vendors import GPU_VENDORS, vendor_of


def is_untyped(guarantee: Guarantee) -> bool:
    return not guarantee.types and not guarantee.classes


def with_vendors(tenant: Tenant, records: Sequence[CellRecord], nodes: Mapping[str, NodeInfo]) -> Tenant:
    """Each untyped guarantee gets the vendor on which its work runs, or else the first that its nodes have."""
    settled = {}
    for guarantee in filter(is_untyped, set(tenant.cells)):
        busy = (
            seat.node for each in records if each.guarantee_key == guarantee.key and each.gangs for seat in each.seats
        )
        selector = guarantee.rules.selector
        allowed = (node for node in nodes.values() if all(each.allows(node.labels.get(each.key)) for each in selector))
        classes = _classes_on(nodes[name] for name in busy if name and name in nodes) or _classes_on(allowed)
        settled[guarantee] = replace(guarantee, classes=classes or GPU_VENDORS[0].classes)
    return replace(tenant, cells=tuple(settled.get(each, each) for each in tenant.cells)) if settled else tenant


def _classes_on(nodes: Iterable[NodeInfo]) -> tuple[DeviceClass, ...]:
    """Those of the first vendor in the table that has whole devices on these nodes."""
    found: set[DeviceClass] = set()
    for node in nodes:
        found.update(each for each, pool in node.devices.pools.items() if not node.devices.gpus[pool[0]].division)
        if not found.isdisjoint(GPU_VENDORS[0].classes):
            break
    for vendor in GPU_VENDORS:
        if own := sorted(each for each in found if vendor_of(each.name) is vendor):
            return tuple(dict.fromkeys((*vendor.classes, *own)))
    return ()
