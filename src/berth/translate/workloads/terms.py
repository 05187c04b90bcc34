"""The terms on which a pod was placed, as its bind records them.

A pod takes some from its workload or its PodGroup, which can be edited or replaced while it runs. A scheduler keeps to
what it read first, and with this record so does the next one.
"""

from contextlib import suppress
from dataclasses import replace

import msgspec

from berth.model.gang import Capacity
from berth.translate.objects import names
from berth.translate.workloads.gang_keys import single_pod_gang
from berth.translate.workloads.pod_info import PodInfo


class _Terms(msgspec.Struct, omit_defaults=True, rename="camel"):
    gang: str
    capacity: str = "any"
    priority: int | None = None


def write_terms(info: PodInfo) -> str:
    """Empty for a pod that inherits nothing."""
    if not (info.has_controller or info.pod_groups):
        return ""
    said = info.annotations
    return msgspec.json.encode(_Terms(info.gang, said.capacity.value, said.priority)).decode()


def on_recorded_terms(info: PodInfo) -> PodInfo:
    """A record that cannot be read is passed over."""
    meta = info.pod.metadata
    if info.pod.spec.node_name and (text := meta.annotations.get(names.TERMS)):
        with suppress(ValueError, RecursionError):
            terms = msgspec.json.decode(text, type=_Terms)
            annotations = replace(
                info.annotations,
                capacity=Capacity(terms.capacity),
                # The bind copies any limit to the pod itself.
                max_runtime=info.annotations.max_runtime if names.MAX_RUNTIME in meta.annotations else 0,
                priority=terms.priority,
            )
            return replace(info, annotations=annotations, gang=_gang(info, terms.gang))
    return info


def _gang(info: PodInfo, recorded: str) -> str:
    """Which members an elastic workload can do without depends on which are left, so that is worked out afresh."""
    is_own = recorded == single_pod_gang(info.pod.identity) or recorded.split("/")[1:2] == [info.pod.metadata.namespace]
    return recorded if is_own and not (info.membership and info.membership.elastic) else info.gang
