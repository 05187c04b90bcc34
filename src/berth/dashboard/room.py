"""Where and when a gang of like pods would find its devices. It counts devices and the network, and nothing else."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import accumulate
from math import inf
from typing import NamedTuple

from berth.model.topology import NODE
from berth.translate.status.cluster_detail import NO_CELL, UNKNOWN, Allowance, Detail, DeviceState, NodeState, Standing
from berth.translate.status.cluster_summary import Summary, TypeShare

_NO_LIMIT = Allowance(inf, inf, ())


class Ask(NamedTuple):
    pods: int
    each: int
    model: str
    within: str
    """A level, or nothing for anywhere."""
    team: str


class Verdict(Enum):
    GUARANTEED = auto()
    RECLAIMING = auto()
    """In its guarantee, once the borrowers there have left."""
    BORROWING = auto()
    LATER = auto()
    NO_ESTIMATE = auto()
    OVER_LIMIT = auto()
    """It is more than the team is guaranteed, or may ever borrow."""
    TAINTED = auto()
    """It needs nodes that are cordoned or tainted."""
    NEVER = auto()


class Room(NamedTuple):
    verdict: Verdict
    at: float = 0
    where: str = ""
    """The tightest domain that holds it, if any does."""
    nodes: tuple[NodeState, ...] = ()


class _Pool(NamedTuple):
    """Devices from which one pod can choose: a node's, or those of one cell on a node."""

    node: NodeState
    cell: int
    devices: list[tuple[DeviceState, float]]
    """Each with the time at which its work should have ended."""


class _Slot(NamedTuple):
    """Room for one pod."""

    at: float
    pool: _Pool


def find_room(summary: Summary, detail: Detail, ask: Ask, now: float) -> Room:
    needed, share = ask.pods * ask.each, _share(summary, ask)
    allowance = detail.may_borrow.get(ask.team, {}).get(ask.model, _NO_LIMIT)
    everywhere = [_pool(detail, ask, node, NO_CELL, now) for node in detail.nodes if node.devices]
    nodes = [pool for pool in everywhere if not pool.node.taints]
    seats = [_pool(detail, ask, pool.node, cell, now) for pool in nodes for cell in _own_cells(detail, ask, pool.node)]

    def search(verdict: Verdict, pools: Sequence[_Pool], ready: Callable[[DeviceState, float], float]) -> Room | None:
        """`ready` gives the time from which the gang can have a device. An infinite one counts only for LATER."""
        room = _earliest(detail, ask, verdict, [slot for pool in pools for slot in _slots(ask, pool, ready)])
        return room if room and (verdict is Verdict.LATER or room.at < inf) else None

    # 1. Now: first in the team's own cells, then on whatever is idle.
    unused = seats if needed <= share.guaranteed - share.used else []
    if room := search(Verdict.GUARANTEED, unused, _if_idle) or search(Verdict.RECLAIMING, unused, _if_lent):
        return room
    if needed <= allowance.now and (room := search(Verdict.BORROWING, nodes, _if_idle)):
        return room
    # 2. Never.
    if not (borrowed := search(Verdict.LATER, nodes, _at_its_end)):
        room = search(Verdict.LATER, everywhere, _at_its_end)
        return room._replace(verdict=Verdict.TAINTED) if room else Room(Verdict.NEVER)
    # 3. Later, in its cells or as a borrower.
    later = [search(Verdict.LATER, seats, lambda state, end: now if state.uses and _is_lent(state) else end)]
    if needed <= allowance.most:
        later.append(borrowed._replace(at=max(borrowed.at, _given_back(everywhere, allowance, needed))))
    soonest = min(filter(None, later), key=lambda room: room.at, default=Room(Verdict.OVER_LIMIT))
    return soonest if soonest.at < inf else Room(Verdict.NO_ESTIMATE)


def _is_lent(state: DeviceState) -> bool:
    return not state.is_held and all(use.standing is Standing.BORROWING for use in state.uses)


def _if_idle(state: DeviceState, _: float) -> float:
    return 0 if state.is_idle else inf


def _if_lent(state: DeviceState, _: float) -> float:
    return 0 if _is_lent(state) else inf


def _at_its_end(_: DeviceState, end: float) -> float:
    return end


def _share(summary: Summary, ask: Ask) -> TypeShare:
    types = (each for team in summary.virtual_clusters if team.name == ask.team for each in team.types)
    return next((each for each in types if each.model == ask.model), TypeShare(ask.model, 0, 0, 0))


def _own_cells(detail: Detail, ask: Ask, node: NodeState) -> Iterator[int]:
    """The team's cells on the node that are promised in the shape asked for."""
    for number in sorted(set(node.cells) - {NO_CELL}):
        if (cell := detail.cells[number]).team == ask.team and ask.within in ("", *cell.within):
            yield number


def _pool(detail: Detail, ask: Ask, node: NodeState, cell: int, now: float) -> _Pool:
    devices = zip(node.devices, node.cells, node.free_at, detail.hardware[node.hardware].models, strict=True)
    suitable = [
        (detail.states[state], inf if minute == UNKNOWN else max(now, 60 * minute))
        for state, in_cell, minute, model in devices
        if model == ask.model and cell in (NO_CELL, in_cell) and not detail.states[state].has_failed
    ]
    return _Pool(node, cell, suitable)


def _slots(ask: Ask, pool: _Pool, ready: Callable[[DeviceState, float], float]) -> Iterator[_Slot]:
    times = sorted(ready(*device) for device in pool.devices)
    return (_Slot(time, pool) for time in times[ask.each - 1 :: ask.each])


def _given_back(pools: Iterable[_Pool], allowance: Allowance, needed: int) -> float:
    """When enough of what counts against the limit should have ended."""
    if needed <= allowance.now:
        return 0
    uses = ((end, use) for pool in pools for state, end in pool.devices for use in state.uses)
    borrowed = sorted(
        (end, use.part) for end, use in uses if use.standing is Standing.BORROWING and use.team in allowance.shared_with
    )
    totals = accumulate(part for _, part in borrowed)
    return next((end for (end, _), total in zip(borrowed, totals, strict=True) if allowance.now + total >= needed), inf)


def _earliest(detail: Detail, ask: Ask, verdict: Verdict, slots: list[_Slot]) -> Room | None:
    """The first time at which a domain of the level that was asked for has room, and the tightest place then."""
    slots.sort(key=lambda slot: slot.at)
    if not (times := [each[ask.pods - 1].at for _, each in _holders(detail, ask, ask.within, slots)]):
        return None
    at, levels = min(times), [NODE.name, *reversed(detail.levels), ""]
    free = [slot for slot in slots if slot.at <= at]
    holders = next(filter(None, (list(_holders(detail, ask, level, free)) for level in levels)))
    where, snug = min(holders, key=lambda each: len(each[1]))
    return Room(verdict, at, where, tuple({slot.pool.node.name: slot.pool.node for slot in snug[: ask.pods]}.values()))


def _holders(detail: Detail, ask: Ask, level: str, slots: Iterable[_Slot]) -> Iterator[tuple[str, list[_Slot]]]:
    """The domains of one level that have a slot for each pod, by name. A shape is promised only inside one cell."""
    depth = detail.levels.index(level) + 1 if level in detail.levels else 0
    domains: dict[tuple[tuple[str, ...], int], list[_Slot]] = {}
    for slot in slots:
        node, cell, _ = slot.pool
        path = (node.name,) if level == NODE.name else node.domains[:depth]
        if not path or path[-1]:
            domains.setdefault((path, cell if ask.within else NO_CELL), []).append(slot)
    for (path, _), own in domains.items():
        if len(own) >= ask.pods:
            yield f"{level} {'/'.join(filter(None, path))}".strip(), own
