"""How much each tenant borrows."""

from collections import Counter, defaultdict
from fractions import Fraction
from typing import NamedTuple

from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.state.assignment import Assignment
from berth.model.gang import DeviceRequest
from berth.model.node_info import Device

MILLI_GPU = 1000
"""Devices are counted in thousandths, so that shares add up and compare exactly."""


class _Use(NamedTuple):
    """A host's cards, and its borrowers."""

    gpus: tuple[Device, ...] = ()
    bookings: tuple[Assignment, ...] = ()

    def besides(self, other: "_Use") -> "_Use":
        same = set(map(id, other.bookings)) if self.gpus is other.gpus else ()
        return _Use(self.gpus, tuple(booking for booking in self.bookings if id(booking) not in same))


def milli_gpus(ask: DeviceRequest, gpu: Device) -> int:
    """What an ask takes of one card."""
    return min(MILLI_GPU, -(-MILLI_GPU * ask.bytes_on(gpu.memory) // gpu.memory)) if gpu.memory else MILLI_GPU


class Usage:
    def __init__(self, seating: SeatMap) -> None:
        self._seating, self._ledger = seating, seating.ledger
        self._touched = self._ledger.journal.watch()
        self._on: dict[str, _Use] = {}
        self._devices: dict[str | None, Counter[Device]] = defaultdict(Counter)
        self._gangs: dict[str | None, Counter[str]] = defaultdict(Counter)

    def borrowed(self, tenant: str | None) -> Counter[Device]:
        """In thousandths. Holds count, or two of them could pass a limit together."""
        self.catch_up()
        return self._devices.get(tenant, Counter())

    def borrowers(self, tenant: str) -> set[str]:
        self.catch_up()
        return set(self._gangs.get(tenant, ()))

    def share(self, tenant: str | None) -> tuple[bool, Fraction]:
        """What it borrows, over its weight. A weight of 0 comes after all others."""
        weight = self._seating.tenants[tenant].weight if tenant in self._seating.tenants else 1
        return not weight, Fraction(self.borrowed(tenant).total()) / (weight or 1)

    def catch_up(self) -> None:
        for host in self._touched.take():
            before, now = self._on.pop(host, _Use()), self._use_of(host)
            if now.bookings:
                self._on[host] = now
            if now.bookings or before.bookings:
                self._count(now.besides(before), 1)
                self._count(before.besides(now), -1)

    def validate(self) -> None:
        self.catch_up()
        devices: dict[str | None, Counter[Device]] = {}
        for gpus, bookings in map(self._use_of, self._ledger.hosts):
            for booking in bookings:
                for gpu in (gpus[g] for g in booking.gpus if g < len(gpus)):
                    devices.setdefault(booking.terms.tenant, Counter())[gpu] += milli_gpus(booking.shape.gpus, gpu)
        assert devices == {tenant: counts for tenant, counts in self._devices.items() if counts}

    def _use_of(self, name: str) -> _Use:
        host = self._ledger.hosts.get(name)
        if host is None or not host.board.gpus:
            return _Use()
        return _Use(host.board.gpus, tuple(filter(self._seating.borrows, self._ledger.on(name))))

    def _count(self, use: _Use, sign: int) -> None:
        for booking in use.bookings:
            tenant = booking.terms.tenant
            _add(self._gangs[tenant], booking.gang or "", sign)
            for gpu in (use.gpus[g] for g in booking.gpus if g < len(use.gpus)):
                _add(self._devices[tenant], gpu, sign * milli_gpus(booking.shape.gpus, gpu))


def _add(counts: Counter[Device] | Counter[str], key: Device | str, amount: int) -> None:
    counts[key] += amount  # type: ignore[index]
    if not counts[key]:  # type: ignore[index]
        del counts[key]
