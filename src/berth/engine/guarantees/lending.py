"""Lending limits: the most of a tenant's idle devices that other tenants' borrowers may be on."""

from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.seat_map import SeatMap

DeviceId: TypeAlias = tuple[str, int]
"""A node, and an index there."""

_Counted: TypeAlias = dict[DeviceId, float]
"""Devices, with what each counts as against a limit."""


def exceeded_limits(seat_map: SeatMap, borrower: str | None, wanted: Collection[DeviceId]) -> list[str]:
    """The tenants whose limit forbids this borrower to take these devices as well."""
    owners = {seat.cell.tenant for node, _ in wanted for seat in seat_map.on(node)} - {borrower}
    exceeded = []
    for tenant in sorted(filter(None, owners)):
        for gpu_type, limit in seat_map.tenants[tenant].lending_limits:
            lent, others = _split(seat_map, tenant, gpu_type)
            if (more := [others[each] for each in others if each in wanted]) and _total(
                [*lent.values(), *more]
            ) > limit:
                exceeded.append(tenant)
    return list(dict.fromkeys(exceeded))


def withheld(seat_map: SeatMap, borrower: str | None) -> dict[str, set[int]]:
    """By node, devices without which no place can break a limit."""
    devices: dict[str, set[int]] = {}
    for tenant, gpu_type, limit in _limits(seat_map):
        if tenant != borrower:
            lent, others = _split(seat_map, tenant, gpu_type)
            used = {(seat.node, gpu) for seat in seat_map.seats(tenant) for a in seat_map.users(seat) for gpu in a.gpus}
            total = sum(lent.values())
            for node, gpu in sorted(others, key=lambda device: device in used):
                total += others[node, gpu]
                if _total([total]) > limit:
                    devices.setdefault(node, set()).add(gpu)
    return devices


def excess(seat_map: SeatMap) -> float:
    """How many devices are lent beyond a limit. No seat is moved in a way that adds to it."""
    return sum(
        max(0, _total(_split(seat_map, tenant, each)[0].values()) - limit) for tenant, each, limit in _limits(seat_map)
    )


def seats_past_limits(seat_map: SeatMap) -> Iterator[Seat]:
    """Idle seats with borrowers on them, for as long as their tenant lends more than it allows."""
    for tenant, gpu_type, limit in _limits(seat_map):
        lent = _split(seat_map, tenant, gpu_type)[0]
        for seat in list(seat_map.seats(tenant)) if _total(lent.values()) > limit else ():
            if _total(lent.values()) > limit and not seat.users and any((seat.node, gpu) in lent for gpu in seat.gpus):
                yield seat
                lent = _split(seat_map, tenant, gpu_type)[0]


def _total(parts: Iterable[float]) -> float:
    """Rounded, so that seven sevenths are one."""
    return round(sum(parts), 6)


def _limits(seat_map: SeatMap) -> Iterator[tuple[str, str, int]]:
    return ((name, *limit) for name, tenant in seat_map.tenants.items() for limit in tenant.lending_limits)


def _split(seat_map: SeatMap, tenant: str, gpu_type: str) -> tuple[_Counted, _Counted]:
    """The tenant's devices of this type: those that others borrow, and the rest, in the order in which to lend them."""
    cluster, rows_of = seat_map.cluster, seat_map.cluster.layout.rows_of
    lent: _Counted = {}
    others: _Counted = {}
    for seat in sorted(seat_map.seats(tenant), key=lambda seat: (bool(seat.users), rows_of.get(seat.node or "", []))):
        if node := cluster.nodes.get(seat.node or ""):
            guests = (a for a in cluster.on(node.name) if a.policy.tenant != tenant and seat_map.borrows(a))
            borrowed = {gpu for assignment in guests for gpu in assignment.gpus}
            for gpu in seat.gpus:
                if gpu < len(node.devices.gpus) and (part := node.devices.gpus[gpu].counts_as(gpu_type)):
                    (lent if gpu in borrowed else others)[node.name, gpu] = part
    return lent, others
