"""What a department is entitled to: the sum of the guarantees in its subtree, by model."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import NamedTuple

from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tally import Tally
from berth.engine.state.assignment import Assignment
from berth.model.gang import MILLI_GPU, Group, milli_gpus
from berth.model.node_info import Device
from berth.model.tenant_tree import TenantTree


class Entitlement(NamedTuple):
    """A gang would leave its department within its sum, on any of these models."""

    department: str
    models: frozenset[str]


class Shield(NamedTuple):
    """The borrowers that one tenant cannot displace, since their department is within its sum."""

    key: Hashable
    covers: Callable[[Assignment], bool]


_NO_SHIELD = Shield(None, lambda _: False)


class Departments:
    def __init__(self, seat_map: SeatMap) -> None:
        self._seat_map, self._cluster = seat_map, seat_map.cluster
        self._tree: TenantTree | None = None
        self._used = Tally(self._cluster, _is_in_use, lambda a: a.policy.tenant)
        self._held = Tally(self._cluster, lambda a: a.reserved, lambda a: a.policy.tenant)
        self._seated: dict[str, tuple[object, Counter[Device]]] = {}
        self._spare: dict[str, tuple[object, Counter[Device]]] = {}
        self.nominated: set[str] = set()
        """The gangs that will start once their victims have gone."""

    @property
    def tree(self) -> TenantTree:
        if self._tree is None:
            self._tree = TenantTree({name: tenant.parent for name, tenant in self._seat_map.tenants.items()})
        return self._tree

    def tenants_changed(self) -> None:
        self._tree = None
        self._seated.clear()
        self._spare.clear()

    def seated(self, tenant: str) -> Counter[Device]:
        """The healthy devices that stand behind its own guarantees, in thousandths."""
        version = self._seat_map.versions[tenant], self._cluster.reshapes
        if tenant not in self._seated or self._seated[tenant][0] != version:
            nodes, devices = self._cluster.nodes, Counter[Device]()
            for seat in self._seat_map.seats(tenant):
                gpus = nodes[seat.node].devices.gpus if seat.node in nodes and not seat.cell.retiring else ()
                devices.update({gpu: MILLI_GPU * n for gpu, n in Counter(_healthy(gpus, seat.gpus)).items()})
            self._seated[tenant] = version, devices
        return self._seated[tenant][1]

    def used(self, tenant: str) -> Counter[Device]:
        """By its own gangs, whether they are guaranteed or borrow."""
        return self._used.devices(tenant)

    def held(self, tenant: str) -> Counter[Device]:
        """For its gangs that wait."""
        return self._held.devices(tenant)

    def spare(self, department: str) -> Counter[Device]:
        """Its sum, less what its subtree uses. Negative where it uses more."""
        subtree = self.tree.departments[department]
        version = self._used.version, self._cluster.reshapes, [self._seat_map.versions[each] for each in subtree]
        if department not in self._spare or self._spare[department][0] != version:
            spare = Counter[Device]()
            for tenant in subtree:
                spare.update(self.seated(tenant))
                spare.subtract(self.used(tenant))
            self._spare[department] = version, spare
        return self._spare[department][1]

    def beyond_its_sum(self, department: str) -> float:
        """What its subtree borrows from outside, in thousandths of a card."""
        spare = self.spare(department)
        parts = {gpu.model: gpu.part for gpu in spare}
        return sum(-left * parts[model] for model, left in by_model(spare).items() if left < 0)

    def take_changed(self) -> set[str]:
        """The departments whose subtree's use may have changed."""
        tenants = self._used.take_changed() if self.tree.departments else ()
        return {each for tenant in tenants for each in self.tree.departments_of(tenant)}

    def entitlements(self, tenant: str | None, group: Group) -> list[Entitlement]:
        """From the root down."""
        if not self.tree.departments:
            return []
        found = (self._entitlement(each, group) for each in self.tree.departments_of(tenant) if group.devices)
        return [each for each in found if each.models]

    def shield_against(self, tenant: str | None) -> Shield:
        if not (others := self.tree.departments.keys() - self.tree.departments_of(tenant)):
            return _NO_SHIELD
        left = {each: by_model(self.spare(each)) for each in others}
        within = frozenset((each, model) for each in left for model, n in left[each].items() if n >= 0)
        holds = frozenset(
            gang
            for each in others
            for tenant in self.tree.departments[each]
            for gang in self._held.gangs(tenant)
            if _fits(self._size_of(gang), left[each])
        )

        @cache
        def covers_gang(gang: str | None, owner: str | None) -> bool:
            departments = others.intersection(self.tree.departments_of(owner)) if within else ()
            models = self._size_of(gang) if departments else ()
            return bool(models) and any(all((each, model) in within for model in models) for each in departments)

        return Shield(
            (within, holds), lambda a: a.gang in holds if a.reserved else covers_gang(a.gang, a.policy.tenant)
        )

    def would_take_back(self, victims: Iterable[str], tenant: str | None) -> bool:
        """Whether a gang that is evicted for this tenant would be entitled to evict in turn, and so on for ever."""
        lost: dict[str, list[Counter[str]]] = {}
        for gang in victims if self.tree.departments else ():
            for department in set(self._departments_of_gang(gang)) - set(self.tree.departments_of(tenant)):
                lost.setdefault(department, []).append(self._size_of(gang))
        for department, sizes in lost.items():
            left = by_model(self.spare(department))
            left.update(sum(sizes, Counter()))
            if any(_fits(size, left) for size in sizes):
                return True
        return False

    def _entitlement(self, department: str, group: Group) -> Entitlement:
        spare = self.spare(department)
        left, asked = by_model(spare), [(each.requirements.gpus, each.pods) for each in group.pod_sets()]
        for gang in self.nominated:
            if department in self._departments_of_gang(gang):
                left.subtract(self._size_of(gang))

        def is_enough(gpu: Device) -> bool:
            needed = sum(pods * ask.count * milli_gpus(ask, gpu) for ask, pods in asked)
            return needed <= left[gpu.model] and all(ask.accepts(gpu) for ask, _ in asked if ask.count)

        return Entitlement(department, frozenset(gpu.model for gpu in spare if is_enough(gpu)))

    def _departments_of_gang(self, gang: str) -> tuple[str, ...]:
        member = next(iter(self._cluster.of_gang(gang)), None)
        return self.tree.departments_of(member.policy.tenant) if member else ()

    def _size_of(self, gang: str | None) -> Counter[str]:
        """By model, in thousandths."""
        nodes, size = self._cluster.nodes, Counter[str]()
        for pod in (each for each in self._cluster.of_gang(gang) if each.node in nodes):
            for gpu in _healthy(nodes[pod.node].devices.gpus, pod.gpus):
                size[gpu.model] += milli_gpus(pod.requirements.gpus, gpu)
        return size


def _fits(size: Counter[str], left: Counter[str]) -> bool:
    return bool(size) and all(n <= left[model] for model, n in size.items())


def _is_in_use(assignment: Assignment) -> bool:
    return bool(assignment.gang) and not assignment.leaving and not assignment.reserved


def by_model(devices: Counter[Device]) -> Counter[str]:
    totals = Counter[str]()
    for gpu, amount in devices.items():
        totals[gpu.model] += amount
    return totals


def _healthy(gpus: tuple[Device, ...], indices: Iterable[int]) -> Iterable[Device]:
    return (gpus[index] for index in indices if index < len(gpus) and gpus[index].healthy)
