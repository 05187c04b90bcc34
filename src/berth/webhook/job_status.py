"""Keeps a Kubeflow operator from writing that a job has failed when it was only disrupted."""

import time
from collections.abc import Collection
from typing import Any

from berth.translate.admission.job_failures import is_only_disrupted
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
    meta = job.metadata
    pods = await lookup.labelled("pods", Pod, meta.namespace, {JOB_NAME: meta.name})
    pods = [pod for pod in pods if kind.owner_of(pod) == meta.name]
    ours = any(pod.spec.scheduler_name in scheduler_names for pod in pods)
    if not (ours or names_a_scheduler(document.get("spec"), scheduler_names)):
        return []
    if not is_only_disrupted(job, job.failure, pods, time.time()):
        return []
    # The new counts are let through: the operator charges its backoffLimit for a failed pod that they lack.
    status = before.get("status") or {}
    counts = document["status"].get("replicaStatuses") or {}
    if counts == (status.get("replicaStatuses") or {}):
        raise OnlyDisrupted(f"{kind.KIND} {meta.name} has lost a pod through no fault of its own, so Berth restarts it")
    return [{"op": "add", "path": "/status", "value": status | {"replicaStatuses": counts}}]
