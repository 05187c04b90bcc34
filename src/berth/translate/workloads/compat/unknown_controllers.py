"""Pods that seem to need each other, though nothing that Berth reads makes them a gang."""

import re

from berth.model.errors import quoted
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field
from berth.translate.workloads.operators import job_key, owner_key
from berth.translate.workloads.spec.gke_gate import gate_name

_RANK_LABEL = re.compile(r"(.*[/._-])?(rank|(replica|worker|task|node)[_-](index|id))", re.IGNORECASE)


def warn(pod: PodContext) -> None:
    owners, said = pod.pod.metadata.owner_references, pod.annotations
    if not owners or pod.membership or pod.job or pod.pod_groups or said.gang or said.gang_size:
        return
    if job_key(pod.pod) or owner_key(pod.pod) or pod.pod.comes_with_node or gate_name(pod.pod.spec):
        return
    if sign := _sign_of_peers(pod.pod):
        pod.ignore(
            Field("metadata.ownerReferences", sign),
            f"Berth does not read the kind {quoted(owners[0].kind)}, so its pods start one by one, although {sign} "
            f"suggests a gang; add {names.GANG} and {names.GANG_SIZE}",
        )


def _sign_of_peers(pod: Pod) -> str | None:
    variables = {each.name: each.value for container in pod.spec.containers for each in container.env}
    sizes = {variables[name] for name in names.SIZE_VARIABLES & variables.keys()}
    if sizes == {"1"}:
        return None
    ranks = (key for key, text in pod.metadata.labels.items() if text.isdecimal() and _RANK_LABEL.fullmatch(key))
    return min(names.PEER_VARIABLES & variables.keys(), default=None) or next(map(quoted, ranks), None)
