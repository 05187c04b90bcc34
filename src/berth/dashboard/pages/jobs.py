"""The jobs that the user may see, a page at a time."""

from collections import Counter
from collections.abc import Callable
from math import inf
from typing import Any

from berth.client.jobs import with_queue_positions
from berth.dashboard.visit import Visit
from berth.translate.status.workload_report import Report, State

_STATES: list[State] = [state for state in State if state is not State.DELETED]
_STATE_ORDER = {state: position for position, state in enumerate(_STATES)}

_ORDERS: dict[str, Callable[[Report], Any]] = {
    "state": lambda job: (_STATE_ORDER[job.state], job.place or inf, -job.created),
    "name": lambda job: (job.name, job.namespace),
    "team": lambda job: (job.virtual_cluster or "", job.user or ""),
    "devices": lambda job: -job.devices,
    "age": lambda job: -job.created,
}


async def show(visit: Visit) -> dict[str, object]:
    state = visit.choice("state", ("", *map(str, _STATES)))
    order = visit.choice("sort", [sign + name for sign in ("", "-") for name in _ORDERS])
    team, words = visit.text("team"), visit.text("q").lower().split()
    subtree: set[str | None] = {team}
    for each in visit.summary.virtual_clusters:  # A department comes before its teams.
        if each.parent in subtree:
            subtree.add(each.name)
    everything = with_queue_positions(list(visit.jobs), visit.summary)
    jobs = [job for job in everything if (not team or job.virtual_cluster in subtree) and _has_all(job, words)]
    counts = Counter(job.state for job in jobs)
    jobs = [job for job in jobs if state in ("", job.state)]
    jobs.sort(key=_ORDERS[order.lstrip("-")], reverse=order.startswith("-"))
    return {
        "page": visit.page(jobs, 50),
        "counts": {each: counts[each] for each in _STATES if counts[each] or each == state},
        "state": state,
        "order": order,
        "has_any": bool(everything),
    }


def _has_all(job: Report, words: list[str]) -> bool:
    if not words:
        return True
    facts = f"{job.namespace}/{job.name}", job.kind, job.user, job.virtual_cluster, job.standing, *job.device_types
    text = " ".join(filter(None, (*facts, *(pod.node for pod in job.pods)))).lower()
    return all(word in text for word in words)
