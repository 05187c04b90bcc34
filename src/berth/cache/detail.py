"""Builds the detail that the dashboard shows. Call it only when no decision is outstanding."""

from collections import Counter
from collections.abc import Iterator, Set
from math import ceil, inf, isfinite

from berth.cache.cluster import Cluster
from berth.cache.map_outline import telling_tiers
from berth.cache.summarise import AS_ADMITTED
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment
from berth.model.gang import MILLI_GPU, milli_gpus
from berth.model.node_info import Device, NodeDevices
from berth.translate.status.cluster_detail import (
    UNKNOWN,
    Booking,
    Detail,
    DeviceState,
    Hardware,
    Maintenance,
    NodeState,
    Standing,
    Use,
)


def detail_of(cluster: Cluster) -> Detail:
    engine, view = cluster.engine, cluster.engine.free_view
    tree, tiers = view.tree, telling_tiers(view.tree)
    held, owners, unused = engine.held_devices(), _owners(engine), cluster.idle_gangs.idle_pods()
    busy_until, usable = cluster.estimates.busy_until(), view.node_filter.allowed(AS_ADMITTED).tolist()
    hardware, states, nodes = dict[NodeDevices, int](), dict[DeviceState, int](), []
    for row, node in enumerate(view.nodes):
        gpus, kept, ends = node.devices.gpus, held.get(node.name, ()), busy_until.get(node.name, {})
        uses: dict[int, tuple[Use, ...]] = {}
        for pod in engine.assignments_on(node.name):
            for gpu in pod.gpus:
                if gpu < len(gpus):
                    uses[gpu] = (*uses.get(gpu, ()), _use(engine, pod, gpus[gpu], unused))
        own = owners.get(node.name, {})
        each = (DeviceState(uses.get(n, ()), own.get(n, ""), n in kept, not gpu.healthy) for n, gpu in enumerate(gpus))
        nodes.append(
            NodeState(
                node.name,
                tuple(tree.name(t, row).rpartition("/")[2] if tree.labelled[t][row] else "" for t in tiers),
                hardware.setdefault(node.devices, len(hardware)),
                tuple(states.setdefault(state, len(states)) for state in each),
                tuple(_minute(ends.get(n, inf if n in uses or n in kept else 0)) for n in range(len(gpus))),
                () if usable[row] else tuple(taint.key for taint in node.taints),
            )
        )
    return Detail(
        tuple(tree.levels[tier].name for tier in tiers),
        tuple(nodes),
        tuple(map(_hardware, hardware)),
        tuple(states),
        {team: limits for team in engine.tenants if (limits := _may_borrow(engine, team))},
        _teams_of(cluster),
        tuple(_bookings(engine)),
        tuple(_maintenance(engine)),
    )


def _use(engine: Engine, pod: Assignment, device: Device, unused: Set[str]) -> Use:
    standing = Standing.FOREIGN if pod.gang is None else Standing.BORROWING if engine.borrows(pod) else None
    part = milli_gpus(pod.requirements.gpus, device) / MILLI_GPU
    return Use(pod.policy.tenant or "", standing or Standing.GUARANTEED, part, pod.uid in unused)


def _minute(time: float) -> int:
    return ceil(time / 60) if time < inf else UNKNOWN


def _owners(engine: Engine) -> dict[str, dict[int, str]]:
    owners: dict[str, dict[int, str]] = {}
    for team in engine.tenants:
        for seat in (seat for _, cell in engine.cells(team) for seat in cell.seats):
            owners.setdefault(seat.node or "", {}).update(dict.fromkeys(seat.gpus, team))
    return owners


def _hardware(devices: NodeDevices) -> Hardware:
    # A failed GPU tells nothing of itself, so it is taken to be like its neighbours.
    sound = next((gpu for gpu in devices.gpus if gpu.healthy), Device())
    gpus = [gpu if gpu.model else sound for gpu in devices.gpus]
    links = tuple(map(tuple, devices.links.names())) if devices.links else ()
    return Hardware(tuple(g.model for g in gpus), tuple(g.memory for g in gpus), links, devices.scheduler_picks_devices)


def _may_borrow(engine: Engine, team: str) -> dict[str, float]:
    left: dict[str, float] = {}
    for limit in engine.borrowing_limits(team):
        for device in engine.devices:
            if weight := device.counts_as(limit.gpu_type):
                left[device.model] = min(left.get(device.model, inf), max(0, limit.left) / MILLI_GPU / weight)
    return left


def _teams_of(cluster: Cluster) -> dict[str, list[str]]:
    teams: dict[str, list[str]] = {}
    for team, namespaces in sorted(cluster.tenants.namespaces.items()):
        for namespace in sorted(namespaces):
            teams.setdefault(namespace, []).append(team)
    return teams


def _bookings(engine: Engine) -> Iterator[Booking]:
    for team, tenant in engine.dated_tenants.items():
        dated = (
            cell for cell in tenant.cells if (isfinite(cell.start) or isfinite(cell.end)) and cell.end > engine.now
        )
        for cell, count in Counter(dated).items():
            start, end = (time if isfinite(time) else None for time in (cell.start, cell.end))
            yield Booking(team, cell.title.partition(" from ")[0].partition(" until ")[0], count, start, end)


def _maintenance(engine: Engine) -> Iterator[Maintenance]:
    for each in engine.windows.values():
        nodes = sum(map(each.selects, engine.nodes.values()))
        yield Maintenance(each.name, each.selector, each.start, each.duration, each.every, nodes)
