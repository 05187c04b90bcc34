"""Lets optional members wait for their main gang's binds, which may be slow or never happen."""

import asyncio

from berth.cache.cluster import Cluster
from berth.cache.owners import is_placeholder

_POLL_SECONDS = 0.1


class MainGangs:
    def __init__(self, cluster: Cluster) -> None:
        self._engine, self._pods = cluster.engine, cluster.pods
        self._waits: dict[str, asyncio.Task[bool]] = {}
        """One for each gang, which all its optional members share."""

    def binds_of(self, gang: str) -> asyncio.Future[bool] | None:
        """None if no member is being bound. Otherwise it gives False if one of them loses its place instead."""
        if gang not in self._waits:
            if not (uids := [each.uid for each in self._engine.assignments_of(gang) if self._is_unbound(each.uid)]):
                return None
            self._waits[gang] = asyncio.create_task(self._wait(gang, uids))
        return asyncio.shield(self._waits[gang])

    def stop(self) -> None:
        for task in self._waits.values():
            task.cancel()

    async def _wait(self, gang: str, uids: list[str]) -> bool:
        try:
            while all(map(self._pods.assignment, uids)):
                if not (uids := list(filter(self._is_unbound, uids))):
                    return True
                await asyncio.sleep(_POLL_SECONDS)
            return False
        finally:
            del self._waits[gang]

    def _is_unbound(self, uid: str) -> bool:
        member = self._pods.by_uid.get(uid)
        return bool(member and member.active and not member.pod.spec.node_name and not is_placeholder(uid))
