"""Short ways to write what a watcher has seen."""

from berth.translate.history.notes import RunNote
from berth.translate.history.pod_runs import End, Outcome, PodRun

T0 = 1_799_971_200
"""A midnight."""


def seen(
    run, start, end=None, *, uid=None, namespace="vision", outcome="succeeded", standings=(), eviction=None, **note
):
    """A pod. Times are seconds from T0, and it waited for 10."""
    defaults = {"series": run, "kind": "Job", "name": run, "submitted": T0, "team": namespace, "user": "ada"}
    note = RunNote(run, **defaults | {"standing": "guaranteed", "devices": {"H100": 8}} | note)
    cause = eviction.cause if eviction else ""
    ended = None if end is None else End(T0 + end, T0 + end, Outcome(outcome), cause, eviction)
    changes = tuple((T0 + since, standing) for since, standing in standings)
    return PodRun(uid or run, namespace, f"node-{uid or run}", note, T0 + start - 10, T0 + start, changes, ended)
