"""Why a workload stays suspended, and how to resume it."""

from berth.model.errors import quoted
from berth.translate.objects import names
from berth.translate.status.dependencies import WaitingForJob, dependencies_of
from berth.translate.status.workload_report import State
from berth.translate.workloads.compat.kueue import QUEUE_NAME
from berth.translate.workloads.operators.base import Workload


def kueue_queue(workload: Workload) -> str:
    meta = workload.metadata
    return meta.labels.get(QUEUE_NAME) or meta.annotations.get(QUEUE_NAME, "")


def is_marked(workload: Workload) -> bool:
    """Whether it is Berth that has suspended it."""
    return not workload.metadata.annotations.keys().isdisjoint((names.REQUEUED_FOR, names.WAITS_FOR_QUOTA, names.ENDED))


def suspended_state(workload: Workload) -> tuple[State, str]:
    marks = workload.metadata.annotations
    if names.REQUEUED_FOR in marks:
        return State.WAITING, "It was evicted, and is going back to the queue."
    if names.WAITS_FOR_QUOTA in marks:
        return State.WAITING, "It is suspended until its namespace's ResourceQuota has room for all its pods."
    if (earlier := dependencies_of(workload)) and not kueue_queue(workload):
        return State.WAITING, str(WaitingForJob(tuple(each.name for each in earlier)))
    if not workload.SUSPEND:
        return State.SUSPENDED, f"{marks.get(names.ENDED, '')} To run it again, scale it up.".strip()
    return State.SUSPENDED, why_suspended(workload)


def why_suspended(workload: Workload) -> str:
    meta, path = workload.metadata, ("spec", *workload.SUSPEND)
    patch = "".join(f'{{"{key}":' for key in path) + "false" + "}" * len(path)
    command = f"kubectl patch {workload.KIND.lower()} {meta.name} -n {meta.namespace} --type=merge -p '{patch}'"
    if ended := meta.annotations.get(names.ENDED):
        return f"{ended} To run it again: {command}"
    if queue := kueue_queue(workload):
        return (
            f"It is suspended until Kueue admits it to the queue {quoted(queue)}; Berth does not resume it. "
            f"If Kueue is no longer in use, run: {command}"
        )
    return f"Berth did not suspend it, and will not resume it. To do that, run: {command}"
