"""A bound pod, as the engine's assignment."""

from dataclasses import replace
from math import inf

from berth.engine.state.assignment import Assignment, State
from berth.translate.objects import names
from berth.translate.objects.core import seconds
from berth.translate.workloads.pod_info import PodInfo, placed_at
from berth.translate.workloads.spec.annotations import recorded_gpus


def assignment_of(
    info: PodInfo, before: Assignment | None, ours: bool, budgets: tuple[str, ...], keeps_room: bool
) -> Assignment:
    """A bound pod's assignment. Users can edit its annotations, so the assignment from `before` overrides them."""
    pod, requirements, meta = info.pod, info.requirements, info.pod.metadata
    state = before.state if before else State.ASSUMED
    if meta.deletion_timestamp and state is not State.VACATING:
        state = State.VACATING if keeps_room else State.TERMINATING
    grace_ends = seconds(meta.deletion_timestamp) if meta.deletion_timestamp else inf
    if before:
        return before._replace(
            requirements=replace(before.requirements, requests=requirements.requests),
            policy=before.policy._replace(tenant=info.tenant) if before.gang else before.policy,
            state=state,
            budgets=budgets,
            grace_ends=grace_ends,
        )
    gpus = recorded_gpus(meta.annotations) if requirements.gpus.count else ()
    if requirements.gpus.or_instance and not (gpus and names.GPU_MEMORY in meta.annotations):
        # Berth records a share on the pod when it binds one. Without that record, its limit got it whole devices.
        requirements = replace(requirements, gpus=requirements.gpus.of(0))
    system = pod.comes_with_node
    assignment = Assignment(
        pod.identity, pod.spec.node_name, requirements, gpus, system=system, state=state, grace_ends=grace_ends
    )
    if system or not ours:
        return assignment
    return assignment._replace(gang=info.gang, policy=info.policy, started=placed_at(pod), budgets=budgets)
