"""GKE's dynamic slicing of TPUs."""

from berth.translate.nodes.tpu_shapes import DYNAMIC_TOPOLOGY, needs_dynamic_slice
from berth.translate.workloads.compat.context import PodContext

PREFIXES = (DYNAMIC_TOPOLOGY,)


def read(pod: PodContext) -> None:
    # Chips are wired together only once a scheduler has had GKE form the slice, which Berth does not do.
    shape = pod.annotation(DYNAMIC_TOPOLOGY)
    if needs_dynamic_slice(pod.pod.metadata.annotations, pod.pod.spec):
        pod.refuse(shape)
