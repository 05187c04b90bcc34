"""Keeps pods that need no accelerator from spoiling nodes for the pods that do."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np

from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.devices.selection import gpu_slots
from berth.engine.scoring.fragmentation import FragmentationScore
from berth.engine.state.view import Layout, View
from berth.model.gang import PodRequirements
from berth.model.quantity import LARGEST

_RESOURCES = ("cpu", "memory")


def harmless_rows(view: View) -> Iterator[Mask]:
    """Where such pods can strand nothing, best first: nodes with no accelerators, then nodes with none free."""
    cards, free = view.measure_each("cards and free", lambda cards: (len(cards.free), any(cards.free)), 2)
    yield cards == 0
    yield (cards > 0) & (free == 0)


def behind_a_fuller_node(view: View, rows: Ints) -> Mask:
    """Those of `rows` whose accelerators are all idle, where a like node among them has less CPU and memory free.

    Each pod does least harm on a node of its own, but together they would leave no node whole.
    """
    idle = np.flatnonzero(view.measure("all idle", _all_idle, rows))
    behind = np.zeros(len(rows), bool)
    if len(idle) > 1:
        models, allocatable = _node_models(view.layout)
        at = rows[idle]
        free = sum(view.free(resource)[at] / allocatable[at, n] for n, resource in enumerate(_RESOURCES))
        least = np.full(len(models), np.inf)
        np.minimum.at(least, models[at], free)
        behind[idle] = free > least[models[at]]
    return behind


def gpus_denied(view: View, worth: FragmentationScore, requirements: PodRequirements, pods: int, rows: Ints) -> Floats:
    """On each of `rows`, the GPUs that multi-GPU pods could no longer use, by their share of the demand.

    Such a pod needs all of its CPU and memory, so a node that is a little short loses the whole pod.
    """
    denied = np.zeros(len(rows))
    free = {resource: view.free(resource)[rows] for resource in _RESOURCES}
    for wide, share in worth.multi_gpu_demand.items():
        before = after = view.measure(("slots", wide.request), partial(gpu_slots, request=wide.request), rows)
        for resource in _RESOURCES:
            if amount := getattr(wide, resource):
                left = free[resource] - min(requirements.amount(resource) * pods, LARGEST)
                before, after = np.minimum(before, free[resource] // amount), np.minimum(after, left // amount)
        denied += share * wide.request.count * (before - after)
    return denied


def _all_idle(cards: FreeDevices) -> bool:
    return any(cards.free) and cards.free == FreeDevices.unused(cards.devices).free


@lru_cache(maxsize=64)
def _node_models(layout: Layout) -> tuple[Ints, Floats]:
    """For each row, a number that like nodes share, and its node's allocatable CPU and memory."""
    sizes = [tuple(node.allocatable.get(resource) or 1 for resource in _RESOURCES) for node in layout.nodes]
    numbers: dict[object, int] = {}
    models = [
        numbers.setdefault((node.devices, size), len(numbers)) for node, size in zip(layout.nodes, sizes, strict=True)
    ]
    return np.array(models), np.array(sizes, float)
