"""The workloads and PodGroups that cannot be read for now, and what that means for their pods."""

from collections.abc import Iterator
from dataclasses import dataclass

from berth.cache.owners import OwnerCache
from berth.model.reasons import OwnerUnknown
from berth.translate.objects.core import Object
from berth.translate.workloads.compat.context import GroupKey
from berth.translate.workloads.operators import owner_key
from berth.translate.workloads.pod_info import PodInfo


@dataclass(frozen=True)
class OwnerUnreadable(OwnerUnknown):
    cause: str
    whole_kind: bool
    """Then its pods are not evicted either. One bad object earns no such protection, as a tenant could write one."""

    def __str__(self) -> str:
        return f"The gang's terms come from {self.owner}, which Berth cannot read: {self.cause}"


class Unreadable:
    def __init__(self, owners: OwnerCache) -> None:
        self._owners = owners
        self.causes: dict[type[Object] | GroupKey, str] = {}
        """By kind, or by one object's kind, namespace and name."""

    def objects(self, kind: type[Object]) -> set[GroupKey]:
        return {key for key in self.causes if isinstance(key, tuple) and key[0] is kind}

    def reason(self, info: PodInfo) -> OwnerUnreadable | None:
        for key in self._read_with(info) if self.causes else ():
            kind, _, name = key
            if cause := self.causes.get(kind) or self.causes.get(key):
                return OwnerUnreadable(f"{kind.KIND} {name}", cause, kind in self.causes)
        return None

    def concerns(self, info: PodInfo, subject: type[Object] | GroupKey) -> bool:
        return any(subject in (key, key[0]) for key in self._read_with(info))

    def _read_with(self, info: PodInfo) -> Iterator[GroupKey]:
        yield from filter(None, (owner_key(info.pod), self._owners.parent_key(info.pod)))
        yield from info.pod_groups
