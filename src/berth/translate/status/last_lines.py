"""The end of the log of a pod that failed or was evicted, kept on its Job so that it outlives the pod.

The kubelet puts those lines in the pod's status, so Berth needs no right to read logs.
"""

from collections import Counter
from collections.abc import Iterable

import msgspec

from berth.translate.history.notes import RunNote, Stored, read_note
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.workloads.operators.job import Job, completion_index

_MOST_CHARACTERS = 2048
_MOST_PODS = 8
_MOST_IN_A_RUN = 3
"""Beside rank 0. The first to end are the ones that say why."""


class LastLines(Stored, frozen=True, order=True):
    ended: str
    pod: str
    rank: int
    exit_code: int
    run: str
    """The same for the pods that were started together."""
    text: str


def last_lines_of(pod: Pod) -> LastLines | None:
    meta, states = pod.metadata, (each.state for each in pod.status.container_statuses)
    for ended in (state.terminated for state in states if state and state.terminated):
        if ended.exit_code and ended.message and ended.finished_at:
            note, text = read_note(meta.annotations.get(names.RUN), RunNote), ended.message[-_MOST_CHARACTERS:]
            run = note.run if note else meta.name
            return LastLines(ended.finished_at, meta.name, completion_index(pod) or 0, ended.exit_code, run, text)
    return None


def kept_lines(job: Job) -> list[LastLines]:
    """Oldest first."""
    try:
        return msgspec.json.decode(job.metadata.annotations.get(names.LAST_LINES, "[]"), type=list[LastLines])
    except (msgspec.DecodeError, RecursionError):  # Its owner can edit it.
        return []


def worth_keeping(all_lines: Iterable[LastLines]) -> list[LastLines]:
    kept, seen = [], Counter[str]()
    for each in sorted(set(all_lines)):
        seen[each.run] += each.rank != 0
        if each.rank == 0 or seen[each.run] <= _MOST_IN_A_RUN:
            kept.append(each)
    return kept[-_MOST_PODS:]
