"""Why a search failed, in the terms of the fit test that failed it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from berth.engine.arrays import Ints, Mask
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.devices.selection import gpu_slots
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.search import Search, totals
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.view import View
from berth.model.affinity import HOSTNAME, AffinityNodesFull, AffinityUnmet, NoAffinityTarget, PodAffinityRules
from berth.model.gang import PARTS_PER_GPU, DeviceRequest, Group, PodRequirements, PodSet, accepted
from berth.model.links import LINK_FLOORS
from berth.model.node_info import ATTACHABLE, NodeDevices
from berth.model.quantity import format_amount, format_size
from berth.model.reasons import Blocker, CardTooSmall, LevelMissing, NoRoom, Reason, RolesClash

_MOST_BLOCKERS = 5
_PARTS = "parts of a card"
_FLOOR_NAMES = {link: name for name, link in LINK_FLOORS.items()}


def explain(view: View, scorer: NodeScorer, root: Group, empty: View | None = None) -> Reason:
    """`empty` has the same rows with nothing on them."""
    pod_sets = list(root.pod_sets())
    affinity_filter = AffinityFilter(view.layout.affinity_index)
    if _lacks_a_leader(affinity_filter, root.affinity()):
        return NoAffinityTarget()
    for pod_set in pod_sets:
        if too_small := _card_too_small(view, pod_set.requirements.gpus):
            return too_small
    for group in root.groups():
        if group.require and view.tree.tier(group.require) is None:
            return LevelMissing(group.require)
        for pod_set in group.pod_sets():
            tie_checks = list(_tie_checks(view, affinity_filter, pod_set, root))
            if no_room := _no_room(view, empty, group, pod_set, tie_checks):
                return (
                    AffinityNodesFull(no_room)
                    if _is_pinned(affinity_filter, pod_set.requirements.affinity, root)
                    else no_room
                )
    for group in root.groups():
        if short := _short_total(view, group):
            return RolesClash(len(pod_sets), group.require, needed=short[0], free=short[1])
    search = Search(view, scorer, root)
    search.run()
    if fields := tuple(dict.fromkeys(field for affinity in root.affinity() for field in affinity.fields)):
        return AffinityUnmet(sum(pod_set.pods for pod_set in pod_sets), fields, root.require, search.gave_up)
    return RolesClash(len(pod_sets), root.require, search.gave_up)


def _lacks_a_leader(affinity_filter: AffinityFilter, gang: list[PodAffinityRules]) -> bool:
    """Whether some member's affinity leads to no pod that runs or could be placed, however many nodes there were."""
    waiting = {
        affinity
        for affinity in gang
        if affinity.near and not affinity.follows(affinity) and not affinity_filter.has_leader(affinity)
    }
    while led := {
        affinity for affinity in waiting if any(affinity.follows(other) for other in gang if other not in waiting)
    }:
        waiting -= led
    return bool(waiting)


def _is_pinned(affinity_filter: AffinityFilter, affinity: PodAffinityRules | None, root: Group) -> bool:
    """Whether affinity would keep it off any new node."""
    if not affinity or all(term.key != HOSTNAME for term in affinity.near):
        return False
    return affinity_filter.has_leader(affinity) and not any(
        affinity.follows(other) for other in root.affinity() if other != affinity
    )


def _tie_checks(
    view: View, affinity_filter: AffinityFilter, pod_set: PodSet, root: Group
) -> Iterator[tuple[str, Mask, None]]:
    """The rules about other pods, but for those that the gang's own members could change the outcome of."""
    if not (affinity := pod_set.requirements.affinity):
        return
    alone = sum(each.pods for each in root.pod_sets()) == 1
    near = () if any(affinity.follows(other) for other in root.affinity() if other != affinity) else affinity.near
    nodes = affinity_filter.numbers(view.nodes)
    for rule, passing in affinity_filter.checks(replace(affinity, near=near, even=affinity.even if alone else ())):
        yield rule, passing[nodes], None


def _short_total(view: View, group: Group) -> tuple[str, str] | None:
    """What the pod sets need between them and the most that one domain has, if that is too little."""
    tree = view.tree
    tier = tree.bound(group.require)
    assert tier is not None
    pods: Counter[PodRequirements] = Counter()
    for pod_set in group.pod_sets():
        pods[pod_set.requirements] += pod_set.pods
    usable = tree.labelled[tier] & np.logical_or.reduce([fit.slots(view, requirements) > 0 for requirements in pods])
    for resource, have, needed in totals(view, pods):
        if (free := int(tree.sums(tier, have * usable).max())) < needed:
            return f"{format_amount(resource, needed)} {resource}", format_amount(resource, free)
    return None


def _card_too_small(view: View, request: DeviceRequest) -> CardTooSmall | None:
    def largest(cards: FreeDevices) -> tuple[int, str]:
        gpus = zip(cards.devices.gpus, accepted(cards.devices, request), strict=True)
        return max(((gpu.memory, gpu.model) for gpu, allowed in gpus if allowed), default=(0, ""))

    if not request.memory or not len(view):
        return None
    row = int(view.measure(("largest", request.one()), lambda cards: largest(cards)[0]).argmax())
    size, model = largest(view.rooms[row].cards)
    return CardTooSmall(request.memory, size, model, view.nodes[row].name) if 0 < size < request.memory else None


def _no_room(
    view: View, empty: View | None, group: Group, pod_set: PodSet, tie_checks: Sequence[tuple[str, Mask, None]]
) -> NoRoom | None:
    if not len(view):
        return NoRoom(pod_set.pods, describe(pod_set.requirements), 0, None, "", ())
    tree = view.tree
    tier = tree.bound(group.require)
    assert tier is not None
    checks = [*_checks(view, pod_set.requirements), *tie_checks]
    if tier < tree.top:
        checks.insert(0, (f"a missing {tree.levels[tier].keys[0]} label", tree.labelled[tier], None))
    for row in {row for node in group.peers for row in view.rows_of.get(node, ())}:
        checks.append(("where the rest of the gang runs", tree.rows(tier, tree.domain_of[tier][row]), None))

    # If the nodes that could serve are too few, what is wrong with the others is the reason.
    left = rows_that_could_serve(empty, group, pod_set) if empty else np.zeros(len(view), bool)
    left |= not left.any()
    blockers = []
    for rule, passing, amounts in checks:
        if len(failing := np.flatnonzero(left & ~passing)):
            blockers.append(_blocker(view, rule, failing, amounts))
        left &= passing
    room = tree.sums(tier, fit.slots(view, pod_set.requirements) * left)
    best = int(room.argmax())
    if room[best] >= pod_set.pods:
        return None
    row = int(tree.starts[tier][best])
    where = view.nodes[row].name if tier in (0, tree.top) else tree.name(tier, row)
    # Later rules stop the nodes that came nearest to fitting, so they say the most.
    nearest = tuple(blockers[::-1][:_MOST_BLOCKERS])
    asked = describe(pod_set.requirements) + _attach_limit_that_binds(view, pod_set.requirements, left)
    return NoRoom(pod_set.pods, asked, int(room[best]), group.require, where, nearest)


def _attach_limit_that_binds(view: View, requirements: PodRequirements, rows: Mask) -> str:
    """A node that takes some of the pods fails no check, so nothing else would say why it takes no more."""
    if any(name.startswith(ATTACHABLE) for name, _ in (*requirements.requests, *requirements.volumes)):
        limits = dict(fit.limits(view, requirements))
        others = np.minimum.reduce([limit for name, limit in limits.items() if not name.startswith(ATTACHABLE)])
        for name, limit in limits.items():
            if (limit < others)[rows].any():
                return f" within the attach limit of {name.removeprefix(ATTACHABLE)}"
    return ""


def rows_that_could_serve(empty: View, group: Group, pod_set: PodSet) -> Mask:
    """The nodes that could hold such a pod once empty and untainted. No row is set if they are too few."""
    tree, requirements = empty.tree, pod_set.requirements
    if (tier := tree.bound(group.require)) is None or not len(empty):
        return np.zeros(len(empty), bool)
    slots = empty.node_filter.selected(requirements.rules) * tree.labelled[tier] * fit.PLENTY
    # A link that is not known may yet be there, and the reason should say so.
    for _, limit in fit.limits(empty, replace(requirements, gpus=requirements.gpus._replace(link=0))):
        np.minimum(slots, limit, out=slots)
    rows: Mask = (slots > 0) & (tree.sums(tier, slots).max() >= pod_set.pods)
    return rows


_Amounts = tuple[str, int, Ints]
"""A resource, how much of it is needed, and how much each row has free."""


def _blocker(view: View, rule: str, failing: Ints, amounts: _Amounts | None) -> Blocker:
    if amounts is None:
        return Blocker(rule, len(failing), where=view.nodes[failing[0]].name)
    resource, needed, free = amounts
    row = failing[free[failing].argmax()]
    needs, has = (_percent(n) if resource == _PARTS else format_amount(resource, n) for n in (needed, int(free[row])))
    return Blocker(rule, len(failing), needs, has, view.nodes[row].name)


def _checks(view: View, requirements: PodRequirements) -> Iterator[tuple[str, Mask, _Amounts | None]]:
    # The webhook repeats gpu-type as node affinity. A node of another type is told by the rule that the user wrote.
    typed = [_has_any(view, each.one()._replace(undivided=False)) for each in requirements.gpus.split() if each.types]
    for rule, passing in view.node_filter.checks(requirements.rules, excused=~np.logical_and.reduce(typed)):
        yield rule, passing, None
    for name, limit in fit.limits(view, requirements):
        if name == fit.GPUS:
            for request in requirements.gpus.split():
                yield from _gpu_checks(view, request)
            yield from _link_checks(view, requirements.gpus, limit > 0)
        elif name == fit.CLAIMS:
            names = ", ".join(claim.resource or claim.name for claim in requirements.claims)
            yield f"free devices for the claim{'s' * (len(requirements.claims) > 1)} {names}", limit > 0, None
        elif name == fit.PORTS:
            yield "hostPort " + ", ".join(str(port.number) for port in requirements.ports), limit > 0, None
        elif name.startswith(ATTACHABLE):
            yield f"the attach limit of {name.removeprefix(ATTACHABLE)}", limit > 0, None
        else:
            rule = "the pod count" if name == "pods" else name
            yield rule, limit > 0, (name, requirements.amount(name), view.free(name))


def _gpu_checks(view: View, request: DeviceRequest) -> Iterator[tuple[str, Mask, _Amounts | None]]:
    """Everything that the GPU limit asks but the link, one rule at a time."""
    units, of_class = f"{request.unit}s", DeviceRequest(1, classes=request.classes)
    yield f"having no {units}", _has_any(view, DeviceRequest(1)), None
    yield f"having no {' or '.join(each.name for each in request.classes)}", _has_any(view, of_class), None
    served = view.measure(
        "served", lambda cards: cards.devices.scheduler_picks_devices or any(gpu.healthy for gpu in cards.devices.gpus)
    )
    yield "having a device plugin that serves only another scheduler", served > 0, None
    if request.types:
        yield f"gpu-type {','.join(request.types)}", _has_any(view, request.one()._replace(undivided=False)), None
    if request.undivided:
        yield "having only divided GPUs, whose division gpu-type does not name", _has_any(view, request.one()), None
    enough = fit.card_slots(view, request._replace(link=0)) > 0
    if request.cores:
        cores = fit.card_slots(view, request._replace(count=1))
        yield "free cores", enough, ("cores", request.count, cores)
    elif request.shares:
        yield from _share_checks(view, request, enough)
    else:
        yield f"free {units}", enough, ("gpus", request.count, fit.card_slots(view, request.one()))


def _has_any(view: View, request: DeviceRequest) -> Mask:
    return view.measure(("typed", request), lambda cards: any(accepted(cards.devices, request))) > 0


def _share_checks(view: View, request: DeviceRequest, enough: Mask) -> Iterator[tuple[str, Mask, _Amounts | None]]:
    def shareable(cards: FreeDevices) -> int:
        """What is free on the last of the cards that it would need, in the ask's own unit."""
        each = zip(cards.free, cards.devices.sizes, accepted(cards.devices, request), strict=True)
        allowed = (
            free * PARTS_PER_GPU // size if request.fraction else free for free, size, ok in each if ok and size > 1
        )
        if request.stacks:  # The largest share of which it could have enough.
            allowed = (free // shares for free in list(allowed) for shares in range(1, min(request.count, 64) + 1))
        return [*sorted(allowed, reverse=True), *[0] * request.count][request.count - 1]

    def only_divided(devices: NodeDevices) -> bool:
        return all(gpu.division for gpu in devices.gpus if request.accepts(gpu))

    rule, unit = ("a GPU fraction", _PARTS) if request.fraction else ("gpu-memory", "memory")
    exact = view.measure("exact", lambda cards: cards.devices.scheduler_picks_devices)
    sized = view.measure("sized", lambda cards: any(gpu.memory for gpu in cards.devices.gpus))
    divided = view.measure(("divided", request), lambda cards: only_divided(cards.devices)) > 0
    yield f"not stating a card size, which {rule} needs", ~divided | (sized > 0), None
    if not request.or_instance:
        yield f"having only divided GPUs, of which {rule} gets one only beside a resource limit", ~divided, None
    yield "having no free part of a GPU that holds the share", enough | ~divided, None
    yield f"having no Berth agent, which {rule} needs", enough | (exact > 0), None
    yield f"not stating a card size, which {rule} needs", sized > 0, None
    free = view.measure(("share", request), shareable).astype(np.int64)
    yield "GPU memory" if request.fraction else rule, enough, (unit, request.fraction or request.memory, free)


def _link_checks(view: View, request: DeviceRequest, passing: Mask) -> Iterator[tuple[str, Mask, None]]:
    """A link that cannot be promised is told apart from one that is not there, since the fix differs."""
    rule = f"gpu-link {_FLOOR_NAMES.get(request.link)}"
    known = view.measure("links known", lambda cards: cards.devices.links is not None) > 0
    exact = view.measure("exact", lambda cards: cards.devices.scheduler_picks_devices) > 0
    used_devices_unknown = view.measure("blind", lambda cards: cards.used_devices_unknown) > 0
    linked = (
        view.measure(
            ("linked", request), lambda cards: gpu_slots(FreeDevices(cards.devices, cards.devices.sizes), request)
        )
        > 0
    )
    yield f"{rule}, as the links there are unknown", passing | known, None
    yield f"{rule}, as the device plugin chooses the GPUs there, not Berth", passing | ~linked | exact, None
    yield f"{rule}, as Berth does not know which GPUs are in use there", passing | ~linked | ~used_devices_unknown, None
    yield rule, passing, None


def describe(requirements: PodRequirements) -> str:
    """The request that defines a pod, in a few words."""
    request = requirements.gpus
    gpus = f"{request.count} {request.unit}{'' if request.count == 1 else 's'}"
    if request.cores:
        return f"{request.count} {request.unit} core{'' if request.count == 1 else 's'}"
    if request.stacks and request.shares:
        each = _percent(request.fraction) if request.fraction else format_size(request.memory)
        return f"{request.count} shares of {each} of a {request.unit}"
    if request.fraction:
        return f"{_percent(request.fraction)} of {'each of ' * (request.count > 1)}{gpus}"
    if request.count:
        return f"{format_size(request.memory)} on {gpus}" if request.memory else gpus
    stated = ((name, amount) for name, amount in requirements.requests if not name.startswith(ATTACHABLE))
    others = [f"{format_amount(name, amount)} {name}" for name, amount in stated if name != "pods"]
    return " and ".join(others) or "no resources"


def _percent(parts: int) -> str:
    return f"{100 * parts / PARTS_PER_GPU:g}%"
