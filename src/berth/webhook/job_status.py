"""Keeps a Kubeflow operator from writing that a job has failed when it was only disrupted."""

import time
from collections.abc import Collection
from typing import Any

from berth.kube.api import ApiError
from berth.kube.events import timestamp
from berth.translate.admission.job_failures import has_unrecorded_disruption, is_only_disrupted
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.kubeflow import JOB_NAME, TrainingJob
from berth.webhook.creator import names_a_scheduler
from berth.webhook.lookup import Lookup
from berth.webhook.patch import Operation

_KINDS = {(kind.API_VERSION, kind.KIND): kind for kind in KINDS if issubclass(kind, TrainingJob)}


class OnlyDisrupted(Exception):
    """The operator is to try again."""


async def without_false_failure(
    lookup: Lookup, document: dict[str, Any], before: dict[str, Any], scheduler_names: Collection[str]
) -> list[Operation]:
    """The patch for a write of a job's status."""
    if not (kind := _KINDS.get((str(document.get("apiVersion")), str(document.get("kind"))))):
        return []
    job = from_document(document, kind)
    if not job.failure or from_document(before, kind).finished:
        return []
    meta, ours = job.metadata, names_a_scheduler(document.get("spec"), scheduler_names)
    try:
        pods = await lookup.labelled("pods", Pod, meta.namespace, {JOB_NAME: meta.name})
    except ApiError as error:
        if ours and error.transient_for_a_read:  # The operator will try again.
            raise
        return []
    pods, now = [pod for pod in pods if kind.owner_of(pod) == meta.name], time.time()
    ours = ours or any(pod.spec.scheduler_name in scheduler_names for pod in pods)
    if not (ours and is_only_disrupted(job, job.failure, pods, now)):
        return []
    stored = before.get("status") or {}
    stored = stored | {"replicaStatuses": stored.get("replicaStatuses") or {}}
    # The new counts are let through: the operator charges its backoffLimit for a failed pod that they lack.
    status = stored | {"replicaStatuses": document["status"].get("replicaStatuses") or {}}
    why = f"{kind.KIND} {meta.name} has lost a pod through no fault of its own, so Berth restarts it"
    if has_unrecorded_disruption(job, pods, now):
        status["conditions"] = _with_lost_pod(stored.get("conditions") or [], why)
    if status == stored:
        raise OnlyDisrupted(why)
    return [{"op": "add", "path": "/status", "value": status}]


def _with_lost_pod(conditions: list[dict[str, Any]], message: str) -> list[dict[str, Any]]:
    """It goes first, since kubectl shows the last condition as the job's state."""
    times = dict.fromkeys(("lastTransitionTime", "lastUpdateTime"), timestamp())
    lost = {"type": names.LOST_POD, "status": "True", "reason": "Disrupted", "message": message, **times}
    return [lost, *(each for each in conditions if each.get("type") != names.LOST_POD)]
