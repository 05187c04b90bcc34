"""Divides each job into pods, in the same way for every policy."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from berth.engine.devices.free_resources import FreeDevices, FreeResources
from berth.engine.placement.fit import room_slots
from berth.model.gang import PodRequirements, PodSet
from berth.model.node_rules import NodeRules, Taint, Toleration
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.translate.nodes.vendors import GPU_VENDORS


class Pods(NamedTuple):
    sets: tuple[PodSet, ...]
    """Like pods, and then one smaller pod if they leave a remainder."""
    fit_cells: bool
    """Whether the tenant's own cells could hold them, if they were empty."""

    @property
    def gpus(self) -> int:
        return sum(each.requirements.gpus.count * each.pods for each in self.sets)

    def each(self) -> list[PodRequirements]:
        return [each.requirements for each in self.sets for _ in range(each.pods)]


class _Place(NamedTuple):
    """An empty node, or an empty seat on one."""

    free: tuple[tuple[str, int], ...]
    cards: FreeDevices
    taints: tuple[Taint, ...]

    def slots(self, requirements: PodRequirements) -> int:
        welcome = all(map(requirements.rules.tolerates, self.taints))
        return room_slots(FreeResources(dict(self.free), self.cards), requirements) if welcome else 0


class Sizer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._nodes = Counter(
            _Place(tuple(host.allocatable.items()), FreeDevices.unused(host.devices), host.taints)
            for host in fleet.nodes.values()
        )
        self._seats = {
            tenant: Counter(
                _Place(tuple(room.free.items()), room.cards, node.taints) for node, room in fleet.largest_seats[tenant]
            )
            for tenant in fleet.tenants
        }
        self._known: dict[TraceJob, Pods | None] = {}

    def pods(self, job: TraceJob) -> Pods | None:
        """None if no division of it fits even an empty cluster."""
        ask = job._replace(id="", submit=0, duration=0, priority=0, user="", max_runtime=0)
        if ask not in self._known:
            own = self._seats.get(job.tenant, Counter())
            self._known[ask] = self._divide(ask, own, fit_cells=True) or self._divide(ask, self._nodes, fit_cells=False)
        return self._known[ask]

    def _divide(self, job: TraceJob, places: Counter[_Place], fit_cells: bool) -> Pods | None:
        """As the trace says, if these places hold that. Otherwise into the fewest pods: whole nodes, and the rest."""
        rules = NodeRules(tolerations=tuple(dict.fromkeys(self._tolerations(job))))

        def pod(gpus: int) -> PodRequirements:
            return replace(job.requirements(gpus), rules=rules)

        node_sizes = {len(pool) for place in places for pool in place.cards.devices.pools.values()}
        sizes = sorted({min(job.gpus, size) for size in node_sizes} if job.gpus else {0}, reverse=True)
        if job.pods and not job.gpus % job.pods:
            sizes.insert(0, job.gpus // job.pods)
        for size in sizes:
            number, rest = divmod(job.gpus, size) if size else (job.pods or 1, 0)
            like = PodSet(pod(size), number)
            slots = {place: place.slots(like.requirements) for place in places}
            spare = sum(slots[place] * count for place, count in places.items()) - number
            if spare >= 0 and not rest:
                return Pods((like,), fit_cells)
            if spare > 0 or (spare == 0 and any(place.slots(pod(slots[place] * size + rest)) for place in places)):
                return Pods((like, PodSet(pod(rest), 1, order=1)), fit_cells)
        return None

    def _tolerations(self, job: TraceJob) -> Iterable[Toleration]:
        """A trace has none, so a job gets those that it needs to reach GPUs and its tenant's cells."""
        if job.gpus:
            yield from (Toleration(vendor.resource) for vendor in GPU_VENDORS)
        if tenant := self._fleet.tenants.get(job.tenant):
            yield from (each for cell in tenant.cells for each in cell.rules.tolerations)
