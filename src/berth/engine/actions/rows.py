"""What a search for victims runs over: the cluster's nodes, or one tenant's seats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from berth.engine.actions.reprieve import Price
from berth.engine.arrays import Floats
from berth.engine.devices.free_resources import FreeResources
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tenant_views import TenantView
from berth.engine.state.assignment import Assignment, room_left
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import View
from berth.model.gang import SchedulingPolicy
from berth.model.node_info import NodeInfo


class Candidates(NamedTuple):
    """The assignments that a search may count as gone."""

    key: Hashable
    """Views are cached under it, so equal keys must mean the same assignments."""
    may_go: Callable[[Assignment], bool]
    like: "Callable[[], tuple[Candidates, Iterable[int]]] | None" = None
    """Others that many tenants share, and the only nodes, by row, on which these differ from them."""

    def only(self, key: Hashable, keep: Callable[[Assignment], bool]) -> "Candidates":
        """Fewer of those that run. Holds, and pods that are leaving, cost nothing and so remain."""
        return Candidates((self.key, key), lambda a: self.may_go(a) and (not a.running or keep(a)))

    def among(self, gangs: Set[str]) -> "Candidates":
        return self.only(("among", frozenset(gangs)), lambda assignment: assignment.gang in gangs)

    def besides(self, gangs: Set[str]) -> "Candidates":
        return self.only(("besides", frozenset(gangs)), lambda assignment: assignment.gang not in gangs)

    def with_policy(self, key: Hashable, keep: Callable[[SchedulingPolicy], bool]) -> "Candidates":
        return self.only(key, lambda assignment: keep(assignment.policy))


HOLDS = Candidates("holds", lambda assignment: assignment.reserved)


class Rows(ABC):
    seats: Sequence[Seat] = ()
    """If the rows are seats."""

    @abstractmethod
    def view(self, candidates: Candidates) -> View:
        """With the candidates gone."""

    @abstractmethod
    def room(self, row: int, may_go: Callable[[Assignment], bool]) -> FreeResources: ...

    @abstractmethod
    def occupants(self, row: int) -> Iterable[Assignment]: ...

    @abstractmethod
    def rows_of(self, assignment: Assignment) -> Iterable[int]: ...

    @abstractmethod
    def summaries(self, candidates: Candidates, price: Price) -> Floats:
        """What `price` makes of each row's candidates."""


@dataclass(frozen=True)
class NodeRows(Rows):
    cluster: ClusterState
    key: Hashable = "all"
    """Names `usable` in the cache of views."""
    usable: Callable[[NodeInfo, FreeResources], FreeResources] = lambda _, room: room
    """Takes from a node's room what the gang may not have."""
    exceptions: Mapping[str, Callable[[FreeResources], FreeResources]] = field(default_factory=dict)
    """By node, what takes the place of `usable`. It is not cached, so it may depend on the gang."""

    def except_on(self, exceptions: Mapping[str, Callable[[FreeResources], FreeResources]]) -> "NodeRows":
        return replace(self, exceptions=exceptions)

    def view(self, candidates: Candidates) -> View:
        plain = replace(self, exceptions={}) if self.exceptions else self
        view = self.cluster.view_of(
            (self.key, candidates.key),
            lambda node: plain._room(node, candidates.may_go),
            partial(plain._view_like, candidates.like) if candidates.like else None,
        )
        rows = (view.rows_of[node][0] for node in self.exceptions)
        return view.with_rooms({row: self.room(row, candidates.may_go) for row in rows})

    def room(self, row: int, may_go: Callable[[Assignment], bool]) -> FreeResources:
        return self._room(self.cluster.layout.nodes[row], may_go)

    def occupants(self, row: int) -> Iterable[Assignment]:
        return self.cluster.on(self.cluster.layout.nodes[row].name)

    def rows_of(self, assignment: Assignment) -> Iterable[int]:
        return self.cluster.layout.rows_of.get(assignment.node, ())

    def summaries(self, candidates: Candidates, price: Price) -> Floats:
        return self.cluster.column_of(
            (type(price).__name__, candidates.key),
            lambda node: price.summarise(filter(candidates.may_go, self.cluster.on(node.name))),
        )

    def _view_like(self, like: Callable[[], tuple[Candidates, Iterable[int]]]) -> tuple[View, Iterable[int]]:
        others, rows = like()
        return self.view(others), rows

    def _room(self, node: NodeInfo, may_go: Callable[[Assignment], bool]) -> FreeResources:
        room = room_left(node, (assignment for assignment in self.cluster.on(node.name) if not may_go(assignment)))
        return self.exceptions[node.name](room) if node.name in self.exceptions else self.usable(node, room)


class SeatRows(Rows):
    """A seat's occupants are its tenant's own pods. Borrowers do not count."""

    def __init__(self, seat_map: SeatMap, own: TenantView) -> None:
        self._seat_map, self._view, self.seats = seat_map, own.view, own.seats

    def view(self, candidates: Candidates) -> View:
        rows = (row for row in range(len(self.seats)) if any(map(candidates.may_go, self.occupants(row))))
        return self._view.with_rooms({row: self.room(row, candidates.may_go) for row in rows})

    def room(self, row: int, may_go: Callable[[Assignment], bool]) -> FreeResources:
        return self._seat_map.room(self.seats[row], without={a.uid for a in self.occupants(row) if may_go(a)})

    def occupants(self, row: int) -> Iterable[Assignment]:
        return self._seat_map.users(self.seats[row])

    def rows_of(self, assignment: Assignment) -> Iterable[int]:
        seat = self._seat_map.seat_of.get(assignment.uid)
        return self._view.rows_of.get(seat.node or "", ()) if seat else ()

    def summaries(self, candidates: Candidates, price: Price) -> Floats:
        return np.array([price.summarise(filter(candidates.may_go, self.occupants(n))) for n in range(len(self.seats))])
