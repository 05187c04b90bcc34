"""The cases of `--after` that depend on timing. tests/client/test_journey.py has the rest."""

import asyncio
import json

import pytest

from berth.cache.cluster import Cluster
from berth.kube.api import ApiError
from berth.kube.events import timestamp
from berth.scheduler.jobs.dependencies import DependencyKeeper
from berth.translate.objects import names
from berth.translate.objects.decode import from_document
from berth.translate.objects.settings import Settings
from berth.translate.workloads.operators.job import Job


class Patches(list):
    events = ()

    async def request(self, method, _path, body=None, **_options):
        if method == "PATCH":
            self.append(body)
        if isinstance(self.events, ApiError):
            raise self.events
        return json.dumps({"items": self.events}).encode()


def patches_for(after, *, created="2020-01-01T00:00:00Z", deleted=None, events=()):
    keeper = DependencyKeeper(patches := Patches(), Cluster(Settings()).pods.owners)
    patches.events = events
    if deleted:
        status = {"conditions": [{"type": deleted, "status": "True"}]}
        keeper.observe(from_document({"metadata": {"name": "a", "uid": "1"}, "status": status}, Job), True)
    meta = {"name": "b", "creationTimestamp": created, "annotations": {names.AFTER: after}}
    keeper.observe(from_document({"metadata": meta, "spec": {"suspend": True}}, Job), False)
    asyncio.run(keeper.write())
    return patches


def test_a_job_that_never_existed_is_waited_for_only_briefly():
    assert patches_for("a", created=timestamp()) == []
    (patch,) = patches_for("a")
    assert patch["metadata"]["annotations"][names.ENDED].endswith("follow a, which does not exist.")


@pytest.mark.parametrize(
    ("after", "end", "runs"), [("a/1", "Complete", True), ("a/1", "Failed", False), ("a/2", "Complete", False)]
)
def test_a_job_that_was_deleted_as_it_ended_counts_as_it_ended(after, end, runs):
    (patch,) = patches_for(after, deleted=end)
    assert (patch["spec"] == {"suspend": False}) is runs


@pytest.mark.parametrize(
    ("after", "year", "runs"), [("a/1", 2021, True), ("a/2", 2021, False), ("a", 2021, True), ("a", 2019, False)]
)
def test_a_job_that_succeeded_and_went_unwatched_is_known_by_its_event(after, year, runs):
    event = {"metadata": {"creationTimestamp": f"{year}-01-01T00:00:00Z"}, "involvedObject": {"name": "a", "uid": "1"}}
    (patch,) = patches_for(after, events=[event])
    assert (patch["spec"] == {"suspend": False}) is runs
    (patch,) = patches_for("a/1,c/3", events=[event])
    assert (patch["metadata"]["annotations"], patch.get("spec")) == ({names.AFTER: "c/3"}, None)


def test_no_job_is_failed_while_the_events_cannot_be_read():
    assert patches_for("a/1", events=ApiError(503, "unavailable")) == []
