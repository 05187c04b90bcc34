"""The cluster that a trace is replayed on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import fsum, isfinite

from berth.engine.devices.free_resources import FreeResources
from berth.engine.engine import Engine
from berth.engine.state.assignment import room_left
from berth.model.calendar import Window
from berth.model.config import EngineConfig
from berth.model.errors import BadInput, located
from berth.model.gang import MILLI_GPU, DeviceRequest, milli_gpus
from berth.model.node_info import Device, NodeInfo
from berth.model.tenant import CellRecord, Guarantee, Tenant
from berth.model.topology import Level
from berth.plan.files import SKIPPED
from berth.plan.loader import load
from berth.simulate.openb import CARD, is_openb_nodes, read_openb_nodes
from berth.translate.nodes.tpu_shapes import SLICE
from berth.translate.objects.settings import Settings


@dataclass(frozen=True)
class Fleet:
    levels: tuple[Level, ...]
    nodes: Mapping[str, NodeInfo]
    tenants: Mapping[str, Tenant]
    """Each has only the cells that could be seated, and those that start later."""
    seats: Mapping[str, Sequence[CellRecord]]
    """Where each tenant's cells start. Every policy takes its sizes from here."""
    config: EngineConfig
    windows: Sequence[Window] = ()

    @classmethod
    def seated(
        cls, levels: tuple[Level, ...], hosts: Sequence[NodeInfo], tenants: Sequence[Tenant], config: EngineConfig
    ) -> "Fleet":
        unseated = cls(levels, {host.name: host for host in hosts}, {each.name: each for each in tenants}, {}, config)
        engine = unseated.engine()
        kept, seats = {}, {}
        for tenant in tenants:
            cells = [each for each in engine.cells(tenant.name) if _is_seated(*each)]
            later = (each for each in tenant.cells if each.start > 0)
            kept[tenant.name] = replace(tenant, cells=(*(guarantee for guarantee, _ in cells), *later))
            seats[tenant.name] = [record for _, record in cells]
        return replace(unseated, tenants=kept, seats=seats)

    def engine(self) -> Engine:
        """A new one, with nothing running."""
        engine = Engine(self.config)
        engine.set_levels(self.levels)
        for host in self.nodes.values():
            engine.put_node(host)
        for name, tenant in self.tenants.items():
            engine.put_tenant(tenant, self.seats.get(name, ()))
        for window in self.windows:
            engine.put_window(window.name, window)
        engine.settle()
        return engine

    def since(self, epoch: float) -> "Fleet":
        """With its dates counted from this one, as a trace's times are."""

        def shifted(tenant: Tenant) -> Tenant:
            cells = (replace(cell, start=cell.start - epoch, end=cell.end - epoch) for cell in tenant.cells)
            return replace(tenant, cells=tuple(cells))

        windows = [replace(each, start=each.start - epoch) for each in self.windows]
        return replace(self, tenants={name: shifted(each) for name, each in self.tenants.items()}, windows=windows)

    @cached_property
    def dates(self) -> list[float]:
        """When each dated guarantee starts or ends, and each maintenance window first opens."""
        cells = (cell for tenant in self.tenants.values() for cell in tenant.cells)
        dates = {*(date for cell in cells for date in (cell.start, cell.end)), *(each.start for each in self.windows)}
        return sorted(filter(isfinite, dates))

    @cached_property
    def largest_seats(self) -> dict[str, list[tuple[NodeInfo, FreeResources]]]:
        """By tenant, its empty seats at the date when it has the most devices."""
        engine = replace(self, windows=()).engine()
        largest = {tenant: engine.seat_resources(tenant) for tenant in self.tenants}
        for date in (date for date in self.dates if date > 0):
            engine.settle(date)
            for tenant, seats in largest.items():
                largest[tenant] = max(seats, engine.seat_resources(tenant), key=_devices)
        return largest

    def without_borrowing(self) -> "Fleet":
        return replace(self, tenants={name: replace(each, limits=(("", 0),)) for name, each in self.tenants.items()})

    def private(self, tenant: str) -> "Fleet":
        """The tenant alone, on the nodes of its cells and on those without GPUs, where work needs no cell."""
        own = {node.name for node, _ in self.largest_seats[tenant]}
        hosts = {name: host for name, host in self.nodes.items() if name in own or not host.devices.gpus}
        return replace(self, nodes=hosts, tenants={tenant: self.tenants[tenant]}).without_borrowing()

    def guaranteed(self, tenant: str) -> int:
        """In devices, when the replay starts."""
        return _in_force(self.tenants[tenant])

    def guaranteed_cards(self, tenant: str) -> float:
        seats = (seat for cell in self.seats.get(tenant, ()) for seat in cell.seats if seat.node)
        return cards_in(self.nodes[seat.node or ""].devices.gpus[gpu] for seat in seats for gpu in seat.gpus)

    @cached_property
    def gpus(self) -> float:
        return cards_in(gpu for host in self.nodes.values() for gpu in host.devices.gpus if gpu.healthy)

    def held(self, request: DeviceRequest, cards: Iterable[tuple[str, Iterable[int]]]) -> float:
        """In cards, by pods with this request that have these devices of these nodes."""
        devices = (self.nodes[node].devices.gpus[gpu] for node, gpus in cards for gpu in gpus)
        return fsum(milli_gpus(request, device) * device.part for device in devices) / MILLI_GPU

    @property
    def card(self) -> int:
        """The size of the smallest card, so that any part of it fits every card."""
        return min(
            (gpu.memory for host in self.nodes.values() for gpu in host.devices.gpus if gpu.memory), default=CARD
        )


def cards_in(devices: Iterable[Device]) -> float:
    """A MIG instance or a time slice counts as its part of a card. A whole number is an int, and so prints as one."""
    total = round(fsum(device.part for device in devices), 3)
    return int(total) if total.is_integer() else total


def _in_force(tenant: Tenant) -> int:
    return sum(cell.gpus for cell in tenant.cells if cell.start <= 0 < cell.end)


def _devices(seats: list[tuple[NodeInfo, FreeResources]]) -> int:
    return sum(len(room.cards.idle()) for _, room in seats)


def _is_seated(guarantee: Guarantee, cell: CellRecord) -> bool:
    return sum(len(seat.gpus) for seat in cell.seats) == guarantee.gpus


def load_fleet(files: Sequence[tuple[str, str]], settings: Settings, notes: list[str]) -> Fleet:
    """`files` are pairs of name and text: manifests, or openb's node list."""
    listed, manifests = [], []
    for name, text in files:
        if is_openb_nodes(text):
            with located(name):
                listed += read_openb_nodes(text)
        else:
            manifests.append((name, text))
    loaded = load(manifests, settings)
    cluster = loaded.cluster
    skipped = [note for note in loaded.notes if note.startswith(SKIPPED)]
    notes += skipped
    cluster.nodes.sync()
    cluster.tenants.sync()
    cluster.pods.sync()
    engine, tenants = cluster.engine, list(cluster.engine.dated_tenants.values())
    hosts = listed + [
        replace(host, allocatable=room_left(host, (a for a in engine.assignments_on(host.name) if a.system)).free)
        for host in engine.nodes.values()
        if SLICE not in host.labels  # A trace asks for GPUs.
    ]
    if not hosts:
        cause = "".join(f" ({note})" for note in skipped)
        raise BadInput(f"the cluster has no nodes{cause}; add the output of `kubectl get nodes -o yaml` to --cluster")
    if cluster.pods.waiting or not all(a.system for node in engine.nodes for a in engine.assignments_on(node)):
        notes.append("the replay starts on an empty cluster: of the pods in it, only DaemonSet and static ones count")
    fleet = Fleet.seated(engine.levels, hosts, tenants, settings.engine_config)
    for tenant in tenants:
        if short := _in_force(tenant) - fleet.guaranteed(tenant.name):
            notes.append(f"{short} of the GPUs guaranteed to {tenant.name} cannot be seated, and are left out")
    return replace(fleet, windows=list(engine.windows.values()))
