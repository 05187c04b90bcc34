"""What the scheduler would do with a set of manifests."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any

from msgspec import UNSET, UnsetType

from berth.cache.cluster import Cluster
from berth.engine.cycle.decisions import Cause, Evict
from berth.engine.forecast.starts import finish
from berth.model.calendar import StartEstimate
from berth.model.claims import AllocatedDevice
from berth.model.quantity import format_quantity
from berth.plan.agent_notes import agent_notes
from berth.plan.claim_controller import remove_pod
from berth.plan.loader import Loaded
from berth.translate.nodes.vendors import TPU
from berth.translate.objects.pod_resources import Amounts, pod_limits, pod_requests
from berth.translate.status.cluster_summary import Start, start_of
from berth.translate.tenants.dates import selection_notes
from berth.translate.workloads.ranks import ranks_of

_MOST_NOTES = 10


@dataclass(slots=True)
class PlannedPod:
    namespace: str
    name: str
    gang: str | None
    rank: int | None
    node: str | None
    gpus: tuple[int, ...]
    guaranteed: bool
    reason: str | None
    env: dict[str, str]
    requests: dict[str, str]
    limits: dict[str, str]
    devices: list[dict[str, str]]
    """Those of its own claims."""
    start: Start | None


@dataclass
class Plan:
    """Its fields are the JSON of `berth plan`."""

    pods: list[PlannedPod] = field(default_factory=list)
    evictions: list[dict[str, str]] = field(default_factory=list)
    problems: list[dict[str, str]] = field(default_factory=list)
    interrupted: list[dict[str, Any]] | UnsetType = UNSET
    """The gangs that `--without-node` would take a pod from."""

    @property
    def succeeds(self) -> bool:
        """Whether every pod is placed. A plan with no pods is a check of the guarantees instead."""
        return all(pod.node for pod in self.pods) if self.pods else not self.problems


def make_plan(loaded: Loaded) -> Plan:
    cluster, pod_cache = loaded.cluster, loaded.cluster.pods
    plan = Plan(interrupted=UNSET if loaded.interrupted is None else loaded.interrupted)
    planned = {pod_cache.by_uid[pod.identity].gang for pod in loaded.unbound}
    # Victims are taken to leave at once. Pods that were terminating already stay, as they may for a long time.
    while evictions := _evictions(loaded):
        for eviction in evictions:
            winner = pod_cache.title(eviction.for_gang or eviction.gang).partition("/")[2]
            winner = eviction.cause.value if eviction.cause is Cause.MAINTENANCE else winner
            for pod in sorted((pod_cache.by_uid[uid].pod for uid in eviction.uids), key=lambda p: p.metadata.name):
                if pod.spec.node_name:
                    # A running scheduler's evictions for other gangs are no part of this plan.
                    if (
                        cluster.source.is_complete
                        or eviction.for_gang in planned
                        or eviction.cause is Cause.MAINTENANCE
                    ):
                        plan.evictions.append(
                            {"namespace": pod.metadata.namespace, "name": pod.metadata.name, "for": winner}
                        )
                    cluster.budgets.spend(pod)
                    for attachment in pod_cache.storage.attachments_only_of(pod):
                        cluster.drop(attachment)
                    remove_pod(cluster, pod)
                else:  # It was placed in this plan only.
                    cluster.engine.release(pod.identity)
                    cluster.claims.remove(pod.identity)
                    pod_cache.storage.remove(pod.identity)
                    cluster.put(pod)
    finish(cluster.forecast())

    @cache
    def reason(gang: str) -> str:
        return f"{cluster.engine.why(gang)} {pod_cache.in_the_way(gang)}".rstrip()

    ranks: dict[str, int] = {}
    for pod in loaded.unbound:
        member, assignment = pod_cache.by_uid[pod.identity], pod_cache.assignment(pod.identity)
        if member.gang_name and pod.identity not in ranks:
            ranks |= ranks_of(pod_cache.gangs[member.gang].values())
        plan.pods.append(
            PlannedPod(
                namespace=pod.metadata.namespace,
                name=pod.metadata.name,
                gang=member.gang_name,
                rank=ranks.get(pod.identity),
                node=assignment.node if assignment else None,
                gpus=assignment.gpus if assignment and assignment.requirements.gpus.unit != TPU.unit else (),
                guaranteed=bool(assignment and not cluster.engine.borrows(assignment)),
                reason=None if assignment else reason(member.gang),
                env=loaded.env.get(pod.identity, {}),
                requests=_as_text(pod_requests(pod)),
                devices=list(map(_as_json, cluster.claims.usage.allocation_of(pod.identity))),
                limits=_as_text(pod_limits(pod.spec)),
                start=None if assignment else start_of(cluster.estimates.starts.get(member.gang, StartEstimate())),
            )
        )
    nodes = cluster.engine.nodes
    if any(pod.node and pod.gpus and not nodes[pod.node].devices.scheduler_picks_devices for pod in plan.pods):
        loaded.notes.append("on nodes without the agent the device plugin chooses the GPUs, so theirs may differ")
    loaded.notes += agent_notes(cluster, loaded.unbound)
    loaded.notes += _maintenance_notes(cluster, planned)
    for name in cluster.tenants.items:
        for problem in cluster.tenants.status(name).problems:
            plan.problems.append({"virtualCluster": name, "message": problem})
            loaded.notes.append(f"VirtualCluster {name}: {problem}")
    return plan


def _maintenance_notes(cluster: Cluster, planned: Container[str]) -> Iterator[str]:
    for name, window in cluster.engine.windows.items():
        yield from (
            f"MaintenanceWindow {name}: {each}" for each in selection_notes(window, cluster.engine.nodes.values())
        )
    interrupted = ((gang, each) for gang, each in cluster.windows.interruptions().items() if gang in planned)
    yield from (f"{cluster.pods.title(gang)}: {each}" for gang, each in islice(interrupted, _MOST_NOTES))


def _evictions(loaded: Loaded) -> list[Evict]:
    decisions = loaded.cluster.decide(loaded.now)
    return [each for each in decisions if isinstance(each, Evict) and each.cause is not Cause.HURRY]


def _as_json(each: AllocatedDevice) -> dict[str, str]:
    driver, pool, name = each.device
    return {"claim": each.claim, "request": each.request, "driver": driver, "pool": pool, "device": name}


def _as_text(amounts: Amounts) -> dict[str, str]:
    return {resource: format_quantity(resource, amount) for resource, amount in sorted(amounts.items())}
