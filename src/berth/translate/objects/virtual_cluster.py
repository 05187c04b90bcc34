"""The fields of a VirtualCluster."""

from typing import ClassVar

from msgspec import field

from berth.translate.objects.core import Object, Part, Toleration


class Strict(Part, forbid_unknown_fields=True):
    """Berth's own fields. All of them are known, so any other is a mistake."""


class GuaranteeSpec(Strict):
    gpu_type: str = ""
    gpus: int = 0
    tpu_type: str = ""
    within: str = ""
    count: int = 1
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []
    from_: str = field(default="", name="from")
    until: str = ""


class SkuSpec(Strict):
    name: str
    gpus: int = 0
    gpu_memory: str = ""
    cpu: str = ""
    memory: str = ""
    memory_limit: str = ""


class BorrowingSpec(Strict):
    limits: dict[str, int] = {}
    weight: float = 1
    max_priority: int = 0


class LendingSpec(Strict):
    limits: dict[str, int] = {}


class JobsSpec(Strict):
    gpu_types: list[str] = []
    default_runtime: str = ""
    max_runtime: str = ""
    idle_after: str = ""


class VirtualClusterSpec(Strict):
    parent: str = ""
    namespaces: list[str] = []
    queues: list[str] = []
    guarantees: list[GuaranteeSpec] = []
    skus: list[SkuSpec] = []
    borrowing: BorrowingSpec = field(default_factory=BorrowingSpec)
    lending: LendingSpec = field(default_factory=LendingSpec)
    jobs: JobsSpec = field(default_factory=JobsSpec)


class SeatStatus(Part):
    size: int
    whole: bool = False
    node: str = ""
    gpus: list[int] = []


class CellStatus(Part):
    guarantee: str
    seats: list[SeatStatus] = []
    gangs: list[str] = []
    idle: int = 0


class FairShareStatus(Part):
    borrowed_device_hours: float
    at: str


class VirtualClusterStatus(Part):
    guaranteed: int = 0
    used: float = 0
    borrowed: float = 0
    unseated: int = 0
    message: str = ""
    problems: list[str] = []
    cells: list[CellStatus] = []
    fair_share: FairShareStatus | None = None


class VirtualCluster(Object):
    KIND: ClassVar = "VirtualCluster"

    spec: VirtualClusterSpec = field(default_factory=VirtualClusterSpec)
    status: VirtualClusterStatus | None = None
