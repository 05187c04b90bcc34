"""Ends the pods that are terminating on an unreachable node, whose kubelet cannot, where a job is waiting for that.

A Job with a pod failure policy replaces only pods that have ended, so those are failed. Kubeflow's operators give a
replacement the lost pod's name, so those are removed. A StatefulSet's stay: it promises never to run one pod twice.
"""

import logging
import time

from berth.cache.cluster import Cluster
from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.scheduler.writes import attempt, delete_pod
from berth.translate.objects.core import Pod, pod_path, seconds
from berth.translate.workloads.operators.job import owning_job
from berth.translate.workloads.operators.kubeflow import TrainingJob

log = logging.getLogger(__name__)

_STUCK_SECONDS = 30


def holds_up_its_job(cluster: Cluster, pod: Pod) -> bool:
    if not pod.metadata.deletion_timestamp:
        return False
    if owning_job(pod):
        return bool(not pod.finished and (job := cluster.pods.owners.job_of(pod)) and job.failure_rules)
    workload = cluster.pods.owners.named_by(pod)
    # With no grace period left, only a finalizer keeps it.
    return (
        isinstance(workload, TrainingJob) and not workload.finished and pod.metadata.deletion_grace_period_seconds > 0
    )


async def end_if_stuck(api: Api, cluster: Cluster, pod: Pod) -> None:
    node = cluster.nodes.items.get(pod.spec.node_name)
    unreachable = node and any(each.key == "node.kubernetes.io/unreachable" for each in node.spec.taints)
    if not unreachable or time.time() <= seconds(pod.metadata.deletion_timestamp) + _STUCK_SECONDS:
        return
    if owning_job(pod):
        status = {"phase": "Failed", "reason": "NodeLost", "message": f"{pod.spec.node_name} is unreachable."}
        patch = {"metadata": {"uid": pod.metadata.uid}, "status": status}
        await attempt(api, "PATCH", f"{pod_path(pod)}/status", patch, STRATEGIC_PATCH)
    elif cluster.settings.evicts:
        try:
            await delete_pod(api, pod, 0)
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
