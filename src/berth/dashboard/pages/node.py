"""One node: who has each device, and the links between them."""

from berth.dashboard.visit import NotFound, Visit
from berth.translate.status.workload_report import Report, Worker

_ENDED = "Succeeded", "Failed"


async def show(visit: Visit, name: str) -> dict[str, object]:
    detail = visit.detail
    node = next((each for each in detail.nodes if each.name == name), None)
    if not node and detail.nodes:
        raise NotFound(f"Berth has no node {name}. It may have been removed; see the cluster's map.")
    pods: list[tuple[Report, Worker]] = [
        (job, pod) for job in visit.jobs for pod in job.pods if pod.node == name and pod.phase not in _ENDED
    ]
    return {
        "name": name,
        "node": node,
        "hardware": node and detail.hardware[node.hardware],
        "states": [detail.states[each] for each in node.devices] if node else [],
        "pods": pods,
    }
