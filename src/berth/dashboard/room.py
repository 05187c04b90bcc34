"""Where and when a gang of like pods would find its devices. It counts devices and the network, and nothing else."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import accumulate
from math import inf
from typing import NamedTuple, TypeAlias

from berth.model.topology import NODE
from berth.translate.status.cluster_detail import UNKNOWN, Detail, DeviceState, NodeState, Standing
from berth.translate.status.cluster_summary import Summary

_Ready: TypeAlias = Callable[[DeviceState, float], float | None]
"""From a device's state, and the time at which its work should end, to when the gang can have it. None is never."""

_Slots: TypeAlias = list[tuple[float, NodeState]]
"""For each pod that could be placed, when and where."""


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
    OVER_LIMIT = auto()
    """It is more than the team is guaranteed, or may borrow."""
    NO_ESTIMATE = auto()
    NEVER = auto()


class Room(NamedTuple):
    verdict: Verdict
    at: float = 0
    where: str = ""
    """The tightest domain that holds it, if any does."""
    nodes: tuple[NodeState, ...] = ()


def find_room(summary: Summary, detail: Detail, ask: Ask, now: float) -> Room:
    def is_own(state: DeviceState) -> bool:
        return bool(ask.team) and state.owner == ask.team

    def is_lent(state: DeviceState) -> bool:
        return not state.is_held and all(use.standing is Standing.BORROWING for use in state.uses)

    def search(verdict: Verdict, ready: _Ready) -> Room | None:
        return _earliest(detail, ask, _slots(detail, ask, ready, now), verdict)

    needed, (guaranteed, used, borrowed) = ask.pods * ask.each, _use(summary, ask)
    may_borrow = detail.may_borrow.get(ask.team, {}).get(ask.model, inf)
    idle = search(Verdict.BORROWING, lambda state, _: 0 if state.is_idle else None)
    if needed <= guaranteed - used:
        if own := search(Verdict.GUARANTEED, lambda state, _: 0 if is_own(state) and state.is_idle else None):
            return own
        if own := search(Verdict.RECLAIMING, lambda state, _: 0 if is_own(state) and is_lent(state) else None):
            return own
    if idle and needed <= may_borrow:
        return idle
    if not (anywhere := search(Verdict.LATER, lambda _, end: end)):
        return Room(Verdict.NEVER)
    later: list[Room | None] = []
    if needed <= may_borrow + borrowed:
        later.append(anywhere._replace(at=max(anywhere.at, _given_back(detail, ask, needed - may_borrow))))
    if needed <= guaranteed:
        later.append(
            search(Verdict.LATER, lambda s, end: None if not is_own(s) else now if s.uses and is_lent(s) else end)
        )
    soonest = min(filter(None, later), key=lambda room: room.at, default=Room(Verdict.OVER_LIMIT))
    return soonest if soonest.at < inf else Room(Verdict.NO_ESTIMATE)


def _given_back(detail: Detail, ask: Ask, devices: float) -> float:
    """When the team should be borrowing this many fewer."""
    if devices <= 0:
        return 0
    borrowed = sorted(
        (inf if end == UNKNOWN else 60 * end, use.part)
        for node in detail.nodes
        for state, end, model in zip(node.devices, node.free_at, detail.hardware[node.hardware].models, strict=True)
        for use in detail.states[state].uses
        if (use.team, use.standing, model) == (ask.team, Standing.BORROWING, ask.model)
    )
    totals = zip(borrowed, accumulate(part for _, part in borrowed), strict=True)
    return next((end for (end, _), total in totals if total >= devices), inf)


def _use(summary: Summary, ask: Ask) -> tuple[float, float, float]:
    """The team's devices of that model: guaranteed, used of those, and borrowed."""
    types = (each for team in summary.virtual_clusters if team.name == ask.team for each in team.types)
    return next(((each.guaranteed, each.used, each.borrowed) for each in types if each.model == ask.model), (0, 0, 0))


def _slots(detail: Detail, ask: Ask, ready: _Ready, now: float) -> _Slots:
    suitable = [[n for n, model in enumerate(each.models) if model == ask.model] for each in detail.hardware]
    slots: _Slots = []
    for node in (node for node in detail.nodes if not node.taints):
        devices = ((detail.states[node.devices[n]], node.free_at[n]) for n in suitable[node.hardware])
        times = (ready(s, inf if end == UNKNOWN else max(now, 60 * end)) for s, end in devices if not s.has_failed)
        in_order = sorted(time for time in times if time is not None)
        slots += ((time, node) for time in in_order[ask.each - 1 :: ask.each])
    return slots


def _earliest(detail: Detail, ask: Ask, slots: _Slots, verdict: Verdict) -> Room | None:
    """The first time at which a domain of the level that was asked for has room, and the tightest place then."""
    levels = [NODE.name, *reversed(detail.levels), ""]
    slots.sort(key=lambda slot: slot[0])
    if not (times := [each[ask.pods - 1][0] for _, each in _holders(detail, ask.within, slots, ask.pods)]):
        return None
    at = min(times)
    free = [slot for slot in slots if slot[0] <= at]
    holders = next(filter(None, (list(_holders(detail, level, free, ask.pods)) for level in levels)))
    where, snug = min(holders, key=lambda each: len(each[1]))
    return Room(verdict, at, where, tuple({node.name: node for _, node in snug[: ask.pods]}.values()))


def _holders(detail: Detail, level: str, slots: _Slots, pods: int) -> Iterator[tuple[str, _Slots]]:
    """The domains of one level that have this many slots, by name."""
    depth = detail.levels.index(level) + 1 if level in detail.levels else 0
    domains: dict[tuple[str, ...], _Slots] = {}
    for slot in slots:
        path = (slot[1].name,) if level == NODE.name else slot[1].domains[:depth]
        if not path or path[-1]:
            domains.setdefault(path, []).append(slot)
    for path, own in domains.items():
        if len(own) >= pods:
            yield f"{level} {'/'.join(filter(None, path))}".strip(), own
