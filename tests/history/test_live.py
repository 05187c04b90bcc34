"""History and status on a real control plane, from a tenant's side. The tests are steps, in order."""

import asyncio
import csv
import dataclasses
import json
import shlex
import ssl
import urllib.error
import urllib.request
from base64 import b64decode
from contextlib import suppress

import pytest
import yaml

from berth.informer import journal
from berth.informer.pod_runs import PodRunWatcher
from berth.kube.api import ApiError, connect
from berth.kube.lease import LEASES
from berth.sandbox.chart import NAMESPACE
from berth.sandbox.control_plane import free_ports
from berth.sandbox.fleet import default_fleet
from berth.sandbox.lifecycle import Sandbox
from berth.serving.certificates import Authority
from berth.translate.objects import names, reports_api
from tests.accounts import account
from tests.build import H100, cell, job, pod, team
from tests.command import berth
from tests.history.pods import seen
from tests.live import Cluster, bound, names_of

ON_H100 = {"gpu_type": "H100"}


class Site:
    def __init__(self, cluster, directory):
        self.cluster, self.directory = cluster, directory
        self.owner = cluster.new_namespace()
        cluster.start_webhook(with_reports=True)
        cluster.start_recorder()
        cluster.start_berth(f"--http=127.0.0.1:{(port := free_ports(1)[0])}")
        self.metrics = f"http://127.0.0.1:{port}/metrics"
        self.tenant = account(cluster, directory, "ada", "view")

    def run(self, line, *, admin=False):
        return berth(*line.split(), "--kubeconfig", self.cluster.kubeconfig if admin else self.tenant)

    def json(self, line, **options):
        done = self.run(f"{line} -o json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def runs(self, name, *outcomes):
        """Once they have these outcomes."""

        def found():
            runs = self.json(f"history {name}")["runs"]
            return tuple(run["outcome"] for run in runs) == outcomes and runs

        return self.cluster.wait(found, timeout=60)

    def finding(self, check):
        findings = json.loads(self.run("doctor -o json", admin=True).stdout)["findings"]
        return next(each for each in findings if each["check"] == check)


@pytest.fixture(scope="module")
def site(binaries, tmp_path_factory):
    sandbox, directory = Sandbox(tmp_path_factory.mktemp("sandbox")), tmp_path_factory.mktemp("logs")
    sandbox.up(with_berth=False)
    try:
        cluster = Cluster(sandbox.kubeconfig, binaries, directory)
        try:
            yield Site(cluster, directory)
        finally:
            cluster._stop(*cluster._programs)
    finally:
        sandbox.down()


def h100_nodes(cluster):
    return [name for name in names_of(cluster.get("nodes")) if "h100" in name]


def fetch(url, context=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    with opener.open(urllib.request.Request(url, headers={"X-Remote-User": "admin"}), timeout=10) as answer:
        return answer.read().decode()


def test_an_eviction_is_told_with_its_cause_and_only_the_team_that_took_its_place(site):
    cluster = site.cluster
    nodes = len(h100_nodes(cluster))
    cluster.apply(team("speech", cell(8), namespaces=[site.owner]), job("train", nodes, 8, **ON_H100))
    site.runs("train", "running")
    cluster.apply(job("moonshot", 1, 8, namespace=site.owner, sleep=1, **ON_H100))
    first, second = site.runs("train", "evicted", "running")

    assert (first["attempt"], first["cause"], first["standing"], second["attempt"]) == (1, "reclaim", "borrowing", 2)
    assert (first["type"], first["devices"], len(first["nodes"])) == (H100, 8 * nodes, nodes)
    assert first["user"] == "admin"
    assert first["submitted"] <= first["started"] <= first["ended"] <= second["started"]
    assert first["displacedBy"] == {"team": "speech", "namespace": None, "name": None}
    assert site.json("history train -A", admin=True)["runs"][0]["displacedBy"]["name"] == "moonshot"

    def device_seconds():
        series = f'berth_device_seconds_total{{model="{H100}",virtual_cluster=""}} '
        return float(fetch(site.metrics).partition(series)[2].partition("\n")[0] or 0)

    before = cluster.wait(device_seconds)
    assert cluster.wait(lambda: device_seconds() - before) >= 2 * 8 * nodes


def test_a_change_of_standing_is_kept_and_a_deleted_job_is_still_explained(site):
    cluster = site.cluster
    cluster.kubectl("delete", "job", "train")
    site.runs("train", "evicted", "deleted")
    explained = site.run("explain train").stdout
    assert f"Job {cluster.namespace}/train: deleted" in explained
    assert "evicted: reclaim, for team speech" in explained

    cluster.apply(pod("notebook", 1, **ON_H100))
    site.runs("notebook", "running")
    cluster.apply(team("vision", cell(8), namespaces=[cluster.namespace]))
    (run,) = cluster.wait(lambda: (runs := site.runs("notebook", "running"))[0]["standing"] == "guaranteed" and runs)
    assert [each["standing"] for each in run["standings"]] == ["borrowing", "guaranteed"]


def queue_of(status):
    return [(each["name"], each["place"]) for each in status["queue"]]


def test_a_tenant_sees_the_totals_and_its_own_jobs_and_an_administrator_all(site):
    cluster = site.cluster
    cluster.apply(job("moonshot-1", 1, 8, namespace=site.owner, **ON_H100))
    cluster.wait(lambda: cluster.get("virtualcluster", "speech")["status"]["used"])
    cluster.apply(job("moonshot-2", 40, 8, namespace=site.owner), job("large", 50, 8))

    def settled():
        shown = site.json("status", admin=True)
        return {place for _, place in queue_of(shown)} == {1, 2} and shown

    everything = cluster.wait(settled)
    places = dict(queue_of(everything))
    assert places.keys() == {"moonshot-2", "large"}
    own = site.json("status")
    assert (queue_of(own), own["waiting"]) == ([("large", places["large"])], 2)
    assert own["leader"] == everything["leader"]
    assert [each["name"] for each in own["virtualClusters"]] == ["speech", "vision"]
    assert "1 more waiting in the cluster" in site.run("status").stdout
    assert site.json("explain large")["place"] == places["large"]
    assert queue_of(site.json(f"status -n {site.owner}", admin=True)) == [("moonshot-2", places["moonshot-2"])]


def test_a_department_covers_its_teams_and_an_unknown_team_is_refused(site):
    cluster = site.cluster
    cluster.apply(team("research"), team("speech", cell(8), namespaces=[site.owner], parent="research"))
    cluster.wait(lambda: "moonshot" in site.run("history -A --team=research", admin=True).stdout)
    assert site.json("history --team=research")["runs"] == []
    assert {row["team"] for row in site.json("usage -A --team=research", admin=True)["rows"]} == {"speech"}
    done = site.run("usage --team=reserch")
    assert (done.returncode, "'reserch' is not a virtual cluster" in done.stderr) == (2, True)


def test_a_suggested_command_works_when_pasted(site):
    done = site.run(f"logs moonshot-2 -n {site.owner}", admin=True)
    program, *suggested = shlex.split(done.stderr.split("`")[1])
    assert (program, f"Job {site.owner}/moonshot-2: waiting" in berth(*suggested).stdout) == ("berth", True)


def test_submit_warns_that_a_team_has_no_guarantee(site):
    line = "submit t --image=x --gpus=1 --capacity=guaranteed --dry-run"
    assert "no devices are guaranteed to research" in site.run(f"{line} --virtual-cluster=research").stderr
    done = site.run(line)
    assert (done.returncode, "will wait" in done.stderr) == (0, False)


def test_no_command_shows_a_tenant_another_namespaces_job(site):
    lines = "status", "list", "explain train", "explain large", "history", "history --team=speech"
    for line in (*lines, "history moonshot", "usage --by=namespace,team,user"):
        for output in ("text", "json"):
            done = site.run(f"{line} -o {output}")
            assert (done.returncode, "moonshot" in done.stdout, site.owner in done.stdout) == (0, False, False), line
    elsewhere = (f"{command} -n {site.owner}" for command in ("status", "list", "history", "usage", "explain moonshot"))
    for line in ("list -A", "history -A", "usage -A", *elsewhere):
        done = site.run(line)
        assert (done.returncode, done.stdout, "forbidden" in done.stderr) == (1, "", True), line
    assert "did you mean" not in site.run("explain moonshot-3").stderr
    rows = list(csv.DictReader(site.run("usage -A --by=namespace --step=1d -o csv", admin=True).stdout.splitlines()))
    assert {row["namespace"] for row in rows} == {site.cluster.namespace, site.owner}


async def read_everything(kubeconfig, namespaces):
    """By path, the answer to each list that the cluster serves and allows. The namespace "" is the whole cluster."""
    async with connect(kubeconfig) as api:

        async def get(path):
            return json.loads(await api.request("GET", path))

        roots = [
            "/api/v1",
            *(f"/apis/{each['preferredVersion']['groupVersion']}" for each in (await get("/apis"))["groups"]),
        ]
        paths = [f"/api/v1/namespaces/{each}/configmaps/berth-status" for each in namespaces if each]
        paths.append(f"{LEASES}/berth")
        for root in roots:
            for kind in (each for each in (await get(root))["resources"] if "list" in each["verbs"]):
                scopes = [f"/namespaces/{each}" if each else "" for each in namespaces] if kind["namespaced"] else [""]
                paths += (f"{root}{scope}/{kind['name']}" for scope in scopes)
        answers = {}
        for path in paths:
            with suppress(ApiError):
                answers[path] = (await api.request("GET", path)).decode()
        return answers


def test_no_request_shows_a_tenant_another_namespaces_job_nor_a_stranger_anything(site):
    cluster, own = site.cluster, site.cluster.namespace
    everywhere = "", own, site.owner, "default", "kube-public", "kube-system", NAMESPACE

    def naming(answers):
        return {path for path, text in answers.items() if "moonshot" in text}

    tenants = asyncio.run(read_everything(site.tenant, everywhere))
    assert {reports_api.path(each, own) for each in ("summaries", "gangruns", "deviceusages")} < tenants.keys()
    assert "a job of speech" in tenants[f"/api/v1/namespaces/{own}/events"]
    assert (naming(tenants), [path for path in tenants if f"/namespaces/{own}/" not in path]) == (set(), [])
    for plural in ("summaries", "gangruns"):
        path = f"{reports_api.path(plural, own)}?namespace={site.owner}"
        assert "moonshot" not in cluster.kubectl("get", "--raw", path, f"--kubeconfig={site.tenant}")

    # Many clusters also let tenants read Nodes, VirtualClusters or the namespace `default`.
    admins = asyncio.run(read_everything(cluster.kubeconfig, [own, site.owner, "default", "kube-public"]))
    assert {"/api/v1/nodes", "/apis/berth.dev/v1alpha1/virtualclusters"} < admins.keys()
    assert reports_api.path("summaries", site.owner) in naming(admins)
    assert [path for path in naming(admins) if f"/namespaces/{site.owner}/" not in path] == []

    stranger = account(cluster, site.directory, "stranger")
    assert asyncio.run(read_everything(stranger, everywhere)) == {}
    refused = berth("status", "--kubeconfig", stranger)
    assert (refused.returncode, refused.stdout, "forbidden" in refused.stderr) == (1, "", True)
    # One who may submit, but has no `view`, must not be sent to another scheduler for that.
    submitted = berth("submit", "own", "--image=x", "--gpus=1", "--dry-run", "--kubeconfig", stranger)
    assert "schedulerName: berth" in submitted.stdout, submitted.stderr
    cluster.kubectl("delete", "job", "large")
    cluster.kubectl("delete", "job", "moonshot-1", "moonshot-2", "-n", site.owner)


def test_last_months_runs_can_be_replayed_against_new_guarantees(site, tmp_path):
    site.cluster.wait(lambda: not bound(site.cluster, "moonshot-1", site.owner))
    exported = site.run("history -A --since=30d -o csv", admin=True).stdout
    rows = list(csv.DictReader(exported.splitlines()))
    assert [row["name"] for row in rows] == ["train", "moonshot", "train", "notebook", "moonshot-1"]
    (files := tmp_path / "cluster.yaml").write_text(yaml.safe_dump_all([*default_fleet(), team("speech", cell(16))]))
    done = berth("simulate", "-", "--cluster", files, "-o", "json", stdin=exported)
    assert done.returncode == 0, done.stderr
    replay = json.loads(done.stdout)
    own, other = site.cluster.namespace, f"{site.owner}/moonshot"
    jobs = {each["id"]: each for each in replay["jobs"]}
    assert {name: each["tenant"] for name, each in jobs.items()} == {
        f"{own}/train": "",
        f"{own}/notebook": "",
        other: "speech",
        f"{other}-1": "speech",
    }
    used = sum(float(row["deviceHours"]) for row in rows if row["team"] == "speech")
    assert replay["summary"]["tenants"]["speech"]["gpu_hours"] == pytest.approx(used, abs=1e-5)
    assert "column" not in done.stderr


def test_the_servers_answer_only_those_whom_they_should(site, tmp_path):
    keys, authority = site.cluster.kubeconfig.parent / "data", Authority("other")
    (tmp_path / "other.pem").write_bytes(b"".join(dataclasses.astuple(authority.client("front-proxy", "berth"))))

    def client(*files):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if files:
            context.load_cert_chain(*files)
        return context

    port = site.cluster.get("apiservice", "v1alpha1.reports.berth.dev")["spec"]["service"]["port"]
    front = f"https://127.0.0.1:{port}{reports_api.path('gangruns')}"
    proxy = client(keys / "proxy.crt", keys / "proxy.key")
    assert "moonshot" in fetch(front, proxy)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(front, client())
    with pytest.raises(urllib.error.HTTPError, match="400"):
        fetch(f"{front}?since=soon", proxy)
    recorder = b64decode(site.cluster.get("secret", "berth-recorder", namespace=NAMESPACE)["data"]["url"]).decode()
    strangers = [(front, client(keys / "admin.crt", keys / "admin.key")), (front, client(tmp_path / "other.pem"))]
    for url, context in (*strangers, *((recorder + reports_api.path("gangruns"), each) for each in (client(), proxy))):
        with pytest.raises(OSError):  # noqa: PT011  The handshake fails, in words that depend on the timing.
            fetch(url, context)


def test_without_the_recorder_jobs_run_and_namespaces_go_and_nothing_is_lost(site):
    cluster = site.cluster
    cluster.stop_recorder()
    doomed = cluster.new_namespace()
    cluster.kubectl("delete", "namespace", doomed, "--wait=false")
    cluster.apply(job("quick", 2, 4, sleep=3, job_spec={"ttlSecondsAfterFinished": 0}, **ON_H100))
    waited = site.run("wait quick")
    assert (waited.returncode, waited.stdout) == (0, f"{cluster.namespace}/quick succeeded.\n")
    cluster.kubectl("delete", "pod", "notebook")
    refused = site.run("history")
    assert (refused.returncode, "the recorder does not answer" in refused.stderr) == (1, True), refused.stderr
    assert site.finding("recorder")["severity"] == "warning"
    assert site.run("status").returncode == 0
    cluster.wait(lambda: not cluster.get("namespace", doomed) and not cluster.pods(), timeout=60)

    cluster.start_recorder()
    (quick,) = site.runs("quick", "succeeded")
    assert (quick["pods"], quick["devices"]) == (2, 8)
    assert 2 < quick["deviceHours"] * 3600 / 8 < 15
    cluster.wait(lambda: site.runs("notebook", "deleted")[0]["cause"] is None)
    cluster.wait(
        lambda: not cluster.kubectl("get", "cm", "-n", NAMESPACE, "-l", "scheduler.berth.dev/journal", "-oname")
    )
    assert site.run("wait quick").returncode == 0
    assert site.run("wait train").returncode == 125
    assert site.finding("recorder")["severity"] == "ok"


def test_a_pod_from_an_earlier_release_is_recorded_and_none_has_a_finalizer(site):
    site.cluster.apply(pod("old", 1, on=h100_nodes(site.cluster)[0]))
    site.runs("old", "running")
    (old,) = bound(site.cluster, "old")
    assert (names.RUN in old["metadata"]["annotations"], old["metadata"].get("finalizers")) == (True, None)


def test_the_journal_is_bounded_and_keeps_an_entry_that_grew_while_it_was_read(site, monkeypatch):
    monkeypatch.setattr(journal, "MOST_ENTRIES", 3)

    async def check():
        async with connect(site.cluster.kubeconfig) as api:
            writer, watcher = journal.Journal(api, site.owner), PodRunWatcher(api)

            async def write(name):
                watcher.put_back([seen(name, 0, 1), seen("still-running", 0)])
                await writer.flush(watcher)
                return [each async for each in writer.entries()]

            (read,) = await write("a")
            await write("b")
            await writer.remove(read.metadata)
            assert [pod.uid for pod in (await write("c"))[0].pods] == ["a", "b", "c"]
            await writer.remove((await writer.backlog())[0])
            assert [[pod.uid for pod in each.pods] for each in await write("d")] == [["d"]]
            monkeypatch.setattr(journal, "_FULL_BYTES", 0)
            assert [len(await write(name)) for name in "efg"] == [2, 3, 2]
            for name in "hijkl":  # A second replica writes each pod too.
                watcher.put_back([seen(name, 0, 1)])
                await journal.Journal(api, site.owner).flush(watcher)
                entries = await write(name)
            assert {pod.uid for each in entries for pod in each.pods} == set("defghijkl")
            assert len(entries) <= 3
            monkeypatch.setattr(journal, "_PACKED_BYTES", 0)
            assert [len(await write(name)) for name in "mno"] == [3, 3, 3]

    asyncio.run(check())


def test_without_the_webhook_a_tenant_can_list_and_an_administrator_has_the_status(site):
    site.cluster.stop_webhook()
    refused = site.run("status")
    assert (refused.returncode, "webhook does not give the status" in refused.stderr) == (1, True), refused.stderr
    assert "old" in site.run("list").stdout
    assert site.json("status", admin=True)["leader"]
