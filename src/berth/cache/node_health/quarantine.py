"""Takes a node out of use for a while when its kubelet keeps rejecting the pods that are bound to it."""

from dataclasses import dataclass, field

from berth.cache.node_health.marks import Marks
from berth.cache.nodes import NodeCache
from berth.translate.nodes.marks import QUARANTINED
from berth.translate.objects.core import Pod

STRIKES = 3
MEMORY_SECONDS = 600
"""A rejection counts for this long, and so does a quarantine after it has ended."""

FIRST_SECONDS = 60
LONGEST_SECONDS = 3600


@dataclass
class _Record:
    rejections: list[float] = field(default_factory=list)
    length: int = 0
    """Seconds that the last quarantine lasted."""
    until: float = 0


class Quarantine:
    def __init__(self, nodes: NodeCache) -> None:
        self._nodes = nodes
        self._starting: set[str] = set()
        self._rejected: list[Pod] = []
        self._records: dict[str, _Record] = {}
        self.marks = Marks(QUARANTINED)
        self.notices: list[tuple[str, str]] = []
        """Each new quarantine's node and reason, for the caller to drain."""

    def placed(self, uid: str) -> None:
        """Only Berth's own placements count. Anyone can have a pod rejected by naming a node that is too small."""
        self._starting.add(uid)

    def put(self, pod: Pod) -> None:
        if pod.identity in self._starting and pod.status.phase not in ("", "Pending"):
            self.drop(pod)
            if _is_the_nodes_fault(pod):
                self._rejected.append(pod)

    def drop(self, pod: Pod) -> None:
        self._starting.discard(pod.identity)

    def check(self, now: float) -> None:
        for node, until in self.marks.until.items():
            if node not in self._records:  # An earlier leader began it. It is at least as long as what is left of it.
                self._records[node] = _Record([], max(FIRST_SECONDS, int(until - now)), until)
        self.marks.expire(now)
        for node, record in list(self._records.items()):
            record.rejections = [moment for moment in record.rejections if now < moment + MEMORY_SECONDS]
            if not record.rejections and now >= record.until + MEMORY_SECONDS:
                del self._records[node]
        while self._rejected:
            self._count(self._rejected.pop(0), now)
        self._nodes.quarantine(self.marks.until.keys())

    def _count(self, pod: Pod, now: float) -> None:
        node = pod.spec.node_name
        record = self._records.setdefault(node, _Record())
        if node in self.marks.until:
            return  # It was bound before the quarantine began.
        record.rejections.append(now)
        if record.length or len(record.rejections) >= STRIKES:
            record.length = min(2 * record.length or FIRST_SECONDS, LONGEST_SECONDS)
            record.until, record.rejections = now + record.length, []
            self.marks.add(node, record.until)
            # It names no pod, since a Node's Events are in the namespace `default`, which may be a tenant's.
            last = f"for {pod.status.reason}: {pod.status.message[:500]}"
            why = f"Berth places nothing here for {record.length} s, as the kubelet keeps rejecting pods. The last was"
            self.notices.append((node, f"{why} {last}"))


def _is_the_nodes_fault(pod: Pod) -> bool:
    """A pod can also be rejected for what it is, as with a forbidden sysctl, and that would happen anywhere."""
    reason = pod.status.reason
    under_pressure = reason == "Evicted" and pod.status.message.startswith("Pod was rejected")
    return reason == "UnexpectedAdmissionError" or reason.startswith("OutOf") or under_pressure
