"""What the engine has counted over time, and no object shows."""

from typing import NamedTuple

from berth.engine.cycle.idle_budget import SpentBudget
from berth.engine.cycle.reservations import Outlasted
from berth.model.tenant import PastUse


class Counts(NamedTuple):
    """One leader stores it for the next, so a field can be added at the end but never changed."""

    users: list[tuple[str | None, str, PastUse]]
    """Each user's device time, with the tenant and the name."""
    seat_holds: dict[str, SpentBudget]
    """By gang, as are the reservations."""
    reservations: dict[str, SpentBudget]
    outlasted: list[Outlasted]
