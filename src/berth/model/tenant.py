"""A virtual cluster: what a team is promised, and how far it may go beyond that."""

from dataclasses import dataclass, field
from fractions import Fraction

from berth.model.links import Link
from berth.model.node_rules import NodeRules


@dataclass(frozen=True, slots=True)
class Guarantee:
    """The shape of one cell."""

    title: str
    """As people read it: `32 H100 within subblock`."""
    gpus: int
    types: tuple[str, ...] = ()
    level: str | None = None
    link: Link = 0
    rules: NodeRules = field(default_factory=NodeRules)


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    cells: tuple[Guarantee, ...] = ()
    limits: tuple[tuple[str, int], ...] = ()
    """The most devices of each type that it may borrow. The empty type is every type."""
    weight: Fraction = Fraction(1)
    created: float = 0
    """Where not every cell can be seated, the older tenant's are."""
