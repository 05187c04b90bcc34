"""The checker's accounts of what each node has, and who holds it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.faults.pod import GPU_DRIVER, NIC_DRIVER
from tests.faults.rules import MISPLACED, OVERBOOKED

NEWS_SECONDS = 30
"""Two schedulers can bind to one node at once, so another's pod counts against Berth only when it is this old."""

_OWN_DRIVER = "gpu.berth.dev"
_GB200_MIB = 189_471
_SLICE, _SUBBLOCK = "cloud.google.com/gke-nodepool", "cloud.google.com/gce-topology-subblock"


@dataclass
class Node:
    labels: dict = field(default_factory=dict)
    cpus: int = 0
    chips: int = 0
    devices: Counter = field(default_factory=Counter)
    """By driver."""
    present_since: float | None = None
    pods: dict = field(default_factory=dict)
    departed: list = field(default_factory=list)
    """Pods that have left, each with when."""

    @property
    def cards(self):
        return self.devices[_OWN_DRIVER] + self.devices[GPU_DRIVER]

    @property
    def mib(self):
        return int(self.labels.get("nvidia.com/gpu.memory", _GB200_MIB))


class Room:
    """`led` is a time on the checker's clock, which runs only while a replica leads."""

    def __init__(self, violate):
        self._violate = violate
        self.nodes = defaultdict(Node)
        self._arrived = {}
        self._allocated = {}
        self._places = defaultdict(list)
        """For each claim of devices or of a volume: every resourceVersion, and what it had then."""
        self._binds = []

    def see_node(self, gone, item, led):
        node, allocatable = self.nodes[item["metadata"]["name"]], item["status"]["allocatable"]
        node.labels, node.cpus = item["metadata"]["labels"], int(allocatable["cpu"])
        node.chips = int(allocatable.get("google.com/tpu", 0))
        node.present_since = None if gone else led

    def see_slice(self, item):
        self.nodes[item["spec"]["nodeName"]].devices[item["spec"]["driver"]] = len(item["spec"]["devices"])

    def see_claim(self, gone, item):
        name, allocation = item["metadata"]["name"], {} if gone else item["status"].get("allocation", {})
        results = allocation.get("devices", {}).get("results", ())
        # Shares have a card in common, so Berth's own driver is judged by the pods.
        devices = {(each["driver"], each["pool"], each["device"]) for each in results if each["driver"] != _OWN_DRIVER}
        self._allocated.pop(name, None)
        for other, its_devices in self._allocated.items():
            for driver, pool, device in devices & its_devices:
                self._violate(OVERBOOKED, pool, f"{driver}'s {device}, by the claims {other} and {name}")
        if devices:
            self._allocated[name] = devices
        self._note(item, sorted(each[:2] for each in devices))

    def see_volume_claim(self, item):
        """The run's provisioner starts a volume's name with its node's."""
        self._note(item, item["spec"].get("volumeName", "").partition(".")[0])

    def put(self, pod, now):
        """True if it is new on its node."""
        self.nodes[pod.node].pods[pod.uid] = pod
        if pod.uid in self._arrived:
            return False
        self._arrived[pod.uid] = now
        if pod.job:
            self._check_gpus_and_cpus(pod, now)
            self._check_slice(pod)
            self._binds.append(pod)
        return True

    def drop(self, pod, led):
        """True if it was there."""
        node = self.nodes[pod.node]
        if was_there := node.pods.pop(pod.uid, None):
            node.departed.append((led, was_there))
        return bool(was_there)

    def judge_binds(self):
        """Each kind has a watch of its own, so this waits for the end. etcd's revisions order the changes of all."""
        for pod in self._binds:
            wanted = {name: [(driver, pod.node)] * count for name, (driver, count) in pod.claims.items()}
            for name, place in (wanted | dict.fromkeys(pod.volumes, pod.node)).items():
                had = next((had for version, had in reversed(self._places[name]) if version < pod.version), None)
                if had != place:
                    self._violate(MISPLACED, pod.job, f"{pod.name} was bound to {pod.node}, and {name} had {had}")

    def idle_place(self, pods, since):
        """Nodes on which these like pods would have fitted all the time since then, or None."""
        pod, domains = pods[0], defaultdict(list)
        level = _SLICE if pod.chips else _SUBBLOCK if pod.in_one_subblock else None
        for name, node in self.nodes.items():
            node.departed = [(left, each) for left, each in node.departed if left > since]
            suits = pod.selector.items() <= node.labels.items() and (not level or level in node.labels)
            if suits and node.present_since is not None and node.present_since <= since:
                domains[level and node.labels[level], node.labels.get("nvidia.com/gpu.product")] += [name] * _slots(
                    node, pod
                )
        return next((names[: len(pods)] for names in domains.values() if len(names) >= len(pods)), None)

    def _note(self, item, place):
        self._places[item["metadata"]["name"]].append((int(item["metadata"]["resourceVersion"]), place))

    def _check_gpus_and_cpus(self, pod, now):
        node = self.nodes[pod.node]
        pods = [each for each in node.pods.values() if each.job or now > self._arrived[each.uid] + NEWS_SECONDS]
        if sum(each.cpu for each in pods) > node.cpus:
            self._violate(OVERBOOKED, pod.node, f"its CPUs, by {[each.name for each in pods]}")
        if len(pod.gpus & set(range(node.cards))) != pod.cards:
            self._violate(OVERBOOKED, pod.node, f"{pod.name} needs {pod.cards} of its GPUs, and has {pod.gpus}")
        for gpu in pod.gpus:
            users = [each for each in pods if gpu in each.gpus]
            if sum(each.share_mib or node.mib for each in users) > node.mib:
                self._violate(OVERBOOKED, pod.node, f"GPU {gpu}, by {[each.name for each in users]}")

    def _check_slice(self, pod):
        if not pod.chips:
            return
        host = self.nodes[pod.node]
        if sum(each.chips for each in host.pods.values()) > host.chips:
            self._violate(OVERBOOKED, pod.node, f"its TPUs, by {[each.name for each in host.pods.values()]}")
        for node in self.nodes.values():
            same_slice = node.labels.get(_SLICE) == host.labels.get(_SLICE)
            for other in (each for each in node.pods.values() if each.chips and each.active):
                if same_slice and other.replica != pod.replica:
                    self._violate(OVERBOOKED, host.labels.get(_SLICE), f"the slice, by {other.name} and {pod.name}")
                elif other.replica == pod.replica and not same_slice:
                    self._violate(MISPLACED, pod.job, f"{other.name} and {pod.name} are on different slices")


def _slots(node, pod):
    """A share is given a whole card here, so this may be too few but never too many."""
    users = [*node.pods.values(), *(each for _, each in node.departed)]
    cards = node.devices[_OWN_DRIVER] if pod.share_mib else node.cards
    free_and_needed = [
        (node.cpus - sum(each.cpu for each in users), pod.cpu),
        (node.chips - sum(each.chips for each in users), pod.chips),
        (cards - len({gpu for each in users for gpu in each.gpus}), pod.cards),
        (node.devices[NIC_DRIVER] - sum(each.claimed(NIC_DRIVER) for each in users), pod.claimed(NIC_DRIVER)),
    ]
    return min(free // needed for free, needed in free_and_needed if needed)
