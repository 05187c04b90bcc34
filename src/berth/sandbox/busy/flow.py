"""Submits a job whenever one has finished, so the number of jobs is bounded however slowly the cluster runs."""

import time
from collections import Counter
from collections.abc import Mapping
from random import Random

import msgspec

from berth.kube.api import Api
from berth.sandbox.busy.jobs import TEMPLATE, TEMPLATES, Template, job
from berth.sandbox.creating import create
from berth.translate.objects.core import Condition, Metadata, Part

_FIRST_PAUSE_SECONDS = 20


class _Status(Part):
    conditions: tuple[Condition, ...] = ()


class _Job(Part):
    metadata: Metadata
    status: _Status

    @property
    def finished(self) -> bool:
        return any(each.type in ("Complete", "Failed") and each.status == "True" for each in self.status.conditions)


class _Jobs(Part):
    items: list[_Job]


class Flow:
    def __init__(self, api: Api, as_user: Mapping[str, Api]) -> None:
        self._api, self._as_user, self._random = api, as_user, Random()
        now = time.monotonic()
        self._due = {each.name: [now + _FIRST_PAUSE_SECONDS * each.starts_paused] * each.at_once for each in TEMPLATES}
        """When each template's missing jobs are to be submitted."""

    async def unfinished(self) -> Counter[str]:
        """By template."""
        listing = await self._api.request("GET", "/apis/batch/v1/jobs", params={"labelSelector": TEMPLATE})
        jobs = msgspec.json.decode(listing, type=_Jobs).items
        return Counter(each.metadata.labels[TEMPLATE] for each in jobs if not each.finished)

    async def submit_due(self, template: Template, unfinished: int) -> None:
        now, due, missing = time.monotonic(), self._due[template.name], max(0, template.at_once - unfinished)
        due += (now + template.pause_seconds * self._random.uniform(0.2, 1.8) for _ in range(missing - len(due)))
        due[:] = sorted(due)[:missing]
        while due and due[0] <= now:
            del due[0]
            # As the user, since the webhook records who creates a Job and believes no annotation.
            await create(self._as_user[template.draw_user(self._random)], [job(template, self._random)])
