"""The dashboard keeps less of each object than `berth list` reads, and must come to the same reports."""

import asyncio
import json
from collections import defaultdict

from berth.client.jobs import _read
from berth.dashboard.job_index import JobIndex
from berth.translate.status.cluster_summary import Summary
from tests.build import job, pod
from tests.operators.manifests import jobset, kubeflow_pod, pytorch


class Lists:
    """Answers lists, and has nothing to tell a watch."""

    def __init__(self, *manifests):
        self.items = defaultdict(list)
        for each in manifests:
            each["metadata"]["uid"] = each["metadata"]["name"]
            self.items[each["kind"].lower() + "s"].append(each)

    async def request(self, method, path, params=None):
        return json.dumps({"metadata": {}, "items": self.items[path.rpartition("/")[2]]}).encode()

    async def lines(self, *_):
        yield await asyncio.Future()


def test_it_has_the_reports_of_berth_list_also_when_the_scheduler_gains_a_name():
    torch, paused, crashed = pytorch("torch", 1), jobset("paused", 2, 2), pod("crashed", 1, on="n")
    paused["spec"]["suspend"] = True
    crashed["status"] = {"phase": "Failed", "containerStatuses": [{"state": {"terminated": {"exitCode": 3}}}]}
    api = Lists(
        *(torch, kubeflow_pod(torch, "Worker"), kubeflow_pod(torch, "Master"), paused, crashed, job("new", 2, 4)),
        *(pod(f"bare-{n}", 1, gang="bare", gang_size=2) for n in range(2)),
        pod("other", 1, spec={"schedulerName": "volcano"}),
    )

    async def compare():
        index = JobIndex(api)
        following = asyncio.create_task(index.follow(""))
        for names, count in (([], 5), (["volcano"], 6)):
            index.set_scheduler_names(names)
            while len(list(index)) < count:
                await asyncio.sleep(0.01)
            listed = await _read(api, "", Summary(scheduler_names=names))
            assert {each.name: each for each in index} == {each.name: each for each in listed}
        following.cancel()
        return index.find("default", "pod", "crashed")

    assert asyncio.run(asyncio.wait_for(compare(), 120)).reason == "Rank 0: exit status 3"
