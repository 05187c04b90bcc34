"""Which pods Berth is responsible for."""

from berth.translate.objects.core import PodSpec
from berth.translate.objects.settings import Settings
from berth.translate.workloads.spec.gke_gate import is_gated, pinned_to


def is_for_berth(spec: PodSpec, settings: Settings) -> bool:
    """True if the pod names Berth as its scheduler, or came through GKE's gate while Berth serves that."""
    if spec.scheduler_name in settings.scheduler_names:
        return True
    return settings.gke_gate and bool(is_gated(spec) or (spec.node_name and pinned_to(spec)))
