"""A workload's state: the JSON of `berth list` and `berth explain`."""

from enum import StrEnum

from berth.translate.history.reports import Run
from berth.translate.status.cluster_summary import Part, Start
from berth.translate.status.last_lines import LastLines

SUBMITTED = {"app.kubernetes.io/managed-by": "berth"}
"""The labels by which a submitted job is known, whichever scheduler it went to."""

JOB, GANG, POD = "Job", "Gang", "Pod"
"""`Gang` is a gang of bare pods. Any other kind is an operator's workload."""


class State(StrEnum):
    WAITING = "Waiting"
    STARTING = "Starting"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    DELETING = "Deleting"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    DELETED = "Deleted"
    """Only history still knows of it."""


class Worker(Part):
    name: str
    uid: str
    rank: int
    phase: str
    gated: bool
    node: str | None
    gpus: list[int]
    """Their indices, where Berth chose them."""
    weakest_link: str | None
    domains: dict[str, str]
    """By level, widest first."""
    reason: str
    """Why it waits, cannot start or has failed."""
    container: str
    """The one whose log is shown."""


class Sweep(Part):
    """How many of a Job's independent runs are in each state."""

    done: int
    failed: int
    running: int
    waiting: int


class Report(Part):
    namespace: str
    name: str
    kind: str
    uid: str
    """The Job's UID, or empty for other kinds."""
    gangs: list[str]
    state: State
    reason: str
    scheduler: str
    created: float
    size: int
    devices: int
    device: str
    gpu_memory: int
    priority: str | None
    virtual_cluster: str | None
    standing: str | None
    ignored: list[str]
    pods: list[Worker]
    """In order of rank, with only the latest try of each."""
    replaced: dict[str, str]
    """The names of the earlier tries, with their UIDs."""
    place: int | None = None
    """In the queue, from 1."""
    start: Start | None = None
    """Of one that waits."""
    ends: str | None = None
    """Of one that runs: when its max-runtime is up."""
    maintenance: str | None = None
    """When a maintenance window will requeue it."""
    user: str | None = None
    device_types: list[str] = []
    """The models that it was given, or else the types that it asks for."""
    sweep: Sweep | None = None
    after: list[str] = []
    """The Jobs that must succeed before it joins the queue."""
    last_lines: list[LastLines] = []
    """Of its pods that failed or were evicted, oldest first."""

    @property
    def own_uid(self) -> str | None:
        """What tells a Job or a lone pod from an earlier one of its name."""
        return self.pods[0].uid if self.kind == POD and self.pods else self.uid or None

    @property
    def ended(self) -> bool:
        return self.state in (State.SUCCEEDED, State.FAILED)


class Explanation(Report, kw_only=True):
    queue_length: int = 0
    within: str | None = None
    """The tightest domain that holds all its pods."""
    weakest_link: str | None = None
    """Between two GPUs of one pod."""
    notes: list[str]
    attempts: list[Run] = []
    """Its latest runs, oldest first."""
