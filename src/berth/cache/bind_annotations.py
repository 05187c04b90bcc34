"""What Berth writes on a pod as it binds it."""

from berth.cache.cluster import Cluster
from berth.engine.state.assignment import Assignment
from berth.model.links import link_name
from berth.model.node_info import TPU, NodeDevices, NodeInfo
from berth.model.quantity import format_quantity
from berth.translate.objects import names


def bind_annotations(cluster: Cluster, assignment: Assignment) -> dict[str, str]:
    """What a restart needs to know, even of a Job that is deleted first, and what a tenant cannot read on the node."""
    engine, terms, ask = cluster.engine, assignment.policy, assignment.requirements.gpus
    host = engine.nodes.get(assignment.node) or NodeInfo(
        assignment.node, {}
    )  # If it has gone, the bind will not be sent.
    domains = (f"{level.name}={name}" for level in engine.levels if (name := level.domain(host.labels)))
    annotations = {
        names.STANDING: cluster.teams.items and cluster.standing(assignment),
        names.IGNORED: "\n".join(cluster.workloads.members[assignment.uid].ignored),
        names.VIRTUAL_CLUSTER: terms.tenant,
        names.MAX_RUNTIME: terms.max_runtime and f"{terms.max_runtime}s",
        names.GPU_MEMORY: ask.memory and format_quantity("memory", ask.memory),
        names.PLACED: cluster.repairs.sizes.get(assignment.gang or ""),
        names.DOMAINS: ",".join(domains),
    }
    if assignment.gpus and ask.types != (TPU,):
        annotations |= _devices(host.devices, assignment.gpus)
    return {key: str(value) for key, value in annotations.items() if value}


def _devices(devices: NodeDevices, gpus: tuple[int, ...]) -> dict[str, str]:
    if not devices.scheduler_picks_devices:
        return {names.GPUS_CHOSEN_BY: "device-plugin"}
    link = devices.links and max(gpus) < len(devices.links) and devices.links.weakest(gpus)
    return {names.GPUS: ",".join(map(str, gpus)), names.WEAKEST_LINK: link_name(link) if link else ""}
