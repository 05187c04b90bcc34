"""What the scheduler publishes for tenants, who cannot list nodes. It is also the JSON of `berth status`."""

from collections.abc import Iterable, Iterator

import msgspec

from berth.model.calendar import StartEstimate
from berth.model.quantity import format_time
from berth.translate.objects.reports_api import GROUP, VERSION
from berth.translate.status.cluster_detail import Detail

SUMMARIES = "summaries"


class Part(msgspec.Struct, rename="camel"):
    pass


class Place(Part):
    """A line of the map: a node, or in a large cluster a domain."""

    path: list[str]
    """Its domains, widest first, as in "block a". The last is the place itself."""
    nodes: int
    gpus: int
    idle: int
    cards: str = ""
    """For a node, a mark for each card."""
    model: str = ""
    held: int = 0
    unschedulable: int = 0
    """Those of `idle` that are on cordoned or tainted nodes."""
    taints: list[str] = msgspec.field(default_factory=list)
    """For a node, the keys of its taints if they keep a plain job off it. A cordon is one."""


class Fit(Part):
    """The largest gang of identical pods that would start now without evicting anyone."""

    within: str
    """A level, or nothing for anywhere."""
    pods: int
    gpus_each: int


class NodeKind(Part):
    """Like nodes that have one type of device."""

    nodes: int
    gpus: int
    """On each node."""
    cpu_each: int
    """In millicores: one device's part of what DaemonSets leave of its node."""
    memory_each: int
    network_resources: dict[str, int]
    """The extended resources for a fast network, and how many each node has."""
    network_claims: list[str]
    """The fast networks that take a ResourceClaim, in words."""
    largest: dict[str, int] = msgspec.field(default_factory=dict)
    """The most `cpu` and `memory` that one of them has in all."""


class DeviceType(Part):
    model: str
    gpus: int = 0
    """Healthy ones."""
    idle: int = 0
    held: int = 0
    """Kept for gangs that wait, with no pod on them. They do not count as idle."""
    failed: int = 0
    memory: int = 0
    free_memory: int = 0
    largest_share: int = 0
    largest_gangs: list[Fit] = msgspec.field(default_factory=list)
    resource: str = ""
    """The extended resource by which a pod asks for one."""
    division: str = ""
    unpromised: int = 0
    """Healthy ones that no guarantee needs."""
    node_kinds: list[NodeKind] = msgspec.field(default_factory=list)
    unschedulable: int = 0
    """Those of `idle` that are on cordoned or tainted nodes."""


class TypeShare(Part):
    """For a department, these are the sums over its subtree."""

    model: str
    guaranteed: float
    """Without the unseated ones, which have no device and so no model."""
    used: float
    borrowed: float


class Share(Part):
    name: str
    guaranteed: int
    used: float
    borrowed: float
    unseated: int
    problems: list[str]
    parent: str | None = None
    weight: float = 1
    borrowed_device_hours: float = 0
    """Halved each week. Over its weight, that is its fair share."""
    types: list[TypeShare] = msgspec.field(default_factory=list)


def with_depths(teams: Iterable[Share]) -> Iterator[tuple[Share, int]]:
    """Each with the number of departments above it. They must come before it, as they do in a summary."""
    depths: dict[str | None, int] = {}
    for team in teams:
        depths[team.name] = depths.get(team.parent, -1) + 1
        yield team, depths[team.name]


def subtree(teams: Iterable[Share], top: str) -> list[str]:
    """That virtual cluster and all under it, or none if there is no such one. Departments must come first."""
    found: dict[str, None] = {}
    for team in teams:
        if team.name == top or team.parent in found:
            found[team.name] = None
    return list(found)


class Start(Part):
    """In RFC 3339. Either is None where none can be given."""

    expected: str | None = None
    latest: str | None = None


def start_of(estimate: StartEstimate) -> Start:
    return Start(*(None if time is None else format_time(time) for time in estimate))


class Waiting(Part):
    namespace: str
    name: str
    pods: int
    gpus: int
    virtual_cluster: str | None
    priority: int
    since: float
    place: int | None
    """In the queue, from 1. None if it cannot start however much room there is."""
    reason: str
    """The reason's code, for the first of each namespace. The full message is in the pods' conditions."""
    pod: str
    """One of those that wait, since several gangs can have one name."""
    start: Start = msgspec.field(default_factory=Start)


class Summary(Part):
    nodes: int = 0
    agent_nodes: int = 0
    levels: list[str] = msgspec.field(default_factory=list)
    scheduler_names: list[str] = msgspec.field(default_factory=list)
    serves_gke_gate: bool = False
    places: list[Place] = msgspec.field(default_factory=list)
    types: list[DeviceType] = msgspec.field(default_factory=list)
    virtual_clusters: list[Share] = msgspec.field(default_factory=list)
    waiting: int = 0
    """The number of pending gangs in all namespaces. `queue` has only those that the reader may see."""
    queue: list[Waiting] = msgspec.field(default_factory=list)
    estimates_starts: bool = False
    """Whether the scheduler has anything to base an estimate on."""


class Overview(Part):
    leader: str | None = None
    summary: Summary | None = None
    """None until a scheduler has written one."""
    detail: Detail | None = None
    """Only if it was asked for."""
    written: float | None = None
    """When, by the scheduler's clock."""


class OverviewList(Part):
    """The aggregated API's answer, which has one item."""

    items: list[Overview]
    kind: str = "SummaryList"
    api_version: str = f"{GROUP}/{VERSION}"
