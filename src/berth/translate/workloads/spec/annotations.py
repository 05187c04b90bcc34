"""What a pod or its workload asks of Berth, in `berth.dev/` annotations."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from berth.model.errors import BadInput, located, quoted, suggestion
from berth.model.gang import Capacity
from berth.model.links import LINK_FLOORS, Link
from berth.model.quantity import parse_duration, parse_size
from berth.model.topology import Level
from berth.translate.nodes.topology_levels import check_level
from berth.translate.objects import names

MAX_PODS = 100_000
"""In a gang, and in one plan. Kubernetes has the same limit for an Indexed Job."""

_MEANT_FOR_BERTH = re.compile(r"berth(\.[a-z]+)?/", re.IGNORECASE)


class Subgroup(NamedTuple):
    """Divides the pods of a template into subgroups, each of which is kept in one topology domain."""

    require: str | None
    prefer: str | None
    size: int = 0
    name: str = ""
    """The name of this pod's subgroup, where that does not follow from its rank and `size`."""


@dataclass(frozen=True, slots=True)
class Annotations:
    gang: str | None = None
    gang_size: int | None = None
    rank: int | None = None
    require: str | None = None
    prefer: str | None = None
    gpu_link: Link = 0
    gpu_types: tuple[str, ...] = ()
    gpu_memory: int = 0
    sku: str | None = None
    sku_count: int | None = None
    virtual_cluster: str | None = None
    capacity: Capacity = Capacity.ANY
    max_runtime: int = 0
    restarts_together: bool = False
    mixes_models: bool = False
    user: str = ""

    # Only other schedulers' labels, annotations and PodGroups can set these.
    elastic: bool = False
    """`gang_size` is the least that it starts with."""
    at_least: int = 0
    """A PodGroup's minimum, for a workload that has its own gang. It can make optional members necessary."""
    scope: str = ""
    """`require` and `prefer` keep it only with the members of the same scope."""
    subgroups: tuple[Subgroup, ...] = ()
    gpus: int = 0
    gpu_container: str = ""
    gpu_fraction: int = 0
    priority: int | None = None

    def levels(self) -> Iterator[str]:
        inner = (level for each in self.subgroups for level in (each.require, each.prefer))
        return filter(None, (self.require, self.prefer, *inner))


def read_annotations(annotations: Mapping[str, str], levels: tuple[Level, ...] | None) -> Annotations:
    """`levels` are the configured ones, if any."""
    return _read(tuple(each for each in annotations.items() if _asks_something(each[0])), levels)


@lru_cache(maxsize=1024)
def _asks_something(key: str) -> bool:
    return bool(_MEANT_FOR_BERTH.match(key)) and key not in WRITTEN_BY_BERTH


@lru_cache(maxsize=1024)  # The members of a gang say the same, and so does a pod before and after its bind.
def _read(annotations: tuple[tuple[str, str], ...], levels: tuple[Level, ...] | None) -> Annotations:
    fields: dict[str, Any] = {}
    for key, text in annotations:
        with located(f"metadata.annotations[{key if key.isprintable() else quoted(key)}]"):
            if key not in _READERS:
                short = [known.removeprefix(names.PREFIX) for known in _READERS]
                fix = suggestion(key.partition("/")[2], short).replace("mean '", f"mean '{names.PREFIX}")
                raise BadInput(f"Berth has no such annotation; {fix}")
            field, read = _READERS[key]
            fields[field] = check_level(text.strip(), levels) if read is None else read(text.strip())
    return Annotations(**fields)


def stated(annotations: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The fields of Annotations that these annotations set, each with its key."""
    return ((_READERS[key][0], key) for key in annotations if key in _READERS)


def check_labels(labels: Mapping[str, str]) -> None:
    """Refuse a Berth annotation that is written as a label, where it would silently have no effect."""
    if key := next((key for key in labels if key in _READERS and key != names.GANG), None):
        raise BadInput(f"metadata.labels[{key}]: Berth reads this as an annotation; move it to metadata.annotations")


def recorded_gpus(annotations: Mapping[str, str]) -> tuple[int, ...]:
    """The devices of a bound pod. Users can edit the annotation, so a bad value means only that they are unknown."""
    text = annotations.get(names.GPUS, "").replace(" ", "")
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", text):
        return ()
    return tuple(sorted(int(index) for index in text.split(",")))


def _name(text: str) -> str:
    if not text or len(text) > 253 or not text.isprintable():
        raise BadInput(f"{quoted(text)} is not a name; use 1 to 253 printable characters")
    return text


def _number(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= MAX_PODS:
            raise BadInput(f"{quoted(text)} will not do; write a whole number from {least} to the limit of {MAX_PODS}")
        return int(text)

    return read


def _link(text: str) -> Link:
    if text.upper() not in LINK_FLOORS:
        raise BadInput(f"{quoted(text)} is not a link; {suggestion(text, LINK_FLOORS)}")
    return LINK_FLOORS[text.upper()]


def _capacity(text: str) -> Capacity:
    if text.lower() not in set(Capacity):
        raise BadInput(f"{quoted(text)} is not a kind of capacity; {suggestion(text, map(str, Capacity))}")
    return Capacity(text.lower())


def _restarts_together(text: str) -> bool:
    if text.lower() not in ("pod", "gang"):
        raise BadInput(f"{quoted(text)} is not a way to restart; {suggestion(text, ('pod', 'gang'))}")
    return text.lower() == "gang"


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise BadInput(f'{quoted(text)} will not do; write "true" or "false"')
    return text.lower() == "true"


def parse_types(text: str) -> tuple[str, ...]:
    types = tuple(filter(None, map(str.strip, text.split(","))))
    if (
        not types
        or len(text) > 1024
        or not all(re.search("[A-Za-z0-9]", name) and name.isprintable() for name in types)
    ):
        raise BadInput(f"{quoted(text)} names no GPU type; write it like H100 or A100-80GB,H100")
    return types


_READERS: dict[str, tuple[str, Callable[[str], object] | None]] = {
    names.GANG: ("gang", _name),
    names.GANG_SIZE: ("gang_size", _number(1)),
    names.RANK: ("rank", _number(0)),
    names.REQUIRE_TOPOLOGY: ("require", None),
    names.PREFER_TOPOLOGY: ("prefer", None),
    names.GPU_LINK: ("gpu_link", _link),
    names.GPU_TYPE: ("gpu_types", parse_types),
    names.GPU_MEMORY: ("gpu_memory", parse_size),
    names.SKU: ("sku", _name),
    names.SKU_COUNT: ("sku_count", _number(1)),
    names.VIRTUAL_CLUSTER: ("virtual_cluster", _name),
    names.CAPACITY: ("capacity", _capacity),
    names.MAX_RUNTIME: ("max_runtime", parse_duration),
    names.RESTART: ("restarts_together", _restarts_together),
    names.MIXED_GPU_TYPES: ("mixes_models", _flag),
    names.USER: ("user", str),
}
"""Each key's field in Annotations, and its reader. Levels have none, as they depend on the configuration."""

WRITTEN_BY_BERTH = (
    names.GPUS,
    names.GPUS_CHOSEN_BY,
    names.STANDING,
    names.SKU_APPLIED,
    names.REQUEUED_FOR,
    names.IGNORED,
    names.DOMAINS,
    names.WEAKEST_LINK,
    names.TERM,
    names.PLACED,
)
