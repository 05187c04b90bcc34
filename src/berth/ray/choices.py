"""The ways in which a request can be put to Ray: one for each size of card that holds it."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from berth.model.errors import BadInput
from berth.model.quantity import MIB
from berth.ray.environment import runtime_env_for
from berth.ray.nodes import SIZE_LABEL, Node
from berth.ray.request import STEPS, InGroup, Options, Request
from berth.translate.nodes.gpu_memory_sizes import REPORTED_MIB

ASKED_LABEL = "berth.dev/gpu-memory"
"""A label that no node has, so the selector `!20GB` excludes nothing. It makes Ray's lists show the request."""

_LIKELY_MIB = sorted({*REPORTED_MIB, *range(1024, 513 * 1024, 1024)})


@dataclass(frozen=True, slots=True)
class Choice:
    steps: int
    address: tuple[str, str] | None = None
    """A label selector for the cards on which `steps` is enough."""
    card_mib: int = 0
    """The size of card that a framework is told its fraction of."""
    within: InGroup | None = None
    node: str | None = None
    """The node to wait on, unless it dies."""
    nodes: tuple[Node, ...] = field(default=(), compare=False)
    by_node: "tuple[Choice, ...]" = field(default=(), compare=False)
    """This choice pinned to each of its nodes, for when Ray might pick a node on which no single card has room."""

    def selector(self, request: Request) -> dict[str, str]:
        return dict(filter(None, (self.address, (ASKED_LABEL, f"!{request.text}"))))

    def options(self, request: Request, own: Options) -> dict[str, Any]:
        """The user's own options, as stock Ray takes them."""

        def confined(options: Options) -> dict[str, Any]:
            return {**options, "label_selector": {**(options.get("label_selector") or {}), **self.selector(request)}}

        options = confined(own) | {"num_gpus": self.steps / STEPS}
        options["runtime_env"] = runtime_env_for(request, self.card_mib, own.get("runtime_env"))
        del options["gpu_memory"]
        if fallbacks := own.get("fallback_strategy"):
            options["fallback_strategy"] = list(map(confined, fallbacks))
        if self.within:
            options = {name: value for name, value in options.items() if not name.startswith("placement_group")}
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(*self.within)
        elif self.node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self.node, soft=True)
        return options


def choices_for(request: Request, nodes: Iterable[Node]) -> list[Choice]:
    """In the request's order of preference, then smallest cards first, to keep large cards for large requests."""
    classes: dict[tuple[str, str], list[Node]] = {}
    suitable = (node for node in nodes if node.suits(request))
    for node in sorted(suitable, key=lambda node: (node.declared, node.rank(request), node.mib)):
        classes.setdefault(node.address, []).append(node)
    # An autoscaler would start a node of every type that it is asked for.
    for address in [address for address, some in classes.items() if some[0].declared][1:]:
        del classes[address]
    choices = [_choice_among(request, tuple(some)) for some in classes.values()]
    return [choice_of_any(request, choices)] if request.gpus > 1 and choices else choices


def _choice_among(request: Request, alike: tuple[Node, ...]) -> Choice:
    """Ray picks a node by the sum of what its cards have free, and then waits there though another node is idle."""
    choice = Choice(request.steps_on(alike[0].mib), alike[0].address, _card_mib(alike[0].mib, alike), nodes=alike)
    live = [node for node in alike if not node.declared]
    if request.has_strategy or len(live) < 2 or not any(node.may_be_fragmented(request) for node in live):
        return choice
    return replace(choice, by_node=tuple(replace(choice, node=node.id, nodes=(node,)) for node in live))


def is_only_choice(choices: Sequence[Choice]) -> bool:
    """Whether there is only one choice, so that the request can wait in Ray's own queue."""
    return len(choices) == 1 and not choices[0].by_node


def choice_of_any(request: Request, choices: Sequence[Choice]) -> Choice:
    """One choice that is safe on all of them, at the price of booking too much of the larger cards."""
    sizes = [choice.address[1] for choice in choices if choice.address and choice.address[0] == SIZE_LABEL]
    if len(sizes) < 2:
        return choices[0]
    nodes = tuple(node for choice in choices for node in choice.nodes)
    card_mib = _card_mib(min(node.mib for node in nodes), nodes)
    return Choice(max(choice.steps for choice in choices), _any_of(sizes), card_mib, nodes=nodes)


def guess_for(request: Request, nodes: Iterable[Node]) -> tuple[Choice, int]:
    """For what must be put to Ray now, though no card holds it: any likely size, and the smallest of them.

    Ray's selectors cannot compare numbers, so the sizes have to be listed.
    """
    likely = {*_LIKELY_MIB, *(node.mib for node in nodes), -(-request.memory // MIB)}
    sizes = sorted(mib for mib in likely if mib * MIB >= request.memory)
    return Choice(request.steps_on(sizes[0]), _any_of(sizes), sizes[0]), sizes[0]


def choices_in_group(
    request: Request, within: InGroup, sizes: Mapping[int, int], labelled: Set[int], nodes: Sequence[Node]
) -> list[Choice]:
    """`sizes` has the card size of each bundle in MiB, and `labelled` the sizes that node labels name."""

    def large_enough(mib: int) -> tuple[str, str] | None:
        # When its node dies, a plain bundle can come back on smaller cards.
        return _any_of(sorted(each for each in {mib, *labelled} if each >= mib)) if labelled else None

    def card_mib(mib: int) -> int:
        return _card_mib(mib, [node for node in nodes if node.mib == mib])

    bundles = within.group.bundle_specs
    if not -1 <= within.bundle < len(bundles):
        raise BadInput(f"the placement group has no bundle {within.bundle}; use 0 to {len(bundles) - 1}, or -1 for any")
    allowed = [n for n, bundle in enumerate(bundles) if bundle.get("GPU") and within.bundle in (-1, n)]
    choices = [
        Choice(request.steps_on(sizes[n]), large_enough(sizes[n]), card_mib(sizes[n]), within._replace(bundle=n))
        for n in allowed
        if sizes[n] * MIB >= request.memory
        and request.steps_on(sizes[n]) <= round(bundles[n]["GPU"] * STEPS)
        and all(bundles[n].get(name, 0) >= amount for name, amount in request.needs if name == "CPU")
    ]
    if not choices:
        which = "no bundle of the placement group has" if within.bundle < 0 else f"bundle {within.bundle} does not have"
        raise BadInput(f"{which} gpu_memory={request.text} and the CPUs asked for, on cards of a known size: {bundles}")
    # Where every card is alike, Ray can be left to find a bundle with room.
    return [replace(choices[0], within=within)] if len({sizes[n] for n in allowed}) == 1 else choices


def _card_mib(mib: int, nodes: Iterable[Node]) -> int:
    """`mib`, scaled up where nodes have only shares of their cards, so that a fraction is within what is booked."""
    return max([mib, *(-(-mib * node.card_mib // node.mib) for node in nodes)])


def _any_of(sizes: Iterable[int | str]) -> tuple[str, str]:
    return SIZE_LABEL, f"in({','.join(map(str, sizes))})"
