"""PodGroups of every kind, and which pods name each."""

from collections.abc import Sequence

from berth.translate.objects.core import Object
from berth.translate.workloads.compat.context import GroupKey


class PodGroups:
    """`put` and `drop` return the UIDs of the pods that must be read again."""

    def __init__(self) -> None:
        self.items: dict[GroupKey, Object] = {}
        self._users: dict[GroupKey, dict[str, None]] = {}
        self._named: dict[str, Sequence[GroupKey]] = {}

    def put(self, group: Object) -> list[str]:
        key = _key(group)
        before, self.items[key] = self.items.get(key), group
        same = before is not None and _rules(before) == _rules(group)
        return [] if same else list(self._users.get(key, ()))

    def drop(self, group: Object) -> list[str]:
        self.items.pop(_key(group), None)
        return list(self._users.get(_key(group), ()))

    def note(self, uid: str, keys: Sequence[GroupKey]) -> None:
        for key in set(self._named.pop(uid, ())):
            del self._users[key][uid]
            if not self._users[key]:
                del self._users[key]
        if keys:
            self._named[uid] = keys
            for key in keys:
                self._users.setdefault(key, {})[uid] = None


def _rules(group: Object) -> object:
    """Koordinator keeps some of them in annotations."""
    return getattr(group, "spec", None), group.metadata.annotations


def _key(group: Object) -> GroupKey:
    return type(group), group.metadata.namespace, group.metadata.name
