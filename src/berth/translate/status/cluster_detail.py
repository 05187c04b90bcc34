"""What the scheduler publishes for the dashboard: every device, and the dates to come. It names teams, and no job."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import msgspec

from berth.model.calendar import Window


class _Part(msgspec.Struct, rename="camel", frozen=True, gc=False):
    pass


class Standing(StrEnum):
    GUARANTEED = "guaranteed"
    BORROWING = "borrowing"
    FOREIGN = "foreign"
    """Another scheduler's pod, which Berth does not evict."""


class Use(_Part, frozen=True):
    """One pod's use of one device."""

    team: str
    """Empty for a pod in no virtual cluster."""
    standing: Standing
    part: float
    """Of the device, from 0 to 1."""
    is_unused: bool
    """Whether the node's agent has seen the pod leave its devices idle."""


class DeviceState(_Part, frozen=True):
    uses: tuple[Use, ...] = ()
    is_held: bool = False
    has_failed: bool = False

    @property
    def is_idle(self) -> bool:
        return not (self.uses or self.is_held or self.has_failed)


class Hardware(_Part, frozen=True):
    """The devices of like nodes, by index."""

    models: tuple[str, ...]
    memory: tuple[int, ...]
    links: tuple[tuple[str, ...], ...]
    """As nvidia-smi names them. Empty where they are not known."""
    berth_picks: bool
    """Otherwise a device plugin hands them out, and only the number in use is known."""


class NodeState(_Part, frozen=True, array_like=True):
    """Thousands of nodes have a few kinds of hardware and of device state, so those are given by their positions."""

    name: str
    domains: tuple[str, ...]
    """One for each level, and empty where it lacks that label."""
    hardware: int
    devices: tuple[int, ...]
    cells: tuple[int, ...]
    """For each device, the cell that it serves now, or NO_CELL."""
    free_at: tuple[int, ...]
    """For each device, the minute since 1970 at which its work, and the waiting work that is expected on it, should
    have ended. 0 if there is no such work, and UNKNOWN if nothing says when it ends."""
    taints: tuple[str, ...]
    """Those that keep a plain job off it."""


UNKNOWN = NO_CELL = -1


class Cell(_Part, frozen=True, array_like=True):
    team: str
    within: tuple[str, ...]
    """The levels at which it is promised to lie in one domain."""


class BorrowingLimit(_Part, frozen=True):
    """One entry of a virtual cluster's own `borrowing.limits`."""

    gpu_type: str
    """Empty for all types together."""
    devices: int
    borrowed: float
    """In cards, with those held for jobs that wait. For a department, only what is beyond its guarantees."""


class Allowance(_Part, frozen=True):
    """How many devices of one model a team may borrow, under its own limits and its departments'."""

    now: float
    most: float
    """With nothing running."""
    shared_with: tuple[str, ...]
    """The teams that count against the limit which is nearest."""


class Booking(_Part, frozen=True):
    team: str
    title: str
    count: int
    start: float | None
    end: float | None


@dataclass(frozen=True, slots=True)
class Maintenance(Window):
    nodes: int = 0
    """How many it selects."""


class Detail(_Part, frozen=True):
    levels: tuple[str, ...] = ()
    """Widest first."""
    nodes: tuple[NodeState, ...] = ()
    """In the order of the network."""
    hardware: tuple[Hardware, ...] = ()
    states: tuple[DeviceState, ...] = ()
    cells: tuple[Cell, ...] = ()
    limits: dict[str, list[BorrowingLimit]] = {}
    """By the team or department that sets them."""
    may_borrow: dict[str, dict[str, Allowance]] = {}
    """By team and model. Absent where there is no limit."""
    teams_of: dict[str, list[str]] = {}
    """By namespace. A tenant is given only its own."""
    bookings: tuple[Booking, ...] = ()
    booking_problems: dict[str, list[str]] = {}
    """By team: why its bookings are short now, or will be at their dates."""
    maintenance: tuple[Maintenance, ...] = ()

    def owners(self, node: NodeState) -> list[str]:
        """For each device, the team whose guarantee it serves now, if any."""
        return ["" if cell == NO_CELL else self.cells[cell].team for cell in node.cells]

    def models_of(self, nodes: Iterable[NodeState]) -> list[str]:
        return sorted({model for each in {node.hardware for node in nodes} for model in self.hardware[each].models})
