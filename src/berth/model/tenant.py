"""A virtual cluster: what a team is promised, and how far it may go beyond that."""

from dataclasses import dataclass, field
from fractions import Fraction
from math import inf
from typing import NamedTuple

from berth.model.links import Link
from berth.model.node_info import DeviceClass
from berth.model.node_rules import NodeRules


@dataclass(frozen=True, slots=True)
class Guarantee:
    """The shape of one cell."""

    key: str
    """Stored in the VirtualCluster's status, where it ties each recorded cell to its guarantee across restarts."""
    gpus: int
    types: tuple[str, ...] = ()
    level: str | None = None
    link: Link = 0
    rules: NodeRules = field(default_factory=NodeRules)
    classes: tuple[DeviceClass, ...] = ()
    """Those that it can be seated on, or none for any."""
    start: float = -inf
    end: float = inf
    undated_title: str = ""
    """For where the dates are shown beside it."""

    @property
    def is_dated(self) -> bool:
        return self.start > -inf or self.end < inf

    @property
    def title(self) -> str:
        """What messages call it: `32 H100 within subblock`. Nothing is matched by this, so it may be reworded."""
        return self.key


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    cells: tuple[Guarantee, ...] = ()
    limits: tuple[tuple[str, int], ...] = ()
    """The most devices of each type that it may borrow. The empty type is every type."""
    weight: Fraction = Fraction(1)
    created: float = 0
    """Where not every cell can be seated, the older tenant's are."""
    max_priority: int = 0
    """Against other tenants, its gangs' priorities count only up to this."""
    lending_limits: tuple[tuple[str, int], ...] = ()
    """The most of its idle devices, of each type, that other tenants may be on."""
    parent: str | None = None
    default_runtime: int = 0
    """Seconds, for its gangs that state no limit. 0 is none."""
    max_runtime: int = 0
    """The most that they may state."""


class PastUse(NamedTuple):
    """What a tenant has borrowed, as it counted towards its fair share at one time."""

    device_seconds: float
    at: float


class SeatSize(NamedTuple):
    gpus: int
    whole: bool
    """It must be all of its node, though larger nodes exist."""


class SeatRecord(NamedTuple):
    size: SeatSize
    node: str | None
    gpus: tuple[int, ...]


class CellRecord(NamedTuple):
    """What is stored of a cell, so that a restart keeps each running gang's standing."""

    guarantee_key: str
    seats: tuple[SeatRecord, ...]
    gangs: tuple[str, ...]
    idle: int = 0
    """In a record without seats: how many such cells were seated and idle."""


class ModelUse(NamedTuple):
    """In thousandths of a device."""

    guaranteed: int
    used: int
    borrowed: int


@dataclass
class TenantStatus:
    guaranteed: int = 0
    unseated: int = 0
    used: int = 0
    """In thousandths of a GPU, as is `borrowed`."""
    borrowed: int = 0
    problems: list[str] = field(default_factory=list)
    booking_problems: list[str] = field(default_factory=list)
    """Those of `problems` that are shortfalls of guarantees with dates."""
    records: list[CellRecord] = field(default_factory=list)
