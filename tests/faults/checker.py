"""Judges a scheduler by what the API shows, change by change. It imports nothing from Berth."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from tests.faults.client import collection

SIZE = "faults.test/size"
"""How many pods must run together: 1 in a sweep, and in an elastic gang the head and the least number of workers."""

DISMISSED = "faults.test/dismissed"
"""The run puts this on a pod before it deletes or fails it. Any other early end is the scheduler's doing."""

OVERBOOKED, PARTIAL, EVICTED, STARVED = "overbooked", "partial gang", "guaranteed pod evicted", "never ran"
STRAY, LOST = "optional member without its gang", "job failed"
MISCOUNTED = "history differs"

NEWS_SECONDS = 30
"""Two schedulers can bind to one node at once, so another's pod counts against Berth only when it is this old."""

SHORT_SECONDS, RELEASE_SECONDS = 3, 30
"""A gang that has been short for the first may be released, for its own sake, within the second."""

_LED_SECONDS = 4


class Pod:
    def __init__(self, item):
        meta, spec = item["metadata"], item["spec"]
        notes, resources = meta.get("annotations", {}), spec["containers"][0]["resources"]
        self.uid, self.namespace, self.name = meta["uid"], meta["namespace"], meta["name"]
        labels = meta.get("labels", {})
        self.job, self.size = labels.get("ray.io/cluster") or labels.get("job-name"), int(notes.get(SIZE, 0))
        self.elastic, self.head = "ray.io/cluster" in labels, labels.get("ray.io/node-type") == "head"
        self.restarts_together = notes.get("berth.dev/restart") == "gang"
        self.node = spec.get("nodeName")
        self.succeeded = item["status"]["phase"] == "Succeeded"
        self.finished = self.succeeded or item["status"]["phase"] == "Failed"
        self.active = not self.finished and "deletionTimestamp" not in meta
        self.dismissed = DISMISSED in notes
        self.guaranteed = "guaranteed" in (notes.get("berth.dev/capacity"), notes.get("berth.dev/standing"))
        self.cpu = int(resources.get("requests", {}).get("cpu", 0))
        self.share_mib = int(notes.get("berth.dev/gpu-memory", "0Gi").removesuffix("Gi")) * 1024
        self.wants = 1 if self.share_mib else int(resources.get("limits", {}).get("nvidia.com/gpu", 0))
        self.gpus = {int(index) for index in notes.get("berth.dev/gpus", "").split(",") if index}
        conditions, containers = (item["status"].get(key, ()) for key in ("conditions", "containerStatuses"))
        self.bound_at = _latest(each["lastTransitionTime"] for each in conditions if each["type"] == "PodScheduled")
        self.exited_at = _latest(each["state"].get("terminated", {}).get("finishedAt") for each in containers)


def _latest(times):
    return max((datetime.fromisoformat(each).timestamp() for each in times if each), default=None)


@dataclass
class Job:
    pods: dict = field(default_factory=dict)
    whole_since: float | None = None
    short_since: float | None = None
    """Some of it is bound, and not all."""
    partial_since: float | None = None
    """It is short, and a member waits for the scheduler."""
    stray_since: float | None = None
    """More workers are bound than its minimum, and its head is not."""
    neglected: float = 0
    strayed: float = 0
    releasable_until: float = 0
    ended: bool = False
    """Its controller says that it is complete, or has failed."""


class Checker:
    def __init__(self, patience):
        self._patience = patience
        self._nodes = {}
        self._on = defaultdict(dict)
        self._arrived = {}
        self.unfinished = set()
        self._ran = set()
        self._grown = set()
        self._renewed = 0
        self.jobs = defaultdict(Job)
        self.violations = {}
        """The first evidence for each rule and subject."""
        self.tally = Counter()
        self.longest_partial = 0
        self._gpu_seconds = self._heard_gpu_seconds = 0
        """By the times in each pod's status, and by when the checker heard, which on a busy machine is seconds late."""
        self._placed, self._bound_at = set(), {}

    async def follow(self, client):
        slices = (await client.send("GET", "/apis/resource.k8s.io/v1/resourceslices"))["items"]
        cards = {each["spec"]["nodeName"]: len(each["spec"]["devices"]) for each in slices}
        for node in (await client.send("GET", "/api/v1/nodes"))["items"]:
            name, mib = node["metadata"]["name"], int(node["metadata"]["labels"].get("nvidia.com/gpu.memory", 0))
            self._nodes[name] = int(node["status"]["allocatable"]["cpu"]), cards.get(name, 0), mib
        jobs = (self._follow_jobs(client, kind) for kind in ("Job", "RayCluster"))
        await asyncio.gather(self._follow_pods(client), *jobs, self._follow_lease(client), self._watch_the_clock())

    def conclude(self):
        for name in self.unfinished:
            self._violate(STARVED, name, "it fits the cluster, and is still there")
            if self.jobs[name].partial_since:
                self._violate(PARTIAL, name, "at the end")

    @property
    def is_empty(self):
        return not any(pod.job for pods in self._on.values() for pod in pods.values())

    def judge_history(self, device_hours, runs):
        """Call it once the cluster is empty."""
        recorded, counted = device_hours * 3600, self._gpu_seconds
        self.tally.update({"GPU-seconds counted": round(counted), "GPU-seconds recorded": round(recorded)})
        self.tally["GPU-seconds by the checker's clock"] = round(self._heard_gpu_seconds)
        if abs(recorded - counted) > counted / 100:
            self._violate(MISCOUNTED, "usage", f"{recorded:.0f} GPU-seconds, and not {counted:.0f}")
        for name in self._placed ^ {run["name"] for run in runs if run["ended"]}:
            self._violate(MISCOUNTED, name, "it ran and has no run, or the reverse")

    async def _follow_pods(self, client):
        async for gone, item in client.changes("/api/v1/pods"):
            self.tally["changes to pods"] += 1
            pod, now = Pod(item), time.monotonic()
            if pod.node:
                self._account(pod, gone, now)
            if pod.job:
                self._muster(pod, gone, now)

    async def _follow_jobs(self, client, kind):
        async for gone, item in client.changes(collection(kind)):
            name = item["metadata"]["name"]
            (self.unfinished.discard if gone else self.unfinished.add)(name)
            if gone and name not in self._ran:
                self._violate(STARVED, name, "it went without ever being whole")
            for condition in item.get("status", {}).get("conditions", ()):
                if condition["status"] == "True" and condition["type"] in ("Complete", "Failed"):
                    self.jobs[name].ended = True
                    if condition["type"] == "Failed":
                        self._violate(LOST, name, condition["reason"])

    async def _follow_lease(self, client):
        async for _, item in client.changes("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"):
            if item["metadata"]["name"] == "berth":
                self._renewed = time.monotonic()

    async def _watch_the_clock(self):
        """Only time in which some replica keeps the Lease counts against a partial gang."""
        now = time.monotonic()
        while True:
            await asyncio.sleep(0.2)
            before, now = now, time.monotonic()
            led = now - before if now < self._renewed + _LED_SECONDS else 0
            for name in self.unfinished:
                job = self.jobs[name]
                job.neglected = job.neglected + led if job.partial_since else 0
                self.longest_partial = max(self.longest_partial, now - (job.partial_since or now))
                if job.neglected > self._patience:
                    self._violate(PARTIAL, name, f"for more than {self._patience} s")
                job.strayed = job.strayed + led if job.stray_since else 0
                if job.strayed > self._patience / 3:
                    self._violate(STRAY, name, f"for more than {self._patience / 3:.0f} s")

    def _account(self, pod, gone, now):
        """A pod holds its room until it has finished or gone. It need not be running, nor its Node exist."""
        if gone or pod.finished:
            if self._on[pod.node].pop(pod.uid, None) and pod.job:
                gpus = pod.share_mib / self._nodes[pod.node][2] if pod.share_mib else pod.wants
                self._gpu_seconds += gpus * ((pod.exited_at or int(time.time())) - self._bound_at.pop(pod.uid))
                self._heard_gpu_seconds += gpus * (now - self._arrived[pod.uid])
                self._placed.add(pod.job)
            return
        self._on[pod.node][pod.uid] = pod
        if pod.uid not in self._arrived:
            self._arrived[pod.uid], self._bound_at[pod.uid] = now, pod.bound_at
            self.tally["pods bound by Berth" if pod.job else "pods bound by kube-scheduler"] += 1
            if pod.job:
                self._check_room(pod, now)

    def _check_room(self, pod, now):
        cpus, cards, mib = self._nodes[pod.node]
        pods = [
            each for each in self._on[pod.node].values() if each.job or now > self._arrived[each.uid] + NEWS_SECONDS
        ]
        if sum(each.cpu for each in pods) > cpus:
            self._violate(OVERBOOKED, pod.node, f"its CPUs, by {[each.name for each in pods]}")
        if len(pod.gpus & set(range(cards))) != pod.wants:
            self._violate(OVERBOOKED, pod.node, f"{pod.name} needs {pod.wants} of its GPUs, and has {pod.gpus}")
        for gpu in pod.gpus:
            users = [each for each in pods if gpu in each.gpus]
            if sum(each.share_mib or mib for each in users) > mib:
                self._violate(OVERBOOKED, pod.node, f"GPU {gpu}, by {[each.name for each in users]}")

    def _muster(self, pod, gone, now):
        job = self.jobs[pod.job]
        if job.short_since and now > job.short_since + SHORT_SECONDS:
            job.releasable_until = now + RELEASE_SECONDS
        before = job.pods.pop(pod.uid, None)
        if pod.active and not gone:
            job.pods[pod.uid] = pod
        elif before and before.node and pod.dismissed and pod.restarts_together:
            job.releasable_until = now + RELEASE_SECONDS
        elif before and before.node and not pod.dismissed and not pod.succeeded:
            self.tally["pods evicted"] += 1
            # An optional member goes with its gang, which may be borrowing.
            gang = [each for each in job.pods.values() if each.node and each.elastic]
            guaranteed = all(each.guaranteed for each in (before, *gang))
            # The run uses no priorities and no max-runtime, so only another tenant could be the reason.
            if guaranteed and job.whole_since and now > job.releasable_until:
                self._violate(EVICTED, pod.job, f"{pod.name}, from {pod.node}")
        bound = sum(bool(each.node) for each in job.pods.values())
        headless = pod.elastic and not any(each.head and each.node for each in job.pods.values())
        whole = bound >= pod.size and not headless
        job.whole_since = _since(job.whole_since, whole, now)
        job.short_since = _since(job.short_since, bound and not whole, now)
        job.partial_since = _since(job.partial_since, 0 < bound < len(job.pods) and not whole, now)
        job.stray_since = _since(job.stray_since, headless and bound >= pod.size, now)
        if whole and pod.elastic and bound > pod.size:
            self._grown.add(pod.job)
            self.tally["elastic gangs that grew"] = len(self._grown)
        if job.whole_since and pod.job not in self._ran:
            self._ran.add(pod.job)
            self.tally["jobs that ran"] += 1

    def _violate(self, rule, subject, evidence):
        if (rule, subject) not in self.violations:
            self.violations[rule, subject] = evidence
            logging.error("%s: %s: %s", rule, subject, evidence)


def _since(before, holds, now):
    return (before or now) if holds else None
