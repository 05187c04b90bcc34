"""Sorts pods into pod sets, for the kinds whose gang needs some number of a role's pods and not particular ones."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from berth.translate.objects.core import Pod
from berth.translate.workloads.operators.base import PodSetSpec, number


def bound_pods_first(
    pods: Collection[Pod], pod_sets: Sequence[PodSetSpec], index_label: str, suits: Callable[[Pod, PodSetSpec], bool]
) -> Iterator[tuple[Pod, PodSetSpec | None]]:
    """Each pod takes the first pod set that suits it and has room, so those that run take the places in the gang."""

    def turn(pod: Pod) -> tuple[bool, int]:
        return not pod.spec.node_name, number(pod.metadata.labels.get(index_label)) or 0

    filled: Counter[PodSetSpec] = Counter()
    for pod in sorted(pods, key=turn):
        pod_set = next((each for each in pod_sets if suits(pod, each) and filled[each] < each.size), None)
        filled.update([pod_set] if pod_set else [])
        yield pod, pod_set
