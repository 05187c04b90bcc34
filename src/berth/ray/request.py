"""What a task, an actor or a bundle asks for, read from its Ray options."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from berth.model.errors import BadInput, located
from berth.model.node_rules import Requirement
from berth.model.quantity import MIB, parse_size

Options: TypeAlias = Mapping[str, Any]

NODE_ID = "ray.io/node-id"
ACCELERATOR = "accelerator_type:"

STEPS = 10_000
"""Ray counts a resource in ten-thousandths, which are called steps here."""


class InGroup(NamedTuple):
    group: PlacementGroup
    bundle: int
    """-1 for any."""
    captures_children: bool | None


@dataclass(frozen=True, slots=True)
class Request:
    memory: int
    """Bytes on each of `gpus` cards."""
    gpus: int
    text: str
    """The size as it was written."""
    needs: tuple[tuple[str, float], ...] = ()
    """The other resources."""
    selectors: tuple[tuple[Requirement, ...], ...] = ((),)
    """A node's labels must meet one of these, and the earlier the better."""
    preferred: tuple[Requirement, ...] = ()
    within: InGroup | None = None
    has_strategy: bool = False
    """Whether the user gave it a scheduling strategy."""
    spreads: bool = False

    @property
    def is_pinned(self) -> bool:
        """Whether it names its nodes by ID, so that no node that joins later can run it."""
        return all(any((each.key, each.operator) == (NODE_ID, "In") for each in some) for some in self.selectors)

    def steps_on(self, mib: int) -> int:
        """The GPU steps to request on cards of this size. Ray cannot give a fraction of each of several cards."""
        if self.gpus > 1:
            return self.gpus * STEPS
        steps = -(-self.memory * STEPS // (mib * MIB))
        # Ray rounds down, with a float's error: 0.5005 books 0.5004.
        while int(steps / STEPS * STEPS) != steps:
            steps += 1
        return steps


def read_request(options: Options) -> Request:
    memory, text = _size(options["gpu_memory"])
    gpus = 1 if options.get("num_gpus") is None else options["num_gpus"]
    if not isinstance(gpus, Real) or not 1 <= float(gpus) < math.inf or gpus % 1:
        raise BadInput(f"gpu_memory goes with a whole number of GPUs, not {gpus!r}; it is the memory on each of them")
    cpus = 1 if options.get("num_cpus") is None else options["num_cpus"]
    needs = {"CPU": cpus, "memory": options.get("memory"), **(options.get("resources") or {})}
    if accelerator := options.get("accelerator_type"):
        needs[ACCELERATOR + accelerator] = 0.001
    strategy = options.get("scheduling_strategy")
    selectors = (each.get("label_selector") or {} for each in (options, *(options.get("fallback_strategy") or ())))
    return Request(
        memory,
        int(float(gpus)),
        text,
        tuple(sorted((name, amount) for name, amount in needs.items() if amount)),
        tuple((*read_selector(selector), *_asked_by(strategy, soft=False)) for selector in selectors),
        _asked_by(strategy, soft=True),
        _within(options),
        has_strategy=strategy not in (None, "DEFAULT"),
        spreads=strategy == "SPREAD",
    )


def read_selector(selector: Mapping[str, str]) -> tuple[Requirement, ...]:
    return tuple(map(_requirement, selector.items()))


def _size(value: object) -> tuple[int, str]:
    with located("gpu_memory"):
        if isinstance(value, bool) or not isinstance(value, str | Real):
            raise BadInput(f"{value!r} is not a size; give bytes, or text such as '20GB'")
        memory = parse_size(str(value))
    text = re.sub(r"\s", "", value) if isinstance(value, str) else ""
    return memory, text if re.fullmatch(r"[0-9][0-9A-Za-z.]{0,40}(?<![.])", text) else str(memory)


def _requirement(entry: tuple[str, str]) -> Requirement:
    key, text = entry
    listed = re.fullmatch(r"!?in\((.*)\)", text)
    values = tuple(map(str.strip, listed[1].split(","))) if listed else (text.removeprefix("!"),)
    return Requirement(key, "NotIn" if text.startswith("!") else "In", values)


def _asked_by(strategy: object, *, soft: bool) -> tuple[Requirement, ...]:
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and strategy.soft == soft:
        return (Requirement(NODE_ID, "In", (strategy.node_id,)),)
    if isinstance(strategy, NodeLabelSchedulingStrategy):
        given = strategy.soft if soft else strategy.hard
        # Ray names its operators as Kubernetes does.
        terms: list[Any] = [(each.key, type(each.operator).__name__, vars(each.operator)) for each in given]
        return tuple(Requirement(key, operator, tuple(fields.get("values", ()))) for key, operator, fields in terms)
    return ()


def _within(options: Options) -> InGroup | None:
    strategy = options.get("scheduling_strategy")
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        options = vars(strategy)  # Its fields are named as the options that it replaced.
    if not isinstance(group := options.get("placement_group"), PlacementGroup) or group.is_empty:
        return None
    return InGroup(
        group, options.get("placement_group_bundle_index", -1), options.get("placement_group_capture_child_tasks")
    )
