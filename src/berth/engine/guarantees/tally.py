"""Adds up the devices that some assignments have, by tenant or by user, and looks only at nodes that have changed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from berth.engine.state.assignment import Assignment
from berth.engine.state.cluster_state import ClusterState
from berth.model.gang import milli_gpus
from berth.model.node_info import Device

Key = TypeVar("Key", bound=Hashable)


class _Use(NamedTuple):
    """A node's cards, and those of its assignments that count."""

    gpus: tuple[Device, ...] = ()
    assignments: tuple[Assignment, ...] = ()

    def besides(self, other: "_Use") -> "_Use":
        same = set(map(id, other.assignments)) if self.gpus is other.gpus else ()
        return _Use(self.gpus, tuple([each for each in self.assignments if id(each) not in same]))


_NO_USE = _Use()


class Tally(Generic[Key]):
    def __init__(
        self, cluster: ClusterState, counts: Callable[[Assignment], bool], key_of: Callable[[Assignment], Key]
    ) -> None:
        self._cluster, self._counts, self._key_of = cluster, counts, key_of
        self._touched = cluster.changes.watch()
        self._on: dict[str, _Use] = {}
        self._devices: dict[Key, Counter[Device]] = defaultdict(Counter)
        self._held_or_leaving: dict[Key, Counter[Device]] = defaultdict(Counter)
        self._gangs: dict[Key, Counter[str]] = defaultdict(Counter)
        self._in_use: Counter[Key] = Counter()
        self._changed: set[Key] = set()
        self._version = 0

    def devices(self, key: Key) -> Counter[Device]:
        """In thousandths of each device. Holds count, or two of them could pass a limit together."""
        self.catch_up()
        return self._devices.get(key, Counter())

    def running(self, key: Key) -> Counter[Device]:
        """In thousandths of each device, without the holds and the pods that are leaving."""
        return self.devices(key) - self._held_or_leaving.get(key, Counter())

    def in_use(self, key: Key) -> int:
        """In thousandths of a card, without the holds."""
        self.catch_up()
        return self._in_use[key]

    def gangs(self, key: Key) -> set[str]:
        self.catch_up()
        return set(self._gangs.get(key, ()))

    @property
    def version(self) -> int:
        """Grows whenever a total may have changed."""
        self.catch_up()
        return self._version

    def take_changed(self) -> set[Key]:
        self.catch_up()
        changed, self._changed = self._changed, set()
        return changed

    def catch_up(self) -> None:
        for node in self._touched.take():
            before, now = self._on.pop(node, _NO_USE), self._use_of(node)
            if now.assignments:
                self._on[node] = now
            if now.assignments or before.assignments:
                self._count(now.besides(before), 1)
                self._count(before.besides(now), -1)

    def validate(self) -> None:
        self.catch_up()
        devices: dict[Key, Counter[Device]] = {}
        for gpus, assignments in map(self._use_of, self._cluster.nodes):
            for each in assignments:
                for gpu in (gpus[g] for g in each.gpus if g < len(gpus)):
                    devices.setdefault(self._key_of(each), Counter())[gpu] += milli_gpus(each.requirements.gpus, gpu)
        assert devices == {key: counts for key, counts in self._devices.items() if counts}

    def _use_of(self, name: str) -> _Use:
        node = self._cluster.nodes.get(name)
        if node is None or not node.devices.gpus:
            return _NO_USE
        return _Use(node.devices.gpus, tuple(filter(self._counts, self._cluster.on(name))))

    def _count(self, use: _Use, sign: int) -> None:
        for assignment in use.assignments:
            self._version += 1
            self._changed.add(key := self._key_of(assignment))
            _add(self._gangs[key], assignment.gang or "", sign)
            for gpu, alike in groupby([use.gpus[g] for g in assignment.gpus if g < len(use.gpus)]):
                amount, times = milli_gpus(assignment.requirements.gpus, gpu), sign * len(list(alike))
                _add(self._devices[key], gpu, times * amount)
                if assignment.reserved or assignment.leaving:
                    _add(self._held_or_leaving[key], gpu, times * amount)
                if not assignment.reserved:
                    _add(self._in_use, key, times * round(amount * gpu.part))


def _add(counts: Counter[Key], key: Key, amount: int) -> None:
    if total := counts.get(key, 0) + amount:
        counts[key] = total
    else:
        counts.pop(key, None)
