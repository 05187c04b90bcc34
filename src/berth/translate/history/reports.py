"""What is asked of history and what it answers: the aggregated API's `gangruns` and `deviceusages`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Generic, Literal, TypeAlias, TypeVar, get_args

import msgspec
from msgspec import UNSET, Meta, UnsetType

from berth.model.errors import BadInput, quoted, suggestion
from berth.translate.history.pod_runs import Outcome
from berth.translate.objects.reports_api import GROUP, VERSION

RUNS, USAGE = "gangruns", "deviceusages"
KINDS = {RUNS: "GangRun", USAGE: "DeviceUsage"}

MOST_RUNS = 2000
"""In one answer."""

Dimension: TypeAlias = Literal["namespace", "team", "user", "type", "standing"]
DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)

_Name: TypeAlias = Annotated[str, Meta(max_length=253, pattern=r"^[^\x00]*\Z")]
_Moment: TypeAlias = Annotated[datetime, Meta(tz=True)]


class _Part(msgspec.Struct, rename="camel", gc=False):
    pass


class _FromWebhook(_Part, kw_only=True):
    subtree: Annotated[str, Meta(pattern=r"^[^\x00]*\Z")] | None = None
    """`team` and the virtual clusters under it, with commas between. Empty if no virtual cluster has that name now."""


class _Query(_FromWebhook):
    since: _Moment | None = None
    until: _Moment | None = None
    team: _Name | None = None
    user: _Name | None = None


class RunQuery(_Query):
    """For the runs that held devices at some time in the period, in order of their start."""

    name: _Name | None = None
    kind: _Name | None = None
    """In any case."""
    uid: _Name | None = None
    newest_first: bool = False
    limit: Annotated[int, Meta(ge=1)] = MOST_RUNS
    next_page: _Name = msgspec.field(default="", name="continue")


class UsageQuery(_Query):
    by: _Name = "team,type"
    step: Annotated[int, Meta(ge=0, le=10**9, multiple_of=3600)] = 0
    """Seconds in each row's period, or 0 for one row for all the time."""

    @property
    def dimensions(self) -> list[Dimension]:
        words = dict.fromkeys(filter(None, (word.strip().lower() for word in self.by.split(","))))
        if unknown := [word for word in words if word not in DIMENSIONS]:
            raise BadInput(f"usage cannot be divided by {quoted(unknown[0])}; {suggestion(unknown[0], DIMENSIONS)}")
        return [DIMENSIONS[DIMENSIONS.index(word)] for word in words]


class Standing(_Part):
    since: datetime
    standing: str


class Displacer(_Part):
    team: str | None
    namespace: str | None = None
    name: str | None = None
    """Both only once it has run, and for a reader of its namespace."""


class Run(_Part):
    namespace: str
    name: str
    attempt: int
    team: str | None
    user: str | None
    type: str | None
    devices: int | float
    submitted: datetime
    started: datetime
    ended: datetime | None
    outcome: Outcome
    cause: str | None
    nodes: list[str]
    kind: str = msgspec.field(name="workloadKind")
    """kubectl would take a field `kind` for that of the run itself."""
    uid: str
    gang: str | None
    pods: int
    priority: int
    cpu: int | float
    memory: int
    max_runtime: int | None
    standing: str | None
    """The last of `standings`."""
    queued: datetime
    device_hours: float
    displaced_by: Displacer | None
    standings: list[Standing]
    completions: int | None


class Usage(_Part, kw_only=True):
    """It has only the dimensions that were asked for."""

    start: datetime | UnsetType = UNSET
    namespace: str | UnsetType = UNSET
    team: str | UnsetType | None = UNSET
    user: str | UnsetType | None = UNSET
    type: str | UnsetType | None = UNSET
    standing: str | UnsetType | None = UNSET
    device_hours: float
    evicted_device_hours: float
    """The part of `device_hours` that went to pods which were later evicted."""
    runs: int
    """That started in the period."""
    mean_wait_seconds: float | None


class ListMetadata(_Part, omit_defaults=True):
    next_page: str = msgspec.field(default="", name="continue")


_Item = TypeVar("_Item", Run, Usage)


class Answer(_Part, Generic[_Item]):
    kind: str
    items: list[_Item]
    metadata: ListMetadata = msgspec.field(default_factory=ListMetadata)
    api_version: str = f"{GROUP}/{VERSION}"
    problem: str = ""
    """Why the latest runs may be missing."""


_Q = TypeVar("_Q", RunQuery, UsageQuery)


def read_query(parameters: Mapping[str, str], kind: type[_Q]) -> _Q:
    try:
        return msgspec.convert(dict(parameters), kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"bad query: {error}") from None


def write_query(query: RunQuery | UsageQuery) -> dict[str, str]:
    return {key: str(value) for key, value in msgspec.to_builtins(query).items() if value is not None}


def moment(seconds: float) -> datetime:
    """In whole seconds, as Kubernetes' own times are."""
    return datetime.fromtimestamp(int(seconds), UTC)
