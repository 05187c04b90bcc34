"""What Berth writes on a pod as it binds it."""

from berth.cache.autoscaling.protected import protection_of
from berth.cache.cluster import Cluster
from berth.engine.state.assignment import Assignment
from berth.model.links import link_name
from berth.model.node_info import NodeDevices, NodeInfo
from berth.model.quantity import format_quantity
from berth.translate.nodes.vendors import TPU
from berth.translate.objects import names
from berth.translate.workloads.terms import write_terms


def bind_annotations(cluster: Cluster, assignment: Assignment) -> dict[str, str]:
    """What a restarted scheduler needs even if the Job is gone, and node details that a tenant may not read itself."""
    engine, policy, request = cluster.engine, assignment.policy, assignment.requirements.gpus
    node = engine.nodes.get(assignment.node) or NodeInfo(
        assignment.node, {}
    )  # If it has gone, the bind will not be sent.
    domains = (f"{level.name}={name}" for level in engine.levels if (name := level.domain(node.labels)))
    standing = cluster.capacity_class(assignment) if cluster.tenants.items else ""
    annotations = {
        names.STANDING: standing,
        names.RUN: cluster.run_notes.run_note(assignment, standing),
        names.IGNORED: "\n".join(cluster.pods.by_uid[assignment.uid].ignored),
        names.VIRTUAL_CLUSTER: policy.tenant,
        names.MAX_RUNTIME: policy.max_runtime and f"{policy.max_runtime}s",
        names.GPU_MEMORY: request.memory and format_quantity("memory", request.memory),
        names.PLACED: cluster.partial_gangs.sizes.get(assignment.gang or ""),
        names.TERMS: write_terms(cluster.pods.by_uid[assignment.uid]),
        names.DOMAINS: ",".join(domains),
    }
    annotations |= protection_of(cluster, cluster.pods.by_uid[assignment.uid])
    if assignment.gpus and request.unit != TPU.unit:
        annotations |= _devices(node.devices, assignment.gpus)
    return {key: str(value) for key, value in annotations.items() if value}


def _devices(devices: NodeDevices, gpus: tuple[int, ...]) -> dict[str, str]:
    if not all(map(devices.picks, gpus)):
        return {names.GPUS_CHOSEN_BY: "device-plugin"}
    link = devices.links and max(gpus) < len(devices.links) and devices.links.weakest(gpus)
    return {names.GPUS: ",".join(map(str, gpus)), names.WEAKEST_LINK: link_name(link) if link else ""}
