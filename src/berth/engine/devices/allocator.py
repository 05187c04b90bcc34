"""Chooses published devices for one pod's claims on one node, by Kubernetes' rules.

Like kube-scheduler it takes the first solution of a depth-first search. It also passes over a device that is, for
these claims, no different from one that has just failed, which keeps the search short on nodes of like devices.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from berth.model.claims import (
    AllocatedDevice,
    Allocation,
    Amounts,
    Claim,
    ClaimableDevices,
    ClaimRequest,
    CounterKey,
    DeviceId,
    PublishedDevice,
)

MOST_RESULTS = 32
"""Kubernetes' limit for one claim."""

_MOST_STEPS = 5_000
"""Devices tried for one pod on one node. A claim that needs more is taken not to fit there."""


class _Choice(NamedTuple):
    claim: Claim
    request: ClaimRequest
    device: PublishedDevice
    consumed: Amounts | None


def allocate(
    claimable: ClaimableDevices,
    in_use: Allocation,
    claims: Sequence[Claim],
    gpus: Set[int],
    accepts: Callable[[tuple[int, ...]], bool] | None = None,
) -> Allocation | None:
    """Of the node's accelerators only `gpus` may be taken, and `accepts` has the last word on those that are."""
    return _Search(claimable, in_use, claims, gpus, accepts).run()


def gpus_in(claimable: ClaimableDevices, allocation: Allocation) -> tuple[int, ...]:
    taken = (each.device for each in allocation if not each.admin_access)
    return tuple(sorted({claimable.accelerators[device] for device in taken if device in claimable.accelerators}))


class _Search:
    def __init__(
        self,
        claimable: ClaimableDevices,
        in_use: Allocation,
        claims: Sequence[Claim],
        gpus: Set[int],
        accepts: Callable[[tuple[int, ...]], bool] | None,
    ) -> None:
        self._claimable, self._gpus, self._accepts = claimable, gpus, accepts
        self._requests = [(claim, alternatives) for claim in claims for alternatives in claim.requests]
        self._chosen: list[_Choice] = []
        self._steps = _MOST_STEPS
        self._users: Counter[DeviceId] = Counter()
        self._whole: Counter[DeviceId] = Counter()
        self._consumed: Counter[tuple[DeviceId, str]] = Counter()
        self._counted: Counter[CounterKey] = Counter()
        for each in in_use:
            if not each.admin_access:
                self._use(each.device, each.consumed, 1)
        for device in (*claimable.devices, *claimable.out_of_reach) if claimable.counters else ():
            if self._users[device.id]:
                self._counted.update(device.counters)

    def run(self) -> Allocation | None:
        # A stack rather than recursion: a pod can have hundreds of requests.
        stack: list[Iterator[bool]] = [iter([True])]
        while stack and self._steps >= 0:
            if not next(stack[-1], False):
                stack.pop()
            elif len(stack) <= len(self._requests):
                stack.append(self._ways_to_meet(*self._requests[len(stack) - 1]))
            elif not self._accepts or self._accepts(gpus_in(self._claimable, self._allocation())):
                return self._allocation()
        return None

    def _ways_to_meet(self, claim: Claim, alternatives: Sequence[ClaimRequest]) -> Iterator[bool]:
        """Yields once for each, with its devices chosen."""
        for request in alternatives:
            candidates = [
                each for each in self._claimable.matching(request.selectors) if _is_large_enough(each, request)
            ]
            number = request.number
            if number is None:
                if any(each.id.driver in self._claimable.incomplete for each in candidates):
                    continue
                candidates = [each for each in candidates if self._has_capacity(each, request)]
                number = len(candidates)
            results = sum(choice.claim is claim for choice in self._chosen) + number
            free = [device for device in candidates if self._is_free(claim, device, request)]
            if number and results <= MOST_RESULTS and _differ_enough(claim, request, free, number):
                yield from self._ways_to_take(claim, request, free, number)

    def _ways_to_take(
        self, claim: Claim, request: ClaimRequest, devices: list[PublishedDevice], number: int
    ) -> Iterator[bool]:
        if not number:
            yield True
            return
        failed = set[Hashable]()
        for index, device in enumerate(devices[: max(0, len(devices) - number + 1)]):
            self._steps -= 1
            if self._steps < 0:
                return
            if not self._is_free(claim, device, request) or not self._keeps_constraints(claim, request, device):
                continue
            if failed and self._likeness(device) in failed:
                continue
            self._choose(_Choice(claim, request, device, _charge(device, request)))
            yield from self._ways_to_take(claim, request, devices[index + 1 :], number - 1)
            self._undo_choice()
            failed.add(self._likeness(device))

    def _is_free(self, claim: Claim, device: PublishedDevice, request: ClaimRequest) -> bool:
        if device.taints and not request.tolerates(device):
            return False
        if request.admin_access:
            # It can have a device that is in use, but like kube-scheduler it still needs capacity and counters.
            if not device.shared and any(each.device is device and each.claim is claim for each in self._chosen):
                return False
        else:
            gpu = self._claimable.accelerators.get(device.id)
            if self._whole[device.id] or (gpu is not None and gpu not in self._gpus):
                return False
        if device.shared and not self._has_capacity(device, request):
            return False
        counters = self._claimable.counters
        return bool(device.shared and self._users[device.id]) or all(
            self._counted[key] + amount <= counters.get(key, 0) for key, amount in device.counters.items()
        )

    def _has_capacity(self, device: PublishedDevice, request: ClaimRequest) -> bool:
        charges = _charge(device, request) or ()
        return all(self._consumed[device.id, name] + amount <= device.capacity[name].value for name, amount in charges)

    def _keeps_constraints(self, claim: Claim, request: ClaimRequest, device: PublishedDevice) -> bool:
        for constraint in claim.constraints:
            if not constraint.covers(request):
                continue
            if (value := device.attributes.get(constraint.attribute)) is None:
                return False
            others = (each for each in self._chosen if each.claim is claim and constraint.covers(each.request))
            if any((each.device.attributes[constraint.attribute] == value) == constraint.distinct for each in others):
                return False
        return True

    def _likeness(self, device: PublishedDevice) -> Hashable:
        """Equal for two free devices if these claims cannot tell them apart."""
        gpu = self._claimable.accelerators.get(device.id)
        if device.shared or device.counters or device.taints or (gpu is not None and self._accepts):
            return device.id
        return tuple(self._features(device)), gpu is None, bool(self._whole[device.id])

    def _features(self, device: PublishedDevice) -> Iterator[Hashable]:
        for claim, alternatives in self._requests:
            yield from (device.attributes.get(constraint.attribute) for constraint in claim.constraints)
            for request in alternatives:
                yield device in self._claimable.matching(request.selectors) and _is_large_enough(device, request)

    def _choose(self, choice: _Choice) -> None:
        self._chosen.append(choice)
        self._count(choice.device, self._counted.update)
        self._use(choice.device.id, choice.consumed, 1)

    def _undo_choice(self) -> None:
        choice = self._chosen.pop()
        self._use(choice.device.id, choice.consumed, -1)
        self._count(choice.device, self._counted.subtract)

    def _count(self, device: PublishedDevice, change: Callable[[Mapping[CounterKey, int]], None]) -> None:
        """A shared device's counters are charged once, however many use it."""
        if device.counters and not (device.shared and self._users[device.id]):
            change(device.counters)

    def _use(self, device: DeviceId, consumed: Amounts | None, sign: int) -> None:
        self._users[device] += sign
        if consumed is None:
            self._whole[device] += sign
        for name, amount in consumed or ():
            self._consumed[device, name] += sign * amount

    def _allocation(self) -> Allocation:
        return tuple(
            AllocatedDevice(claim.name, request.name, device.id, consumed, request.admin_access)
            for claim, request, device, consumed in self._chosen
        )


def _differ_enough(claim: Claim, request: ClaimRequest, devices: list[PublishedDevice], number: int) -> bool:
    """It spares the search from trying every set of devices that cannot have so many distinct values."""
    distinct = (each.attribute for each in claim.constraints if each.distinct and each.covers(request))
    return all(len({device.attributes.get(name) for device in devices}) >= number for name in distinct)


def _is_large_enough(device: PublishedDevice, request: ClaimRequest) -> bool:
    """Whether it could serve the request if nobody else used it."""
    for name, asked in request.asked_of(device).items() if request.capacity else ():
        if not (capacity := device.capacity.get(name)):
            return False
        amount = capacity.charged_for(asked) if device.shared else asked
        if amount is None or amount > capacity.value:
            return False
    return True


def _charge(device: PublishedDevice, request: ClaimRequest) -> Amounts | None:
    """What the request takes of each of a shared device's capacities, whether it names them or not."""
    if not device.shared:
        return None
    asked = request.asked_of(device)
    return tuple((name, each.charged_for(asked.get(name)) or 0) for name, each in sorted(device.capacity.items()))
