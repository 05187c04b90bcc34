"""`ray.util.placement_group`, with `gpu_memory` in bundles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from berth.model.errors import located
from berth.ray.choices import Choice, choices_for
from berth.ray.nodes import Node
from berth.ray.request import STEPS, Request, read_request, read_selector
from berth.ray.session import session

_Bundle = Mapping[str, Any]


class _Need(NamedTuple):
    position: int
    bundle: _Bundle
    selector: Mapping[str, str]
    request: Request | None
    """None unless the bundle has `gpu_memory`."""


def placement_group(
    bundles: Sequence[_Bundle], strategy: str | None = None, *args: Any, **options: Any
) -> PlacementGroup:
    """As Ray's. In a bundle with `gpu_memory`, `GPU` is the number of cards that must each have that much."""
    selectors = list(options.pop("bundle_label_selector", None) or [{}] * len(bundles))
    if len(selectors) != len(bundles):
        raise ValueError(
            f"bundle_label_selector has {len(selectors)} entries for {len(bundles)} bundles; give one each"
        )
    requests = {n: _read(n, bundle, selectors[n]) for n, bundle in enumerate(bundles) if "gpu_memory" in bundle}
    converted, sizes, here = list(map(dict, bundles)), {}, session()
    with here.room.lock:
        here.snapshot.refresh()
        if len({node.address for node in here.snapshot.nodes}) > 1 and requests:
            here.room.settle()
        nodes = here.snapshot.nodes
        needs = [_Need(n, bundle, selectors[n], requests.get(n)) for n, bundle in enumerate(bundles)]
        places = _place(needs, strategy, nodes) if requests else {}
        for n, request in requests.items():
            if node := places.get(n) or _last_resort(request, nodes):
                choice, sizes[n] = Choice(request.steps_on(node.mib), node.address), node.mib
            else:
                choice, sizes[n] = here.guess(request)
            here.room.sent(choice)
            del converted[n]["gpu_memory"]
            converted[n]["GPU"] = choice.steps / STEPS
            selectors[n] = {**selectors[n], **choice.selector(request)}
        if any(selectors):
            options["bundle_label_selector"] = selectors
        group: PlacementGroup = ray.util.placement_group(converted, strategy, *args, **options)
        if sizes and all(n in sizes for n, bundle in enumerate(converted) if bundle.get("GPU")):
            here.snapshot.planned[group] = sizes
    return group


def _read(position: int, bundle: _Bundle, selector: Mapping[str, str]) -> Request:
    others = {name: amount for name, amount in bundle.items() if name not in ("gpu_memory", "GPU")}
    options = {"gpu_memory": bundle["gpu_memory"], "num_gpus": bundle.get("GPU"), "num_cpus": 0, "resources": others}
    with located(f"bundle {position}"):
        return read_request(options | {"label_selector": selector})


def _place(needs: Sequence[_Need], strategy: str | None, nodes: Sequence[Node]) -> dict[int, Node]:
    """A node for each bundle, if all seem to fit now or on an idle cluster. Ray is told only its size of card."""
    ordered = sorted((node for node in nodes if node.mib and not node.declared), key=lambda node: node.mib)
    if strategy != "STRICT_PACK":  # A bundle without GPUs can go to a node that has none.
        needs = [need for need in needs if need.request or need.bundle.get("GPU")]
    ways_apart = {"STRICT_SPREAD": [True], "SPREAD": [True, False]}.get(strategy or "", [False])
    for state, certain in ((ordered, True), (ordered, False), ([node.idle() for node in ordered], False)):
        for among, apart in product([[node] for node in state] if strategy == "STRICT_PACK" else [state], ways_apart):
            if places := _first_fit(needs, among, apart, certain):
                return places
    return {}


def _first_fit(needs: Sequence[_Need], nodes: Sequence[Node], apart: bool, certain: bool) -> dict[int, Node] | None:
    left, places = list(nodes), {}
    # The most constrained go first: a plain bundle with no selector can take any card.
    for need in sorted(needs, key=lambda need: (not need.selector, -need.request.memory if need.request else 0)):
        found = next((at for at, node in enumerate(left) if _takes(node, need, certain)), None)
        if found is None:
            return None
        node, used = left[found], need.bundle
        if request := need.request:
            used = {**dict(request.needs), "GPU": request.steps_on(node.mib) / STEPS}
        free = {name: amount - used.get(name, 0) for name, amount in node.free.items()}
        places[need.position], left[found] = node, replace(node, free={} if apart else free)
    return places


def _takes(node: Node, need: _Need, certain: bool) -> bool:
    if need.request:
        return node.suits(need.request) and node.room(need.request, certain=certain) > 0
    enough = all(node.free.get(name, 0) >= amount for name, amount in need.bundle.items())
    return enough and node.meets(read_selector(need.selector))


def _last_resort(request: Request, nodes: Sequence[Node]) -> Node | None:
    """The cluster cannot hold the group as it is, so prefer a size of which an autoscaler can add more."""
    candidates = [node for choice in choices_for(request, nodes) for node in choice.nodes]
    return next((node for node in candidates if node.declared), candidates[0] if candidates else None)
