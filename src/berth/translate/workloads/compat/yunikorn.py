"""YuniKorn: task groups and queues."""

import msgspec

from berth.translate.objects.core import Affinity, Part, PodSpec, Spread
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field

_PREFIX, _OLD_APPLICATION = "yunikorn.apache.org/", "applicationId"
PREFIXES = (_PREFIX, _OLD_APPLICATION)
RECORDS = tuple(_PREFIX + key for key in ("user.info", "username", "scheduled-at"))
SCHEDULER = "yunikorn"

_RAY_SUBMITTER = "submittergroup"
"""KubeRay lists this task group with a RayJob's others, but creates its pod only once they run."""


class _TaskGroup(Part):
    name: str
    min_member: int
    node_selector: dict[str, str] | None = None
    affinity: Affinity | None = None
    topology_spread_constraints: list[Spread] | None = None


def read(pod: PodContext) -> None:
    application = _either(pod, "app-id") or pod.label(_OLD_APPLICATION)
    own, listed = pod.annotation(_PREFIX + "task-group-name"), pod.annotation(_PREFIX + "task-groups")
    is_yunikorns = application or own or pod.pod.spec.scheduler_name == SCHEDULER
    if queue := _either(pod, "queue") or (is_yunikorns and pod.label("queue")):
        pod.queue(queue._replace(text=_virtual_cluster_of(pod, queue.text)))
    parameters = pod.annotation(_PREFIX + "schedulingPolicyParameters")
    if "spark-role" not in pod.labels:
        _read_task_groups(pod, application, own, listed)
        pod.ignore(parameters, "a gang is bound whole or waits")
    elif listed and "gangSchedulingStyle=Hard" in parameters.text.split():
        pod.refuse(parameters)
    else:  # By default, YuniKorn too gives up on a gang that does not fit.
        pod.ignore(listed, "Spark creates its executors once its driver runs, so they start one by one")


def _either(pod: PodContext, key: str) -> Field:
    label, annotation = pod.label(_PREFIX + key), pod.annotation(_PREFIX + key)
    return label or annotation


def _virtual_cluster_of(pod: PodContext, queue: str) -> str:
    """A queue's name is a path, such as root.research.vision."""
    choices = queue, queue.removeprefix("root."), queue.rpartition(".")[2]
    queues, namespace = pod.facts.queues, pod.pod.metadata.namespace
    return next((name for name in choices if name in queues.namespaces or queues.find(namespace, name)), queue)


def _read_task_groups(pod: PodContext, application: Field, own: Field, listed: Field) -> None:
    if not listed:
        if own and not pod.has_workload_gang:  # Only another pod knows how large its gang is.
            pod.refuse(own._replace(where=f"{own.where} without task-groups"))
        return
    groups = {each.name: each for each in listed.json(list[_TaskGroup], '[{"name": "workers", "minMember": 4}]')}
    if not groups or any(each.min_member < 0 for each in groups.values()):
        raise listed.error("will not do; give at least one task group, each with a minMember from 0")
    if own and own.text not in groups:
        raise own.error(f"is not one of its task-groups; use {' or '.join(groups)}")
    if own:
        _read_constraints(pod, listed, groups[own.text])
    if own.text == _RAY_SUBMITTER:
        return
    groups.pop(_RAY_SUBMITTER, None)
    least = Field(f"{listed.where}: minMember", str(sum(each.min_member for each in groups.values())))
    name: str | None = application.name()
    if not name or name.endswith("-autogen"):  # YuniKorn's webhook gives that one to a whole namespace.
        alone = len(groups) == 1 and pod.pod.metadata.owner_references
        name = None if alone else listed._replace(text="+".join(sorted(groups))).name()
    if name is None:
        pod.start_with(least)
    else:  # Pods that joined one by one could leave one of several task groups without its minimum.
        pod.join(least, name, least.number(least=0), elastic=len(groups) == 1)


def _read_constraints(pod: PodContext, listed: Field, group: _TaskGroup) -> None:
    """They place the placeholders, whose nodes the pods then take. Authors usually repeat them on the pods."""
    pod.node_selector += (group.node_selector or {}).items()
    asked = PodSpec(affinity=group.affinity, topology_spread_constraints=group.topology_spread_constraints or [])
    for rule in sorted(_hard_rules(asked) - _hard_rules(pod.pod.spec)):
        pod.refuse(listed._replace(where=f"{listed.where} with a {rule} that the pod itself lacks"))


def _hard_rules(spec: PodSpec) -> set[str]:
    parts = zip(Affinity.__struct_encode_fields__, msgspec.structs.astuple(spec.affinity or Affinity()), strict=True)
    spread = any(each.when_unsatisfiable == "DoNotSchedule" for each in spec.topology_spread_constraints)
    return {name for name, part in parts if part and part.required} | (
        {"topologySpreadConstraint"} if spread else set()
    )
