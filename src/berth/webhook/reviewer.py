"""Applies the admission rules to one request, with the facts that they need."""

from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from berth.engine.core import Engine
from berth.kube.api import Api, ApiError
from berth.manifests.admission import admit, check_workload
from berth.manifests.cluster import Cluster
from berth.manifests.jobs import owning_job
from berth.manifests.kinds import KINDS
from berth.manifests.operators import owner_key
from berth.manifests.roster import Post, roster_of
from berth.manifests.schema import Job, Object, Part, Pod, VirtualCluster, from_document, from_json
from berth.manifests.teams import Teams
from berth.mirror import VIRTUAL_CLUSTERS
from berth.model.errors import BadInput
from berth.webhook.patch import json_patch

_T = TypeVar("_T")
_O = TypeVar("_O", bound=Object)


class Request(Part):
    uid: str
    object: dict[str, Any]
    namespace: str = "default"

    def read(self, kind: type[_O]) -> _O:
        if self.object.get("kind") != kind.__name__:
            raise BadInput(f"this path reviews only a {kind.__name__}; check the webhook's configuration")
        item = from_document(self.object, kind)
        item.metadata.namespace = self.namespace
        return item


class _Listing(Part):
    items: list[msgspec.Raw]


class Reviewer:
    """Each method returns what the response has to add to "allowed", or raises BadInput to refuse."""

    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster

    async def mutate(self, request: Request) -> dict[str, object]:
        pod = request.read(Pod)
        job, post = await self._job_of(pod), await self._post_of(pod)
        admitted = await self._judge(lambda cluster: admit(pod, job, cluster, post))
        response: dict[str, object] = {"warnings": admitted.warnings}
        if patch := json_patch(request.object, pod, admitted.pod):
            response |= {"patchType": "JSONPatch", "patch": b64encode(msgspec.json.encode(patch)).decode()}
        return response

    async def validate(self, request: Request) -> dict[str, object]:
        job = request.read(Job)
        return {"warnings": await self._judge(lambda cluster: check_workload(job, cluster))}

    async def _job_of(self, pod: Pod) -> Job | None:
        """Asked for, because a Job's first pods can arrive before a watch would tell of it."""
        if not (owner := owning_job(pod)):
            return None
        job = await self._get(Job, pod.metadata.namespace, owner.name)
        return job if job and job.metadata.uid == owner.uid else None

    async def _post_of(self, pod: Pod) -> Post | None:
        workload = await self._get(*key) if (key := owner_key(pod)) else None
        return roster_of(workload, [pod], lambda _: None).posts.get(pod.identity) if workload else None

    async def _get(self, kind: type[_O], namespace: str, name: str) -> _O | None:
        path = f"{KINDS[kind].path(quote(namespace, safe=''))}/{quote(name, safe='')}"
        try:
            return from_json(await self._api.request("GET", path), kind)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def _judge(self, rule: Callable[[Cluster], _T]) -> _T:
        """A refusal is final, so it must not come of a VirtualCluster that the watch has yet to deliver."""
        self._cluster.inventory.sync()
        with suppress(BadInput):
            return rule(self._cluster)
        return rule(self._with(await self._virtual_clusters()))

    async def _virtual_clusters(self) -> list[VirtualCluster]:
        try:
            listing = from_json(await self._api.request("GET", VIRTUAL_CLUSTERS), _Listing)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return []
            raise
        items = []
        for item in listing.items:
            with suppress(BadInput):  # The mirror logs it.
                items.append(from_json(bytes(item), VirtualCluster))
        return items

    def _with(self, items: list[VirtualCluster]) -> Cluster:
        """The mirrored cluster is left to its watch, which by now may be ahead of this list."""
        known = self._cluster.teams.items
        cluster = copy(self._cluster)
        if {item.metadata.name: item.spec for item in items} != {name: item.spec for name, item in known.items()}:
            cluster.teams = Teams(Engine(), cluster.settings)
            for item in items:
                with suppress(BadInput):
                    cluster.teams.put(item)
        return cluster
