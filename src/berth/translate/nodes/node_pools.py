"""The labels by which an autoscaler tells its groups of nodes apart, even while a group has no nodes."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import TypeAlias

from berth.model.node_info import Device
from berth.model.node_rules import Requirement
from berth.translate.nodes.gpu_memory_sizes import card_size
from berth.translate.nodes.reader import MODEL_LABELS

Term: TypeAlias = tuple[Requirement, ...]

KARPENTER_POOL = "karpenter.sh/nodepool"
KARPENTER_GPUS = "karpenter.k8s.aws/instance-gpu-count"
_KARPENTER_MODEL = "karpenter.k8s.aws/instance-gpu-name"
_POOLS = (
    KARPENTER_POOL,
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "kubernetes.azure.com/agentpool",
    "node.kubernetes.io/instance-type",
)

_FAMILIES = (
    *("K80", "M60", "P4", "P100", "V100", "T4", "T4G", "A10", "A10G", "A30", "A40", "A100", "L4", "L40", "L40S"),
    *("H20", "H100", "H200", "H800", "GH200", "B200", "B300", "GB200", "GB300", "RTX-PRO", "MI250X", "MI300X"),
)
_MODELS = {
    "cloud.google.com/gke-accelerator": (
        *("nvidia-tesla-k80", "nvidia-tesla-p4", "nvidia-tesla-p100", "nvidia-tesla-v100", "nvidia-tesla-t4"),
        *("nvidia-tesla-a100", "nvidia-a100-80gb", "nvidia-l4", "nvidia-h100-80gb", "nvidia-h100-mega-80gb"),
        *("nvidia-h200-141gb", "nvidia-b200", "nvidia-gb200", "nvidia-gb300", "nvidia-rtx-pro-6000"),
    ),
    _KARPENTER_MODEL: (
        *("k80", "m60", "v100", "t4", "t4g", "a10g", "a100", "l4", "l40s", "h100", "h200", "b200", "b300", "gb200"),
        "rtx-pro-server-6000",
    ),
    "nvidia.com/gpu.product": (
        *("Tesla-T4", "Tesla-V100-PCIE-16GB", "Tesla-V100-SXM2-16GB", "Tesla-V100-SXM2-32GB", "NVIDIA-A10"),
        *("NVIDIA-A10G", "NVIDIA-A30", "NVIDIA-A40", "NVIDIA-A100-PCIE-40GB", "NVIDIA-A100-SXM4-40GB"),
        *("NVIDIA-A100-80GB-PCIe", "NVIDIA-A100-SXM4-80GB", "NVIDIA-L4", "NVIDIA-L40", "NVIDIA-L40S"),
        *("NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-NVL", "NVIDIA-H100-PCIe", "NVIDIA-H200", "NVIDIA-B200", "NVIDIA-GB200"),
    ),
}


def pool_of(labels: Mapping[str, str]) -> Term:
    """Selects more nodes like this one. Empty if no label tells them from the rest."""
    keys = [key for key in _POOLS if key in labels] or [key for key in MODEL_LABELS if key in labels][-1:]
    return tuple(Requirement(key, "In", (labels[key],)) for key in keys)


def type_terms(types: tuple[str, ...], present: Mapping[str, Collection[str]]) -> tuple[Term, ...]:
    """Node affinity for these GPU types, or none. `present` has the labels that select their nodes, if any are known.

    Without those it only rules out other models, so that a node whose label is not in the table is never refused.
    """
    if present:
        return tuple((Requirement(key, "In", tuple(sorted(values))),) for key, values in sorted(present.items()))
    return (_other_models(types),) if types and all(map(_family, types)) else ()


def may_be_alike(one: str, other: str) -> bool:
    """Whether one device could be of both types."""
    families = {_family(one), _family(other)}
    return "" in families or len(families) == 1


@lru_cache(maxsize=256)
def _other_models(types: tuple[str, ...]) -> Term:
    def is_other(key: str, model: str, wanted: str) -> bool:
        if _family(model) != _family(wanted):
            return True
        # The A100 comes in two sizes, which Karpenter's label does not tell apart. In `3g.40gb` the size is a part's.
        size = re.search(r"A100\b.*(?<!\.)\b([48]0GB)", wanted.upper())
        return bool(size and key != _KARPENTER_MODEL and not Device(model, card_size(model)).is_type(size[1]))

    return tuple(
        Requirement(key, "NotIn", tuple(model for model in models if all(is_other(key, model, each) for each in types)))
        for key, models in _MODELS.items()
        if any(all(is_other(key, model, each) for each in types) for model in models)
    )


def _family(name: str) -> str:
    return next((family for family in _FAMILIES if Device(name).is_type(family)), "")
