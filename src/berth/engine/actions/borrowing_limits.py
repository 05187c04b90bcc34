"""Where a tenant's borrowing limits let a gang go."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from berth.engine.actions.context import Context
from berth.engine.actions.proposal import Proposal
from berth.engine.arrays import Floats, Mask
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.fairness.limits import Limit
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.model.gang import MILLI_GPU, DeviceRequest, Gang, milli_gpus
from berth.model.reasons import OverLimit


def rows_within_limits(context: Context, gang: Gang) -> Mask:
    """The nodes of whose type the tenant could borrow as much as the whole gang takes."""
    allowed = np.ones(len(context.cluster.layout.nodes), bool)
    for limit in context.limits.on(gang.policy.tenant):
        allowed &= _needed(context, gang, limit.gpu_type) <= max(0, limit.left)
    return allowed


def beyond_limits(context: Context, gang: Gang) -> bool:
    """Whether a limit would stop it even if nothing else were borrowed."""
    limits = context.limits.on(gang.policy.tenant)
    fits = [_needed(context, gang, limit.gpu_type) <= limit.most_left for limit in limits]
    return bool(fits) and not np.logical_and.reduce(fits).any()


def limit_in_the_way(context: Context, gang: Gang) -> OverLimit | None:
    """The limit that keeps it from room which is free."""
    limits = context.limits.on(gang.policy.tenant)
    result = Search(context.cluster.view, context.scorer(None), gang.group).run() if limits else None
    rows = [placement.row for placements in (result or {}).values() for placement in placements]
    return _first_passed((each, _needed(context, gang, each.gpu_type)[rows].max(initial=0)) for each in limits)


def passed_by_claims(context: Context, gang: Gang, proposal: Proposal) -> OverLimit | None:
    """The limit that this place would pass. A claim can take more devices than the fewest that it asks for."""
    if all(len(each.gpus) <= each.pod_set.requirements.gpus.count for each in proposal):
        return None
    nodes = context.cluster.nodes
    taken = [
        (each.pod_set.requirements.gpus, nodes[each.node].devices.gpus[gpu]) for each in proposal for gpu in each.gpus
    ]
    return _first_passed(
        (limit, round(sum(milli_gpus(request, gpu) * gpu.counts_as(limit.gpu_type) for request, gpu in taken)))
        for limit in context.limits.on(gang.policy.tenant)
    )


def _first_passed(needs: Iterable[tuple[Limit, float]]) -> OverLimit | None:
    for limit, needed in needs:
        if needed > max(0, limit.left):
            borrowed, beyond = max(0, limit.borrowed), needed + min(0, limit.borrowed)
            return OverLimit(limit.owner, limit.gpu_type, limit.devices, borrowed / MILLI_GPU, beyond / MILLI_GPU)
    return None


def _needed(context: Context, gang: Gang, gpu_type: str) -> Floats:
    """For each node, the thousandths of this type that the gang would take on nodes like it."""
    cluster, view = context.cluster, context.cluster.view
    needed, counts = np.zeros(len(view)), np.zeros(len(view), bool)
    for pod_set in gang.group.pod_sets():
        for request in pod_set.requirements.gpus.split() if pod_set.requirements.gpus.count else ():
            each = view.measure(("part", gpu_type, request), partial(_most_taken, request, gpu_type))
            counts |= each > 0
            # Pods of another class than a node has will be on other nodes, and count against the same limit.
            needed += np.where(each < 0, each.max(initial=0), each) * request.count * pod_set.pods
    needed = np.round(needed * counts)
    # A gang has one standing, so a member that borrows a GPU node makes borrowers of those that run.
    seated = (a for a in cluster.of_gang(gang.key) if a.uid in context.seat_map.seat_of and not a.reserved)
    cards = [
        (a.requirements.gpus, cluster.nodes[a.node].devices.gpus[gpu])
        for a in seated
        for gpu in (a.gpus if a.node in cluster.nodes else ())
    ]
    if demoted := round(sum(milli_gpus(request, gpu) * gpu.counts_as(gpu_type) for request, gpu in cards)):
        needed += demoted * (fit.card_counts(view) > 0)
    return needed


def _most_taken(request: DeviceRequest, gpu_type: str, cards: FreeDevices) -> float:
    """Of one device, or -1 if none is of the request's class."""
    own = filter(request.has_class, cards.devices.gpus)
    return max((milli_gpus(request, gpu) * gpu.counts_as(gpu_type) for gpu in own), default=-1)
