"""The facts: which nodes exist, and which pods are assigned to them."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from berth.engine.arrays import Floats
from berth.engine.devices.free_resources import FreeResources
from berth.engine.state.affinity_index import AffinityIndex
from berth.engine.state.assignment import TRANSITIONS, Assignment, State, presume_devices, room_left
from berth.engine.state.change_log import ChangeLog, Watcher
from berth.engine.state.transactions import Transaction, UndoLog
from berth.engine.state.view import Layout, View
from berth.model.gang import SchedulingPolicy
from berth.model.node_info import NodeInfo
from berth.model.topology import Level, Path, path_of

_MOST_DERIVED = 32
"""Each priority that preempts has views of its own. Those read least recently are dropped.

There can be as many again that began as a copy of another. They are cheap to make, and must not push out the rest.
"""

_Column: TypeAlias = Callable[[NodeInfo], float | Sequence[float]]


class _Derived(NamedTuple):
    reshapes: int
    values: View | Floats
    of: Callable[[NodeInfo], FreeResources] | _Column
    stale: Watcher
    is_copy: bool


class ClusterState:
    """Assignments are kept apart from nodes, so the order in which the two arrive changes nothing.

    Views and columns are derived node by node, and brought up to date only when they are read.
    """

    def __init__(self) -> None:
        self.now = 0.0
        """In seconds. The shell tells the time, since the engine reads no clock."""
        self.changes = ChangeLog()
        self.undo = UndoLog(self.changes)
        self.affinity_index = AffinityIndex()
        self.levels: tuple[Level, ...] = ()
        self.nodes: dict[str, NodeInfo] = {}
        self.reshapes = 0
        """Counts the changes to the levels and nodes, but not those to taints, or to labels that name no domain."""
        self.assignments: dict[str, Assignment] = {}
        self.priorities: Counter[tuple[str | None, int]] = Counter()
        """Berth's assignments, counted by tenant and priority."""
        self.with_runtime_limit = 0
        """How many assignments have a max-runtime."""
        self.allowed_disruptions: Mapping[str, int] = {}
        """By disruption budget, as its status says."""
        self.main_gang: dict[str, str] = {}
        """For a gang that is an optional member of another: that other."""
        self.optional_members: dict[str, dict[str, None]] = {}
        self._evicting: Counter[str] = Counter()
        self._with_budgets: dict[str, Assignment] = {}
        self._on: dict[str, dict[str, Assignment]] = {}
        self._outsiders: dict[str, dict[str, Assignment]] = {}
        self._gangs: dict[str, dict[str, Assignment]] = {}
        self._kept: dict[str, dict[str, Assignment]] = {}
        self._with_mixed_policies: set[str] = set()
        """Gangs whose members have, or have had, more than one."""
        self._paths: dict[str, Path] = {}
        self._layout: Layout | None = None
        self._edited: dict[str, NodeInfo] = {}
        """The nodes that keep their rows in the layout, which has yet to take in their labels and taints."""
        self._derived: dict[Hashable, _Derived] = {}
        self._unchecked: set[str] = set()

    def transaction(self) -> Transaction:
        return Transaction(self.undo)

    def set_levels(self, levels: tuple[Level, ...]) -> None:
        self.levels = levels
        self._paths = {name: path_of(levels, node.labels) for name, node in self.nodes.items()}
        self._reshape()

    def put_node(self, node: NodeInfo) -> None:
        before, self.nodes[node.name] = self.nodes.get(node.name), node
        was_at, self._paths[node.name] = self._paths.get(node.name), path_of(self.levels, node.labels)
        stays = was_at == self._paths[node.name]
        if before and stays and replace(before, labels=node.labels, taints=node.taints) == node:
            self._edited[node.name] = node
        else:
            self._reshape()
        self._unchecked.add(node.name)
        self.changes.touch(node.name)
        self.changes.trim()

    def drop_node(self, name: str) -> None:
        del self.nodes[name], self._paths[name]
        self._reshape()
        self.changes.touch(name)

    def observe(self, assignment: Assignment) -> None:
        """Record what someone else reports. Its devices are not trusted until `check_devices` has run."""
        self.put(assignment)
        self._unchecked.add(assignment.node)

    def forget(self, assignment: Assignment) -> None:
        """Release a pod that has gone. One that was seen before there was room for it may need its devices."""
        self.release(assignment.uid)
        if any(other.recorded is not None for other in self.on(assignment.node)):
            self._unchecked.add(assignment.node)

    def check_devices(self) -> None:
        for name in sorted(self._unchecked & self.nodes.keys()):
            for assignment in presume_devices(self.nodes[name], (a for a in self.on(name) if a.has_pod)):
                self.put(assignment)
        self._unchecked.clear()

    def put(self, assignment: Assignment) -> None:
        before = self.assignments.get(assignment.uid)
        was = before.state if before else None
        assert assignment.state is was or assignment.state in TRANSITIONS[was], (assignment, was)
        self._set(assignment.uid, assignment)

    def release(self, uid: str) -> None:
        self._set(uid, None)

    def on(self, node: str) -> Collection[Assignment]:
        return self._on[node].values() if node in self._on else ()

    def outsiders_on(self, node: str) -> Collection[Assignment]:
        return self._outsiders[node].values() if node in self._outsiders else ()

    def of_gang(self, gang: str | None) -> Collection[Assignment]:
        return self._gangs[gang].values() if gang in self._gangs else ()

    def kept_by(self, gang: str) -> Collection[Assignment]:
        return self._kept[gang].values() if gang in self._kept else ()

    def policies_of(self, gang: str | None) -> Collection[SchedulingPolicy]:
        """Its members nearly always have one, and to look at them all for each of them would be quadratic."""
        if gang in self._with_mixed_policies:
            return {assignment.policy for assignment in self.of_gang(gang)}
        return [next(reversed(self._gangs[gang].values())).policy] if gang in self._gangs else []

    def gangs(self) -> Collection[str]:
        return self._gangs.keys()

    def set_main_gang(self, gang: str, main: str | None) -> None:
        if main != self.main_gang.get(gang):  # What it costs to evict a gang includes its optional members.
            for assignment in islice(self.of_gang(gang), 1):
                self.changes.touch(assignment.node)
        if before := self.main_gang.pop(gang, None):
            _discard(self.optional_members, before, gang)
        if main:
            self.main_gang[gang] = main
            self.optional_members.setdefault(main, {})[gang] = None

    def with_optional_members(self, gang: str) -> list[str]:
        """The gangs that an eviction of this one ends."""
        return [gang, *self.optional_members.get(gang, ())]

    def disruptions_left(self, budget: str) -> int:
        """A budget's status does not yet show the evictions that have been decided but not made."""
        return max(0, self.allowed_disruptions.get(budget, 0) - self._evicting[budget])

    def overspent_budgets(self, gangs: Iterable[str]) -> list[str]:
        """The disruption budgets that would refuse to let all of these gangs be evicted."""
        if not self._with_budgets:
            return []
        ended = {each for gang in gangs for each in self.with_optional_members(gang)}
        spent = Counter(
            budget for gang in sorted(ended) for a in self.of_gang(gang) if a.running for budget in a.budgets
        )
        return [budget for budget, pods in spent.items() if pods > self.disruptions_left(budget)]

    def gangs_with_budgets(self) -> dict[str, set[str]]:
        """For each disruption budget, the gangs that it covers."""
        gangs: dict[str, set[str]] = {}
        for assignment in self._with_budgets.values():
            for budget in assignment.budgets if assignment.running else ():
                gangs.setdefault(budget, set()).add(assignment.gang or "")
        return gangs

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            places = self._places()
            nodes = [self.nodes[name] for _, name in places]
            self._layout = Layout(self.levels, [path for path, _ in places], nodes, self.affinity_index)
        elif self._edited:
            self._layout = self._layout.with_nodes(self._edited.values())
        else:
            return self._layout
        self._edited.clear()
        self.affinity_index.set_own(self._layout.nodes)
        return self._layout

    @property
    def view(self) -> View:
        """The whole cluster's free room."""
        return self.view_of("free", self.free_room)

    @property
    def empty_view(self) -> View:
        return self.view_of("empty", lambda node: room_left(node, ()))

    def free_room(self, node: NodeInfo) -> FreeResources:
        return room_left(node, self.on(node.name))

    def view_of(
        self,
        key: Hashable,
        room_of: Callable[[NodeInfo], FreeResources],
        like: Callable[[], tuple[View, Iterable[int]]] | None = None,
    ) -> View:
        """`like` gives another view, and the only rows in which this one may differ from it."""
        layout = self.layout
        derived = self._recall(key)
        if like and (derived is None or derived.reshapes != self.reshapes):
            other, rows = like()
            view = other.copy_with({row: room_of(layout.nodes[row]) for row in rows})
            derived = self._keep(key, view, room_of, is_copy=True)
        elif derived is None or derived.reshapes != self.reshapes:
            known = _still_true(derived) if derived else {}
            rooms = [known.get(node.name) or room_of(node) for node in layout.nodes]
            derived = self._keep(key, View(layout, rooms), room_of)
        assert isinstance(derived.values, View)
        if derived.values.layout is not layout:
            derived.values.take_up(layout)
        for name in derived.stale.take():
            for row in layout.rows_of.get(name, ()):
                derived.values.set(row, room_of(layout.nodes[row]))
        return derived.values

    def column_of(self, key: Hashable, value_of: _Column) -> Floats:
        layout = self.layout
        derived = self._recall(key)
        if derived is None or derived.reshapes != self.reshapes:
            derived = self._keep(key, np.array([*map(value_of, layout.nodes)], float), value_of)
        assert not isinstance(derived.values, View)
        for name in derived.stale.take():
            for row in layout.rows_of.get(name, ()):
                derived.values[row] = value_of(layout.nodes[row])
        return derived.values

    def forget_derived(self) -> None:
        while self._derived:
            self.changes.unwatch(self._derived.popitem()[1].stale)

    def validate(self) -> None:
        assert self._paths == {name: path_of(self.levels, node.labels) for name, node in self.nodes.items()}
        assert list(self.layout.nodes) == [self.nodes[name] for _, name in self._places()]
        assert {a.uid: a for node in self._on for a in self.on(node) if a.node == node} == self.assignments
        outsiders = {uid: assignment for uid, assignment in self.assignments.items() if assignment.outsider}
        assert {a.uid: a for node in self._outsiders for a in self.outsiders_on(node)} == outsiders
        ours = {uid: assignment for uid, assignment in self.assignments.items() if assignment.gang}
        assert {a.uid: a for gang in self._gangs for a in self.of_gang(gang) if a.gang == gang} == ours
        assert all(list(self.kept_by(g)) == [a for a in self.of_gang(g) if a.kept] for g in (*self._gangs, *self._kept))
        assert all(set(self.policies_of(gang)) == {a.policy for a in self.of_gang(gang)} for gang in self._gangs)
        assert self.priorities == Counter((a.policy.tenant, a.policy.priority) for a in ours.values())
        counted = {
            a.uid: a
            for affinity, some in self.affinity_index.residents.items()
            for a in some.values()
            if a.requirements.affinity == affinity
        }
        assert counted == {
            uid: assignment for uid, assignment in self.assignments.items() if assignment.requirements.affinity
        }
        for key, derived in self._derived.items():
            if isinstance(derived.values, View):
                derived.values.validate()
                stale = derived.stale.peek()
                for node, room in zip(derived.values.nodes, derived.values.rooms, strict=True):
                    assert node.name in stale or room == derived.of(node), (key, node.name)

    def _places(self) -> list[tuple[Path, str]]:
        return sorted((path, name) for name, path in self._paths.items())

    def _reshape(self) -> None:
        self._layout = None
        self.reshapes += 1

    def _recall(self, key: Hashable) -> _Derived | None:
        if derived := self._derived.pop(key, None):
            self._derived[key] = derived
        return derived

    def _keep(
        self,
        key: Hashable,
        values: View | Floats,
        of: Callable[[NodeInfo], FreeResources] | _Column,
        is_copy: bool = False,
    ) -> _Derived:
        alike = [each for each, derived in self._derived.items() if derived.is_copy == is_copy]
        if key in self._derived:
            self.changes.unwatch(self._derived[key].stale)
        elif len(alike) >= _MOST_DERIVED:
            self.changes.unwatch(self._derived.pop(alike[0]).stale)
        self._derived[key] = _Derived(self.reshapes, values, of, self.changes.watch(), is_copy)
        return self._derived[key]

    def _set(self, uid: str, assignment: Assignment | None) -> None:
        before = self.assignments.get(uid)
        self.undo.record(lambda: self._write(uid, before))
        self._write(uid, assignment)

    def _write(self, uid: str, assignment: Assignment | None) -> None:
        self.affinity_index.replace(self.assignments.get(uid), assignment)
        if before := self.assignments.pop(uid, None):
            # An assignment that is only updated keeps its place, which settles who was first on a device.
            if not assignment or assignment.node != before.node:
                _discard(self._on, before.node, uid)
                self.changes.touch(before.node)
            if before.budgets:
                del self._with_budgets[uid]
                self._evicting -= Counter(before.budgets if before.state is State.EVICTING else ())
            if before.outsider:
                _discard(self._outsiders, before.node, uid)
            if before.gang:
                _discard(self._gangs, before.gang, uid)
                if before.kept:
                    _discard(self._kept, before.gang, uid)
                if before.gang not in self._gangs:
                    self._with_mixed_policies.discard(before.gang)
                self.with_runtime_limit -= before.policy.max_runtime > 0
                priority = before.policy.tenant, before.policy.priority
                self.priorities[priority] -= 1
                if not self.priorities[priority]:
                    del self.priorities[priority]
        if assignment:
            self.assignments[uid] = self._on.setdefault(assignment.node, {})[uid] = assignment
            self.changes.touch(assignment.node)
            if assignment.budgets:
                self._with_budgets[uid] = assignment
                self._evicting.update(assignment.budgets if assignment.state is State.EVICTING else ())
            if assignment.outsider:
                self._outsiders.setdefault(assignment.node, {})[uid] = assignment
            if assignment.gang:
                members = self._gangs.setdefault(assignment.gang, {})
                if members and next(reversed(members.values())).policy != assignment.policy:
                    self._with_mixed_policies.add(assignment.gang)
                members[uid] = assignment
                if assignment.kept:
                    self._kept.setdefault(assignment.gang, {})[uid] = assignment
                self.with_runtime_limit += assignment.policy.max_runtime > 0
                self.priorities[assignment.policy.tenant, assignment.policy.priority] += 1


def _still_true(derived: _Derived) -> dict[str, FreeResources]:
    """One changed node makes a new layout, but leaves the others' rooms as they were."""
    assert isinstance(derived.values, View)
    stale, rows = derived.stale.peek(), zip(derived.values.nodes, derived.values.rooms, strict=True)
    return {node.name: room for node, room in rows if node.name not in stale}


def _discard(index: dict[str, dict[str, Any]], key: str, uid: str) -> None:
    del index[key][uid]
    if not index[key]:
        del index[key]
