"""Tells a Kubeflow job that has failed from one that was only disrupted.

The training operator counts a pod as failed from the moment that it is being deleted, and with `restartPolicy: Never`
fails its job for good. The scheduler sees the same deletion no sooner, so it cannot be relied on to suspend the job
first. But the operator's verdict is a write, and that passes through admission.
"""

from collections.abc import Sequence

from berth.translate.objects import names
from berth.translate.objects.core import Condition, Pod, seconds
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.restarts import disruption_of, exceeded_its_share, is_lost, lost_a_peer

_FOR_A_POD = "replica(s) failed"
"""What the training operator says when it fails a job for a pod that it has not deleted itself."""

_RESTART_SECONDS = 600
"""Failed pods stay until Berth restarts their gang. Under `--no-evict` it never does."""


def is_only_disrupted(job: Workload, failure: Condition, pods: Sequence[Pod], now: float) -> bool:
    """`pods` are the job's, as they are now. The operator may have judged by some that have since gone."""
    if (deadline := job.deadline) and deadline.since + deadline.seconds <= now:
        return False
    if any(_awaits_restart(pod, now) for pod in pods):  # Its peers may have crashed for want of it.
        return True
    if now < job.disrupted_at + _RESTART_SECONDS and any(_stays_failed(pod) and lost_a_peer(pod, job) for pod in pods):
        return True
    return _FOR_A_POD in failure.message and not any(_stays_failed(pod) or exceeded_its_share(pod) for pod in pods)


def has_unrecorded_disruption(job: Workload, pods: Sequence[Pod], now: float) -> bool:
    """The disrupted pod will be gone in a moment, while the peers that crash for want of it stay."""
    return any(_awaits_restart(pod, now) and not lost_a_peer(pod, job) for pod in pods)


def _awaits_restart(pod: Pod, now: float) -> bool:
    if not (is_lost(pod) and disruption_of(pod)):
        return False
    since = max(seconds(c.last_transition_time) for c in pod.status.conditions if c.type == names.DISRUPTION_TARGET)
    return bool(pod.metadata.deletion_timestamp) or now < since + _RESTART_SECONDS


def _stays_failed(pod: Pod) -> bool:
    return pod.status.phase == "Failed" and not pod.metadata.deletion_timestamp
