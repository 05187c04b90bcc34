"""Writing a pod's claims again, over a cluster in memory."""

import asyncio
import json

from berth.kube.api import ApiError
from berth.model.reasons import ClaimNotReady
from berth.sandbox.nvl72 import device_classes, tray
from berth.scheduler.claims.claim_binder import ClaimBinder, Placement
from tests.build import pod
from tests.cache.test_resource_claims import Live


def test_a_deleted_pods_claim_is_not_allocated_again_since_its_devices_may_be_anothers():
    live, allocations = Live(*device_classes(), *tray("rack", "n")), []
    item = live.create(pod("p", 1, spec={"tolerations": [{"operator": "Exists"}]}))
    assert live.decide()["p"].node == "n"

    class Api:
        async def request(self, method, path, body=None, **_):
            if method == "GET":
                raise ApiError(404, "the claim has gone with its pod")
            if "/pods/" in path:
                live.cluster.drop(item)
                raise ApiError(404, "the pod has gone")
            allocations.extend([path] * (method == "PUT"))
            metadata = {"namespace": "default", **body["metadata"], "resourceVersion": "1"}
            return json.dumps({"status": {}, **body, "metadata": metadata}).encode()

    reason = asyncio.run(ClaimBinder(Api(), live.cluster, asyncio.Semaphore()).write(Placement([(item, "n")])))
    assert (type(reason), len(allocations)) == (ClaimNotReady, 1)
