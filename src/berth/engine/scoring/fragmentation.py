"""What a node's free cards are worth, given the mix of requests that has been arriving.

The weights here are the same for every cluster. docs/architecture.md says how they were chosen.
"""

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

from berth.engine.devices.free_resources import FreeDevices
from berth.engine.devices.selection import gpu_slots
from berth.engine.scoring.share_prices import CardPrices
from berth.model.gang import DeviceRequest
from berth.model.links import NVLINK
from berth.model.node_info import Device, NodeDevices

_TRUST = 0.65
"""In the prices. The rest of a card's worth is in proportion to what is free, since the mix can change."""

_TIDINESS = 0.1
"""Makes free room worth more on one card than split over two, so that a tie goes to the fuller card."""

_IDLE_NODE = 0.03
_LINKED_PAIR = 0.25
_FULL_SPREAD = 0.3
"""The variation among pods, in CPU or memory per GPU, at which all of a node's slack counts."""

_PAIR = DeviceRequest(2, link=NVLINK)
_MOST_KEPT = 4096


class Request(NamedTuple):
    request: DeviceRequest
    cpu: int
    memory: int


class NodeScore(NamedTuple):
    usable: float
    """GPUs' worth of room that the mix can fill, if the node has the CPU and memory for it."""
    premium: float
    """For being in one piece."""
    idle: int


class ResourcesPerGpu(NamedTuple):
    """How much of a resource the mix takes with each GPU."""

    per_gpu: float
    spread: float
    """From 0, if every pod takes the same, to 1."""


class FragmentationScore:
    def __init__(self, mix: Mapping[Request, float]) -> None:
        self.mix = mix
        self.asks: dict[DeviceRequest, float] = {}
        for (request, _, _), pods in mix.items():
            self.asks[request] = self.asks.get(request, 0) + pods
        self._shares = {request: pods * request.count for request, pods in self.asks.items() if request.shares}
        self._prices: dict[int, CardPrices] = {}
        self._card = lru_cache(_MOST_KEPT)(self._appraise_card)
        self._premium = lru_cache(_MOST_KEPT)(self._intact_premium)
        self.appraise = lru_cache(_MOST_KEPT)(self._appraise)

    def total(self, cards: FreeDevices) -> float:
        usable, premium, _ = self.appraise(cards)
        return usable + premium

    @cached_property
    def multi_gpu_demand(self) -> dict[Request, float]:
        """For each request for several whole cards, its share of the demand for whole cards."""
        whole = {each: pods * each.request.count for each, pods in self.mix.items() if not each.request.shares}
        total = sum(whole.values())
        return {each: gpus / total for each, gpus in whole.items() if each.request.count > 1}

    def appetite(self, resource: str, gpu: Device) -> ResourcesPerGpu:
        """On cards like this one."""
        pods = [(gpus_in(r.request, gpu) * number, getattr(r, resource) * number) for r, number in self.mix.items()]
        gpus, amount = sum(gpus for gpus, _ in pods), sum(amount for _, amount in pods)
        if not amount:
            return ResourcesPerGpu(0, 0)
        mean = amount / gpus
        deviation = math.sqrt(sum(its * (total / its - mean) ** 2 for its, total in pods) / gpus)
        return ResourcesPerGpu(mean, min(1, deviation / mean / _FULL_SPREAD))

    def _appraise(self, cards: FreeDevices) -> NodeScore:
        sizes = cards.devices.sizes
        usable = tidiness = 0.0
        for value, tidy in map(self._card, sizes, cards.free):
            usable += value
            tidiness += tidy
        idle = tuple(map(int.__eq__, sizes, cards.free))
        return NodeScore(usable, tidiness + self._premium(cards.devices, idle, cards.used_devices_unknown), sum(idle))

    def _appraise_card(self, size: int, free: int) -> tuple[float, float]:
        part = priced = free / size
        if self._shares and 0 < free < size:
            if size not in self._prices:
                self._prices[size] = CardPrices(size, self._shares_of(size))
            priced = self._prices[size].worth(free)
        return _TRUST * priced + (1 - _TRUST) * part, -_TIDINESS * math.sqrt(part)

    def _shares_of(self, size: int) -> dict[int, float]:
        """How often each number of bytes is asked of a card of this size."""
        shares: dict[int, float] = {}
        for request, times in self._shares.items():
            shares[request.bytes_on(size)] = shares.get(request.bytes_on(size), 0) + times
        return shares

    def _intact_premium(self, devices: NodeDevices, idle: tuple[bool, ...], used_devices_unknown: bool) -> float:
        """For each request for several GPUs, its share of the demand times the idle GPUs that it could use here."""
        if sum(idle) < 2:
            return 0
        cards = FreeDevices(
            devices,
            tuple(size * is_idle for size, is_idle in zip(devices.sizes, idle, strict=True)),
            used_devices_unknown,
        )
        demand = {request: pods * gpus_in(request, devices.gpus[0]) for request, pods in self.asks.items()}
        wide = (request for request in demand if request.count > 1 and not request.shares)
        premium = sum(demand[request] * request.count * gpu_slots(cards, request) for request in wide) / (
            sum(demand.values()) or 1
        )
        # Whatever has arrived so far, a whole node may be wanted, or one of a node's few good pairs.
        premium += _IDLE_NODE * all(idle)
        if devices.links and (devices.links.weakest(tuple(range(len(devices.links)))) or NVLINK) < NVLINK:
            premium += _LINKED_PAIR * gpu_slots(cards, _PAIR)
        return premium


def gpus_in(request: DeviceRequest, gpu: Device) -> float:
    """How many cards like this one a request amounts to."""
    return request.count * (min(1, request.bytes_on(gpu.memory) / gpu.memory) if gpu.memory else 1)
