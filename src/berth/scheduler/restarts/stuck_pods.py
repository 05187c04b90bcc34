"""Fails a Job's pods that are terminating on an unreachable node.

A Job with a pod failure policy replaces only pods that have ended, and that node's kubelet cannot say so.
"""

import time

from berth.cache.cluster import Cluster
from berth.kube.api import STRATEGIC_PATCH, Api
from berth.scheduler.writes import attempt
from berth.translate.objects.core import Pod, pod_path, seconds

_STUCK_SECONDS = 30


def holds_up_its_job(cluster: Cluster, pod: Pod) -> bool:
    job = cluster.pods.owners.job_of(pod)
    return bool(pod.metadata.deletion_timestamp and not pod.finished and job and job.failure_rules)


async def fail_if_stuck(api: Api, cluster: Cluster, pod: Pod) -> None:
    node = cluster.nodes.items.get(pod.spec.node_name)
    unreachable = node and any(each.key == "node.kubernetes.io/unreachable" for each in node.spec.taints)
    if unreachable and time.time() > seconds(pod.metadata.deletion_timestamp) + _STUCK_SECONDS:
        status = {"phase": "Failed", "reason": "NodeLost", "message": f"{pod.spec.node_name} is unreachable."}
        patch = {"metadata": {"uid": pod.metadata.uid}, "status": status}
        await attempt(api, "PATCH", f"{pod_path(pod)}/status", patch, STRATEGIC_PATCH)
