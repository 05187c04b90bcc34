"""The quota policy's packer: best fit, in the narrowest network domain that has room."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from berth.engine.devices.link_sets import Ints
from berth.engine.state.topology_tree import Mask
from berth.engine.state.view import Floats
from berth.model.gang import PodRequirements
from berth.model.topology import path_of
from berth.simulate.fleet import Fleet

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
        self.hosts = hosts = list(fleet.hosts.values())
        self._sizes = np.zeros((len(hosts), max((len(host.board.gpus) for host in hosts), default=0)), np.int64)
        for row, host in enumerate(hosts):
            for index, gpu in enumerate(host.board.gpus):
                self._sizes[row, index] = host.board.sizes[index] * gpu.healthy
        self._cards = self._sizes.copy()
        self._free = {name: np.array([host.allocatable.get(name, 0) for host in hosts]) for name in _RESOURCES}
        self.free_gpus: Floats = (self._sizes > 0).sum(axis=1).astype(float)
        paths = [path_of(fleet.levels, host.labels) for host in hosts]
        self._domains = [
            _numbered(path[: depth + 1] if path[depth] else row for row, path in enumerate(paths))
            for depth in reversed(range(len(fleet.levels)))
        ]
        self._needs: dict[PodRequirements, _Need] = {}

    def slots(self, shape: PodRequirements) -> Ints:
        """How many such pods each node has room for."""
        need = self._need(shape)
        slots: Ints = (
            (self._cards >= need.cards).sum(axis=1) // shape.gpus.count * need.allowed
            if shape.gpus.count
            else need.allowed.astype(np.int64)
        )
        for name, amount in need.amounts:
            np.minimum(slots, np.maximum(0, self._free[name]) // amount, out=slots)
        return slots

    def choose(self, shape: PodRequirements, pods: int, cost: Floats) -> list[int] | None:
        """A row for each pod: the cheapest, within the tightest domain that holds them all."""
        slots = self.slots(shape)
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

    def take(self, shape: PodRequirements, row: int) -> Spot:
        """A pod gets the fullest cards that have room for it."""
        free, need = self._cards[row].tolist(), self._need(shape).cards[row].tolist()
        fitting = sorted((gpu for gpu in range(len(free)) if free[gpu] >= need[gpu]), key=free.__getitem__)
        spot = Spot(row, fitting[: shape.gpus.count])
        self.charge(shape, spot, 1)
        return spot

    def charge(self, shape: PodRequirements, spot: Spot, sign: int) -> None:
        need, row = self._need(shape), spot.row
        for name, amount in need.amounts:
            self._free[name][row] -= sign * amount
        for gpu in spot.gpus:
            self._cards[row, gpu] -= sign * need.cards[row, gpu]
        self.free_gpus[row] = (self._cards[row] / np.maximum(self._sizes[row], 1)).sum()

    def _need(self, shape: PodRequirements) -> _Need:
        if shape not in self._needs:
            if len(self._needs) > 1024:
                self._needs.clear()
            ask = shape.gpus
            suits = self._sizes > 0
            for row, host in enumerate(self.hosts if ask.types else ()):
                for index, gpu in enumerate(host.board.gpus):
                    suits[row, index] &= any(map(gpu.is_type, ask.types))
            allowed = [all(map(shape.rules.tolerates, host.taints)) for host in self.hosts]
            cards = np.where(suits, ask.memory or self._sizes, self._sizes + 1)
            self._needs[shape] = _Need(cards, np.array(allowed), list(shape.requests))
        return self._needs[shape]


def _numbered(keys: Iterable[object]) -> Ints:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
