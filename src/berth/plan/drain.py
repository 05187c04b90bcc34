"""`--without-node`: takes nodes away, and makes pending every pod that would have to start again."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from berth.cache.cluster import Cluster
from berth.cache.lineage import is_fatal, maker_of
from berth.engine.state.assignment import Assignment
from berth.model.errors import BadInput, quoted, suggestion
from berth.plan.claim_controller import remove_pod, with_claims
from berth.plan.loader import Loaded
from berth.translate.objects.core import Pod
from berth.translate.workloads.operators import key_of
from berth.translate.workloads.restarts import restarts_together


def drain(loaded: Loaded, names: Iterable[str]) -> None:
    """Remove nodes once the cells are assigned. Their pods become pending, as their replacements would be."""
    cluster, nodes, infos = loaded.cluster, loaded.cluster.nodes.items, loaded.cluster.pods.by_uid
    cluster.settle(loaded.now)
    drained = dict.fromkeys(names)
    if unknown := next((name for name in drained if name not in nodes), None):
        raise BadInput(
            f"{quoted(unknown)} is not a node of the input; {suggestion(unknown, sorted(nodes)[:2000])[:200]}"
        )
    lost = [each for name in drained for each in cluster.engine.assignments_on(name) if each.uid in infos]
    ended = {each.uid: each for each in (*lost, *_restarted_with(cluster, lost))}.values()
    loaded.interrupted = list(_interrupted(cluster, ended, drained))
    pods = [(infos[each.uid].pod, each) for each in ended]
    for pod, _ in pods:
        remove_pod(cluster, pod)
    for pod, assignment in pods:
        if not assignment.system and not assignment.leaving:
            loaded.unbound.append(with_claims(cluster, Pod(pod.metadata, replace(pod.spec, node_name=""))))
            loaded.take_over(loaded.unbound[-1])
            cluster.put(loaded.unbound[-1])
    for name in drained:
        cluster.drop(nodes[name])
    cluster.pods.sync_memberships()


def _restarted_with(cluster: Cluster, lost: Iterable[Assignment]) -> Iterator[Assignment]:
    """The scheduler ends the rest of a gang that restarts together, and of a workload that needs the lost pod."""
    pods, owners = cluster.pods, cluster.pods.owners
    members = [pods.by_uid[each.uid] for each in lost if each.gang and each.running and cluster.settings.evicts]
    members = [each for each in members if pods.is_ours(each.pod)]
    gangs = (pods.gangs[gang] for gang in dict.fromkeys(each.gang for each in members))
    uids = [uid for gang in gangs if restarts_together(gang.values()) for uid in gang]
    makers = (maker_of(owners, each.pod) for each in members if is_fatal(owners, each))
    uids += (pod.identity for key in dict.fromkeys(map(key_of, filter(None, makers))) for pod in owners.pods(key))
    return filter(None, (pods.assignment(uid) for uid in uids if uid in pods.by_uid and pods.by_uid[uid].active))


def _interrupted(cluster: Cluster, ended: Iterable[Assignment], nodes: Collection[str]) -> Iterator[dict[str, Any]]:
    engine, pods = cluster.engine, cluster.pods
    for gang in sorted({each.gang for each in ended if each.gang and each.running}, key=pods.title):
        members, (namespace, _, name) = engine.assignments_of(gang), pods.title(gang).partition("/")
        yield {
            "namespace": namespace,
            "name": name,
            "pods": len(members),
            "devices": sum(len(each.gpus) for each in members),
            "nodes": sorted({each.node for each in members if each.node in nodes}),
        }
