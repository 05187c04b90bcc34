"""Why a search failed, in the terms of the fit test that failed it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from berth.engine.devices.free_resources import FreeDevices
from berth.engine.devices.link_sets import Ints
from berth.engine.devices.selection import gpu_slots, of_types
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.search import Search, totals
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.topology_tree import Mask
from berth.engine.state.view import View
from berth.model.affinity import HOSTNAME, AffinityNodesFull, AffinityUnmet, NoAffinityTarget, PodAffinityRules
from berth.model.gang import PARTS_PER_GPU, DeviceRequest, Group, PodRequirements, PodSet
from berth.model.links import LINK_FLOORS
from berth.model.node_info import TPU
from berth.model.quantity import format_amount, format_size
from berth.model.reasons import Blocker, CardTooSmall, LevelMissing, NoRoom, Reason, RolesClash

_MOST_BLOCKERS = 5
_PARTS = "parts of a card"
_FLOOR_NAMES = {link: name for name, link in LINK_FLOORS.items()}


def explain(view: View, packer: NodeScorer, root: Group) -> Reason:
    roles = list(root.roles())
    company = AffinityFilter(view.layout.census)
    if _lacks_a_leader(company, root.ties()):
        return NoAffinityTarget()
    for role in roles:
        if too_small := _card_too_small(view, role.shape.gpus):
            return too_small
    for group in root.groups():
        if group.require and view.tree.tier(group.require) is None:
            return LevelMissing(group.require)
        for role in group.roles():
            if no_room := _no_room(view, group, role, list(_tie_checks(view, company, role, root))):
                return AffinityNodesFull(no_room) if _is_pinned(company, role.shape.ties, root) else no_room
    for group in root.groups():
        if short := _short_total(view, group):
            return RolesClash(len(roles), group.require, needed=short[0], free=short[1])
    search = Search(view, packer, root)
    search.run()
    if fields := tuple(dict.fromkeys(field for ties in root.ties() for field in ties.fields)):
        return AffinityUnmet(sum(role.pods for role in roles), fields, root.require, search.gave_up)
    return RolesClash(len(roles), root.require, search.gave_up)


def _lacks_a_leader(company: AffinityFilter, gang: list[PodAffinityRules]) -> bool:
    """Whether some member's affinity leads to no pod that runs or could be placed, however many nodes there were."""
    waiting = {ties for ties in gang if ties.near and not ties.follows(ties) and not company.has_leader(ties)}
    while led := {ties for ties in waiting if any(ties.follows(other) for other in gang if other not in waiting)}:
        waiting -= led
    return bool(waiting)


def _is_pinned(company: AffinityFilter, ties: PodAffinityRules | None, root: Group) -> bool:
    """Whether affinity would keep it off any new node."""
    if not ties or all(term.key != HOSTNAME for term in ties.near):
        return False
    return company.has_leader(ties) and not any(ties.follows(other) for other in root.ties() if other != ties)


def _tie_checks(view: View, company: AffinityFilter, role: PodSet, root: Group) -> Iterator[tuple[str, Mask, None]]:
    """The rules about other pods, but for those that the gang's own members could change the outcome of."""
    if not (ties := role.shape.ties):
        return
    alone = sum(each.pods for each in root.roles()) == 1
    near = () if any(ties.follows(other) for other in root.ties() if other != ties) else ties.near
    nodes = company.numbers(view.hosts)
    for rule, passing in company.checks(replace(ties, near=near, even=ties.even if alone else ())):
        yield rule, passing[nodes], None


def _short_total(view: View, group: Group) -> tuple[str, str] | None:
    """What the roles need between them and the most that one domain has, if that is too little."""
    tree = view.tree
    tier = tree.bound(group.require)
    assert tier is not None
    pods: Counter[PodRequirements] = Counter()
    for role in group.roles():
        pods[role.shape] += role.pods
    usable = tree.labelled[tier] & np.logical_or.reduce([fit.slots(view, shape) > 0 for shape in pods])
    for resource, have, needed in totals(view, pods):
        if (free := int(tree.sums(tier, have * usable).max())) < needed:
            return f"{format_amount(resource, needed)} {resource}", format_amount(resource, free)
    return None


def _card_too_small(view: View, ask: DeviceRequest) -> CardTooSmall | None:
    def largest(cards: FreeDevices) -> tuple[int, str]:
        gpus = zip(cards.board.gpus, of_types(cards.board, ask.types), strict=True)
        return max(((gpu.memory, gpu.model) for gpu, allowed in gpus if allowed), default=(0, ""))

    if not ask.memory or not len(view):
        return None
    row = int(view.measure(("largest", ask.types), lambda cards: largest(cards)[0]).argmax())
    size, model = largest(view.rooms[row].cards)
    return CardTooSmall(ask.memory, size, model, view.hosts[row].name) if 0 < size < ask.memory else None


def _no_room(view: View, group: Group, role: PodSet, tie_checks: Sequence[tuple[str, Mask, None]]) -> NoRoom | None:
    if not len(view):
        return NoRoom(role.pods, describe(role.shape), 0, None, "", ())
    tree = view.tree
    tier = tree.bound(group.require)
    assert tier is not None
    checks = [*_checks(view, role.shape), *tie_checks]
    if tier < tree.top:
        checks.insert(0, (f"a missing {tree.levels[tier].keys[0]} label", tree.labelled[tier], None))
    for row in {row for host in group.peers for row in view.rows_of.get(host, ())}:
        checks.append(("where the rest of the gang runs", tree.rows(tier, tree.domain_of[tier][row]), None))

    left = np.ones(len(view), bool)
    blockers = []
    for rule, passing, amounts in checks:
        if len(failing := np.flatnonzero(left & ~passing)):
            blockers.append(_blocker(view, rule, failing, amounts))
        left &= passing
    room = tree.sums(tier, fit.slots(view, role.shape) * left)
    best = int(room.argmax())
    if room[best] >= role.pods:
        return None
    row = int(tree.starts[tier][best])
    where = view.hosts[row].name if tier in (0, tree.top) else tree.name(tier, row)
    # Later rules stop the nodes that came nearest to fitting, so they say the most.
    nearest = tuple(blockers[::-1][:_MOST_BLOCKERS])
    return NoRoom(role.pods, describe(role.shape), int(room[best]), group.require, where, nearest)


_Amounts = tuple[str, int, Ints]
"""A resource, how much of it is needed, and how much each row has free."""


def _blocker(view: View, rule: str, failing: Ints, amounts: _Amounts | None) -> Blocker:
    if amounts is None:
        return Blocker(rule, len(failing), where=view.hosts[failing[0]].name)
    resource, needed, free = amounts
    row = failing[free[failing].argmax()]
    needs, has = (_percent(n) if resource == _PARTS else format_amount(resource, n) for n in (needed, int(free[row])))
    return Blocker(rule, len(failing), needs, has, view.hosts[row].name)


def _checks(view: View, shape: PodRequirements) -> Iterator[tuple[str, Mask, _Amounts | None]]:
    for rule, passing in view.eligibility.checks(shape.rules):
        yield rule, passing, None
    for name, limit in fit.limits(view, shape):
        if name == fit.GPUS:
            yield from _gpu_checks(view, shape.gpus)
            yield from _link_checks(view, shape.gpus, limit > 0)
        elif name == fit.PORTS:
            yield "hostPort " + ", ".join(str(port.number) for port in shape.ports), limit > 0, None
        else:
            rule = "the pod count" if name == "pods" else name
            yield rule, limit > 0, (name, shape.amount(name), view.free(name))


def _gpu_checks(view: View, ask: DeviceRequest) -> Iterator[tuple[str, Mask, _Amounts | None]]:
    """Everything that the GPU limit asks but the link, one rule at a time."""
    if ask.types == (TPU,):
        chips = fit.card_slots(view, DeviceRequest(1, types=ask.types))
        yield "free TPU chips", chips >= ask.count, ("chips", ask.count, chips)
        return
    yield "having no GPUs", fit.card_counts(view) > 0, None
    served = view.measure("served", lambda cards: cards.board.exact or any(gpu.healthy for gpu in cards.board.gpus))
    yield "having a device plugin that serves only another scheduler", served > 0, None
    if ask.types:
        typed = view.measure(("typed", ask.types), lambda cards: any(of_types(cards.board, ask.types)))
        yield f"gpu-type {','.join(ask.types)}", typed > 0, None
    enough = fit.card_slots(view, ask._replace(link=0)) > 0
    if ask.shares:
        yield from _share_checks(view, ask, enough)
    else:
        yield "free GPUs", enough, ("gpus", ask.count, fit.card_slots(view, DeviceRequest(1, types=ask.types)))


def _share_checks(view: View, ask: DeviceRequest, enough: Mask) -> Iterator[tuple[str, Mask, _Amounts | None]]:
    def shareable(cards: FreeDevices) -> int:
        """What is free on the last of the cards that it would need, in the ask's own unit."""
        each = zip(cards.free, cards.board.sizes, of_types(cards.board, ask.types), strict=True)
        allowed = (free * PARTS_PER_GPU // size if ask.fraction else free for free, size, ok in each if ok and size > 1)
        return [*sorted(allowed, reverse=True), *[0] * ask.count][ask.count - 1]

    rule, unit = ("a GPU fraction", _PARTS) if ask.fraction else ("gpu-memory", "memory")
    exact = view.measure("exact", lambda cards: cards.board.exact)
    sized = view.measure("sized", lambda cards: any(gpu.memory for gpu in cards.board.gpus))
    yield f"having no Berth agent, which {rule} needs", exact > 0, None
    yield f"not stating a card size, which {rule} needs", sized > 0, None
    free = view.measure(("share", ask), shareable).astype(np.int64)
    yield "GPU memory" if ask.fraction else rule, enough, (unit, ask.fraction or ask.memory, free)


def _link_checks(view: View, ask: DeviceRequest, passing: Mask) -> Iterator[tuple[str, Mask, None]]:
    """A link that cannot be promised is told apart from one that is not there, since the fix differs."""
    rule = f"gpu-link {_FLOOR_NAMES.get(ask.link)}"
    known = view.measure("links known", lambda cards: cards.board.links is not None) > 0
    exact = view.measure("exact", lambda cards: cards.board.exact) > 0
    blind = view.measure("blind", lambda cards: cards.blind) > 0
    linked = (
        view.measure(("linked", ask), lambda cards: gpu_slots(FreeDevices(cards.board, cards.board.sizes), ask)) > 0
    )
    yield f"{rule}, as the links there are unknown", passing | known, None
    yield f"{rule}, as the device plugin chooses the GPUs there, not Berth", passing | ~linked | exact, None
    yield f"{rule}, as Berth does not know which GPUs are in use there", passing | ~linked | ~blind, None
    yield rule, passing, None


def describe(shape: PodRequirements) -> str:
    """The request that defines a pod, in a few words."""
    ask = shape.gpus
    gpus = f"{ask.count} {'TPU chip' if ask.types == (TPU,) else 'GPU'}{'' if ask.count == 1 else 's'}"
    if ask.fraction:
        return f"{_percent(ask.fraction)} of {'each of ' * (ask.count > 1)}{gpus}"
    if ask.count:
        return f"{format_size(ask.memory)} on {gpus}" if ask.memory else gpus
    others = [f"{format_amount(name, amount)} {name}" for name, amount in shape.requests if name != "pods"]
    return " and ".join(others) or "no resources"


def _percent(parts: int) -> str:
    return f"{100 * parts / PARTS_PER_GPU:g}%"
