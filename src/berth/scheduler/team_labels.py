"""Labels each team's namespaces, so that their admission policies hold even while VirtualClusters cannot be listed."""

import asyncio
import logging
import time

from berth.cache.cluster import Cluster
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.translate.objects import names
from berth.translate.objects.core import Namespace

log = logging.getLogger(__name__)

_MOST_WRITES = 32
_EVERY_SECONDS = 1
_RETRY_SECONDS = 30
_LONGEST_VALUE = 63


class TeamLabeller:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster
        self._due = 0.0
        self._refused: dict[str, float] = {}
        """By namespace, when to try again."""

    async def write(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _EVERY_SECONDS
        self._refused = {name: until for name, until in self._refused.items() if until > now}
        teams = {
            namespace: team[:_LONGEST_VALUE].rstrip(".-")
            for team, namespaces in sorted(self._cluster.tenants.namespaces.items(), reverse=True)
            for namespace in namespaces
        }
        existing = (each.metadata for each in self._cluster.objects(Namespace))
        outdated = (meta.name for meta in existing if meta.labels.get(names.TEAM_LABEL) != teams.get(meta.name))
        due = [name for name in outdated if name not in self._refused][:_MOST_WRITES]
        await asyncio.gather(*(self._label(name, teams.get(name)) for name in due))

    async def _label(self, namespace: str, team: str | None) -> None:
        patch = {"metadata": {"labels": {names.TEAM_LABEL: team}}}
        try:
            await self._api.request("PATCH", f"/api/v1/namespaces/{namespace}", patch, content_type=MERGE_PATCH)
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
                self._refused[namespace] = time.monotonic() + _RETRY_SECONDS
