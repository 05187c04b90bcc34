"""What GKE's TPUs come as: generations, the shapes of slices, and their names."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from berth.model.errors import BadInput, quoted, suggestion
from berth.model.node_rules import DerivedNodeRule, Requirement
from berth.model.quantity import parse_quantity
from berth.translate.nodes.vendors import TPU
from berth.translate.objects import names
from berth.translate.objects.core import Pod, PodSpec

ACCELERATOR = "cloud.google.com/gke-tpu-accelerator"
TOPOLOGY = "cloud.google.com/gke-tpu-topology"
NODE_POOL = "cloud.google.com/gke-nodepool"

DYNAMIC_TOPOLOGY = "cloud.google.com/gke-tpu-slice-topology"
"""A pod's annotation for GKE's dynamic slicing: its slice is a part of a node pool, or several pools joined."""

_DYNAMIC_SLICE = "cloud.google.com/gke-tpu-slice"
"""On the nodes of which GKE has formed such a slice."""

SLICE = "berth.dev/tpu-slice"
"""Berth works this label out for each TPU node, unless the node has it: where a pool is not one slice, set it."""

LONE_HOST = "berth.dev/tpu-lone-host"
"""Berth gives this label, in its own view only, to a node that has all the chips of its topology."""

SLICE_LEVEL = "tpu-slice"

NO_TPUS = DerivedNodeRule("having TPUs, not GPUs", ((Requirement(SLICE, "DoesNotExist"),),))

Shape = tuple[int, ...]

_SMALL_3D = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))


class Generation(NamedTuple):
    prefixes: tuple[str, ...]
    accelerator: str
    most_cubes: int = 0
    """Of 4x4x4 chips. A generation without cubes is flat."""
    compact: frozenset[int] = frozenset()
    """The numbers of cubes at which xpk means the shape nearest to a cube. At others it means the thinnest."""
    any_axis_order: bool = False
    has_lone_chips: bool = False

    @cache  # noqa: B019  # There are few generations, and they last for ever.
    def shapes(self) -> list[Shape]:
        """Smallest first, and among those of one size the one that its name stands for."""
        if not self.most_cubes:
            return list(_FLAT)
        sides = range(1, min(self.most_cubes, 64) + 1)
        cubes = (
            (4 * a, 4 * b, 4 * c)
            for a in sides
            for b in range(1 if self.any_axis_order else a, self.most_cubes // a + 1)
            for c in range(1 if self.any_axis_order else b, min(64, self.most_cubes // (a * b)) + 1)
        )

        def order(shape: Shape) -> tuple[int, int, Shape]:
            chips = math.prod(shape)
            return chips, sum(shape) if chips // 64 in self.compact else 0, shape

        return [*[(1, 1, 1)] * self.has_lone_chips, *_SMALL_3D, *sorted(cubes, key=order)]

    def size(self, shape: Shape) -> int:
        """The number in a name counts TensorCores, of which the chips that form cubes have two."""
        return math.prod(shape) * (2 if self.most_cubes else 1)


GENERATIONS = (
    Generation(("v4",), "tpu-v4-podslice", 64, frozenset({4, 8, 12, 16, 32}), any_axis_order=True),
    Generation(("v5litepod", "v5e"), "tpu-v5-lite-podslice"),
    Generation(("v5p",), "tpu-v5p-slice", 140, frozenset({*range(97), 108, 140})),
    Generation(("v6e",), "tpu-v6e-slice"),
    Generation(("tpu7",), "tpu7", 4, frozenset({4}), has_lone_chips=True),
    Generation(("tpu7x", "v7x"), "tpu7x", 144, frozenset({*range(97), 108, 128, 140, 144}), has_lone_chips=True),
)


class SliceType(NamedTuple):
    accelerator: str
    topologies: tuple[str, ...]
    """Several shapes can have one size. The first is the usual one."""
    chips: int


def parse_slice_type(name: str) -> SliceType:
    """`v5p-128`, `v6e-16`, or a shape: `v5p-4x4x16`."""
    prefix, _, size = name.strip().lower().rpartition("-")
    generation = next((each for each in GENERATIONS if prefix in each.prefixes), None)
    if generation is None:
        known = [prefix for each in GENERATIONS for prefix in each.prefixes]
        raise BadInput(
            f"{quoted(name)} is not a TPU type such as v5p-128; for its first part, {suggestion(prefix or name, known)}"
        )
    if "x" in size:
        return SliceType(generation.accelerator, (size,), math.prod(check_topology(generation.accelerator, size)))
    shapes = [shape for shape in generation.shapes() if str(generation.size(shape)) == size]
    if not shapes:
        wanted = int(size) if re.fullmatch(r"[0-9]{1,9}", size) else 0
        nearest = min(map(generation.size, generation.shapes()), key=lambda each: abs(each - wanted))
        raise BadInput(f"there is no {quoted(name)}; the nearest is {prefix}-{nearest}")
    return SliceType(generation.accelerator, tuple(map(_text, shapes)), math.prod(shapes[0]))


def check_topology(accelerator: str, topology: str) -> Shape:
    """Any well-formed shape passes for an accelerator that is not known here, since it may be newer than Berth."""
    shape = _shape(topology)
    generation = next((each for each in GENERATIONS if each.accelerator == accelerator), None)
    if shape and (generation is None or shape in generation.shapes()):
        return shape
    if generation is None:
        raise BadInput(f"{quoted(topology)} is not a TPU topology; write it like 2x2x4 or 4x4")
    nearest = min(generation.shapes(), key=lambda each: abs(math.prod(each) - math.prod(shape)))
    raise BadInput(f"{accelerator} has no topology {quoted(topology)}; the nearest is {_text(nearest)}")


def chips_of(spec: PodSpec) -> list[int]:
    """For each container."""
    amounts = (each.resources.limits | each.resources.requests for each in spec.containers)
    return [parse_quantity(names.TPU, some.get(names.TPU, "0")) for some in amounts]


def hosts_per_slice(spec: PodSpec) -> int:
    """How many such pods make up the slice that the pod selects; 1 if it selects none."""
    return _hosts(spec, spec.node_selector.get(TOPOLOGY, ""))


def workers_per_slice(pod: Pod) -> int:
    """The same, but for a pod that uses dynamic slicing, of the slice that it asks GKE to form."""
    return _hosts(pod.spec, pod.metadata.annotations.get(DYNAMIC_TOPOLOGY) or pod.spec.node_selector.get(TOPOLOGY, ""))


def needs_dynamic_slice(annotations: Mapping[str, str], spec: PodSpec) -> bool:
    """Whether such a pod's slice is another than the one that its nodes are labelled with."""
    shape = annotations.get(DYNAMIC_TOPOLOGY)
    return bool(shape) and shape != spec.node_selector.get(TOPOLOGY) and any(chips_of(spec))


def _hosts(spec: PodSpec, topology: str) -> int:
    shape = _shape(topology)
    return max(1, math.prod(shape) // chips) if shape and (chips := sum(chips_of(spec))) else 1


def chips_per_host(accelerator: str, shape: Shape) -> tuple[int, ...]:
    """What the hosts of such a slice can have; nothing if the accelerator is not known here."""
    if all(each.accelerator != accelerator for each in GENERATIONS):
        return ()
    return (4, 8) if shape == (2, 4) else (min(4, math.prod(shape)),)


def slice_labels(node: str, labels: Mapping[str, str], chips: int) -> dict[str, str]:
    """A multi-host slice is a node pool. A pool of single hosts is as many slices as it has nodes."""
    if math.prod(_shape(labels.get(TOPOLOGY, ""))) > chips:
        return {SLICE: labels.get(SLICE) or labels.get(_DYNAMIC_SLICE) or labels.get(NODE_POOL, node)}
    return {SLICE: labels.get(SLICE) or node, LONE_HOST: "true"}


def model_of(accelerator: str) -> str:
    """A name that borrowing limits can match: `TPU v5p`."""
    return " ".join(
        [TPU.name, *next((each.prefixes for each in GENERATIONS if each.accelerator == accelerator), [accelerator])]
    )


def _shape(topology: str) -> Shape:
    well_formed = re.fullmatch(r"[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){1,2}", topology)
    return tuple(map(int, topology.split("x"))) if well_formed else ()


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))
