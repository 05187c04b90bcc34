"""What a claim could get anywhere in the cluster, whoever has the devices now."""

from collections import Counter
from typing import NamedTuple

from berth.cache.nodes import NodeCache
from berth.model.claims import Claim, ClaimRequest, Selector
from berth.model.errors import quoted
from berth.model.node_info import DeviceClass
from berth.translate.dra.selectors import CelSelector
from berth.translate.dra.slices import Reach, SliceDevice

_MOST_REMEMBERED = 1024


class _Found(NamedTuple):
    reaches: frozenset[Reach]
    """Of the devices that it selects and tolerates."""
    binds_to_node: bool
    fewest_gpus: int
    classes: frozenset[DeviceClass]
    error: str
    """Set if a selector fails on some device, and no device is selected."""


class Matches:
    def __init__(self, nodes: NodeCache) -> None:
        self._nodes, self._inventory = nodes, nodes.inventory
        self._found: dict[ClaimRequest, _Found] = {}

    def forget(self) -> None:
        self._found.clear()

    def error(self, claim: Claim) -> str | None:
        """Like kube-scheduler, it does not evaluate an alternative that an earlier one makes needless."""
        for alternatives in claim.requests:
            is_needed = True
            for request in alternatives:
                found = self._find(request) if is_needed else None
                broken = (each for each in request.selectors if isinstance(each, CelSelector) and each.fault)
                if error := next((_fails(each, each.fault) for each in broken), found and found.error):
                    return f"request {request.name}: {error}"
                is_needed = bool(found and not found.reaches)
        return None

    def gpus(self, claim: Claim) -> tuple[int, set[DeviceClass]]:
        """The fewest of the nodes' accelerators that it can get, and the classes of those that it could."""
        fewest, classes = 0, set[DeviceClass]()
        for alternatives in claim.requests:
            possible = [found for found in map(self._find, alternatives) if found.reaches]
            fewest += min((found.fewest_gpus for found in possible), default=0)
            classes.update(*(found.classes for found in possible))
        return fewest, classes

    def reaches(self, claim: Claim) -> set[Reach]:
        return {reach for some in claim.requests for request in some for reach in self._find(request).reaches}

    def binds_to_node(self, claim: Claim) -> bool:
        return any(self._find(request).binds_to_node for some in claim.requests for request in some)

    def _find(self, request: ClaimRequest) -> _Found:
        if request not in self._found:
            if len(self._found) > _MOST_REMEMBERED:
                self.forget()
            self._found[request] = self._search(request)
        return self._found[request]

    def _search(self, request: ClaimRequest) -> _Found:
        first = next(iter(request.selectors), None)
        devices = self._inventory.allocatable_devices(first.driver if isinstance(first, CelSelector) else None)
        selected, error = _select(request.selectors, [d for d in devices if not self._nodes.claimable.withholds(d)])
        usable = list(filter(request.tolerates, selected))
        classes = [None if request.admin_access else self._nodes.claimable.class_of(each) for each in usable]
        fewest = 0
        if usable and all(classes):
            fewest = request.number or min(Counter(device.reach for device in usable).values())
        reaches, binds = frozenset(each.reach for each in usable), any(each.binds_to_node for each in usable)
        return _Found(reaches, binds, fewest, frozenset(filter(None, classes)), error)


def _select(selectors: tuple[Selector, ...], devices: list[SliceDevice]) -> tuple[list[SliceDevice], str]:
    """The devices that pass every selector. If there are none, also the first error."""
    error = ""
    for selector in selectors:
        assert isinstance(selector, CelSelector)
        selector.check_cost(devices)
        results = [(each, selector.result(each)) for each in devices]
        failures = (f"on device {d.id.name} of {d.id.driver}: {why}" for d, why in results if isinstance(why, str))
        if not error and (failure := next(failures, None)):
            error = _fails(selector, failure)
        devices = [each for each, result in results if result is True]
    return devices, "" if devices else error


def _fails(selector: CelSelector, why: str) -> str:
    return f"the selector {quoted(selector.expression)} fails: {why}"
