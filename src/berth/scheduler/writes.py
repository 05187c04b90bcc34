"""Writes to a pod or a workload that the scheduler has in its cache."""

import logging
from collections.abc import Mapping

from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.kube.events import Subject, tell
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod, pod_path
from berth.translate.workloads.kinds import KINDS

log = logging.getLogger(__name__)


def subject_of(item: Object) -> Subject:
    meta, kind = item.metadata, type(item)
    return Subject(kind.KIND, meta.name, meta.uid, meta.namespace, KINDS[kind].api_version)


async def tell_of(api: Api, item: Object, reason: str, message: str) -> None:
    await tell(api, subject_of(item), reason, message)


async def attempt(api: Api, method: str, path: str, body: object, content_type: str) -> bool:
    """For a write that is made again if it is still needed. Returns whether it succeeded.

    It outwaits an overloaded server, since a caller that cannot suspend a workload goes on to evict its pods.
    """
    while True:
        try:
            await api.request(method, path, body, content_type=content_type)
            return True
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
            if not error.overloaded:
                return False


async def delete_pod(api: Api, pod: Pod, grace: int | None = None) -> None:
    """A deletion cannot carry the leader's term, so that is first put on the pod for the chart's policy to check."""
    path, only_if = pod_path(pod), {"uid": pod.metadata.uid}
    if api.term:
        patch = {"metadata": {**only_if, "annotations": {names.DELETED_IN_TERM: str(api.term.number)}}}
        await api.request("PATCH", path, patch, content_type=MERGE_PATCH)
    await api.request("DELETE", path, {"gracePeriodSeconds": grace, "preconditions": only_if})


async def amend(
    api: Api,
    item: Object,
    annotations: Mapping[str, str | None],
    spec: Mapping[str, object] | None = None,
    *,
    if_unchanged: bool = False,
) -> bool:
    """An annotation whose value is None is removed."""
    meta = item.metadata
    only_if = {"resourceVersion": meta.resource_version} if if_unchanged else {"uid": meta.uid}
    patch = {"metadata": {**only_if, "annotations": annotations}, **({"spec": spec} if spec else {})}
    return await attempt(api, "PATCH", f"{KINDS[type(item)].path(meta.namespace)}/{meta.name}", patch, MERGE_PATCH)
