"""What can be asked of the engine. No answer changes a later decision."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import inf

import numpy as np

from berth.engine.actions.context import Context
from berth.engine.actions.plan import Plan
from berth.engine.arrays import Mask
from berth.engine.cycle.counts import Counts
from berth.engine.cycle.departures import Departures
from berth.engine.cycle.gang_scheduler import GangScheduler
from berth.engine.cycle.holds import Holds, Nomination
from berth.engine.cycle.maintenance import Maintenance
from berth.engine.cycle.pending_reasons import Explainer
from berth.engine.cycle.queue import Queue
from berth.engine.devices.free_resources import FreeResources
from berth.engine.fairness.departments import by_model
from berth.engine.fairness.limits import Limit
from berth.engine.guarantees.bookings import Bookings
from berth.engine.guarantees.cell_reports import CellReports
from berth.engine.guarantees.checkpoint import record_of
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tenant_status import shortfalls_of, status_of
from berth.engine.placement import fit
from berth.engine.placement.fit_errors import rows_that_could_serve
from berth.engine.state.assignment import Assignment
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import Layout, View
from berth.model.calendar import Window
from berth.model.gang import Gang, Group, PodRequirements
from berth.model.node_info import Device, NodeInfo
from berth.model.reasons import Reason
from berth.model.tenant import CellRecord, Guarantee, ModelUse, PastUse, SeatSize, Tenant, TenantStatus
from berth.model.topology import Level


class Questions:
    """The part of `Engine` that only reads. Ask once `decide` has nothing more to do."""

    _cluster: ClusterState
    _seat_map: SeatMap
    _context: Context
    _cell_reports: CellReports
    _bookings: Bookings
    _maintenance: Maintenance
    _queue: Queue
    _holds: Holds
    _departures: Departures
    _scheduler: GangScheduler
    _explainer: Explainer

    def why(self, key: str) -> Reason | None:
        return self._explainer.why(key)

    def in_the_way(self, key: str) -> list[Assignment]:
        """Pods whose end would bring the gang nearest to starting."""
        return self._explainer.in_the_way(key)

    def in_turn(self) -> list[Gang]:
        """The gangs that wait, as they would borrow. Last come those that no room would let start."""
        ready = (self._scheduler.waiting[key] for key in self._queue.in_turn())
        blocked = (gang for gang in self._scheduler.waiting.values() if gang.blocked)
        return [*ready, *sorted(blocked, key=lambda gang: (gang.created, gang.key))]

    def held_devices(self) -> dict[str, set[int]]:
        """By node, the devices that are kept for gangs which wait, and that no pod is on."""
        held: dict[str, set[int]] = {}
        kept = (each for key in self._departures.keeping for each in self._departures.kept(key))
        for assignment in (*(each for key in self._holds for each in self._holds.reserved(key)), *kept):
            used = {gpu for other in self.assignments_on(assignment.node) for gpu in other.gpus}
            held.setdefault(assignment.node, set()).update(set(assignment.gpus) - used)
        return {node: gpus for node, gpus in held.items() if gpus}

    def kept_nodes(self) -> set[str]:
        """Those that seat a cell, run a guaranteed gang, or have room that is kept for a gang."""
        cluster, seat_map = self._cluster, self._seat_map
        gangs = {*seat_map.guaranteed, *self._holds, *self._departures.keeping}
        return seat_map.nodes_with_seats() | {a.node for key in gangs for a in cluster.of_gang(key)}

    def unseated_cells(self, tenant: str) -> list[tuple[Guarantee, list[SeatSize]]]:
        """Each with the seats that have no node. A cell that has not been divided into seats has none."""
        cells = self._seat_map.cells[tenant]
        short = (cell for cell in cells if not cell.retiring and cell.seated_gpus < cell.guarantee.gpus)
        return [(cell.guarantee, [seat.size for seat in cell.seats if not seat.node]) for cell in short]

    def shortfalls_of_guarantees_from(self, start: float) -> dict[str, list[str]]:
        """By tenant."""
        cells = self._seat_map.cells
        short = {t: shortfalls_of((c for c in cells[t] if c.guarantee.start == start), self._seat_map) for t in cells}
        return {tenant: problems for tenant, problems in short.items() if problems}

    def firm_holds(self) -> dict[str, Plan]:
        """The gangs whose held room is sure to be ready soon, each with who is still in its way."""
        nominated = {key: hold.plan for key, hold in self._holds.items() if isinstance(hold, Nomination)}
        plans = self._scheduler.reservations.firm() | self._scheduler.seat_holds.firm() | nominated
        return {key: plan.as_of(self._cluster.assignments) for key, plan in plans.items()}

    def rows_that_could_serve(self, group: Group) -> Mask:
        """The nodes that such a gang could use once they were empty. No row is set if it could never start."""
        rows = [rows_that_could_serve(self._cluster.empty_view, group, each) for each in group.pod_sets()]
        usable: Mask = np.logical_or.reduce(rows) & all(each.any() for each in rows)
        return usable

    def waiting_gangs(self) -> Collection[Gang]:
        return self._scheduler.as_asked.values()

    def running_gangs(self) -> Iterator[tuple[str, list[Assignment]]]:
        """Those that have a pod on a node."""
        return ((key, pods) for key in self._cluster.gangs() if (pods := self.assignments_of(key)))

    def is_waiting(self, key: str) -> bool:
        return key in self._scheduler.waiting

    def keeps_room(self, gang: str) -> bool:
        return gang in self._departures.keeping

    def main_gang(self, gang: str) -> str | None:
        return self._cluster.main_gang.get(gang)

    def optional_members(self, gang: str) -> Collection[str]:
        return self._cluster.optional_members.get(gang, ())

    def tenant_status(self, tenant: str) -> TenantStatus:
        reports, earmarked = self._cell_reports.of(tenant), self._bookings.earmarks.nodes
        return status_of(tenant, self._seat_map, reports, earmarked, self._context.borrowed.in_use(tenant))

    def borrowing_limits(self, tenant: str) -> Sequence[Limit]:
        """Its own, and its departments'."""
        return self._context.limits.on(tenant)

    def past_use(self, tenant: str) -> PastUse:
        return self._context.fair_share.past_use(tenant)

    def has_hold_on(self, node: str) -> bool:
        return any(each.reserved for each in self._cluster.on(node))

    def counts(self) -> Counts:
        scheduler = self._scheduler
        return Counts(self._context.fair_share.users(), scheduler.seat_holds.stored(), *scheduler.reservations.stored())

    def use_by_model(self, tenant: str) -> dict[str, ModelUse]:
        """Of its own gangs that run. Room that is held for one is neither used nor borrowed yet."""
        departments = self._context.departments
        amounts = departments.seated(tenant), departments.used(tenant), self._context.borrowed.running(tenant)
        seated, used, borrowed = map(by_model, amounts)
        models = sorted({*seated, *used, *borrowed})
        return {each: ModelUse(seated[each], max(0, used[each] - borrowed[each]), borrowed[each]) for each in models}

    @property
    def now(self) -> float:
        return self._cluster.now

    @property
    def next_date(self) -> float:
        """When a guarantee or a maintenance window next begins or ends."""
        return min(self._bookings.next_date, self._maintenance.next_change)

    @property
    def has_known_ends(self) -> bool:
        """Whether any room is sure to be freed, by a date, a max-runtime or an eviction."""
        return self.next_date < inf or bool(self._cluster.with_runtime_limit or self.firm_holds())

    @property
    def windows(self) -> Mapping[str, Window]:
        return self._maintenance.windows

    @property
    def levels(self) -> tuple[Level, ...]:
        return self._cluster.levels

    @property
    def nodes(self) -> Mapping[str, NodeInfo]:
        return self._cluster.nodes

    @property
    def devices(self) -> Collection[Device]:
        """One of each kind in the cluster."""
        return self._cluster.layout.devices

    @property
    def tenants(self) -> Mapping[str, Tenant]:
        """With the guarantees that are in force."""
        return self._seat_map.tenants

    @property
    def dated_tenants(self) -> Mapping[str, Tenant]:
        """With their guarantees of every date."""
        return self._bookings.tenants

    @property
    def layout(self) -> Layout:
        """A new object after each change to the nodes."""
        return self._cluster.layout

    @property
    def reshapes(self) -> int:
        """Counts the changes to the nodes, but not those to taints, or to labels that name no domain."""
        return self._cluster.reshapes

    @property
    def free_view(self) -> View:
        """What is free on each node, in the order of the network. It is valid until the next fact or decision."""
        return self._cluster.view

    def assignment(self, uid: str) -> Assignment | None:
        """Of a pod that is bound, or is being bound, as are those of `assignments_on` and `assignments_of`."""
        assignment = self._cluster.assignments.get(uid)
        return assignment if assignment and assignment.has_pod else None

    def nominated_node(self, uid: str) -> str | None:
        return assignment.node if (assignment := self.nomination(uid)) else None

    def nomination(self, uid: str) -> Assignment | None:
        """Where a pod that waits will go once its gang's victims have left."""
        assignment = self._cluster.assignments.get(uid)
        if assignment and assignment.reserved and isinstance(self._holds.get(assignment.gang or ""), Nomination):
            return assignment
        return None

    def nominations_on(self, node: str) -> list[Assignment]:
        return [assignment for assignment in self._cluster.on(node) if self.nomination(assignment.uid)]

    def assignments_on(self, node: str) -> list[Assignment]:
        return [assignment for assignment in self._cluster.on(node) if assignment.has_pod]

    def assignments_of(self, gang: str) -> list[Assignment]:
        return [assignment for assignment in self._cluster.of_gang(gang) if assignment.has_pod]

    def borrows(self, assignment: Assignment) -> bool:
        return self._seat_map.borrows(assignment)

    def in_seat(self, uid: str) -> bool:
        """Whether the pod runs on devices that are guaranteed to its tenant."""
        return uid in self._seat_map.seat_of

    def cells(self, tenant: str) -> list[tuple[Guarantee, CellRecord]]:
        """Where each of the tenant's cells is now. Idle seats move as gangs need them."""
        return [(cell.guarantee, record_of(cell, self._seat_map)) for cell in self._seat_map.cells[tenant]]

    def seat_resources(self, tenant: str) -> list[tuple[NodeInfo, FreeResources]]:
        """Each of the tenant's seats: its node, and what it offers when it is empty."""
        return [(self.nodes[seat.node or ""], self._seat_map.carried(seat)) for seat in self._seat_map.seats(tenant)]

    def largest_node_memory(self, requirements: PodRequirements) -> int:
        """Among the nodes that could run such a pod if they were empty; 0 if there are none."""
        empty = self._cluster.empty_view
        return int(empty.free("memory")[fit.slots(empty, requirements) > 0].max(initial=0))

    def slots(self, requirements: PodRequirements, empty: bool = False) -> dict[str, int]:
        """By node, how many such pods fit now, or would if it were empty. Rules about other pods are left out."""
        view = self._cluster.empty_view if empty else self.free_view
        counts, nodes = fit.slots(view, requirements), self.layout.nodes
        return {nodes[row].name: int(counts[row]) for row in (counts > 0).nonzero()[0].tolist()}
