"""One pod's part in a run, as far as one watcher has seen it.

Several watchers report each pod, any number of times and in any order. `merged` makes the same of them whatever the
order, which is why nothing is counted twice.
"""

from enum import StrEnum

from msgspec import structs

from berth.translate.history.notes import EvictionNote, RunNote, Stored, plain, read_note
from berth.translate.objects import names
from berth.translate.objects.core import Condition, Metadata, Part, seconds

UNSEEN = "unseen"
"""The cause of a pod that went while nobody watched."""

_MOST_UNSEEN_SECONDS = 60
"""Such a pod is charged for this long after it was last seen, at most."""

_MOST_SKEW_SECONDS = 60
"""If a pod says that it ended longer than this before a watcher could have heard, its node's clock is wrong."""

_EVICTION_SECONDS = 600
"""An eviction can be called off. A pod that is deleted this long after its note was deleted for another reason."""

_CAUSES = {
    "DeletionByTaintManager": "node-lost",
    "DeletionByPodGC": "node-lost",
    "EvictionByEvictionAPI": "drain",
    "PreemptionByScheduler": "preemption",
    "TerminationByKubelet": "kubelet",
    names.OVER_SHARE: "over-share",
    names.HOST_MEMORY: "host-memory",
    names.DRIVER_UPGRADE: "driver-upgrade",
}
"""By the reason of a pod's condition."""

OWN_FAULTS = "overtime", "idle", _CAUSES[names.OVER_SHARE]
"""The causes of eviction that would have ended the run under any guarantees."""


class Outcome(StrEnum):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    EVICTED = "evicted"
    DELETED = "deleted"


class End(Stored, frozen=True):
    stopped: float
    """When it finished, or was told to."""
    at: float
    """When it let go of its devices."""
    outcome: Outcome
    cause: str = ""
    eviction: EvictionNote | None = None
    unwatched: float = 0
    """For how long the watcher had not been looking when it found the pod ended."""


class PodRun(Stored, frozen=True):
    uid: str
    namespace: str
    node: str
    note: RunNote
    created: float
    started: float
    standings: tuple[tuple[float, str], ...] = ()
    """Each change since the binding, with its time."""
    end: End | None = None


class _Terminated(Part):
    exit_code: int = 0
    reason: str = ""
    finished_at: str | None = None


class _State(Part):
    terminated: _Terminated | None = None


class _Container(Part):
    state: _State | None = None


class _Status(Part):
    phase: str = ""
    reason: str = ""
    start_time: str | None = None
    conditions: list[Condition] = []
    container_statuses: list[_Container] = []
    init_container_statuses: list[_Container] = []


class _Spec(Part):
    node_name: str = ""


class WatchedPod(Part):
    """The part of a pod that history needs."""

    metadata: Metadata
    spec: _Spec
    status: _Status


def observed(pod: WatchedPod, now: float, *, gone: bool = False, unwatched: float = 0) -> PodRun | None:
    """None unless Berth has placed it. Times are the pod's own, since a watcher may hear late."""
    meta = pod.metadata
    if not pod.spec.node_name or not (note := read_note(meta.annotations.get(names.RUN), RunNote)):
        return None
    created = seconds(meta.creation_timestamp)
    scheduled = next((seconds(c.last_transition_time) for c in pod.status.conditions if c.type == "PodScheduled"), 0)
    started = _refined(scheduled or seconds(pod.status.start_time) or now, now)
    since, standing = meta.annotations.get(names.STANDING_SINCE, ""), meta.annotations.get(names.STANDING, "")
    standings = ((float(since), plain(standing)),) if since.isdecimal() and len(since) < 12 else ()
    has_ended = gone or pod.status.phase in ("Succeeded", "Failed")
    end = _end(pod, started, max(now, started), unwatched) if has_ended else None
    return PodRun(meta.uid, meta.namespace, pod.spec.node_name, note, created, started, standings, end)


def vanished(pod: PodRun, now: float, unwatched: float) -> PodRun:
    """For a pod that was running when the watcher last looked, and is no longer there."""
    at = max(pod.started, now - max(0, unwatched - _MOST_UNSEEN_SECONDS))
    return structs.replace(pod, end=End(at, at, Outcome.DELETED, UNSEEN, unwatched=unwatched))


def merged(one: PodRun | None, other: PodRun) -> PodRun:
    if one is None:
        return other
    return structs.replace(
        one,
        started=min(one.started, other.started),
        standings=tuple(sorted({*one.standings, *other.standings})),
        end=min(filter(None, (one.end, other.end)), key=_doubt, default=None),
    )


def _doubt(end: End) -> tuple[object, ...]:
    """Whoever was looking knows best. Among those, the first to hear was the least delayed."""
    return end.cause == UNSEEN, end.unwatched, end.at, end.stopped, end.outcome, end.cause


def _end(pod: WatchedPod, started: float, now: float, unwatched: float) -> End:
    meta, status = pod.metadata, pod.status
    states = (each.state for each in (*status.container_statuses, *status.init_container_statuses) if each.state)
    exits = [state.terminated for state in states if state.terminated]
    finished = max((seconds(each.finished_at) for each in exits), default=0)
    is_terminal = status.phase in ("Succeeded", "Failed")
    told = _refined(finished, now) if finished and is_terminal else now
    at = max(started, _within(told, now - unwatched - _MOST_SKEW_SECONDS, now))
    deleted = seconds(meta.deletion_timestamp) - meta.deletion_grace_period_seconds if meta.deletion_timestamp else None
    # A pod that is deleted ends as Succeeded or Failed too, by how it answers SIGTERM.
    by_itself = is_terminal and (deleted is None or 0 < finished < deleted)
    stopped = _within((finished if by_itself else deleted) or at, started, at)
    eviction = read_note(meta.annotations.get(names.EVICTED), EvictionNote)
    reasons = {each.type: each.reason for each in status.conditions if each.status == "True"}
    # The agent's deletion may have been refused, and the pod gone on to its own end.
    by_agent = None if by_itself else reasons.get(names.ENDED_BY_AGENT)

    def end(outcome: Outcome, cause: str = "", eviction: EvictionNote | None = None) -> End:
        return End(stopped, at, outcome, plain(cause), eviction, unwatched)

    if by_itself and status.phase == "Succeeded":
        return end(Outcome.SUCCEEDED)
    if eviction and stopped < eviction.at + _EVICTION_SECONDS:
        return end(Outcome.EVICTED, eviction.cause, eviction)
    if (reason := by_agent or reasons.get(names.DISRUPTION_TARGET)) is not None:
        return end(Outcome.EVICTED, _CAUSES.get(reason, reason))
    return end(Outcome.FAILED, status.reason or _failure(exits)) if by_itself else end(Outcome.DELETED)


def _failure(exits: list[_Terminated]) -> str:
    if not (first := next((each for each in exits if each.exit_code), None)):
        return ""
    return f"exit status {first.exit_code}" + (f" ({first.reason})" if first.reason not in ("", "Error") else "")


def _refined(second: float, now: float) -> float:
    """Kubernetes' times are whole seconds. The watcher's clock gives the order of what happens within one."""
    return _within(now, second, second + 0.999)


def _within(value: float, least: float, most: float) -> float:
    return round(max(least, min(value, most)), 3)
