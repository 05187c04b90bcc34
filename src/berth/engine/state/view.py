"""Capacity laid out for searching."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, lru_cache

import numpy as np

from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.devices.free_resources import FreeDevices, FreeResources
from berth.engine.state.affinity_index import AffinityIndex
from berth.engine.state.node_filter import NodeFilter
from berth.engine.state.state_table import StateTable
from berth.engine.state.topology_tree import Tree
from berth.model.node_info import Device, NodeInfo
from berth.model.topology import NVLINK_DOMAIN, Level, Path

_SPARE_STATES = 2048
_MOST_TABLES = 256
_FEW_RESOURCES = 12
_MOST_COLUMNS = 8
_MOST_SHORTAGES = 16_384
_RECENT_WRITES = 8
"""Beyond this many rows, to work out a whole column costs less than to look at each."""

_UNKNOWN = -1


class Layout:
    """Places in tree order. Views that differ only in what they count as free share one."""

    def __init__(
        self,
        levels: tuple[Level, ...],
        paths: Sequence[Path],
        nodes: Sequence[NodeInfo],
        affinity_index: AffinityIndex,
    ) -> None:
        self.tree = _shared_tree(levels, tuple(paths))
        self._levels, self.nodes = levels, nodes
        self.affinity_index = affinity_index
        self.node_filter = NodeFilter(nodes)
        self.rows_of: dict[str, list[int]] = {}
        for row, node in enumerate(nodes):
            self.rows_of.setdefault(node.name, []).append(row)

    def with_nodes(self, edited: Iterable[NodeInfo]) -> "Layout":
        """A copy in which these nodes have other labels or taints, but the same devices and place in the network."""
        nodes, other, relabelled = list(self.nodes), copy(self), set[str]()
        for node in edited:
            for row in self.rows_of[node.name]:
                relabelled.update(key for key, _ in node.labels.items() ^ nodes[row].labels.items())
                nodes[row] = node
        other.nodes, other.node_filter = nodes, self.node_filter.with_nodes(nodes, relabelled)
        return other

    @cached_property
    def devices(self) -> frozenset[Device]:
        """One of each kind."""
        return frozenset(gpu for each in {node.devices for node in self.nodes} for gpu in each.gpus)

    @cached_property
    def models(self) -> tuple[str, ...]:
        return tuple(sorted({gpu.model for gpu in self.devices} - {""}))

    @cached_property
    def in_nvlink_rack(self) -> Mask:
        """The rows whose GPUs NVLink joins to other nodes', and are of a model that is to be had only so."""
        level = next((each for each in self._levels if each.name == NVLINK_DOMAIN), None)
        domains = [level.domain(node.labels) if level else "" for node in self.nodes]
        nodes = Counter(domain for _, domain in set(zip((node.name for node in self.nodes), domains, strict=True)))
        joined = [bool(domain) and nodes[domain] > 1 for domain in domains]
        if not any(joined):
            return np.zeros(len(joined), bool)
        models = [{gpu.model for gpu in node.devices.gpus} for node in self.nodes]
        elsewhere = {model for own, in_rack in zip(models, joined, strict=True) if not in_rack for model in own}
        return np.array([in_rack and own.isdisjoint(elsewhere) for own, in_rack in zip(models, joined, strict=True)])


# A tenant's layout is made again whenever one of its seats moves, but its tree stays the same.
_shared_tree = lru_cache(maxsize=64)(Tree)


class View:
    """One row for each place, in tree order, with its free room in columns.

    A search reads whole columns, so its cost hardly grows with the cluster. Changes made inside `scratch`
    are undone when it ends.
    """

    def __init__(self, layout: Layout, rooms: list[FreeResources]) -> None:
        self.rooms = rooms
        self.take_up(layout)
        self.rows_with_ports = {row for row, room in enumerate(self.rooms) if room.ports}
        self._columns: dict[str, Ints] = {}
        self._resources: set[str] = set()
        """Those for which it, or a copy of it, has needed a column."""
        self._by_room: dict[Hashable, Ints] = {}
        self._journal: list[tuple[int, FreeResources]] | None = None
        self._writes = 0
        self._written: list[int] = []
        """The rows of the last few writes."""
        self._number_states()

    def __len__(self) -> int:
        return len(self.rooms)

    def free(self, resource: str) -> Ints:
        if resource not in self._columns:
            column = np.array([max(0, room.free.get(resource, 0)) for room in self.rooms], np.int64)
            has_many = len(self._columns) >= _FEW_RESOURCES
            if has_many and not column.any() and not any(resource in room.free for room in self.rooms):
                return column  # Not kept: pods can name any number of resources that no node has.
            self._columns[resource] = column
            self._resources.add(resource)
        return self._columns[resource]

    def measure(self, key: Hashable, of: Callable[[FreeDevices], float], rows: Ints | None = None) -> Floats:
        """`of` each row's cards. It is called once for each distinct state, and remembered under `key`."""
        values: Floats = self.measure_each(key, of, 1, rows)[0]
        return values

    def measure_each(
        self,
        key: Hashable,
        of: Callable[[FreeDevices], float | tuple[float, ...]],
        width: int,
        rows: Ints | None = None,
        edition: int = 0,
    ) -> Floats:
        """The same, with an array for each of several measures. A new `edition` replaces what was remembered."""
        table = self._tables.get(key)
        if table is None or table.edition != edition:
            if len(self._tables) > _MOST_TABLES:
                self._tables.clear()
            table = self._tables[key] = StateTable(width, edition)
        return table.look_up(self._state_of if rows is None else self._state_of[rows], self._states, of)

    def runs(self, rows: Ints, resources: Iterable[str]) -> Ints:
        """The positions in `rows` at which the cards or these resources change, with its start and its end."""
        is_edge = np.zeros(len(rows) + 1, bool)
        is_edge[0] = is_edge[-1] = True
        for column in (self._state_of, *map(self.free, resources)):
            values = column[rows]
            is_edge[1:-1] |= values[1:] != values[:-1]
        return is_edge.nonzero()[0]

    def count(self, key: Hashable, of: Callable[[FreeResources], int], rows: Mask) -> Ints:
        """For what depends on more than a row's cards. It is remembered until the row changes. Other rows get 0."""
        if (column := self._by_room.get(key)) is None:
            if len(self._by_room) > _MOST_TABLES:
                self._by_room.clear()
            column = self._by_room[key] = np.full(len(self), _UNKNOWN)
        for row in np.flatnonzero(rows & (column == _UNKNOWN)).tolist():
            column[row] = of(self.rooms[row])
        return column * rows

    def take_up(self, layout: Layout) -> None:
        """Show a layout with as many rows, and leave their rooms as they are."""
        self.layout, self.tree, self.nodes, self.rows_of = layout, layout.tree, layout.nodes, layout.rows_of
        self.node_filter = layout.node_filter
        self._until_written: dict[Hashable, Ints] = {}
        self._shortages: dict[Hashable, tuple[int, int]] = {}
        """For each column that fell short: the number of writes by then, and the most that it added up to."""

    def column(self, key: Hashable, compute: Callable[[], Ints]) -> Ints:
        """It is remembered until any row changes, and so is read-only."""
        if (column := self._until_written.get(key)) is None:
            column = compute()
            column.flags.writeable = False
            if len(self._until_written) >= _MOST_COLUMNS:
                self._until_written.clear()
            self._until_written[key] = column
        return column

    def adds_up_to(
        self, needed: int, key: Hashable, column: Callable[[], Ints], at_most: Callable[[FreeResources], int]
    ) -> bool:
        """Whether the column does. A shortage is remembered, and only the rows written since can have made it up."""
        writes, total = self._shortages.get(key, (0, needed))
        if total < needed and (unseen := self._writes - writes) <= len(self._written):
            for row in self._written[len(self._written) - unseen :]:
                total += at_most(self.rooms[row])
        else:
            total = needed
        if total >= needed and (total := int(column().sum())) >= needed:
            return True
        if len(self._shortages) >= _MOST_SHORTAGES:
            self._shortages.clear()
        self._shortages[key] = self._writes, total
        return False

    def rearrange(self, layout: Layout, rooms: list[FreeResources]) -> None:
        """Show as many other places. What has been measured is kept."""
        self.take_up(layout)
        for row, room in enumerate(rooms):
            self.set(row, room)

    def with_rooms(self, rooms: Mapping[int, FreeResources]) -> "View":
        return self.copy_with(rooms) if rooms else self

    def copy_with(self, rooms: Mapping[int, FreeResources]) -> "View":
        """A copy in which these rows differ. What has been measured is shared."""
        other = copy(self)
        other.rooms, other.rows_with_ports, other._state_of = (
            [*self.rooms],
            {*self.rows_with_ports},
            self._state_of.copy(),
        )
        other._columns, other._journal = {name: self.free(name).copy() for name in self._resources}, None
        other._by_room = {key: column.copy() for key, column in self._by_room.items()}
        other._written, other._until_written, other._shortages = [], {}, {}
        for row, room in rooms.items():
            other._write(row, room)
        return other

    def set(self, row: int, room: FreeResources) -> None:
        if room is self.rooms[row]:
            return
        if self._journal is not None:
            self._journal.append((row, self.rooms[row]))
        self._write(row, room)

    @contextmanager
    def scratch(self) -> Iterator[None]:
        outer, self._journal = self._journal, []
        try:
            yield
        finally:
            for row, room in reversed(self._journal):
                self._write(row, room)
            self._journal = outer

    def validate(self) -> None:
        for resource, column in self._columns.items():
            assert column.tolist() == [max(0, room.free.get(resource, 0)) for room in self.rooms], resource
        assert [self._states[state] for state in self._state_of] == [room.cards for room in self.rooms]
        assert self.rows_with_ports == {row for row, room in enumerate(self.rooms) if room.ports}

    def _write(self, row: int, room: FreeResources) -> None:
        self.rooms[row] = room
        self._writes += 1
        self._written.append(row)
        del self._written[:-_RECENT_WRITES]
        self._until_written.clear()
        for resource, column in self._columns.items():
            column[row] = max(0, room.free.get(resource, 0))
        for column in self._by_room.values():
            column[row] = _UNKNOWN
        (self.rows_with_ports.add if room.ports else self.rows_with_ports.discard)(row)
        if len(self._states) > len(self.rooms) + _SPARE_STATES:
            self._number_states()  # Shares of odd sizes would otherwise add states for ever.
        self._state_of[row] = self._number(room.cards)

    def _number_states(self) -> None:
        self._states: list[FreeDevices] = []
        self._numbers: dict[FreeDevices, int] = {}
        self._tables: dict[Hashable, StateTable] = {}
        self._state_of = np.array([self._number(room.cards) for room in self.rooms], np.int64)

    def _number(self, cards: FreeDevices) -> int:
        number = self._numbers.setdefault(cards, len(self._states))
        if number == len(self._states):
            self._states.append(cards)
        return number
