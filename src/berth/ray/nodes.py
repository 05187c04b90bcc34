"""Ray's nodes, and the size of their cards."""

import math
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from berth.model.errors import BadInput, quoted
from berth.model.node_rules import Requirement
from berth.model.quantity import MIB
from berth.ray.machine import local_sizes
from berth.ray.request import ACCELERATOR, NODE_ID, STEPS, Request

SIZE_LABEL = "berth.dev/gpu-memory-mib"
CARD_LABEL = "berth.dev/gpu-card-mib"
TYPE_LABEL = "ray.io/accelerator-type"
NODE_TYPES = "BERTH_RAY_NODE_TYPES"


@dataclass(frozen=True, slots=True)
class Node:
    mib: int
    """The memory of each card, or 0 if that is not known."""
    labels: Mapping[str, str]
    total: Mapping[str, float]
    free: Mapping[str, float] = field(default_factory=dict)
    declared: bool = False
    """True for a node type that an autoscaler could start, rather than a running node."""
    card_mib: int = 0
    """If the node has only a share of each card, of size `mib`: the memory of the whole card."""

    @property
    def id(self) -> str:
        return self.labels.get(NODE_ID, "")

    @property
    def address(self) -> tuple[str, str]:
        """The label that selects nodes with the same size of card, or this node alone if it has no size label."""
        return (SIZE_LABEL, self.labels[SIZE_LABEL]) if SIZE_LABEL in self.labels else (NODE_ID, self.id)

    def idle(self) -> "Node":
        return replace(self, free=self.total)

    def suits(self, request: Request) -> bool:
        """Whether it could run the request if it were idle."""
        if self.mib * MIB < request.memory:
            return False
        if self.declared:
            return not self.total or all(
                name in self.total for name, _ in request.needs if name.startswith(ACCELERATOR)
            )
        enough = all(self.total.get(name, 0) >= amount for name, amount in (("GPU", request.gpus), *request.needs))
        return enough and any(map(self.meets, request.selectors))

    def meets(self, selector: Iterable[Requirement]) -> bool:
        return all(each.allows(self.labels.get(each.key)) for each in selector)

    def rank(self, request: Request) -> tuple[int, bool]:
        """A sort key by the request's fallback selectors and preferred labels. Lower is better."""
        fallback = next((n for n, selector in enumerate(request.selectors) if self.meets(selector)), 0)
        return fallback, not self.meets(request.preferred)

    def room(self, request: Request, *, certain: bool) -> int:
        """How many more such requests fit. Ray reports only a node's total free GPU, so `certain` assumes the worst."""
        steps, cards, free = request.steps_on(self.mib), int(self.total.get("GPU", 0)), self.free_steps
        if certain and free < cards * STEPS:  # Each card could have a remainder that is just too small.
            places = math.ceil((free - cards * (min(steps, STEPS) - 1)) / min(steps, STEPS)) // request.gpus
        else:  # Ray fills one card before it starts on the next.
            places = free // STEPS * (STEPS // steps) + free % STEPS // steps if steps < STEPS else free // steps
        others = (round(self.free.get(name, 0) * STEPS) // math.ceil(amount * STEPS) for name, amount in request.needs)
        return max(0, min([places, *others]))

    def may_be_fragmented(self, request: Request) -> bool:
        """Whether the node's free GPU can add up to the request while no one card has enough."""
        steps, cards = request.steps_on(self.mib), int(self.total.get("GPU", 0))
        if cards < 2 or steps >= STEPS:
            return False
        return (
            cards * (STEPS % steps) >= steps
            or self.room(request, certain=False) > self.room(request, certain=True) == 0
        )

    @property
    def free_steps(self) -> int:
        return round(self.free.get("GPU", 0) * STEPS)


def read_nodes() -> list[Node]:
    """The nodes that are alive and have GPUs."""
    free = _free_resources()
    machines: dict[str, list[Mapping[str, Any]]] = {}
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("GPU"):
            machines.setdefault(node["NodeManagerAddress"], []).append(node)
    return [_node(node, some, free.get(node["NodeID"], {})) for some in machines.values() for node in some]


def read_node_types(text: str) -> list[Node]:
    """From `81559:H100,23034`: each type's MiB and, if it is given, its accelerator type. `10240/81559` is a share."""
    nodes = []
    for entry in filter(None, map(str.strip, text.split(","))):
        sizes, _, accelerator = map(str.strip, entry.partition(":"))
        size, is_share, card = map(str.strip, sizes.partition("/"))
        if not _as_mib(size) or (is_share and _as_mib(card) < int(size)):
            raise BadInput(f"{NODE_TYPES}: {quoted(entry)} is not a size in MiB; write it like 81559:H100,23034")
        total = {ACCELERATOR + accelerator: 1} if accelerator else {}
        nodes.append(Node(int(size), {SIZE_LABEL: size}, total, declared=True, card_mib=_as_mib(card)))
    return nodes


def _node(node: Mapping[str, Any], machine: Sequence[Mapping[str, Any]], free: Mapping[str, float]) -> Node:
    labels = {NODE_ID: node["NodeID"], **node["Labels"]}
    mib, card_mib = (_as_mib(labels.get(name, "")) for name in (SIZE_LABEL, CARD_LABEL))
    # A plain `ray.init()` labels nothing, but then the cards are at hand.
    if SIZE_LABEL not in labels and node["NodeManagerHostname"] == socket.gethostname():
        mib, card_mib = local_sizes()
    return Node(mib, labels, _total(node, machine), free, card_mib=card_mib)


def _total(node: Mapping[str, Any], machine: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The node's resources, less the accelerator type of GPU 0, which Ray adds to every node of a machine."""
    own = node["Labels"].get(TYPE_LABEL)
    types = {each["Labels"].get(TYPE_LABEL, own) for each in machine} if own else set()
    strays = {ACCELERATOR + name for name in types - {own}}
    return {name: amount for name, amount in node["Resources"].items() if name not in strays}


def _as_mib(text: str) -> int:
    """No card has eight digits of MiB, so such a number is bytes by mistake, and must not be believed."""
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 8 else 0


def _free_resources() -> Mapping[str, Mapping[str, float]]:
    """Each node's free resources, from a private API of Ray's. Without it nodes look full, which is slow but safe."""
    try:
        from ray._private.state import available_resources_per_node
    except ImportError:
        return {}
    free: Mapping[str, Mapping[str, float]] = available_resources_per_node()
    return free
