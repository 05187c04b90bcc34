"""The Jobs that name one gang between them. One that has no pods yet counts towards the gang's size all the same."""

from collections.abc import Collection, Iterator
from math import inf

from berth.cache.source import Source
from berth.model.reasons import GATHER_SECONDS
from berth.translate.objects import names
from berth.translate.objects.core import seconds
from berth.translate.workloads.gang_keys import named_gang
from berth.translate.workloads.operators import WorkloadKey, key_of
from berth.translate.workloads.operators.job import Job

_FAILED = "Failed", "True"


class JobGangs:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._jobs: dict[str, dict[WorkloadKey, Job]] = {}
        self._gangs: dict[WorkloadKey, str] = {}
        self._gathering: dict[str, float] = {}
        """By gang, the time until which more of its Jobs may come."""
        self._new: list[tuple[str, Job]] = []

    def put(self, job: Job) -> set[str]:
        """Returns the gangs whose size this may change, as `drop` does."""
        key, template = key_of(job), job.spec.template
        known, changed = key in self._gangs, self.drop(job)
        name = (job.metadata.annotations | template.metadata.annotations).get(names.GANG, "").strip()
        if name and self._source.schedules(template.spec):
            gang = self._gangs[key] = named_gang(job.metadata.namespace, name)
            self._jobs.setdefault(gang, {})[key] = job
            changed.add(gang)
            if not known and not self._source.is_complete:
                self._new.append((gang, job))
        return changed

    def drop(self, job: Job) -> set[str]:
        if not (gang := self._gangs.pop(key_of(job), None)):
            return set()
        del self._jobs[gang][key_of(job)]
        if not self._jobs[gang]:
            del self._jobs[gang]
        return {gang}

    def of(self, gang: str) -> Collection[Job]:
        return self._jobs.get(gang, {}).values()

    def failed(self, gang: str) -> Job | None:
        """One that has failed in this run of the gang, and not in an earlier one of the same name."""
        jobs = self.of(gang)
        began = min((seconds(job.metadata.creation_timestamp) for job in jobs if not job.finished), default=inf)
        failures = (
            (job, each) for job in jobs for each in job.status.conditions if (each.type, each.status) == _FAILED
        )
        return next((job for job, each in failures if seconds(each.last_transition_time) > began), None)

    def is_gathering(self, gang: str) -> bool:
        """`kubectl apply` creates Jobs one by one, so the first can have its pods before the second exists."""
        return gang in self._gathering

    def gathered(self, now: float) -> Iterator[str]:
        """The gangs whose pause is over."""
        while self._new:
            gang, job = self._new.pop()
            until = min(now, seconds(job.metadata.creation_timestamp)) + GATHER_SECONDS
            self._gathering[gang] = max(until, self._gathering.get(gang, 0))
        for gang in [gang for gang, until in self._gathering.items() if now >= until]:
            del self._gathering[gang]
            yield gang
