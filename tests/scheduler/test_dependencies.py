"""The cases of `--after` that depend on timing. tests/client/test_journey.py has the rest."""

import asyncio

import pytest

from berth.cache.cluster import Cluster
from berth.kube.events import timestamp
from berth.scheduler.jobs.dependencies import DependencyKeeper
from berth.translate.objects import names
from berth.translate.objects.decode import from_document
from berth.translate.objects.settings import Settings
from berth.translate.workloads.operators.job import Job


class Patches(list):
    async def request(self, method, _path, body, **_options):
        if method == "PATCH":
            self.append(body)


def patches_for(after, *, created="2020-01-01T00:00:00Z", deleted=None):
    keeper = DependencyKeeper(patches := Patches(), Cluster(Settings()).pods.owners)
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
