"""What the checker reads from a pod."""

import json
from datetime import datetime

WORKLOAD = "faults.test/workload"
"""A label with the name of the pod's workload, of whatever kind."""

SIZE = "faults.test/size"
"""How many pods must run together: 1 in a sweep, and in an elastic gang the head and the least number of workers."""

DISMISSED = "faults.test/dismissed"
"""The run puts this on a pod or a workload before it ends it. Any other early end is the scheduler's doing."""

GPU_DRIVER, NIC_DRIVER = "gpu.nvidia.com", "dra.net"
CLAIM_TEMPLATES = {"gpus": (GPU_DRIVER, 2), "nics": (NIC_DRIVER, 2)}
"""The driver that each asks, and for how many devices."""


class Pod:
    def __init__(self, item):
        meta, spec, status = item["metadata"], item["spec"], item["status"]
        notes, labels, resources = (
            meta.get("annotations", {}),
            meta.get("labels", {}),
            spec["containers"][0]["resources"],
        )
        self.uid, self.namespace, self.name = meta["uid"], meta["namespace"], meta["name"]
        self.version, self.created = int(meta["resourceVersion"]), seconds(meta["creationTimestamp"])
        self.job, self.size, self.replica = labels.get(WORKLOAD), int(notes.get(SIZE, 0)), labels.get("job-name")
        self.elastic, self.head = "ray.io/cluster" in labels, labels.get("ray.io/node-type") == "head"
        self.restarts_together = notes.get("berth.dev/restart") == "gang" or "jobset.sigs.k8s.io/jobset-name" in labels
        self.node, self.selector, self.priority = spec.get("nodeName"), spec.get("nodeSelector", {}), spec["priority"]
        self.in_one_subblock = notes.get("berth.dev/require-topology") == "subblock"
        self.succeeded = status["phase"] == "Succeeded"
        self.finished = self.succeeded or status["phase"] == "Failed"
        self.active = not self.finished and "deletionTimestamp" not in meta
        self.dismissed = DISMISSED in notes
        self.may_borrow = notes.get("berth.dev/capacity") != "guaranteed"
        self.guaranteed = not self.may_borrow or notes.get("berth.dev/standing") == "guaranteed"
        self.series = json.loads(notes.get("scheduler.berth.dev/run", "{}")).get("series")
        """Stands for its gang, in every attempt."""
        self.evicted_for = json.loads(notes.get("scheduler.berth.dev/evicted", "{}")).get("series")

        self.cpu = int(resources.get("requests", {}).get("cpu", 0))
        self.share_mib = int(notes.get("berth.dev/gpu-memory", "0Gi").removesuffix("Gi")) * 1024
        self.wants = 1 if self.share_mib else int(resources.get("limits", {}).get("nvidia.com/gpu", 0))
        self.chips = int(resources.get("limits", {}).get("google.com/tpu", 0))
        made = {each["name"]: each.get("resourceClaimName") for each in status.get("resourceClaimStatuses", ())}
        entries = (each["name"] for each in spec.get("resourceClaims", ()) if each["name"] in CLAIM_TEMPLATES)
        self.claims = {made.get(name) or name: CLAIM_TEMPLATES[name] for name in entries}
        self.volumes = [f"{self.name}-{each['name']}" for each in spec.get("volumes", ()) if "ephemeral" in each]
        self.gpus = {int(index) for index in notes.get("berth.dev/gpus", "").split(",") if index}

        conditions, containers = (status.get(key, ()) for key in ("conditions", "containerStatuses"))
        self.bound_at = _latest(each["lastTransitionTime"] for each in conditions if each["type"] == "PodScheduled")
        self.exited_at = _latest(each["state"].get("terminated", {}).get("finishedAt") for each in containers)

    @property
    def cards(self):
        """How many GPUs it needs all or part of."""
        return self.wants + self.claimed(GPU_DRIVER)

    def claimed(self, driver):
        return sum(count for its_driver, count in self.claims.values() if its_driver == driver)


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


def _latest(times):
    return max((seconds(each) for each in times if each), default=None)
