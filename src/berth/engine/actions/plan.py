"""What an action proposes for one gang. Making a plan changes nothing; `cycle.commit` carries one out."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from berth.engine.actions.proposal import Proposal
from berth.engine.guarantees.seat_map import SeatMove
from berth.engine.state.assignment import Assignment
from berth.model.gang import Gang


class Plan(NamedTuple):
    proposal: Proposal
    blockers: Sequence[Assignment] = ()
    """Pods, and other gangs' holds, that must be gone before it fits."""
    guaranteed: bool = False
    """The gang is to run in its tenant's cells. Otherwise it borrows."""
    seat_moves: Sequence[SeatMove] = ()
    """They bring its seats to where its pods go, and give the idle seats that were there other devices."""
    demoted: Sequence[str] = ()
    """Gangs of the same tenant that lose their cells to it."""

    @property
    def clear(self) -> bool:
        """Only other gangs' holds are in its way, and those are cancelled at once."""
        return all(assignment.reserved for assignment in self.blockers)

    @property
    def victims(self) -> list[str]:
        return list(dict.fromkeys(a.gang for a in self.blockers if a.gang and a.running))

    @property
    def ready(self) -> float:
        """When its blockers will have ended at the latest, if nobody evicts them."""
        return max((assignment.ends for assignment in self.blockers if not assignment.leaving), default=0)

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(sorted({placement.node for placement in self.proposal}))

    def as_asked_by(self, gang: Gang) -> "Plan":
        """For a plan that was made with narrower requirements than the gang's own."""
        pod_sets = {pod_set.order: pod_set for pod_set in gang.group.pod_sets()}
        return self._replace(proposal=[each._replace(pod_set=pod_sets[each.pod_set.order]) for each in self.proposal])

    def as_of(self, assignments: Mapping[str, Assignment]) -> "Plan":
        """With the pods that are still in its way, as they are now."""
        blockers = (assignments.get(assignment.uid) for assignment in self.blockers if not assignment.reserved)
        return self._replace(blockers=[each for each in blockers if each and not each.reserved])


Planner: TypeAlias = Callable[[Gang], Plan | None]
