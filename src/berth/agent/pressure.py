"""When memory counts as short, and which pod then has to go. Pure: the figures come from `cgroups`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from berth.model.errors import BadInput, quoted
from berth.model.quantity import MIB, format_size, parse_size
from berth.translate.objects.core import Pod
from berth.translate.objects.pod_resources import pod_requests

_PERCENTAGE = re.compile(r"([0-9]{1,3}(?:\.[0-9]{1,6})?) *%")
_SYSTEM_CRITICAL = 2_000_000_000
"""The priority of system-cluster-critical. Users' classes end at half of it."""


@dataclass(frozen=True, slots=True)
class Threshold:
    """How much memory must stay available: a size in bytes, or a share of the whole."""

    size: int = 0
    share: Fraction = Fraction(0)

    def of(self, capacity: int) -> int:
        return self.size or int(self.share * capacity)


@dataclass(frozen=True, slots=True)
class MemoryLimit:
    """The memory of the host, or of a capped cgroup that holds all the pods."""

    place: str
    capacity: int
    available: int


@dataclass(frozen=True, slots=True)
class Offender:
    """A pod that may be evicted, because it uses more than it requested."""

    pod: Pod
    used: int
    requested: int

    @property
    def excess(self) -> int:
        return self.used - self.requested


def parse_threshold(text: str) -> Threshold:
    if "%" not in text:
        return Threshold(size=parse_size(text))
    match = _PERCENTAGE.fullmatch(text.strip())
    if not match or not 0 < Fraction(match[1]) < 100:
        raise BadInput(f"{quoted(text)} is not a percentage above 0 and below 100; write it like 5%, or as 2Gi")
    return Threshold(share=Fraction(match[1]) / 100)


def tightest_limit(limits: Iterable[MemoryLimit], threshold: Threshold) -> MemoryLimit | None:
    """Of the limits whose available memory is under the threshold, the one with the least available."""
    short = (limit for limit in limits if limit.available < threshold.of(limit.capacity))
    return min(short, key=lambda limit: limit.available, default=None)


def choose_victim(pods: Iterable[Pod], usage: Mapping[str, int]) -> Offender | None:
    """The pod furthest above its request, in bytes. `usage` is by UID."""
    offenders = filter(None, (_offender(pod, usage.get(pod.metadata.uid, 0)) for pod in pods))
    return max(offenders, key=lambda offender: offender.excess, default=None)


def describe_shortage(limit: MemoryLimit, threshold: Threshold) -> str:
    return (
        f"{limit.place} has {_rounded(limit.available)} of {_rounded(limit.capacity)} available, "
        f"under the threshold of {_rounded(threshold.of(limit.capacity))}"
    )


def describe_offence(offender: Offender) -> str:
    return (
        f"uses {_rounded(offender.used)}, which is {_rounded(offender.excess)} "
        f"above its request of {_rounded(offender.requested)}"
    )


def _rounded(size: int) -> str:
    """Round a size for display. The kernel counts in pages, which would show as six digits of Ki."""
    return format_size(size // MIB * MIB or size)


def _offender(pod: Pod, used: int) -> Offender | None:
    if pod.finished or _is_system(pod):
        return None
    try:
        requested = pod_requests(pod).get("memory", 0)
    except BadInput:  # If its request cannot be read, the pod cannot be shown to exceed it.
        return None
    return Offender(pod, used, requested) if used > requested else None


def _is_system(pod: Pod) -> bool:
    return (
        pod.comes_with_node or pod.metadata.namespace == "kube-system" or (pod.spec.priority or 0) >= _SYSTEM_CRITICAL
    )
