"""Short ways to write DRA manifests, and a cluster in memory that handles claims as the binder and Kubernetes do."""

from berth.cache.claims.writes import writes_for
from berth.model.reasons import Reason
from tests.world import World

API = "resource.k8s.io/v1"
DRIVER = "example.com"
_KINDS = {str: "string", int: "int", bool: "bool"}


def device(name, capacity=(), more=(), **attributes):
    values = {k: v if isinstance(v, dict) else {_KINDS[type(v)]: v} for k, v in attributes.items()}
    amounts = {k: v if isinstance(v, dict) else {"value": v} for k, v in dict(capacity).items()}
    return {"name": name, "attributes": values, "capacity": amounts, **dict(more)}


def devices(number, **options):
    return [device(f"d{n}", **options) for n in range(number)]


def published(pool, devices, driver=DRIVER, name=None, generation=1, slices=1, **spec):
    """By default for the node with the pool's name."""
    where = {} if spec.keys() & {"allNodes", "nodeSelector", "perDeviceNodeSelection"} else {"nodeName": pool}
    about = {"name": pool, "generation": generation, "resourceSliceCount": slices}
    spec = {"driver": driver, "pool": about, "devices": devices, **where, **spec}
    return {"apiVersion": API, "kind": "ResourceSlice", "metadata": {"name": name or f"{pool}-{driver}"}, "spec": spec}


def nvidia(host, number=4, model="NVIDIA H100 80GB HBM3"):
    cards = [device(f"gpu-{n}", {"memory": "80Gi"}, type="gpu", productName=model) for n in range(number)]
    return published(host, cards, "gpu.nvidia.com")


def device_class(name=DRIVER, **spec):
    """For all the devices of the driver with its name."""
    spec = {"selectors": [{"cel": {"expression": f"device.driver == '{name}'"}}], **spec}
    return {"apiVersion": API, "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def wanted(of=DRIVER, count=1, where=None, **more):
    amount = {"allocationMode": "All"} if count is None else {"count": count}
    selectors = {"selectors": [{"cel": {"expression": where}}]} if where else {}
    return {"deviceClassName": of, **amount, **selectors, **more}


def request(name="r", of=DRIVER, count=1, where=None, **more):
    return {"name": name, "exactly": wanted(of, count, where, **more)}


def claim(name, *requests, namespace="default", **more):
    spec = {"devices": {"requests": list(requests) or [request()], **more}}
    return {
        "apiVersion": API,
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": namespace},
        "spec": spec,
    }


def template(name, *requests, **more):
    made = claim(name, *requests, **more)
    return made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


def allocated(manifest, pool, *names, driver=DRIVER, users=(), local=True):
    results = [{"request": "r", "driver": driver, "pool": pool, "device": each} for each in names]
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [pool]}]}
    allocation = {"devices": {"results": results}, **({"nodeSelector": {"nodeSelectorTerms": [term]}} if local else {})}
    return manifest | {"status": {"allocation": allocation, "reservedFor": list(map(_consumer, users))}}


def taint_rule(name, effect="NoSchedule", **selector):
    spec = {"deviceSelector": selector, "taint": {"key": "broken", "effect": effect}}
    return {
        "apiVersion": "resource.k8s.io/v1alpha3",
        "kind": "DeviceTaintRule",
        "metadata": {"name": name},
        "spec": spec,
    }


def using(*templates, claims=(), **more):
    """The part of a pod's spec. Each claim has the name of its template."""
    entries = [{"name": each, "resourceClaimTemplateName": each} for each in templates]
    return {"resourceClaims": entries + [{"name": each, "resourceClaimName": each} for each in claims], **more}


def _consumer(name):
    return {"resource": "pods", "name": name, "uid": name}


class ClaimWorld(World):
    """The claims of a pod that has gone stay allocated until `clear_claims`."""

    def __init__(self, *manifests, **settings):
        self.writes = {}
        super().__init__(*manifests, **settings)

    def apply(self, *manifests):
        made = [claim for each in manifests if each["kind"] == "Pod" for claim in self.make_claims(each)]
        super().apply(*made, *manifests)

    def make_claims(self, pod):
        meta = pod["metadata"]
        for entry in pod["spec"].get("resourceClaims", ()):
            found = self.objects.get(("ResourceClaimTemplate", entry.get("resourceClaimTemplateName")))
            if found and ("ResourceClaim", name := f"{meta['name']}-{entry['name']}") not in self.objects:
                statuses = pod.setdefault("status", {}).setdefault("resourceClaimStatuses", [])
                statuses.append({"name": entry["name"], "resourceClaimName": name})
                owners = [{"kind": "Pod", "name": meta["name"], "uid": meta["name"]}]
                about = {"name": name, "namespace": meta.get("namespace", "default"), "ownerReferences": owners}
                yield {"kind": "ResourceClaim", "metadata": about, "spec": found["spec"]["spec"]}

    def clear_claims(self):
        for (kind, _), each in list(self.objects.items()):
            if kind == "ResourceClaim" and each.get("status"):
                users = [user for user in each["status"]["reservedFor"] if ("Pod", user["name"]) in self.objects]
                each["status"] = each["status"] | {"reservedFor": users} if users else {}
                self.store(each)
        self.decide()

    def devices(self, claim):
        results = self.objects["ResourceClaim", claim]["status"]["allocation"]["devices"]["results"]
        return [f"{each['pool']}/{each['device']}" for each in results]

    def _bind(self, start):
        for assignment in start.assignments:
            uid = assignment.uid
            writes = writes_for(self.cluster.claims, self.cluster.pods.by_uid[uid].pod, assignment.node)
            assert not isinstance(writes, Reason), writes
            self.writes[uid] = writes
            todo = [
                (self.objects["ResourceClaim", each.claim.metadata.name], each.allocation) for each in writes.claims
            ]
            if writes.extended:
                writes.extended.manifest["metadata"] |= {"name": f"{uid}-extended", "uid": f"{uid}-extended"}
                todo.append((writes.extended.manifest, writes.extended.allocation))
            for manifest, allocation in todo:
                status = manifest.get("status") or {"allocation": allocation, "reservedFor": []}
                manifest["status"] = status | {"reservedFor": [*status["reservedFor"], _consumer(uid)]}
                self.store(manifest)
        super()._bind(start)
