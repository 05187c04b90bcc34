"""The nodes that cells lack, for the gangs that may run nowhere else."""

from collections import Counter
from dataclasses import replace

from berth.engine.engine import Engine
from berth.model.gang import Capacity, DeviceRequest, Gang, PodRequirements, PodSet
from berth.model.tenant import Guarantee, SeatSize
from berth.translate.nodes.node_pools import may_be_alike
from berth.translate.nodes.vendors import TPU


class UnseatedCells:
    """Each cell is given to the first gang that could use it, so that it is asked for once."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._left = {tenant: engine.unseated_cells(tenant) for tenant in engine.tenants}
        self._spare: Counter[tuple[str, Guarantee]] = Counter()
        """The devices that have been asked for, and that the gangs so far will not use."""

    def may_help(self, gang: Gang) -> bool:
        return gang.policy.capacity is not Capacity.BORROWED and bool(self._left.get(gang.policy.tenant or ""))

    def take(self, gang: Gang, largest: PodSet) -> Counter[PodRequirements]:
        """The missing seats that the gang needs, each as a pod. A cell is of no use until it has all of them."""
        tenant, pod, needed = gang.policy.tenant or "", largest.requirements, gang.group.devices
        seats: Counter[PodRequirements] = Counter()
        if needed > sum(each.gpus for each in self._engine.tenants[tenant].cells if _suits(each, pod.gpus)):
            return seats
        for key in [key for key in self._spare if key[0] == tenant and _suits(key[1], pod.gpus)]:
            used = min(needed, self._spare[key])
            self._spare[key], needed = self._spare[key] - used, needed - used
        left = []
        for guarantee, missing in self._left[tenant]:
            if needed <= 0 or not _suits(guarantee, pod.gpus):
                left.append((guarantee, missing))
                continue
            sizes = _sizes(guarantee, missing, pod.gpus)
            seats.update(_as_pod(guarantee, size, pod) for size in sizes)
            self._spare[tenant, guarantee] += max(0, sum(sizes) - needed)
            needed -= sum(sizes)
        self._left[tenant] = left
        return seats


def _suits(guarantee: Guarantee, request: DeviceRequest) -> bool:
    if (guarantee.classes == TPU.classes) != (request.unit == TPU.unit):
        return False
    typed = guarantee.types and request.types
    alike = any(may_be_alike(one, other) for one in guarantee.types for other in request.types)
    return (alike or not typed) and (request.shares or request.count <= guarantee.gpus)


def _sizes(guarantee: Guarantee, missing: list[SeatSize], request: DeviceRequest) -> list[int]:
    """A cell that has never been seated is divided as the gang's pods are."""
    if missing:
        return [each.gpus for each in missing]
    size = guarantee.gpus if guarantee.link or guarantee.level == "node" else 1 if request.shares else request.count
    whole, rest = divmod(guarantee.gpus, size)
    return [size] * whole + [rest] * bool(rest)


def _as_pod(guarantee: Guarantee, gpus: int, pod: PodRequirements) -> PodRequirements:
    """A seat on a node that both the guarantee and the pod accept."""
    own, seat = pod.rules, guarantee.rules
    rules = replace(seat, selector=(*seat.selector, *own.selector), affinity=own.affinity)
    rules = replace(rules, demands=(*seat.demands, *own.demands))
    request = DeviceRequest(gpus, types=guarantee.types or pod.gpus.types, classes=pod.gpus.classes[:1], undivided=True)
    return PodRequirements(pod.requests if gpus >= pod.gpus.count else (), request, rules)
