"""A plan from files takes every GPU node to run the agent. This says where the result depends on that."""

from collections.abc import Iterable, Iterator

from berth.cache.cluster import Cluster
from berth.translate.nodes.vendors import NVIDIA
from berth.translate.objects import names
from berth.translate.objects.core import Pod

_MOST_NAMED = 3


def agent_notes(cluster: Cluster, pods: Iterable[Pod]) -> Iterator[str]:
    lacking: dict[str, set[str]] = {}
    for assignment in filter(None, (cluster.pods.assignment(pod.identity) for pod in pods)):
        name, request = assignment.node, assignment.requirements.gpus
        devices = cluster.engine.nodes[name].devices
        if not assignment.gpus or _shows_an_agent(cluster, name):
            continue
        if devices.gpus[assignment.gpus[0]].device_class != NVIDIA.plugin_class:
            continue
        links = devices.links
        if request.shares:
            lacking.setdefault("a share of a GPU", set()).add(name)
        elif links and request.link > (links.weakest(tuple(range(len(links)))) or 0):
            lacking.setdefault("a choice of linked GPUs", set()).add(name)
    for what, nodes in lacking.items():
        more = f" and {len(nodes) - _MOST_NAMED} more" if len(nodes) > _MOST_NAMED else ""
        yield (
            f"{what} needs Berth's agent, and the input shows none on {', '.join(sorted(nodes)[:_MOST_NAMED])}{more}; "
            "until it runs there, such pods wait"
        )


def _shows_an_agent(cluster: Cluster, name: str) -> bool:
    conditions = cluster.nodes.items[name].status.conditions
    offers = any(each.type == names.AGENT_CONDITION and each.status == "True" for each in conditions)
    return offers or bool(cluster.nodes.devices(name))
