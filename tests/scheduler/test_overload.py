"""An eviction that an overloaded API server turns away is not one that a budget has refused."""

import asyncio
import gzip
from unittest.mock import AsyncMock, Mock

import msgspec
import pytest

from berth.engine.cycle.decisions import Cause
from berth.kube.api import ApiError
from berth.scheduler import evictor, loop
from berth.scheduler.evictor import Evictor
from berth.scheduler.handover import Memory
from berth.translate.objects.names import EVICTED
from berth.translate.objects.settings import Settings
from tests.build import cell, pod, team
from tests.operators import kubeflow_pod, pytorch
from tests.world import World, _typed, fleet

NOTICE = 0.05


class Server:
    """Turns away the first requests of one method and ending."""

    term = None

    def __init__(self, world, error, method="POST", ending="/eviction"):
        self.world, self.error, self.busy_for, self.left, self.done = world, error, (method, ending), 20, []

    async def request(self, method, path, body=None, **_):
        if method == self.busy_for[0] and path.endswith(self.busy_for[1]) and self.left:
            self.left -= 1
            raise self.error
        if not path.endswith("/events") and EVICTED not in str(body):  # Those only tell of the eviction.
            self.done.append((method, path.rpartition("/")[2]))
        return b"{}"

    def evict_for(self, rival):
        cluster = self.world.cluster
        cluster.put(_typed(rival))
        (eviction,) = cluster.decide(self.world.now)

        async def allowed(_):
            return True

        asyncio.run(Evictor(self, cluster, asyncio.Event(), NOTICE, allowed).evict(eviction))
        return eviction.cause


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name in ("_RETRY_SECONDS", "_BUDGET_SECONDS", "_CONTROLLER_SECONDS"):
        monkeypatch.setattr(evictor, name, 0.01)


@pytest.mark.parametrize("cause", [Cause.RECLAIM, Cause.PRIORITY])
@pytest.mark.parametrize(
    ("error", "after_reclaim", "after_priority"),
    [
        (ApiError(429, "Too many requests"), [("POST", "eviction")], [("POST", "eviction")]),
        (ApiError(0, "no answer"), [("POST", "eviction")], [("POST", "eviction")]),
        (ApiError(429, "Cannot evict pod", denied=True), [("DELETE", "victim")], []),
    ],
    ids=["overload", "silence", "budget"],
)
def test_only_a_refusal_leads_to_deletion_or_to_giving_up(cause, error, after_reclaim, after_priority):
    teams = [team("owner", cell(8))] if cause is Cause.RECLAIM else []
    server = Server(World(*fleet(1), *teams, pod("victim", 8)), error)
    assert server.evict_for(pod("rival", 8, namespace="owner", spec={"priority": 9})) is cause
    assert server.done == (after_reclaim if teams else after_priority)


def test_no_pod_of_a_workload_is_evicted_because_its_suspension_was_turned_away():
    owner = pytorch("w", 0, restart="Never")
    server = Server(World(*fleet(1), owner, kubeflow_pod(owner, "Master")), ApiError(429, "busy"), "PATCH", "jobs/w")
    server.evict_for(pod("rival", 8, spec={"priority": 9}))
    assert server.done[0] == ("PATCH", "w")


@pytest.mark.parametrize(("status", "is_read"), [(0, True), (429, True), (500, True), (403, False)])
def test_a_new_leader_reads_the_handover_again_after_a_passing_error(status, is_read, monkeypatch):
    memory = Memory(deadlines={"gang": 1})
    stored = {"binaryData": {"memory.json.gz": gzip.compress(msgspec.json.encode(memory))}}
    api = Mock(request=AsyncMock(side_effect=[ApiError(status, "GET"), msgspec.json.encode(stored)]))
    monkeypatch.setattr(loop, "_RETRY_SECONDS", 0)
    scheduler = loop.Scheduler(api, Settings(), 30, 30, 1, "berth")
    asyncio.run(scheduler._read_handover())
    assert scheduler._handover.value == (memory if is_read else None)
