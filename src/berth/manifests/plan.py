"""What the scheduler would do with a set of manifests."""

from dataclasses import dataclass, field

from berth.manifests.gangs import ranks_of
from berth.manifests.loading import Loaded
from berth.manifests.resources import Amounts, pod_limits, pod_requests
from berth.model.quantity import format_quantity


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


@dataclass
class Plan:
    """Its fields are the JSON of `berth plan`."""

    pods: list[PlannedPod] = field(default_factory=list)
    evictions: list[dict[str, str]] = field(default_factory=list)


def make_plan(loaded: Loaded) -> Plan:
    cluster = loaded.cluster
    bookings = {booking.uid: booking for start in cluster.decide() for booking in start.bookings}
    ranks: dict[str, int] = {}
    plan = Plan()
    for pod in loaded.unbound:
        member, booking = cluster.workloads.members[pod.identity], bookings.get(pod.identity)
        if member.gang_name and pod.identity not in ranks:
            ranks |= ranks_of(cluster.workloads.gangs[member.gang].values())
        plan.pods.append(
            PlannedPod(
                namespace=pod.metadata.namespace,
                name=pod.metadata.name,
                gang=member.gang_name,
                rank=ranks.get(pod.identity),
                node=booking.host if booking else None,
                gpus=booking.gpus if booking else (),
                guaranteed=False,
                reason=None if booking else str(cluster.engine.why(member.gang)),
                env={},
                requests=_as_text(pod_requests(pod)),
                limits=_as_text(pod_limits(pod.spec)),
            )
        )
    return plan


def _as_text(amounts: Amounts) -> dict[str, str]:
    return {resource: format_quantity(resource, amount) for resource, amount in sorted(amounts.items())}
