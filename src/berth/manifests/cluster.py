"""A cluster's objects and the engine that they feed. `berth plan` and the live scheduler both drive this."""

from collections.abc import Iterator, Sequence

from berth.engine.core import Engine, Start
from berth.engine.ledger import Booking
from berth.manifests import names
from berth.manifests.inventory import Inventory
from berth.manifests.pods import annotations_of
from berth.manifests.schema import Job, Node, Object, Pod, ResourceSlice
from berth.manifests.settings import Settings
from berth.manifests.workloads import Workloads


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self.engine = Engine()
        self.inventory = Inventory(self.engine, settings)
        self.workloads = Workloads(self.engine, self.inventory, settings)

    def put(self, item: Object) -> None:
        match item:
            case Pod():
                self.workloads.put_pod(item)
            case Job():
                self.workloads.put_job(item)
            case Node():
                self.inventory.put_node(item)
            case ResourceSlice():
                self.inventory.put_slice(item)

    def drop(self, item: Object) -> None:
        match item:
            case Pod():
                self.workloads.drop_pod(item)
            case Job():
                self.workloads.drop_job(item)
            case Node():
                self.inventory.drop_node(item)
            case ResourceSlice():
                self.inventory.drop_slice(item)

    def known(self, kind: type[Object]) -> Sequence[Object]:
        stores: dict[type[Object], Sequence[Object]] = {
            Pod: [member.pod for member in self.workloads.members.values()],
            Job: list(self.workloads.jobs.values()),
            Node: list(self.inventory.nodes.values()),
            ResourceSlice: list(self.inventory.slices.values()),
        }
        return stores[kind]

    def decide(self) -> Iterator[Start]:
        self.inventory.sync()
        self.workloads.sync()
        for start in self.engine.decide():
            self.workloads.started(start)
            yield start

    def bind_annotations(self, booking: Booking) -> dict[str, str]:
        """What a restart needs to know of a pod's devices."""
        if not booking.gpus:
            return {}
        if not self.engine.ledger.hosts[booking.host].board.exact:
            return {names.GPUS_CHOSEN_BY: "device-plugin"}
        annotations = {names.GPUS: ",".join(map(str, booking.gpus))}
        if booking.shape.gpus.memory:  # It may have come from a Job, which can be deleted before its pods.
            pod = self.workloads.members[booking.uid].pod
            annotations[names.GPU_MEMORY] = annotations_of(pod, self.workloads.job_of(pod))[names.GPU_MEMORY]
        return annotations
