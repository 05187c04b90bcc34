"""A cluster in memory for the engine to act on: it binds at once, and victims linger until told to leave."""

import copy
from datetime import UTC, datetime

import msgspec

from berth.cache.autoscaling.demand import demand_of
from berth.cache.bind_annotations import bind_annotations
from berth.cache.cluster import Cluster
from berth.cache.gangs.kept_room import LostMember
from berth.cache.takeover import restore_counts, take_over
from berth.engine.cycle.counts import Counts
from berth.engine.cycle.decisions import Cause, Start
from berth.engine.state.assignment import is_crowded_out
from berth.sandbox.fleet import gpu_node
from berth.translate.objects.decode import from_document
from berth.translate.objects.settings import Settings
from berth.translate.workloads.kinds import KINDS
from tests.build import H100, pod, racks

GRACE = 600
_TYPES = {kind.KIND: kind for kind in KINDS}


def with_agent(manifest):
    """A node, and the inventory that its agent would publish."""
    gpus = int(manifest["status"]["allocatable"].get("nvidia.com/gpu", 0))
    links = [["X" if a == b else "NV2" if a // 2 == b // 2 else "PHB" for b in range(gpus)] for a in range(gpus)]
    return [manifest, gpu_node(manifest["metadata"]["name"], model=H100, memory_mib=81920, links=links)[1]]


def fleet(*sizes, **options):
    return [manifest for each in racks(*sizes, **options) for manifest in with_agent(each)]


def on(host):
    return {"nodeSelector": {"kubernetes.io/hostname": host}}


def budget(app, allowed):
    spec, status = {"selector": {"matchLabels": {"app": app}}}, {"disruptionsAllowed": allowed}
    return {"kind": "PodDisruptionBudget", "metadata": {"name": app}, "spec": spec, "status": status}


class World:
    def __init__(self, *manifests, **settings):
        self.settings = Settings(**settings)
        self.cluster = Cluster(self.settings)
        self.objects = {}
        self.evictions = []
        self.now = 1_000_000
        self.apply(*manifests)

    def apply(self, *manifests):
        for manifest in manifests:
            meta = manifest["metadata"]
            meta.setdefault("uid", meta["name"])
            meta.setdefault("creationTimestamp", self.stamp())
            self.store(manifest)
        self.decide()

    def store(self, manifest):
        self.objects[manifest["kind"], manifest["metadata"]["name"]] = manifest
        self.cluster.put(_typed(manifest))

    def submit(self, name, pods=1, gpus=1, priority=0, spec=(), fraction=None, **options):
        """A gang of bare pods, named like `name-0`."""
        spec = {"priority": priority, **dict(spec)}
        gang = [pod(f"{name}-{n}", gpus, gang=name, gang_size=pods, spec=spec, **options) for n in range(pods)]
        for each in gang if fraction else ():
            each["metadata"]["annotations"]["gpu-fraction"] = str(fraction)
        self.apply(*gang)

    def delete(self, kind, *names):
        for name in names:
            self.cluster.drop(_typed(self.objects.pop((kind, name))))
        self.decide()

    def finish(self, gang):
        self.delete("Pod", *(each["metadata"]["name"] for each in self.pods(gang)))

    def let_victims_go(self):
        while leaving := [each["metadata"]["name"] for each in self.pods() if "deletionTimestamp" in each["metadata"]]:
            self.delete("Pod", *leaving)

    def wait(self, seconds):
        self.now += seconds
        self.decide()

    def restart(self):
        """A new scheduler, with nothing but what Kubernetes stores."""
        for name in self.cluster.tenants.items:
            self.objects["VirtualCluster", name]["status"] = msgspec.to_builtins(self.cluster.tenants.status(name))
        lost = msgspec.json.decode(msgspec.json.encode(self.cluster.kept_room.lost_members()), type=list[LostMember])
        deadlines = self.cluster.partial_gangs.deadlines()
        counts = msgspec.json.decode(msgspec.json.encode(self.cluster.engine.counts()), type=Counts)
        self.cluster = Cluster(self.settings)
        self.cluster.partial_gangs.inherit(deadlines)
        backwards = list(self.objects.values())[::-1]
        for manifest in sorted(backwards, key=lambda each: each["kind"] == "Pod"):
            self.store(manifest)
        take_over(self.cluster, lost, self.now)
        if any(counts):
            restore_counts(self.cluster, counts, self.now)
        self.decide()

    def decide(self):
        while decisions := list(self.cluster.decide(self.now)):
            for decision in decisions:
                self._bind(decision) if isinstance(decision, Start) else self._evict(decision)
        demand_of(self.cluster)  # The scheduler surveys whatever waits, so no scenario may make that fail.
        self.cluster.engine.validate()

    def pods(self, gang=None):
        pods = (each for (kind, _), each in self.objects.items() if kind == "Pod")
        return [each for each in pods if gang in (None, each["metadata"]["annotations"].get("berth.dev/gang"))]

    def nodes(self, gang):
        return [each["spec"].get("nodeName") for each in self.pods(gang)]

    def runs(self, gang):
        return all(self.nodes(gang) or [None])

    def guaranteed(self, gang):
        assignment = self.cluster.pods.assignment(f"{gang}-0")
        return assignment is not None and self.cluster.capacity_class(assignment) == "guaranteed"

    def why(self, gang):
        return str(self.cluster.engine.why(self.cluster.pods.by_uid[f"{gang}-0"].gang))

    def victims(self):
        return [each.gang.rpartition("/")[2] for each in self.evictions if each.cause is not Cause.HURRY]

    def stamp(self, ahead=0):
        return datetime.fromtimestamp(self.now + ahead, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def _bind(self, start):
        engine = self.cluster.engine
        for assignment in start.assignments:
            # The binder would give such a placement back, and the engine would make it again for ever.
            assert not is_crowded_out(assignment, engine.nodes[assignment.node], engine.assignments_on(assignment.node))
            manifest = self.objects["Pod", assignment.uid]
            manifest["spec"]["nodeName"] = assignment.node
            manifest["metadata"]["annotations"] |= bind_annotations(self.cluster, assignment)
            scheduled = {"type": "PodScheduled", "lastTransitionTime": self.stamp()}
            manifest["status"] = {**manifest.get("status", {}), "conditions": [scheduled]}
            self.cluster.put(_typed(manifest))

    def _evict(self, eviction):
        self.evictions.append(eviction)
        for uid in eviction.uids:
            self.objects["Pod", uid]["metadata"]["deletionTimestamp"] = self.stamp(GRACE)
            self.cluster.put(_typed(self.objects["Pod", uid]))


def _typed(manifest):
    return from_document(copy.deepcopy(manifest), _TYPES[manifest["kind"]])
