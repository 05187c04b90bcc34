"""Which of several places that fit is the one to use up: the one where the least worth is destroyed."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.devices.claim_fit import choose_with_claims
from berth.engine.devices.free_resources import FreeDevices, FreeResources, Gpus
from berth.engine.devices.selection import choose_gpus
from berth.engine.scoring.cpu_pods import behind_a_fuller_node, gpus_denied
from berth.engine.scoring.fragmentation import FragmentationScore, Request, gpus_in
from berth.engine.state.view import View
from berth.model.gang import DeviceRequest, PodRequirements
from berth.model.node_info import Device, NodeDevices
from berth.model.quantity import LARGEST

_RELEARN = 1.25
"""The mix is priced again each time that arrivals have grown by this factor."""

_MEMORY = 20_000
"""At this many arrivals, all so far count half."""

_MOST_REQUESTS = 256

_STEEPNESS = {"cpu": 4, "memory": 10}
"""How soon slack stops mattering. CPU is what GPU nodes run out of."""

SCORED_RESOURCES = tuple(_STEEPNESS)
"""For pods with devices, rows that have the same cards and as much of these have the same loss."""

_AMPLE = 2
"""A node with this many times what its free GPUs need is not short."""

_SCARCEST = 4
_LARGE_CARD = 0.5
"""The premium on an idle card, for the part by which it is larger than the cluster's smallest."""


class TypeDemand(NamedTuple):
    """The kinds of card in a view, and the demand that can use only some of them."""

    sizes: Floats
    tied: Floats
    """For each such request, its share of all demand."""
    allowed: Floats
    """For each such request and each kind, 1 or 0."""


class NodeScorer:
    """It learns from arrivals alone. One that has seen none packs by best fit."""

    def __init__(self) -> None:
        self._arrivals: dict[Request, float] = {}
        self._count = self._priced_at = 0.0
        self._kinds: dict[Device, int] = {}
        self._edition = 0
        self._adopt(FragmentationScore({}))

    def observe(self, requirements: PodRequirements, pods: int) -> None:
        if not requirements.gpus.count:
            return
        request = Request(requirements.gpus, requirements.amount("cpu"), requirements.amount("memory"))
        self._arrivals[request] = self._arrivals.get(request, 0) + pods
        self._count += pods
        if self._count > _MEMORY:
            self._arrivals = {request: number / 2 for request, number in self._commonest().items()}
            self._count, self._priced_at = self._count / 2, self._priced_at / 2

    def choose(self, cards: FreeDevices, request: DeviceRequest, pods: int) -> tuple[Gpus, ...]:
        return choose_gpus(cards, request, pods, self._current().total)

    def choose_in(self, room: FreeResources, requirements: PodRequirements, pods: int) -> tuple[Gpus, ...]:
        """As `choose`, but also suiting the pods' claims."""
        if requirements.claims:
            return choose_with_claims(room, requirements, pods, self.choose)
        return self.choose(room.cards, requirements.gpus, pods)

    def loss(self, view: View, requirements: PodRequirements, pods: int, rows: Ints) -> Floats:
        """The worth that these pods would destroy on each of `rows`. It is infinite where a rule prefers another."""
        worth, request = self._current(), requirements.gpus

        def change(cards: FreeDevices) -> tuple[float, ...]:
            before = worth.appraise(cards)
            chosen = [gpu for gpus in self.choose(cards, request, pods) for gpu in gpus]
            after = worth.appraise(cards.less(request, chosen))
            return (
                before.usable,
                after.usable,
                before.premium - after.premium,
                before.idle - after.idle,
                self._kind(cards.devices, frozenset(chosen)),
                max((_room_on(cards, gpu) for gpu in chosen), default=0),
            )

        before, after, premium, opened, kinds, room = view.measure_each(
            (self, request, pods), change, 6, rows, self._edition
        )
        kind = kinds.astype(np.int64)
        kept_before, kept_after = before.copy(), after.copy()
        for resource in _STEEPNESS:
            needs, spread = self._appetites(resource, len(self._kinds))
            if np.count_nonzero(needs):
                free, taken = view.free(resource)[rows], min(requirements.amount(resource) * pods, LARGEST)
                (short,) = (free - taken < _AMPLE * before * needs[kind]).nonzero()
                if not len(short):
                    continue
                each, varied, free = needs[kind[short]], spread[kind[short]], free[short]
                kept_before[short] *= _kept(resource, free, before[short] * each, varied)
                kept_after[short] *= _kept(resource, free - taken, after[short] * each, varied)
        lost: Floats = kept_before - kept_after
        if not request.count:
            lost += gpus_denied(view, worth, requirements, pods, rows)
            lost += (kind > 0) / 100 + before / 1e4  # With CPU to spare everywhere, it avoids idle GPUs most.
            lost[behind_a_fuller_node(view, rows)] = np.inf
        if len(self._kinds) <= 2:
            lost += premium
            return lost
        scarcity, sizes = self._weights(view)
        large = _LARGE_CARD * (1 - sizes[kind].min() / sizes[kind]) * opened
        weighted: Floats = (lost * scarcity[kind] + premium + large) * sizes[kind]
        if request.shares:
            weighted[_behind_a_smaller_card(kind, room, sizes, scarcity)] = np.inf
        return weighted

    def _current(self) -> FragmentationScore:
        if self._count > self._priced_at * _RELEARN:
            self._priced_at = self._count
            self._adopt(FragmentationScore(self._commonest()))
        return self._worth

    def _adopt(self, worth: FragmentationScore) -> None:
        self._worth = worth
        self._edition += 1
        self._kinds.setdefault(Device(healthy=False), 0)  # For nodes without GPUs
        self._kind = lru_cache(4096)(self._kind_of)
        self._appetites = lru_cache(8)(self._appetites_of)
        self._market = lru_cache(1)(self._market_of)

    def _commonest(self) -> dict[Request, float]:
        return dict(sorted(self._arrivals.items(), key=lambda entry: -entry[1])[:_MOST_REQUESTS])

    def _kind_of(self, devices: NodeDevices, chosen: frozenset[int] = frozenset()) -> int:
        """That of the largest of the chosen cards, or else of the node's."""
        gpus = [devices.gpus[gpu] for gpu in sorted(chosen)] or devices.gpus
        largest = max((gpu for gpu in gpus if gpu.healthy), key=lambda gpu: gpu.memory, default=None)
        return self._kinds.setdefault(largest, len(self._kinds)) if largest else 0

    def _appetites_of(self, resource: str, _kinds: int) -> Floats:
        return np.array([self._worth.appetite(resource, gpu) for gpu in self._kinds], float).T

    def _market_of(self, _kinds: int) -> TypeDemand:
        gpus = list(self._kinds)
        known = [gpu.memory for gpu in gpus if gpu.memory]
        typical = Device(memory=sum(known) // len(known) if known else 0)
        demand: dict[tuple[bool, ...], float] = {}
        for request, pods in self._worth.asks.items():
            allowed = tuple(
                g.healthy and (request.cores or g.memory >= request.bytes_on(g.memory)) and request.accepts(g)
                for g in gpus
            )
            demand[allowed] = demand.get(allowed, 0) + pods * gpus_in(request, typical)
        tied = {allowed: amount for allowed, amount in demand.items() if not all(allowed[1:])}
        return TypeDemand(
            np.array([gpu.memory / typical.memory if gpu.memory else 1.0 for gpu in gpus]),
            np.array(list(tied.values())) / (sum(demand.values()) or 1),
            np.array(list(tied), float).reshape(len(tied), len(gpus)),
        )

    def _weights(self, view: View) -> tuple[Floats, Floats]:
        """For each kind of card, how scarce it is and how large.

        Scarcity compares the demand that is tied to a kind with that kind's share of what is still free.
        """
        market = self._market(len(self._kinds))
        if not len(market.tied):
            return np.ones(len(market.sizes)), market.sizes
        usable, kinds = view.measure_each(
            self, lambda c: (self._worth.appraise(c).usable, self._kind(c.devices)), 2, edition=self._edition
        )
        market = self._market(len(self._kinds))
        supply = np.bincount(kinds.astype(np.int64), usable, len(market.sizes)) + 1e-3
        pressure = (market.tied / np.maximum(market.allowed @ supply / supply.sum(), 1e-9)) @ market.allowed
        return 1 + np.minimum(pressure, _SCARCEST), market.sizes


def _room_on(cards: FreeDevices, gpu: int) -> int:
    device = cards.devices.gpus[gpu]
    return device.memory if device.division else cards.free[gpu]


def _behind_a_smaller_card(kind: Ints, room: Floats, sizes: Floats, scarcity: Floats) -> Mask:
    """The places where a share would take a card although a smaller one, with less free and no scarcer, would do."""
    behind = np.zeros(len(kind), bool)
    for small in np.flatnonzero(sizes < sizes[kind].max()):
        least = room[kind == small].min(initial=np.inf)
        behind |= (sizes[kind] > sizes[small]) & (scarcity[kind] >= scarcity[small]) & (room > least)
    return behind


def _kept(resource: str, free: Ints, needed: Floats, spread: Floats) -> Floats:
    """The part of a node's free GPUs that will be used before this resource runs out.

    If all pods take the same, that is simply the part for which there is enough. If they differ, slack helps too.
    """
    cover = np.minimum(free / np.maximum(needed, 1e-9), _AMPLE)
    steepness = _STEEPNESS[resource]
    varied = np.maximum(0, 1 - 2 * (np.exp(-steepness * cover) - math.exp(-steepness * _AMPLE)))
    kept: Floats = spread * varied + (1 - spread) * np.minimum(cover, 1)
    return kept
