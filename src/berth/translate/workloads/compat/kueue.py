"""Kueue: queues, pod groups, topology and slices."""

from itertools import pairwise

import msgspec

from berth.model.errors import BadInput
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field
from berth.translate.workloads.spec.annotations import Subgroup

_PREFIX = "kueue.x-k8s.io/"
QUEUE_NAME = _PREFIX + "queue-name"
PREFIXES = (_PREFIX,)
RECORDS = tuple(
    _PREFIX + key
    for key in ("managed", "workload", "podset", "role-hash", "tas", "local-queue-name", "cluster-queue-name")
)


class _Constraint(msgspec.Struct, forbid_unknown_fields=True):
    topology: str
    size: int


def read(pod: PodContext) -> None:
    def annotation(key: str) -> Field:
        return pod.annotation(_PREFIX + key)

    def label(key: str) -> Field:
        return pod.label(_PREFIX + key)

    if (group := label("pod-group-name") or annotation("pod-group-name")) and not pod.has_workload_gang:
        pod.annotate(group, gang=group.name())
        if not (total := annotation("pod-group-total-count")):
            raise group.error(f"needs {total.where}; add the number of its pods")
        pod.annotate(total, gang_size=total.number())
        index_label = annotation("pod-group-pod-index-label")
        if index := pod.label(index_label.name()) if index_label else label("pod-group-pod-index"):
            pod.annotate(index, rank=index.number(least=0))

    pod.queue(pod.label(QUEUE_NAME) or pod.annotation(QUEUE_NAME))
    if seconds := label("max-exec-time-seconds"):
        pod.annotate(seconds, max_runtime=seconds.number(most=2**31))

    # Kueue's rule is for the pods of one template, unless several share a group's name.
    scope = annotation("podset-group-name").name() or _role(pod, in_pod_group=bool(group))
    if level := annotation("podset-required-topology"):
        pod.annotate(level, require=pod.level(level), scope=scope)
    if level := annotation("podset-preferred-topology"):
        pod.annotate(level, prefer=pod.level(level), scope=scope)
    if nested := annotation("podset-slice-required-topology-constraints"):
        _slice(pod, nested, _read_constraints(nested))
    if level := annotation("podset-slice-required-topology"):
        size = annotation("podset-slice-size")
        if not size and not (pod.membership and pod.membership.gang):
            raise level.error(f"needs {size.where}; add the number of pods in a slice")
        # In a JobSet, each Job is a slice by default.
        _slice(
            pod,
            size or level,
            [_Constraint(level.text, size.number() if size or not pod.membership else pod.membership.pod_set_size)],
        )
    else:
        pod.ignore(annotation("podset-slice-size"), "it names no topology")

    required = annotation("podset-required-topology") or level or nested
    replicas = pod.membership.pod_set_size if pod.membership and pod.owner.kind == "StatefulSet" else 0
    if required and replicas and not pod.annotations.gang_size:
        pod.join(required, None, replicas, elastic=False)  # Kueue makes it a pod group.

    pod.refuse(annotation("admission-gated-by"))
    pod.ignore(label("priority-class"), "use priorityClassName")
    pod.ignore(annotation("job-min-parallelism"), "Berth does not shrink a Job")
    pod.ignore(annotation("elastic-job"), "a gang follows its workload's size anyway")
    pod.ignore(annotation("podset-unconstrained-topology"), "a gang still gets the tightest placement there is")
    pod.ignore(annotation("pod-index-offset"), "ranks come from the workload")


def _role(pod: PodContext, in_pod_group: bool) -> str:
    """Bare pods have no template, so Kueue gives those with the same requests and selector one role."""
    if pod.membership:
        return pod.membership.role
    return repr((sorted(pod.requests.items()), sorted(pod.pod.spec.node_selector.items()))) if in_pod_group else ""


def _read_constraints(nested: Field) -> list[_Constraint]:
    constraints = nested.json(list[_Constraint], '[{"topology": "example.com/rack", "size": 4}]')
    if not 1 <= len(constraints) <= 3 or any(each.size < 1 for each in constraints):
        raise nested.error("will not do; give one to three constraints, each with a size from 1")
    return constraints


def _slice(pod: PodContext, source: Field, constraints: list[_Constraint]) -> None:
    for pods, size in pairwise([pod.role_size, *(each.size for each in constraints)]):
        if pods and size and pods % size:
            raise BadInput(
                f"{source.where}: {pods} pods do not divide into slices of {size}; change one of the numbers"
            )
    levels = [pod.level(source._replace(text=each.topology)) for each in constraints]
    pod.annotate(
        source,
        subgroups=tuple(Subgroup(level, None, each.size) for level, each in zip(levels, constraints, strict=True)),
    )
