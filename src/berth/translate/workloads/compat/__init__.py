"""What pods that were written for other schedulers ask for, in Berth's terms. Their names go no further than this."""

from functools import lru_cache
from itertools import chain

from berth.model.errors import BadInput
from berth.translate.objects.core import Kind
from berth.translate.workloads.compat import (
    coscheduling,
    gke,
    hami,
    hived,
    kai,
    koordinator,
    kubernetes,
    kueue,
    unknown_controllers,
    volcano,
    yunikorn,
)
from berth.translate.workloads.compat.context import PodContext

KINDS = (
    Kind(kubernetes.Workload, "scheduling.k8s.io/v1alpha1", "workloads"),
    Kind(kubernetes.Alpha2PodGroup, "scheduling.k8s.io/v1alpha2", "podgroups"),
    Kind(kubernetes.Alpha3PodGroup, "scheduling.k8s.io/v1alpha3", "podgroups"),
    Kind(kubernetes.PodGroup, "scheduling.k8s.io/v1beta1", "podgroups"),
    Kind(koordinator.PodGroup, "scheduling.sigs.k8s.io/v1alpha1", "podgroups"),
    Kind(volcano.PodGroup, "scheduling.volcano.sh/v1beta1", "podgroups"),
    Kind(coscheduling.PodGroup, "scheduling.x-k8s.io/v1alpha1", "podgroups"),
    Kind(kai.PodGroup, "scheduling.run.ai/v2alpha2", "podgroups"),
)
POD_GROUPS = frozenset(kind.type for kind in KINDS)

RESOURCES = frozenset({*hami.RESOURCES, *hived.RESOURCES, *koordinator.RESOURCES, *volcano.RESOURCES})
"""They look like a node's resources, but only tell a scheduler something. A kubelet passes over those that it lacks."""

_READERS = kueue, volcano, coscheduling, kai, hami, hived, koordinator, yunikorn, gke, kubernetes
_PREFIXES = tuple(prefix for reader in _READERS for prefix in reader.PREFIXES)
_RECORDS = frozenset(
    key for reader in (kueue, volcano, kai, hami, hived, koordinator, yunikorn) for key in reader.RECORDS
)
"""What those schedulers and their controllers write on a pod for themselves."""


def translate(context: PodContext, *, strict: bool) -> None:
    """Unless `strict`, an error skips only the remaining keys of the scheduler that it belongs to."""
    if _has_any(context):
        _read(context, strict=strict)
    unknown_controllers.warn(context)


def _has_any(context: PodContext) -> bool:
    return (
        any(map(_is_theirs, chain(context.raw_annotations, context.labels)))
        or not RESOURCES.isdisjoint(context.requests)
        or kubernetes.is_used(context)
        or context.pod.spec.scheduler_name == yunikorn.SCHEDULER
    )


@lru_cache(maxsize=1024)
def _is_theirs(key: str) -> bool:
    return key.startswith(_PREFIXES)


def _read(context: PodContext, *, strict: bool) -> None:
    for reader in _READERS:
        try:
            reader.read(context)
        except BadInput:
            if strict:
                raise
    for source in context.unasked(_asks_something):
        context.ignore(source, "Berth does not read it")


def _asks_something(key: str) -> bool:
    return "/" in key and _is_theirs(key) and key not in _RECORDS
