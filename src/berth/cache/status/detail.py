"""Builds the detail that the dashboard shows. Call it only when no decision is outstanding."""

from collections import Counter
from collections.abc import Iterator, Set
from math import ceil, inf, isfinite

from berth.cache.cluster import Cluster
from berth.cache.status.map_outline import telling_tiers
from berth.cache.status.summary import AS_ADMITTED, MOST_PROBLEMS
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment
from berth.model.gang import MILLI_GPU, milli_gpus
from berth.model.node_info import Device, NodeDevices, NodeInfo
from berth.translate.status.cluster_detail import (
    NO_CELL,
    UNKNOWN,
    Allowance,
    Booking,
    BorrowingLimit,
    Cell,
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
    held, unused, busy_until = engine.held_devices(), cluster.idle_gangs.idle_pods(), cluster.estimates.busy_until()
    cells, seated = _cells(engine)
    is_usable = view.node_filter.allowed(AS_ADMITTED).tolist()
    hardware, positions, nodes = dict[NodeDevices, int](), dict[DeviceState, int](), []
    for row, node in enumerate(view.nodes):
        states = _states(engine, node, held.get(node.name, set()), unused)
        in_cell, ends = seated.get(node.name, {}), busy_until.get(node.name, {})
        nodes.append(
            NodeState(
                node.name,
                domains=tuple(tree.name(t, row).rpartition("/")[2] if tree.labelled[t][row] else "" for t in tiers),
                hardware=hardware.setdefault(node.devices, len(hardware)),
                devices=tuple(positions.setdefault(state, len(positions)) for state in states),
                cells=tuple(in_cell.get(gpu, NO_CELL) for gpu in range(len(states))),
                free_at=tuple(_free_at(state, ends.get(gpu)) for gpu, state in enumerate(states)),
                taints=() if is_usable[row] else tuple(taint.key for taint in node.taints),
            )
        )
    bookings = tuple(_bookings(engine))
    return Detail(
        levels=tuple(tree.levels[tier].name for tier in tiers),
        nodes=tuple(nodes),
        hardware=tuple(map(_hardware, hardware)),
        states=tuple(positions),
        cells=tuple(cells),
        limits={team: _own_limits(engine, team) for team, tenant in engine.tenants.items() if tenant.limits},
        may_borrow={team: each for team in engine.tenants if (each := _may_borrow(cluster, team))},
        teams_of=_teams_of(cluster),
        bookings=bookings,
        booking_problems=dict(_booking_problems(cluster, {each.team for each in bookings})),
        maintenance=tuple(_maintenance(engine)),
    )


def _states(engine: Engine, node: NodeInfo, held: Set[int], unused: Set[str]) -> list[DeviceState]:
    gpus, uses = node.devices.gpus, dict[int, tuple[Use, ...]]()
    for pod in engine.assignments_on(node.name):
        team, standing = pod.policy.tenant or "", _standing(engine, pod)
        for gpu in (gpu for gpu in pod.gpus if gpu < len(gpus)):
            part = milli_gpus(pod.requirements.gpus, gpus[gpu]) / MILLI_GPU
            uses[gpu] = (*uses.get(gpu, ()), Use(team, standing, part, pod.uid in unused))
    return [DeviceState(uses.get(number, ()), number in held, not gpu.healthy) for number, gpu in enumerate(gpus)]


def _standing(engine: Engine, pod: Assignment) -> Standing:
    if pod.gang is None:
        return Standing.FOREIGN
    return Standing.BORROWING if engine.borrows(pod) else Standing.GUARANTEED


def _free_at(state: DeviceState, end: float | None) -> int:
    if end is None:
        return UNKNOWN if state.uses or state.is_held else 0
    return ceil(end / 60) if end < inf else UNKNOWN


def _cells(engine: Engine) -> tuple[list[Cell], dict[str, dict[int, int]]]:
    """All of them; and by node and device, the position of the one that is seated there."""
    tree, cells, seated = engine.free_view.tree, list[Cell](), dict[str, dict[int, int]]()
    for team in engine.tenants:
        for guarantee, record in engine.cells(team):
            for seat in record.seats:
                seated.setdefault(seat.node or "", {}).update(dict.fromkeys(seat.gpus, len(cells)))
            tier = tree.bound(guarantee.level)
            cells.append(Cell(team, () if tier is None else tuple(level.name for level in tree.levels[tier:])))
    return cells, seated


def _hardware(devices: NodeDevices) -> Hardware:
    # A failed GPU tells nothing of itself, so it is taken to be like its neighbours.
    sound = next((gpu for gpu in devices.gpus if gpu.healthy), Device())
    gpus = [gpu if gpu.model else sound for gpu in devices.gpus]
    links = tuple(map(tuple, devices.links.names())) if devices.links else ()
    return Hardware(tuple(g.model for g in gpus), tuple(g.memory for g in gpus), links, devices.scheduler_picks_devices)


def _own_limits(engine: Engine, team: str) -> list[BorrowingLimit]:
    own = (each for each in engine.borrowing_limits(team) if each.owner == team)
    return [BorrowingLimit(each.gpu_type, each.devices, max(0, each.borrowed) / MILLI_GPU) for each in own]


def _may_borrow(cluster: Cluster, team: str) -> dict[str, Allowance]:
    limits, allowances = cluster.engine.borrowing_limits(team), {}
    for device in cluster.engine.devices:
        costs = {limit: cost for limit in limits if (cost := MILLI_GPU * device.counts_as(limit.gpu_type))}
        if costs:
            now, owner = min((max(0, limit.left) / cost, limit.owner) for limit, cost in costs.items())
            most = min(limit.most_left / cost for limit, cost in costs.items())
            allowances[device.model] = Allowance(now, most, tuple(cluster.tenants.tree.departments.get(owner, [owner])))
    return allowances


def _teams_of(cluster: Cluster) -> dict[str, list[str]]:
    teams: dict[str, list[str]] = {}
    for team, namespaces in sorted(cluster.tenants.namespaces.items()):
        for namespace in sorted(namespaces):
            teams.setdefault(namespace, []).append(team)
    return teams


def _bookings(engine: Engine) -> Iterator[Booking]:
    for team, tenant in engine.dated_tenants.items():
        dated = (cell for cell in tenant.cells if cell.is_dated and cell.end > engine.now)
        for cell, count in Counter(dated).items():
            start, end = (time if isfinite(time) else None for time in (cell.start, cell.end))
            yield Booking(team, cell.undated_title, count, start, end)


def _booking_problems(cluster: Cluster, teams: Set[str]) -> Iterator[tuple[str, list[str]]]:
    for team in sorted(teams):
        now, later = cluster.engine.tenant_status(team).booking_problems, cluster.tenants.shortfalls.get(team, ())
        if problems := [*now, *later]:
            yield team, problems[:MOST_PROBLEMS]


def _maintenance(engine: Engine) -> Iterator[Maintenance]:
    for each in engine.windows.values():
        nodes = sum(map(each.selects, engine.nodes.values()))
        yield Maintenance(each.name, each.selector, each.start, each.duration, each.every, nodes)
