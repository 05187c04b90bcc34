"""Why a gang waits. Each reason keeps its numbers, and prints as a sentence."""

from dataclasses import dataclass
from typing import ClassVar

from berth.model.quantity import format_size, format_time


@dataclass(frozen=True)
class Reason:
    code: ClassVar[str]
    """Public: it is the reason in a pod's condition and in `berth status -o json`."""
    more_nodes_would_help: ClassVar[bool] = False
    """Autoscalers buy nodes for pods that claim so."""


@dataclass(frozen=True)
class Invalid(Reason):
    code = "Invalid"
    pod: str
    message: str

    def __str__(self) -> str:
        return f"Pod {self.pod} cannot be scheduled as written: {self.message}"


@dataclass(frozen=True)
class Unsupported(Reason):
    code = "Unsupported"
    pod: str
    field: str

    def __str__(self) -> str:
        return f"Pod {self.pod} sets {self.field}, which Berth cannot honour; remove it or use another scheduler."


@dataclass(frozen=True)
class Gated(Reason):
    code = "Gated"
    pod: str
    gate: str

    def __str__(self) -> str:
        return f"Pod {self.pod} is held by {self.gate} in spec.schedulingGates."


@dataclass(frozen=True)
class Incomplete(Reason):
    code = "Incomplete"
    present: int
    size: int

    def __str__(self) -> str:
        return f"Only {self.present} of the gang's {self.size} pods exist."


GATHER_SECONDS = 5
"""A gang with no stated size is taken to be complete once nothing has joined it for this long."""


@dataclass(frozen=True)
class Gathering(Reason):
    code = "Gathering"
    others: str

    def __str__(self) -> str:
        return f"More {self.others} may be coming. To start without this pause, add berth.dev/gang-size."


@dataclass(frozen=True)
class JobFailed(Reason):
    code = "JobFailed"
    job: str

    def __str__(self) -> str:
        return f"Job {self.job} of its gang has failed. Create that Job again, or delete the others."


@dataclass(frozen=True)
class WaitingForGang(Reason):
    code = "WaitingForGang"
    gang: str

    def __str__(self) -> str:
        return (
            f"It is an optional member of {self.gang}, and starts once the pods that {self.gang} must have are bound."
        )


@dataclass(frozen=True)
class Outgrown(Reason):
    code = "Outgrown"

    def __str__(self) -> str:
        return "Its workload has more pods than its spec asks for, so the gang's size is about to change."


@dataclass(frozen=True)
class OwnerUnknown(Reason):
    code = "OwnerUnknown"
    owner: str

    def __str__(self) -> str:
        return f"The gang's size comes from {self.owner}, which has not been seen."


@dataclass(frozen=True)
class BindRefused(Reason):
    code = "BindRefused"
    pod: str
    message: str

    def __str__(self) -> str:
        return f"The API server refused to bind pod {self.pod}, and will be asked again: {self.message}"


@dataclass(frozen=True)
class ClaimNotReady(Reason):
    code = "ClaimNotReady"
    pod: str
    what: str
    problem: str

    def __str__(self) -> str:
        return f"Pod {self.pod} waits for {self.what}, which {self.problem}."


@dataclass(frozen=True)
class ClaimsClash(Reason):
    code = "ClaimsClash"

    def __str__(self) -> str:
        return "There are free devices for each pod's claims, but not for those of the whole gang together."


@dataclass(frozen=True)
class CardTooSmall(Reason):
    code = "CardTooSmall"
    more_nodes_would_help = True
    needed: int
    largest: int
    model: str
    node: str

    def __str__(self) -> str:
        return (
            f"No card can hold gpu-memory {format_size(self.needed)}: the largest is "
            f"{self.model or 'a GPU'} with {format_size(self.largest)}, on {self.node}."
        )


@dataclass(frozen=True)
class LevelMissing(Reason):
    code = "LevelMissing"
    more_nodes_would_help = True
    level: str

    def __str__(self) -> str:
        return f"The gang requires one {self.level}, and no node has a label for that level."


@dataclass(frozen=True)
class Blocker:
    """One rule, and how many nodes it is the first to rule out."""

    rule: str
    nodes: int
    needed: str = ""
    best: str = ""
    where: str = ""

    def __str__(self) -> str:
        numbers = f"needs {self.needed}, at most {self.best} free, on " if self.needed else "such as "
        return f"{_count(self.nodes, 'node')} ruled out by {self.rule} ({numbers}{self.where})"


@dataclass(frozen=True)
class NoRoom(Reason):
    code = "NoRoom"
    more_nodes_would_help = True
    pods: int
    each: str
    room: int
    level: str | None
    """The level at which one domain has to hold them."""
    where: str
    blockers: tuple[Blocker, ...]
    priority: str = ""
    """A sentence on why its priority does not make room, where one might expect it to."""

    def __str__(self) -> str:
        wanted = f"Needs {_count(self.pods, 'pod')} of {self.each}"
        if self.level and self.room:
            found = f" in one {self.level}; the best, {self.where}, has room for {self.room}"
        else:
            found = f" in one {self.level}" if self.level else ""
            found += f"; there is room for {self.room or 'none'}"
        blockers = (": " if self.blockers else "") + "; ".join(map(str, self.blockers))
        return f"{wanted}{found}{blockers}. {self.priority}".rstrip()


@dataclass(frozen=True)
class MixedModels(Reason):
    code = "MixedModels"
    more_nodes_would_help = True
    models: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"There is room only if its like pods are on different models: {_some(self.models)}. "
            'To allow that, set berth.dev/mixed-gpu-types to "true".'
        )


@dataclass(frozen=True)
class RolesClash(Reason):
    code = "RolesClash"
    more_nodes_would_help = True
    pod_sets: int
    level: str | None
    gave_up: bool = False
    needed: str = ""
    """The total that falls short, if one does."""
    free: str = ""

    def __str__(self) -> str:
        where = f" in one {self.level}" if self.level else ""
        outcome = "the search reached its limit before they fitted" if self.gave_up else "they do not fit"
        total = f": they need {self.needed}, with at most {self.free} free" if self.needed else ""
        return f"Each of the gang's {self.pod_sets} roles fits alone, but {outcome} together{where}{total}."


@dataclass(frozen=True)
class MakingRoom(Reason):
    code = "MakingRoom"
    nodes: tuple[str, ...]
    pods: int

    def __str__(self) -> str:
        return f"Room is held on {_some(self.nodes)}, where {_count(self.pods, 'pod')} must first terminate."


@dataclass(frozen=True)
class Holding(Reason):
    code = "Holding"
    cause: Reason
    nodes: tuple[str, ...]
    ready: float | None
    """Known only if everything in its way has a max-runtime."""

    @property
    def more_nodes_would_help(self) -> bool:  # type: ignore[override]
        return self.cause.more_nodes_would_help

    def __str__(self) -> str:
        limit = f" That work can run until {format_time(self.ready)} at most, and may end sooner." if self.ready else ""
        return f"{self.cause} Room is held for it on {_some(self.nodes)} as the work there ends.{limit}"


@dataclass(frozen=True)
class CellsLent(Reason):
    code = "CellsLent"

    def __str__(self) -> str:
        return "Borrowers are using its cells, and preemptionPolicy or --no-evict keeps it from evicting them."


@dataclass(frozen=True)
class HeldForOthers(Reason):
    code = "HeldForOthers"
    more_nodes_would_help = True
    holder: str
    pods: int
    nodes: tuple[str, ...]
    """Where those pods are."""
    until: float | None
    """When the hold lapses, unless its gang starts first."""

    def __str__(self) -> str:
        lapses = f" The hold lapses by {format_time(self.until)}." if self.until else ""
        return (
            f"The room that it would fit in is held for a gang that is ahead of it: {self.holder}, "
            f"which waits for {_count(self.pods, 'pod')} on {_some(self.nodes)} to end.{lapses}"
        )


@dataclass(frozen=True)
class WaitingForCells(Reason):
    code = "WaitingForCells"
    more_nodes_would_help = True
    until: float

    def __str__(self) -> str:
        return (
            "It waits for its team's cells: on the devices that are idle, any of several owners could evict it. "
            f"It borrows them from {format_time(self.until)}, or at once with berth.dev/capacity: borrowed."
        )


@dataclass(frozen=True)
class NotLent(Reason):
    code = "NotLent"
    more_nodes_would_help = True
    tenants: tuple[str, ...]

    def __str__(self) -> str:
        return f"The idle devices that it would fit on are kept back by the lending limit of {_some(self.tenants)}."


@dataclass(frozen=True)
class OverLimit(Reason):
    code = "OverLimit"
    tenant: str
    gpu_type: str
    limit: int
    borrowed: float
    needed: float

    def __str__(self) -> str:
        return (
            f"It does not fit the free cells of {self.tenant}, whose borrowing limit is {self.limit} "
            f"{self.gpu_type or 'GPUs'}: {self.borrowed:g} are borrowed and it needs {self.needed:g}."
        )


@dataclass(frozen=True)
class NoCell(Reason):
    code = "NoCell"
    tenant: str | None
    cause: Reason | None

    def __str__(self) -> str:
        if self.tenant is None:
            return "It asks for guaranteed capacity, and its namespace is in no virtual cluster."
        if self.cause is None:
            return (
                f"It asks for guaranteed capacity, and {self.tenant} has no guaranteed devices now. "
                "To borrow idle ones, submit it without --capacity or berth.dev/capacity."
            )
        return f"It asks for guaranteed capacity, and does not fit the free cells of {self.tenant}. {self.cause}"


@dataclass(frozen=True)
class CellsLackNodes(Reason):
    code = "CellsLackNodes"
    more_nodes_would_help = True
    cause: Reason

    def __str__(self) -> str:
        return f"{self.cause} More nodes of its type would seat its cells."


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
