"""Free room, counted without the engine, and the quota policy's best fit in the narrowest domain that has room."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from berth.engine.arrays import Floats, Ints, Mask
from berth.model.gang import PodRequirements
from berth.model.topology import path_of
from berth.simulate.fleet import Fleet
from berth.simulate.sizing import Pods

_RESOURCES = ("cpu", "memory", "pods")


class Spot(NamedTuple):
    row: int
    gpus: list[int]


class _Need(NamedTuple):
    cards: Ints
    """Bytes on each card of each node; more than the card has where it will not do."""
    allowed: Mask
    amounts: list[tuple[str, int]]


class Bins:
    """What is free on each node, with a row for each."""

    def __init__(self, fleet: Fleet) -> None:
        self.nodes = hosts = list(fleet.nodes.values())
        self._sizes = np.zeros((len(hosts), max((len(host.devices.gpus) for host in hosts), default=0)), np.int64)
        self.parts = np.zeros(self._sizes.shape)
        """How much of a card each device is."""
        for row, host in enumerate(hosts):
            for index, gpu in enumerate(host.devices.gpus):
                self.parts[row, index] = gpu.part
                self._sizes[row, index] = host.devices.sizes[index] * gpu.healthy
        self._cards = self._sizes.copy()
        self._free = {name: np.array([host.allocatable.get(name, 0) for host in hosts]) for name in _RESOURCES}
        self.free_gpus: Floats = (self._sizes > 0).sum(axis=1).astype(float)
        paths = [path_of(fleet.levels, host.labels) for host in hosts]
        self._domains = [
            _numbered(path[: depth + 1] if path[depth] else row for row, path in enumerate(paths))
            for depth in reversed(range(len(fleet.levels)))
        ]
        self._needs: dict[PodRequirements, _Need] = {}

    def slots(self, requirements: PodRequirements) -> Ints:
        """How many such pods each node has room for."""
        need = self._need(requirements)
        slots: Ints = (
            (self._cards >= need.cards).sum(axis=1) // requirements.gpus.count * need.allowed
            if requirements.gpus.count
            else need.allowed.astype(np.int64)
        )
        for name, amount in need.amounts:
            np.minimum(slots, np.maximum(0, self._free[name]) // amount, out=slots)
        return slots

    def cards_with_room(self, requirements: PodRequirements) -> Mask:
        """For each card of each node, whether such a pod could use it."""
        return self._cards >= self._need(requirements).cards

    def free_parts(self) -> Floats:
        """For each card of each node, from 0 if it is full to 1 if it is idle."""
        return self._cards / np.maximum(self._sizes, 1)

    def choose(self, pods: Pods, cost: Floats) -> list[int] | None:
        """A row for each pod. The smaller pod of an uneven job goes as near to the others as it can."""
        like, *smaller = pods.sets
        rows = self._choose_for_like(like.requirements, like.pods, cost)
        if not rows or not smaller:
            return rows
        spots = [self.take(like.requirements, row) for row in rows]
        fits = self.slots(smaller[0].requirements) > 0
        for spot in spots:
            self.charge(like.requirements, spot, -1)
        distances = (~np.isin(domains, domains[rows]) for domains in self._domains)
        return [*rows, int(np.lexsort([cost, *distances, ~fits])[0])] if fits.any() else None

    def _choose_for_like(self, requirements: PodRequirements, pods: int, cost: Floats) -> list[int] | None:
        """The cheapest rows, within the tightest domain that holds them all."""
        slots = self.slots(requirements)
        if slots.sum() < pods:
            return None
        if pods == 1:
            return [int(np.where(slots > 0, cost, np.inf).argmin())]
        keys: list[Ints | Floats] = [cost]
        for domains in self._domains:
            room = np.bincount(domains, slots)
            if room.max() >= pods:
                slots = slots * (domains == np.where(room >= pods, room, np.inf).argmin())
                break
            keys += [domains, -room[domains]]  # It must span several of these, so the roomiest go first.
        order = np.lexsort(keys)
        return [int(row) for row in np.repeat(order, slots[order])[:pods]]

    def take(self, requirements: PodRequirements, row: int) -> Spot:
        """A pod gets the fullest cards that have room for it."""
        free, need = self._cards[row].tolist(), self._need(requirements).cards[row].tolist()
        fitting = sorted((gpu for gpu in range(len(free)) if free[gpu] >= need[gpu]), key=free.__getitem__)
        spot = Spot(row, fitting[: requirements.gpus.count])
        self.charge(requirements, spot, 1)
        return spot

    def charge(self, requirements: PodRequirements, spot: Spot, sign: int) -> None:
        need, row = self._need(requirements), spot.row
        for name, amount in need.amounts:
            self._free[name][row] -= sign * amount
        for gpu in spot.gpus:
            self._cards[row, gpu] -= sign * need.cards[row, gpu]
        self.free_gpus[row] = (self._cards[row] / np.maximum(self._sizes[row], 1)).sum()

    def _need(self, requirements: PodRequirements) -> _Need:
        if requirements not in self._needs:
            if len(self._needs) > 1024:
                self._needs.clear()
            ask = requirements.gpus
            suits = self._sizes > 0
            whole = np.full(suits.shape, not ask.memory)
            for row, host in enumerate(self.nodes):
                for index, gpu in enumerate(host.devices.gpus if ask.types or host.devices.has_divisions else ()):
                    suits[row, index] &= ask.accepts(gpu) and (not gpu.division or gpu.memory >= ask.memory)
                    whole[row, index] |= bool(gpu.division)
            allowed = [all(map(requirements.rules.tolerates, host.taints)) for host in self.nodes]
            cards = np.where(suits, np.where(whole, self._sizes, ask.memory), self._sizes + 1)
            self._needs[requirements] = _Need(cards, np.array(allowed), list(requirements.requests))
        return self._needs[requirements]


def _numbered(keys: Iterable[object]) -> Ints:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
