"""Two replicas on the real API server, and what they show their operators."""

import asyncio
import json
import re
import signal
import urllib.error
import urllib.request
from contextlib import suppress

import pytest

from berth.kube.api import ApiError, Term, connect
from berth.sandbox.control_plane import free_ports
from berth.scheduler.leadership import _cancel_other_tasks
from berth.scheduler.writes import delete_pod
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_json
from tests.build import cell, job, pod
from tests.command import berth, start
from tests.live import bound, virtual_cluster


class Replica:
    def __init__(self, cluster, log):
        (self.port,) = free_ports(1)
        self.log = log
        flags = [f"--kubeconfig={cluster.kubeconfig}", f"--http=127.0.0.1:{self.port}", "--log-format=json"]
        self.process = start(["scheduler", *flags], log, log)
        cluster.wait(lambda: self.get("/readyz") and ("standing by" in self.said() or "ready" in self.said()), 60)

    def get(self, path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return direct.open(f"http://127.0.0.1:{self.port}{path}", timeout=10).read().decode()
        except urllib.error.URLError:
            return None

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.*)$", self.get("/metrics"), re.MULTILINE)
        return float(found[1]) if found else 0

    def said(self):
        return "\n".join(json.loads(line)["message"] for line in self.log.read_text().split("\n")[:-1])


@pytest.fixture
def replicas(cluster, tmp_path):
    started = []
    try:
        for name in ("first", "second"):
            started.append(Replica(cluster, tmp_path / f"{name}.log"))
        yield started
    finally:
        for replica in started:
            replica.process.send_signal(signal.SIGCONT)
            replica.process.terminate()
        for replica in started:
            replica.process.wait(30)


def annotation(item, key):
    return item["metadata"]["annotations"][f"berth.dev/{key}"]


def test_one_replica_binds_and_sigterm_hands_over_without_waiting_for_the_lease(cluster, replicas):
    first, second = replicas
    cluster.apply(pod("before", 2, gpu_type="A100"))
    (before,) = cluster.wait(lambda: bound(cluster))
    assert [each.metric("berth_leader") for each in replicas] == [1, 0]
    assert [each.metric('berth_binds_total{result="bound"}') for each in replicas] == [1, 0]
    assert (annotation(before, "weakest-link"), annotation(before, "domains")) == ("NV12", "zone=sandbox")

    first.process.terminate()
    assert first.process.wait(30) == 0
    holder = cluster.get("lease", "berth", namespace="kube-system")["spec"].get("holderIdentity", "")
    assert not holder or holder not in second.said()
    cluster.apply(pod("after", 2, gpu_type="A100"))
    (after,) = cluster.wait(lambda: bound(cluster, "after"))
    assert {annotation(before, "gpus"), annotation(after, "gpus")} == {"0,2", "1,3"}
    assert int(annotation(after, "term")) == int(annotation(before, "term")) + 1


def test_a_leader_that_wakes_after_its_lease_binds_nothing_and_stands_by(cluster, replicas):
    first, _ = replicas
    first.process.send_signal(signal.SIGSTOP)
    cluster.apply(job("meanwhile", 4, 8))
    cluster.wait(lambda: len(bound(cluster)) == 4, 60)
    first.process.send_signal(signal.SIGCONT)
    cluster.wait(lambda: "standing by" in first.said())
    assert "lost the Lease" in first.said()
    assert first.metric('berth_binds_total{result="bound"}') == 0
    assert [each.metric("berth_leader") for each in replicas] == [0, 1]
    assert first.get("/healthz") == first.get("/readyz") == "ok\n"


def test_a_deletion_shows_its_term_to_the_server_and_is_not_sent_after_it(cluster):
    manifest = pod("doomed")
    manifest["metadata"]["finalizers"] = ["example.com/keep"]
    cluster.apply(manifest)

    def stored():
        return cluster.kubectl("get", "pod", "doomed", "-o=json", "--show-managed-fields")

    async def delete(seconds_left):
        async with connect(cluster.kubeconfig, term=Term(7, lambda: seconds_left)) as api:
            await delete_pod(api, from_json(stored().encode(), Pod))

    try:
        with pytest.raises(ApiError, match="no longer the leader"):
            asyncio.run(delete(0))
        assert "deletionTimestamp" not in stored()
        asyncio.run(delete(30))
        meta = json.loads(stored())["metadata"]
        assert (meta["annotations"][names.DELETED_IN_TERM], "deletionTimestamp" in meta) == ("7", True)
        assert "berth-term-7" in [each["manager"] for each in meta["managedFields"]]
    finally:
        cluster.kubectl("patch", "pod", "doomed", "-p", '{"metadata": {"finalizers": null}}')


def test_status_shows_what_is_free_each_team_and_the_queue(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    monkeypatch.setenv("COLUMNS", "200")
    cluster.apply(virtual_cluster("vision", cluster.namespace, cell(16, "subblock")))
    cluster.start_berth()
    cluster.apply(job("runs", 2, 8), job("huge", 15, 8), pod("share", gpu_memory="30Gi", gpu_type="A100"))

    def settled():
        shown = json.loads(berth("status", "-o", "json").stdout or "{}")
        waits = [(each["name"], each["pods"], each["reason"]) for each in shown.get("queue", ())]
        return waits == [("huge", 15, "NoRoom")] and shown["types"][0]["idle"] == 3 and shown

    a100, h100 = (shown := cluster.wait(settled))["types"]
    assert (a100["freeMemory"], h100["idle"]) == (130 * 2**30, 112)
    gangs = [(each["within"], each["pods"]) for each in h100["largestGangs"]]
    assert gangs == [("node", 1), ("subblock", 4), ("block", 8), ("zone", 14)]
    assert [(each["name"], each["guaranteed"], each["used"]) for each in shown["virtualClusters"]] == [
        ("vision", 16, 16)
    ]
    text = berth("status").stdout
    assert all(
        part in text for part in ("# # # # # # # #", "112/128", "4 x 8 in a subblock", f"{cluster.namespace}/huge")
    )

    cluster.stop_berth()
    stopped = berth("status")
    assert (stopped.returncode, "not running" in stopped.stdout) == (1, True)


def test_a_lost_term_ends_even_if_a_task_misses_its_cancellation():
    async def retry_after_one_cancellation():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    async def lose_the_lease():
        task = asyncio.create_task(retry_after_one_cancellation())
        await asyncio.sleep(0)
        async with asyncio.timeout(10):
            await _cancel_other_tasks()
        return task.cancelled()

    assert asyncio.run(lose_the_lease())
