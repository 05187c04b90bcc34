"""AWS Neuron. Its plugin offers the same chips as devices and as cores, and its runtime takes only some numbers."""

from collections.abc import Mapping

from berth.model.node_info import Device
from berth.model.node_rules import DerivedNodeRule, Requirement
from berth.translate.nodes.vendors import NEURON

_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_CHIPS = {"inf": "Inferentia", "trn": "Trainium"}
_TORUS_GROUPS = (1, 4, 8)
_MOST = 256


def devices(labels: Mapping[str, str], counts: Mapping[str, int]) -> list[Device]:
    if counts.keys().isdisjoint(NEURON.resources):
        return []
    count, cores = _counts(counts)
    family = labels.get(_INSTANCE_TYPE, "").removeprefix("ml.").partition(".")[0]
    model = f"{NEURON.name} {_CHIPS[family[:3]]} {family}" if family[:3] in _CHIPS else NEURON.name
    return [Device(model, device_class=NEURON.plugin_class, cores=cores)] * count


def size_labels(labels: Mapping[str, str], counts: Mapping[str, int]) -> dict[str, str]:
    """A label for each request that can run on the node. Inferentia is a ring, of which any run will do."""
    count, cores = _counts(counts)
    is_ring = labels.get(_INSTANCE_TYPE, "").removeprefix("ml.").startswith("inf")
    groups = [size for size in range(1, count + 1) if is_ring or size in (*_TORUS_GROUPS, count)]
    in_cores = range(1, count * cores + 1) if is_ring else [*range(1, cores), *(size * cores for size in groups)]
    return {
        _label(resource, size): ""
        for resource in NEURON.resources
        for size in (in_cores if resource == NEURON.core_resource else groups)
        if 0 < size <= min(counts.get(resource, 0), _MOST)
    }


def size_rule(resource: str, count: int) -> DerivedNodeRule:
    title = f"not running {count} {resource} in one pod (on Trainium, ask for 1, 4, 8 or all devices, or their cores)"
    return DerivedNodeRule(title, ((Requirement(_label(resource, count), "Exists"),),))


def _counts(counts: Mapping[str, int]) -> tuple[int, int]:
    """How many devices there are, and the cores of each."""
    cores = counts.get(NEURON.core_resource, 0)
    count = min(max(counts.get(name, 0) for name in (NEURON.resource, *NEURON.aliases)) or cores, _MOST)
    return count, min(cores // count, _MOST) if count else 0


def _label(resource: str, count: int) -> str:
    """No real label can have this key."""
    return f"runs {count} {resource}"
