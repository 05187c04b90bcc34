"""The guard against the real API server, with the kernel's files in a directory."""

import asyncio
import logging
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from berth.agent import cgroups, guard
from berth.agent.pods import NodePods
from berth.agent.pressure import parse_threshold
from berth.kube.api import Api, ApiError, connect
from berth.sandbox.kubelet import STOP_SECONDS
from tests import build
from tests.agent.cgroup_trees import Tree, write_meminfo
from tests.live import names_of

POLL = 0.05


class Node:
    """A host of 1000Mi with a guard that keeps 100Mi of it available."""

    def __init__(self, cluster, directory):
        self._cluster, self._meminfo, self._uids = cluster, directory / "meminfo", {}
        self.watching, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._guard()))
        self.name = names_of(cluster.get("nodes"))[0]
        self.tree = Tree(directory / "cgroup")
        self.has_available(500)

    def has_available(self, mib):
        write_meminfo(self._meminfo, 1000, mib)

    def run(self, **pods):
        """Each is (requested, used) in MiB. Left to themselves, they take an hour to stop."""
        manifests = []
        for name, (requested, _used) in pods.items():
            spec = {"terminationGracePeriodSeconds": 3600}
            manifest = build.pod(name, memory=f"{requested}Mi", on=self.name, labels={"app": name}, spec=spec)
            manifest["metadata"]["annotations"][STOP_SECONDS] = "3600"
            manifests.append(manifest)
        self._cluster.apply(*manifests)
        self._cluster.wait(lambda: all(pod["status"]["phase"] == "Running" for pod in self._cluster.pods()))
        self._uids = {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in self._cluster.pods()}
        for name, (_requested, used) in pods.items():
            self.tree.write(self.tree.pod(self._uids[name]), used)

    def free(self, name):
        self.tree.remove(self._uids[name])

    def start_guard(self):
        """Returns once it knows the pods."""
        self._thread.start()
        self._cluster.wait(self.watching.is_set)

    def stop_guard(self):
        running = self._thread.is_alive()
        self._stopping.set()
        self._thread.join()
        assert running, "the guard ended by itself"

    def evictions(self):
        events = self._cluster.get("events")
        return {e["involvedObject"]["name"]: e["message"] for e in events if e["reason"] == "Evicted"}

    def untouched(self):
        return names_of(pod for pod in self._cluster.pods() if "deletionTimestamp" not in pod["metadata"])

    async def _guard(self):
        async with connect(self._cluster.kubeconfig) as api:
            pods = NodePods(api, self.name)
            task = asyncio.gather(pods.follow(), guard.guard_memory(pods, parse_threshold("10%"), self.tree.root))
            while not task.done() and not self._stopping.is_set():
                await asyncio.sleep(POLL)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


@pytest.fixture
def node(cluster, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, guard.log.name)
    monkeypatch.setattr(cgroups, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(guard, "_POLL_SECONDS", POLL)
    monkeypatch.setattr(guard, "URGENT_GRACE_SECONDS", 1)
    node, lines = Node(cluster, tmp_path), Api.lines
    monkeypatch.setattr(Api, "lines", lambda *args: node.watching.set() or lines(*args))
    yield node
    node.stop_guard()


def let_it_look():
    time.sleep(10 * POLL)


def test_offenders_go_only_under_pressure_and_one_at_a_time(cluster, node):
    node.run(within=(500, 500), worst=(50, 250), next=(10, 110), least=(10, 20))
    node.start_guard()
    let_it_look()
    assert node.untouched() == ["least", "next", "within", "worst"]

    node.has_available(40)
    assert cluster.wait(node.evictions) == {
        "worst": f"Node {node.name} is short of memory: the host has 40Mi of 1000Mi available, under the threshold "
        "of 100Mi. This pod uses 250Mi, which is 200Mi above its request of 50Mi. Request more memory to keep it safe."
    }
    cluster.wait(lambda: not cluster.get("pod", "worst"))
    let_it_look()
    assert node.untouched() == ["least", "next", "within"], "the first victim's memory is not free yet"

    node.free("worst")
    cluster.wait(lambda: "next" in node.evictions())
    node.has_available(400)
    node.free("next")
    let_it_look()
    assert node.untouched() == ["least", "within"]


def test_a_disruption_budget_does_not_stop_it(cluster, node):
    node.run(guarded=(10, 200))
    cluster.kubectl("create", "poddisruptionbudget", "keep", "--selector=app=guarded", "--min-available=1")
    cluster.wait(lambda: cluster.get("poddisruptionbudget", "keep")["status"].get("currentHealthy"))
    node.tree.write(node.tree.kubepods, 290, cap=300)
    node.start_guard()
    assert "the cgroup /kubepods.slice has 10Mi of 300Mi" in cluster.wait(node.evictions)["guarded"]
    assert node.untouched() == []


def test_a_stuck_victim_is_evicted_once_and_passed_over(cluster, node, monkeypatch, caplog):
    monkeypatch.setattr(guard, "_RELEASE_SECONDS", 0.1)
    node.run(stuck=(10, 200), next=(10, 100))
    node.has_available(40)
    node.start_guard()
    cluster.wait(lambda: not cluster.pods())
    assert sorted(node.evictions()) == ["next", "stuck"]
    assert caplog.text.count("/stuck is terminating but still holds") == caplog.text.count("/stuck: it uses") == 1


def test_terminating_pods_are_waited_for_together_and_not_for_long(cluster, node, monkeypatch):
    monkeypatch.setattr(guard, "_RELEASE_SECONDS", 3)
    slow = {f"slow-{n}": (10, 200) for n in range(12)}  # In turn, they would outlast the wait below.
    node.run(**slow, next=(10, 100))
    node.start_guard()
    deleted = time.monotonic()
    cluster.kubectl("delete", "pod", *slow, "--wait=false")
    let_it_look()
    node.has_available(40)
    assert list(cluster.wait(node.evictions)) == ["next"]
    assert time.monotonic() - deleted > 2, "timestamps are in whole seconds"


def test_a_pod_that_was_deleted_by_force_is_waited_for(cluster, node):
    node.run(forced=(10, 900), next=(10, 12))
    node.start_guard()
    cluster.kubectl("delete", "pod", "forced", "--force")
    let_it_look()
    node.has_available(40)
    let_it_look()
    assert node.untouched() == ["next"]
    node.free("forced")
    assert list(cluster.wait(node.evictions)) == ["next"]


def test_a_shortage_is_not_blamed_on_requests_where_nothing_could_be_measured(cluster, node, caplog):
    node.has_available(40)
    node.start_guard()
    cluster.wait(lambda: "No pod's memory can be read" in cluster.kubectl("describe", "node", node.name))
    assert "within its request" not in caplog.text


def test_a_shortage_with_nobody_to_evict_is_reported_once(cluster, node, caplog):
    def reports():
        events = cluster.get("events", namespace="default")
        return [event for event in events if "No pod may be evicted" in event["message"]]

    node.run(within=(900, 900))
    before = len(reports())
    node.has_available(40)
    node.start_guard()
    cluster.wait(lambda: len(reports()) > before)
    let_it_look()
    assert len(reports()) - before == caplog.text.count("No pod may be evicted") == 1
    assert "No pod may be evicted" in cluster.kubectl("describe", "node", node.name)
    assert node.untouched() == ["within"]


def test_a_pod_that_may_not_be_deleted_does_not_shield_the_others(cluster, node):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["pods"]}
    header = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "pin"}}
    policy = {
        "matchConstraints": {"resourceRules": [{**rule, "resourceNames": ["pinned"]}]},
        "validations": [{"expression": "false"}],
    }
    binding = {"policyName": "pin", "validationActions": ["Deny"]}
    node.run(pinned=(10, 200), next=(10, 100))
    node.start_guard()
    cluster.apply(
        {**header, "kind": "ValidatingAdmissionPolicy", "spec": policy},
        {**header, "kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )
    try:
        cluster.wait(lambda: cluster.try_kubectl("delete", "pod", "pinned", "--dry-run=server").returncode)
        node.has_available(40)
        assert list(cluster.wait(node.evictions)) == ["next"]
    finally:
        cluster.kubectl("delete", "validatingadmissionpolicybinding", "pin")
        cluster.wait(lambda: not cluster.try_kubectl("delete", "pod", "pinned", "--dry-run=server").returncode)


@pytest.fixture
def cable(monkeypatch):
    """While this is clear, the guard's requests fail and its watch hears nothing."""
    plugged, request, lines = threading.Event(), Api.request, Api.lines

    async def cut_request(*args, **options):
        if not plugged.is_set():
            raise ApiError(0, "no answer")
        return await request(*args, **options)

    async def cut_lines(*args):
        async for line in lines(*args):
            if plugged.is_set():
                yield line

    monkeypatch.setattr(Api, "request", cut_request)
    monkeypatch.setattr(Api, "lines", cut_lines)
    plugged.set()
    return plugged


def test_after_an_outage_it_acts_but_not_on_what_it_knew_before(cluster, node, cable, caplog):
    node.run(replaced=(10, 400), resized=(10, 300), offender=(10, 100))
    node.start_guard()
    cable.clear()
    node.has_available(40)
    cluster.wait(lambda: "Cannot evict" in caplog.text)
    # The API server resizes only a pod whose kubelet reports its resources.
    reported = '{"status": {"containerStatuses": [{"name": "main", "state": {"running": {}}, "resources": {}}]}}'
    cluster.kubectl("patch", "pod", "resized", "--subresource=status", "--type=merge", "-p", reported)
    more = '{"spec": {"containers": [{"name": "main", "resources": {"requests": {"memory": "300Mi"}}}]}}'
    cluster.kubectl("patch", "pod", "resized", "--subresource=resize", "-p", more)
    cluster.kubectl("delete", "pod", "replaced", "--force")
    cluster.apply(build.pod("replaced", on=node.name))
    assert caplog.text.count("Cannot evict") == 1

    cable.set()
    let_it_look()
    node.free("replaced")
    assert list(cluster.wait(node.evictions)) == ["offender"]
    assert node.untouched() == ["replaced", "resized"]


def test_a_wrong_cgroup_mount_is_reported_once(cluster, node, caplog):
    node.tree.kubepods.rmdir()
    node.start_guard()
    cluster.wait(lambda: caplog.text)
    let_it_look()
    assert caplog.text.count("memory is not guarded") == 1


def test_the_guard_imports_no_engine():
    check = "import sys, berth.agent.guard; sys.exit('numpy' in sys.modules or 'berth.engine' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def run_job(cluster, node, **job_spec):
    """With no retries, and under another scheduler. Its pod is far above its request."""
    spec = {"schedulerName": "default-scheduler", "nodeName": node.name}
    cluster.apply(build.job("j", 1, 0, memory="10Mi", spec=spec, job_spec={"backoffLimit": 0, **job_spec}))
    (first,) = cluster.wait(lambda: [each for each in cluster.pods() if each["status"]["phase"] == "Running"])
    node.tree.write(node.tree.pod(first["metadata"]["uid"]), 200)
    node.has_available(40)
    return first["metadata"]["name"]


def test_an_eviction_costs_a_job_no_retry(cluster, node):
    first = run_job(cluster, node)
    node.start_guard()
    cluster.wait(lambda: set(names_of(cluster.pods())) - {first})
    assert not cluster.get("job", "j")["status"].get("failed")


def test_a_jobs_own_rule_on_disruptions_holds(cluster, node):
    rule = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}
    run_job(cluster, node, podFailurePolicy={"rules": [rule]})
    node.start_guard()
    assert cluster.wait(lambda: cluster.get("job", "j")["status"].get("conditions"))[0]["reason"] == "PodFailurePolicy"


def test_a_pod_that_cannot_be_deleted_still_counts_for_its_job(cluster, node, monkeypatch, caplog):
    first, request = run_job(cluster, node), Api.request

    async def refusing(api, method, *arguments, **options):
        if method == "DELETE":
            raise ApiError(403, "denied")
        return await request(api, method, *arguments, **options)

    monkeypatch.setattr(Api, "request", refusing)
    node.start_guard()
    cluster.wait(lambda: "Cannot evict" in caplog.text)
    cluster.end_pod(first, exit_code=0)
    cluster.wait(lambda: cluster.get("job", "j")["status"].get("succeeded"))
