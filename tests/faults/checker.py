"""Judges a scheduler by what the API shows, change by change. It imports nothing from Berth, and reads no clock."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf

from tests.faults import rules
from tests.faults.pod import DISMISSED, Pod, seconds
from tests.faults.room import Room

BARRED = "barred"
"""An admission policy refuses the binds of a workload whose name starts so."""

SHORT_SECONDS, RELEASE_SECONDS = 3, 30
"""A gang that has been short for the first may be released, for its own sake, within the second."""

_LED_SECONDS = 4
_EDIT_SECONDS = 30
"""For so long after a guarantee has changed, a bind or an eviction may still go by the old one."""


@dataclass
class Job:
    pods: dict = field(default_factory=dict)
    whole_since: float | None = None
    short_since: float | None = None
    """Some of it is bound, and not all."""
    partial_since: float | None = None
    """It is short, and a member waits for the scheduler."""
    stray: bool = False
    """More workers are bound than its minimum, and its head is not."""
    suspended: bool = False
    ended: bool = False
    """Its controller says that it is complete, or has failed."""
    dismissed: bool = False
    releasable_until: float = 0
    attempts: int = 0
    """How often it has gone from no bound pod to one."""
    bound: int = 0
    states: dict = field(default_factory=dict)
    """Each state that may not last, and since when it has been in it, in time that a replica has led."""


class Checker:
    def __init__(self, patience):
        self._patience = patience
        self._room = Room(self.violate)
        self.jobs = defaultdict(Job)
        self.unfinished = set()
        self.violations = {}
        """The first evidence for each rule and subject."""
        self.tally = Counter()
        self.longest = Counter()
        """The most seconds, while a replica led, that a workload was in each state that may not last."""
        self._now = self._renewed = self._led = 0
        self._ran, self._grown, self._placed, self._started = set(), set(), set(), set()
        self._victims = defaultdict(set)
        """By victim and the gang that it made way for, the attempts that it lost."""
        self._priorities = defaultdict(dict)
        """By team, when a pod of each priority was last seen."""
        self._promises = defaultdict(list)
        """By team: GPUs, from when and until when."""
        self._device_seconds, self._bound_at = 0, {}

    def see(self, now, kind, gone, item):
        self._now = now
        match kind:
            case "Time":
                self._pass_time(item)
            case "Pod":
                self._see_pod(gone, Pod(item))
            case "Lease":
                self._renewed = now
            case "Node":
                self._room.see_node(gone, item, self._led)
            case "ResourceSlice":
                self._room.see_slice(item)
            case "ResourceClaim":
                self._room.see_claim(gone, item)
            case "PersistentVolumeClaim":
                self._room.see_volume_claim(item)
            case "VirtualCluster":
                self._see_team(item)
            case _:
                self._see_workload(gone, item)

    def evicted_in_vain(self):
        """So far, that is: the gang may yet start."""
        return [pair for pair, lost in self._victims.items() if len(lost) > 1 and pair[1] not in self._started]

    def conclude(self, drained):
        self._room.judge_binds()
        for victim, series in self.evicted_in_vain():
            self.violate(rules.IN_VAIN, victim, f"{len(self._victims[victim, series])} times for {series}")
        for name in self.unfinished if drained else ():
            self.violate(rules.STARVED, name, "it fits the cluster, and is still there")
            if self.jobs[name].partial_since:
                self.violate(rules.PARTIAL, name, "at the end")

    @property
    def is_empty(self):
        return not any(pod.job for node in self._room.nodes.values() for pod in node.pods.values())

    def judge_history(self, device_hours, runs):
        """Call it once the cluster is empty."""
        recorded, counted = device_hours * 3600, self._device_seconds
        self.tally.update({"device-seconds counted": round(counted), "device-seconds recorded": round(recorded)})
        if abs(recorded - counted) > counted / 100:
            self.violate(rules.MISCOUNTED, "usage", f"{recorded:.0f} device-seconds, and not {counted:.0f}")
        for name in self._placed ^ {run["name"] for run in runs if run["ended"]}:
            self.violate(rules.MISCOUNTED, name, "it ran and has no run, or the reverse")

    def violate(self, rule, subject, evidence):
        if (rule, subject) not in self.violations:
            self.violations[rule, subject] = evidence
            logging.error("%s: %s: %s", rule, subject, evidence)

    def _pass_time(self, passed):
        """Only time in which some replica keeps the Lease counts against it."""
        self._led += passed if self._now < self._renewed + _LED_SECONDS else 0
        for name in self.unfinished:
            job = self.jobs[name]
            for pod in job.pods.values():
                self._priorities[pod.namespace][pod.priority] = self._now
            states = {
                "partial": job.partial_since,
                "without its head": job.stray,
                "suspended": job.suspended,
                "without pods": not job.pods and not job.ended,
                "waiting": job.pods and not job.bound and not name.startswith(BARRED),
            }
            job.states = {state: job.states.get(state, self._led) for state, holds in states.items() if holds}
            for state, since in job.states.items():
                self.longest[state] = max(self.longest[state], self._led - since)
                self._judge_state(name, state, self._led - since)

    def _judge_state(self, name, state, lasted):
        rule, limit = {
            "partial": (rules.PARTIAL, self._patience),
            "without its head": (rules.STRAY, self._patience / 3),
            "waiting": (rules.IDLE, self._patience / 2),
        }.get(state, (rules.ABANDONED, self._patience))
        if lasted <= limit:
            return
        if rule != rules.IDLE:
            self.violate(rule, name, f"{state} for more than {limit:.0f} s")
        elif nodes := self._idle_place(list(self.jobs[name].pods.values()), self._led - limit):
            self.violate(rule, name, f"it has fitted {nodes} for {limit:.0f} s")

    def _idle_place(self, pods, since):
        """A volume may tie a pod to a busy node. A gang is judged as if each pod were as large as its largest."""
        pod = max(pods, key=lambda each: each.wants)
        if pod.may_borrow and not pod.volumes and len(pods) >= pod.size:
            return self._room.idle_place([pod] * pod.size, since)
        return None

    def _see_workload(self, gone, item):
        meta, spec = item["metadata"], item["spec"]
        if "ownerReferences" in meta:
            return
        name, job = meta["name"], self.jobs[meta["name"]]
        (self.unfinished.discard if gone else self.unfinished.add)(name)
        job.suspended = spec.get("runPolicy", spec).get("suspend")
        job.dismissed |= DISMISSED in meta.get("annotations", {})
        if gone and not job.dismissed:
            self.violate(rules.ABANDONED, name, "it was deleted")
        elif gone and name not in self._ran and not name.startswith(BARRED):
            self.violate(rules.STARVED, name, "it went without ever being whole")
        for condition in item.get("status", {}).get("conditions", ()):
            if condition["status"] == "True" and condition["type"] in ("Complete", "Failed"):
                job.ended = True
                if condition["type"] == "Failed":
                    self.violate(rules.FAILED, name, condition["reason"])

    def _see_team(self, item):
        """Each team has the namespace of its own name."""
        promises = self._promises[item["metadata"]["name"]]
        if promises and promises[-1][0] == item["metadata"]["generation"]:
            return
        promises[:] = [(edit, gpus, start, min(end, self._now)) for edit, gpus, start, end in promises]
        for cell in item["spec"].get("guarantees") or [{"gpus": 0}]:
            start = max(seconds(cell["from"]), self._now) if "from" in cell else self._now
            end = seconds(cell["until"]) if "until" in cell else inf
            promises.append((item["metadata"]["generation"], cell["gpus"] * cell.get("count", 1), start, end))

    def _most_promised(self, team):
        by_edit = Counter()
        for edit, gpus, start, end in self._promises[team]:
            # The checker may hear of an edit after a bind that follows from it.
            by_edit[edit] += gpus if start < end and start - 1 <= self._now < end + _EDIT_SECONDS else 0
        return max(by_edit.values(), default=0)

    def _see_pod(self, gone, pod):
        self.tally["changes to pods"] += 1
        if pod.node:
            self._account(pod, gone)
        if pod.job:
            self._priorities[pod.namespace][pod.priority] = self._now
            self._muster(pod, gone)

    def _account(self, pod, gone):
        """A pod holds its room until it has finished or gone. It need not be running, nor its Node exist."""
        if gone or pod.finished:
            if self._room.drop(pod, self._led) and pod.job:
                devices = pod.share_mib / self._room.nodes[pod.node].mib if pod.share_mib else pod.cards + pod.chips
                held = (pod.exited_at or int(self._now)) - self._bound_at[pod.uid]
                self._device_seconds += devices * held
                self._placed.add(pod.job)
        elif self._room.put(pod, self._now):
            self._bound_at[pod.uid] = pod.bound_at
            self._started.add(pod.series)
            self.tally["pods bound by Berth" if pod.job else "pods bound by kube-scheduler"] += 1
            if pod.guaranteed:
                self._judge_promise(pod)

    def _judge_promise(self, pod):
        gang = [each for each in self.jobs[pod.job].pods.values() if each.node and each.guaranteed and pod.size > 1]
        gpus, promised = sum(each.wants for each in (pod, *gang)), self._most_promised(pod.namespace)
        self.tally[f"guaranteed binds: {pod.namespace}"] += 1
        if gpus > promised:
            self.violate(rules.UNPROMISED, pod.job, f"it has {gpus} GPUs, and {pod.namespace} is promised {promised}")

    def _muster(self, pod, gone):
        job, now = self.jobs[pod.job], self._now
        if job.short_since and now > job.short_since + SHORT_SECONDS:
            job.releasable_until = now + RELEASE_SECONDS
        before = job.pods.pop(pod.uid, None)
        if pod.active and not gone:
            job.pods[pod.uid] = pod
        elif before and before.node and pod.dismissed and pod.restarts_together:
            job.releasable_until = now + RELEASE_SECONDS
        elif before and before.node and not pod.dismissed and not pod.succeeded and not job.dismissed:
            self._judge_eviction(job, before, pod.evicted_for)
        bound = sum(bool(each.node) for each in job.pods.values())
        job.attempts, job.bound = job.attempts + bool(bound and not job.bound), bound
        headless = pod.elastic and not any(each.head and each.node for each in job.pods.values())
        whole = bound >= pod.size and not headless
        job.whole_since = _since(job.whole_since, whole, now)
        job.short_since = _since(job.short_since, bound and not whole, now)
        job.partial_since = _since(job.partial_since, 0 < bound < len(job.pods) and not whole, now)
        job.stray = headless and bound >= pod.size
        if whole and pod.elastic and bound > pod.size:
            self._grown.add(pod.job)
            self.tally["elastic gangs that grew"] = len(self._grown)
        if job.whole_since and pod.job not in self._ran:
            self._ran.add(pod.job)
            self.tally["jobs that ran"] += 1

    def _judge_eviction(self, job, pod, evicted_for):
        self.tally["pods evicted"] += 1
        if evicted_for:
            self._victims[pod.job, evicted_for].add(job.attempts)
        # An optional member goes with its gang, which may be borrowing.
        gang = [each for each in job.pods.values() if each.node and each.elastic]
        if not all(each.guaranteed for each in (pod, *gang)) or not job.whole_since:
            return
        since = min(self._bound_at[each.uid] for each in (pod, *gang))
        outranked = any(other > pod.priority and at >= since for other, at in self._priorities[pod.namespace].items())
        lessened = any(since - _EDIT_SECONDS < end <= self._now for *_, end in self._promises[pod.namespace])
        if self._now > job.releasable_until and not outranked and not lessened:
            self.violate(rules.EVICTED, pod.job, f"{pod.name}, from {pod.node}")


def _since(before, holds, now):
    return (before or now) if holds else None
