"""The few placements that are worth costing exactly, out of all that a gang could have by displacing others."""

from collections.abc import Callable, Iterator

import numpy as np

from berth.engine.actions.reprieve import Price
from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.placement import fit
from berth.engine.placement.search import SearchResult
from berth.engine.state.view import View
from berth.model.gang import DeviceRequest, Group

_MOST_DOMAINS = 6
"""For a gang that requires one domain, the cheapest rows are sought in each of this many."""


def shortlist(
    view: View,
    group: Group,
    search: Callable[[Mask], SearchResult | None],
    allowed: Mask,
    price: Price,
    summaries: Callable[[], Floats],
) -> Iterator[SearchResult]:
    """The tightest placement, and those on the cheapest rows. A hopeless gang costs one search."""

    def on(rows: Ints) -> SearchResult | None:
        mask = np.zeros(len(view), bool)
        mask[rows] = True
        return search(mask)

    tightest = search(allowed)
    if tightest is None:
        return
    yield tightest
    used = len({placement.row for placements in tightest.values() for placement in placements})
    pods, taken = _capacity(view, group)
    useful = np.flatnonzero((pods > 0) & allowed)
    spare = view.measure("free devices", _free_devices) - taken
    for *first, work in price.estimates(summaries()[useful], spare[useful], used) if len(useful) > 1 else ():
        each = work / pods[useful]
        order = np.lexsort((each, *reversed(first)))
        rows = useful[order]
        if used == 1:
            whole = rows[pods[rows] == pods[rows].max()][: price.shortlist]
            yield from filter(None, (on(whole[n : n + 1]) for n in range(len(whole))))
            if sum(pod_set.pods for pod_set in group.pod_sets()) == 1:
                continue
        for some in _by_domain(view, group, rows, pods[rows], work[order]):
            if size := _fewest(rows[some], used, on):
                # Rows that cost no more than the last one needed may give a tighter place.
                equal = np.logical_and.reduce([c[order][some] == c[order][some][size - 1] for c in (*first, each)])
                yield from filter(None, (on(rows[some][:n]) for n in {size, np.flatnonzero(equal)[-1] + 1}))


def _capacity(view: View, group: Group) -> tuple[Ints, Floats]:
    """For each row, how many of the gang's pods it could take, and the devices that those would use."""
    pods, devices = np.zeros(len(view), np.int64), np.zeros(len(view))
    for pod_set in group.pod_sets():
        request, slots = pod_set.requirements.gpus, np.minimum(fit.slots(view, pod_set.requirements), pod_set.pods)

        def part(cards: FreeDevices, request: DeviceRequest = request) -> float:
            return max((request.bytes_on(size) / size for size in cards.devices.sizes), default=0)

        pods += slots
        devices += slots * request.count * (view.measure(("part", request), part) if request.shares else 1)
    return pods, devices


def _free_devices(cards: FreeDevices) -> float:
    return sum(free / size for free, size in zip(cards.free, cards.devices.sizes, strict=True))


def _by_domain(view: View, group: Group, rows: Ints, pods: Ints, work: Floats) -> Iterator[Mask]:
    """Parts of `rows`, which are cheapest first: all of them, then those of the cheapest domains that would do."""
    yield np.ones(len(rows), bool)
    tier = view.tree.tier(group.require) if group.require else None
    if tier:
        domains, needed = view.tree.domain_of[tier][rows], sum(pod_set.pods for pod_set in group.pod_sets())
        order = np.argsort(domains, kind="stable")
        before = pods[order].cumsum() - pods[order]
        before -= before[np.searchsorted(domains[order], domains[order])]  # The pods on its domain's cheaper rows.
        costs = np.bincount(domains[order], work[order] * (before < needed))
        enough = np.flatnonzero(np.bincount(domains, pods) >= needed)
        yield from (domains == domain for domain in enough[np.argsort(costs[enough], kind="stable")[:_MOST_DOMAINS]])


def _fewest(rows: Ints, guess: int, on: Callable[[Ints], SearchResult | None]) -> int:
    """The length of the shortest run of first rows that holds the gang, or 0. Most often it is the guess."""
    low, high, size = 0, len(rows) + 1, min(guess, len(rows))
    while low + 1 < high:
        if on(rows[:size]):
            high = size
        else:
            low = size
        size = high - 1 if high == guess else min(2 * max(low, 1), (low + high) // 2)
    return high if high <= len(rows) else 0
