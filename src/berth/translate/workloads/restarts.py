"""When all of a gang must start again, read from its pods alone, so that a new leader finds the same.

A pod that Berth has dealt with in a restart is marked `berth.dev/requeued-for`. So a marked pod that still runs means a
restart under way, and an unmarked one that has ended badly means a restart that is due.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from berth.model.reasons import Reason
from berth.translate.objects import names
from berth.translate.objects.core import Pod, seconds
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.pod_info import PodInfo, placed_at, recorded_size


@dataclass(frozen=True)
class Restarting(Reason):
    code = "Restarting"

    def __str__(self) -> str:
        return "Its gang has lost a member, and starts again together once the earlier pods have ended."


def disruption_of(pod: Pod) -> str | None:
    """Why it is ended through no fault of its own, if it is."""
    conditions = pod.status.conditions
    return next(
        (c.reason or c.type for c in conditions if (c.type, c.status) == (names.DISRUPTION_TARGET, "True")), None
    )


def lost_a_peer(pod: Pod, workload: Workload) -> bool:
    """Whether another pod was disrupted while this one ran. If this one has crashed, that is taken to be why."""
    return bool(pod.spec.node_name) and 0 < placed_at(pod) <= workload.disrupted_at


def is_marked(pod: Pod) -> bool:
    return names.REQUEUED_FOR in pod.metadata.annotations


def is_lost(pod: Pod) -> bool:
    """Whether it was bound, and has ended or is ending short of success."""
    return bool(pod.spec.node_name) and not pod.active and pod.status.phase != "Succeeded"


def was_interrupted(pod: Pod) -> bool:
    """Whether it is `Succeeded` only because it stopped cleanly when told to, as one that saves a checkpoint may."""
    meta = pod.metadata
    if pod.status.phase != "Succeeded" or not (is_marked(pod) or meta.deletion_timestamp):
        return False
    states = (each.state for each in pod.status.container_statuses if each.state)
    finished = max((seconds(each.terminated.finished_at) for each in states if each.terminated), default=0)
    return is_marked(pod) or not 0 < finished < seconds(meta.deletion_timestamp) - meta.deletion_grace_period_seconds


def restarted_in_place(pod: Pod) -> bool:
    """Init containers do not count: a sidecar's restart is not the job's."""
    return pod.active and any(each.restart_count for each in pod.status.container_statuses)


def failed_by_itself(pod: Pod) -> bool:
    failed = pod.status.phase == "Failed" and not pod.metadata.deletion_timestamp
    over_share = not pod.active and exceeded_its_share(pod)
    return (failed or over_share or restarted_in_place(pod)) and not disruption_of(pod)


def exceeded_its_share(pod: Pod) -> bool:
    """The agent deletes such a pod. It would do the same to the next, so that counts as a failure."""
    return any((each.type, each.reason) == (names.ENDED_BY_AGENT, names.OVER_SHARE) for each in pod.status.conditions)


def restarts_together(members: Iterable[PodInfo]) -> bool:
    return any(each.annotations.restarts_together and not each.optional_in for each in members)


def already_replaced(lost: Sequence[Pod], members: Collection[PodInfo], together: bool) -> bool:
    """Whether these losses were made good before Berth saw them. If `together`, by a whole new attempt."""
    running = [each for each in members if each.active and each.pod.spec.node_name]
    if not lost or not running or any(pod.active for pod in lost) or any(is_marked(each.pod) for each in running):
        return False
    created = min(seconds(each.pod.metadata.creation_timestamp) for each in running)
    return is_whole(running, members) and (not together or created > max(map(placed_at, lost)))


def is_whole(running: Sequence[PodInfo], members: Collection[PodInfo]) -> bool:
    """Whether the gang has as many pods as it needed when they were bound."""
    succeeded = sum(each.pod.status.phase == "Succeeded" for each in members)
    return len(running) + succeeded >= max(map(recorded_size, running))


def replacement_among(waiting: Sequence[PodInfo], members: Collection[PodInfo]) -> PodInfo | None:
    """A pod that comes in place of one that ran beside the members that still do. The lost one may be long gone."""
    running = [each for each in members if each.active and each.pod.spec.node_name]
    if not running or not waiting or is_whole(running, members):  # A whole gang only waits to grow.
        return None
    started = min(placed_at(each.pod) for each in running)
    on_time = (each for each in waiting if not (each.membership and each.membership.late))
    return next((each for each in on_time if seconds(each.pod.metadata.creation_timestamp) > started), None)


def restart_pending(waiting: Sequence[PodInfo], members: Collection[PodInfo]) -> Reason | None:
    """For a gang that restarts together, why its pending pods must not be placed yet."""
    if not any(each.annotations.restarts_together for each in members):
        return None
    due = any(_holds_up_restart(each.pod) for each in members) or replacement_among(waiting, members)
    return Restarting() if due else None


def _holds_up_restart(pod: Pod) -> bool:
    if not pod.spec.node_name:
        return False
    if pod.finished or disruption_of(pod) == "DeletionByTaintManager":  # On a lost node, it may never be seen to end.
        return is_lost(pod) and not is_marked(pod)
    return is_marked(pod) or not pod.active or restarted_in_place(pod)
