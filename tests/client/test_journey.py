"""A researcher's day, with the real command and only a tenant's rights."""

import base64
import json
import os
import re
import shlex
import socket

import pytest
import yaml

from tests import build
from tests.command import berth
from tests.live import bound, virtual_cluster


class Researcher:
    def __init__(self, cluster, directory, monkeypatch):
        self._cluster = cluster
        self._account = f"--serviceaccount={cluster.namespace}:ada"
        cluster.kubectl("create", "serviceaccount", "ada")
        cluster.kubectl("create", "rolebinding", "ada", "--clusterrole=edit", self._account)
        (server,) = json.loads(cluster.kubectl("config", "view", "--flatten", "-o", "json"))["clusters"]
        self.kubeconfig = {
            "current-context": "ada",
            "contexts": [{"name": "ada", "context": {"cluster": "c", "user": "ada", "namespace": cluster.namespace}}],
            "users": [{"name": "ada", "user": {"token": cluster.kubectl("create", "token", "ada").strip()}}],
            "clusters": [server | {"name": "c"}],
        }
        (directory / "own").write_text(yaml.safe_dump(self.kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(directory / "own"))
        self._wait_for_right("create", "jobs")

    def __call__(self, line, status=0):
        done = berth(*shlex.split(line))
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, line):
        return json.loads(self(f"{line} -o json").stdout)

    def explanation(self, name, until):
        return self._cluster.wait(lambda: until(found := self.json(f"explain {name}")) and found, timeout=60)

    def _wait_for_right(self, *right):
        user = f"--as=system:serviceaccount:{self._cluster.namespace}:ada"
        self._cluster.wait(lambda: self._cluster.try_kubectl("auth", "can-i", *right, user).returncode == 0)


@pytest.fixture
def ada(cluster, tmp_path, monkeypatch):
    return Researcher(cluster, tmp_path, monkeypatch)


def start_berth(cluster, *flags):
    """Returns once tenants can read this scheduler's summary."""
    cluster.start_berth(f"--namespace={cluster.namespace}", *flags)
    cluster.start_webhook(with_reports=True)
    cluster.wait(lambda: berth("status").returncode == 0)


def is_running(job):
    return job["state"] == "Running"


def test_under_berth(cluster, ada):
    cluster.apply(virtual_cluster("vision", cluster.namespace, {"gpuType": "H100", "gpus": 32, "within": "subblock"}))
    start_berth(cluster)

    assert ada("submit one --image x --gpus 2 --gpu-type A100 -- sleep 1").stderr == ""
    ada("submit big --image x --gpus 8 --nodes 4 --require-topology subblock --max-restarts 2")
    ada("submit wide --image x --gpus 8 --nodes 5 --require-topology subblock")
    assert ada("submit slow --image x --gpu-memory 20GB --max-runtime 2s").stderr == ""

    assert ada("wait one").stdout == f"{cluster.namespace}/one succeeded.\n"
    assert (
        cluster.get("service", "one")["metadata"]["ownerReferences"][0]["uid"]
        == cluster.get("job", "one")["metadata"]["uid"]
    )
    assert "weakest link between GPUs of one pod is NV12" in ada("explain one").stdout
    running = ada.explanation("big", is_running)
    assert (running["within"].split()[0], running["weakestLink"], running["standing"]) == (
        "subblock",
        "NV18",
        "guaranteed",
    )
    assert [pod["rank"] for pod in running["pods"]] == [0, 1, 2, 3]

    waiting = ada.explanation("wide", lambda job: job["place"] and "subblock" in job["reason"])
    assert waiting["place"] == 1
    *_, reason, place = ada("explain wide").stdout.splitlines()
    assert "Needs 5 pods of 8 GPUs in one subblock" in reason
    assert place == "It is number 1 of 1 in the queue."
    assert "is still waiting" in ada("wait wide --timeout 1", status=124).stdout
    assert "has not started" in ada("logs wide", status=1).stderr
    assert "deadline" in ada("wait slow", status=125).stdout
    rows = {line.split()[0]: line.split()[2:7] for line in ada("list").stdout.splitlines()}
    assert rows["big"] == ["Running", "4/4", "32", "GPUs", "-"]
    assert rows["wide"] == ["Waiting", "0/5", "40", "GPUs", "1"]

    assert "did you mean 'wide'?" in ada("delete big wider", status=1).stderr
    ada("delete one big wide slow")
    assert "wide was deleted" in ada("wait wide --timeout 0", status=125).stdout
    assert "deadline" in ada("wait slow", status=125).stdout
    ada("wait never", status=1)
    assert cluster.pods() == cluster.get("jobs") == []
    cluster.wait(lambda: not cluster.get("services"))


def test_an_evicted_job_waits_and_runs_again_without_failing(cluster, ada):
    cluster.kubectl("create", "priorityclass", "high", "--value=750")
    start_berth(cluster)
    ada("submit low --image x --gpus 2 --nodes 2 --gpu-type A100")
    cluster.wait(lambda: len(bound(cluster, "low")) == 2)

    ada("submit urgent --image x --gpus 4 --gpu-type A100 --priority high -- sleep 1")
    ada("wait urgent --timeout 60")

    assert "urgent, which has a higher priority" in ada.explanation("low", is_running)["notes"][0]


def test_without_berth(cluster, ada):
    assert "lost without Berth" in ada("submit one --image x --gpus 1 --scheduler default-scheduler -- sleep 1").stderr
    fallback = ada("submit two --image x --gpus 8 --nodes 2 --max-runtime 1h -- sleep 1").stderr
    assert "goes to default-scheduler" in fallback
    assert "starting all its pods together" in fallback
    assert "needs Berth for --gpu-memory" in ada("submit share --image x --gpu-memory 9GB", status=2).stderr
    assert "will wait until it is" in ada("submit patient --image x --gpus 1 --scheduler berth").stderr

    ada("wait one")
    ada("wait job.batch/two")
    assert "Berth is not running" in ada("explain patient").stdout
    assert {job["name"]: job["scheduler"] for job in ada.json("list --state finished")["jobs"]} == dict.fromkeys(
        ["one", "two"], "default-scheduler"
    )


def test_behind_gkes_gate(cluster, ada):
    start_berth(cluster, "--gke-gate")
    xpk = "--docker-image x --device-type h100-80gb-8 --scheduler gke.io/topology-aware-auto --command true"

    assert ada(f"submit --workload fits --num-nodes 2 {xpk}").stderr == ""
    ada(f"submit --workload huge --num-nodes 17 {xpk}")

    running = ada.explanation("fits", is_running)
    assert (running["scheduler"], running["within"].split()[0]) == ("gke-gate", "subblock")
    waiting = ada.explanation("huge", lambda job: job["place"] and "17" in job["reason"])
    assert all(pod["gated"] for pod in waiting["pods"])


def test_gangs_that_submit_did_not_make(cluster, ada):
    start_berth(cluster)
    pair = [build.pod(f"pair-{rank}", 8, gang="pair", gang_size=2, rank=rank) for rank in range(2)]
    cluster.apply(*pair, build.pod("half-0", 1, gang="half", gang_size=2), build.pod("alone", 9))
    cluster.kubectl("create", "job", "not-berths", "--image=x")

    assert ada.explanation("pair", is_running)["devices"] == 16
    ada.explanation("half", lambda job: job["reason"])
    jobs = {job["name"]: (job["kind"], job["state"], job["size"]) for job in ada.json("list")["jobs"]}
    assert jobs == {"pair": ("Gang", "Running", 2), "half": ("Gang", "Waiting", 2), "alone": ("Pod", "Waiting", 1)}
    headings, *rows = ada(f"list -A -n kube-public --kubeconfig {cluster.kubeconfig}").stdout.splitlines()
    assert headings.split()[:2] == ["NAMESPACE", "NAME"]
    assert {tuple(row.split()[:2]) for row in rows} == {(cluster.namespace, name) for name in jobs}
    assert "write gang/pair" in ada("delete pair-0", status=2).stderr
    ada("delete not-berths", status=1)
    ada("delete gang/pair")
    assert not bound(cluster, "pair")


def test_a_submission_that_fails_leaves_nothing_behind(cluster, ada):
    cluster.kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    assert "Service taken exists already" in ada("submit taken --image x", status=2).stderr
    assert "no PriorityClass with name hihg" in ada("submit t --image x --priority hihg", status=2).stderr

    # This passes the trial, so the Job is made and has to be taken back.
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["services"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "!has(object.metadata.ownerReferences)"}],
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "unowned"}}
    binding = {"policyName": "unowned", "validationActions": ["Deny"]}
    cluster.apply(
        common | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        common | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "u"}
    probe = {"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": "None"}}
    probe = json.dumps(probe | {"metadata": {"name": "probe", "ownerReferences": [owner]}})
    cluster.wait(lambda: cluster.try_kubectl("create", "--dry-run=server", "-f", "-", stdin=probe).returncode)

    assert "unowned" in ada("submit t --image x -e TOKEN=hunter2", status=1).stderr
    assert cluster.get("jobs") == []
    cluster.wait(lambda: not cluster.get("secrets"))


def test_a_missing_right_or_cluster_is_one_line(ada, tmp_path):
    for line in ("list -A", "submit t --image x -n default"):
        (said,) = [each for each in ada(line, status=1).stderr.splitlines() if "note:" not in each]
        assert said.endswith("ask an administrator for that right")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = {"name": "c", "cluster": {"server": f"https://127.0.0.1:{closed.getsockname()[1]}"}}
        (tmp_path / "own").write_text(yaml.safe_dump(ada.kubeconfig | {"clusters": [server]}))
        (said,) = ada("submit t --image x", status=1).stderr.splitlines()
        closed.listen()  # Now it takes a connection, and says nothing.
        assert "did not answer within --timeout" in ada("wait t --timeout 1", status=1).stderr
    assert "no answer from" in said
    assert "ssl" not in said


def test_of_several_kubeconfigs_the_first_decides_the_context(cluster, ada, tmp_path, monkeypatch):
    shared = {"current-context": "another", "clusters": ada.kubeconfig.pop("clusters")}
    for name, content in (("own", ada.kubeconfig), ("shared", shared)):
        (tmp_path / name).write_text(yaml.safe_dump(content))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in ("missing", "own", "shared")))

    assert ada("list").stderr == f"No jobs in namespace {cluster.namespace}.\n"


def test_a_job_that_kueue_left_suspended_gives_the_command_that_resumes_it(cluster, ada):
    for name, scheduler in (("ours", "berth"), ("theirs", "default-scheduler")):
        made = build.job(name, 1, spec={"schedulerName": scheduler}, job_spec={"suspend": True})
        made["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "vision"}
        cluster.apply(made)

    listed, reason = ada("list"), ada.json("explain ours")["reason"]
    assert "until Kueue admits it to the queue 'vision'" in reason
    assert (listed.stderr, "theirs" in listed.stdout) == (f"ours: {reason}\n", False)
    assert all(words in ada("explain theirs").stdout for words in ("Kueue", "schedulerName: berth"))
    cluster.kubectl(*shlex.split(reason.partition("run: kubectl ")[2]))
    assert ada.json("explain ours")["state"] == "Waiting"


def test_a_job_is_fitted_to_the_nodes_and_to_its_namespace(cluster, ada):
    def only_pod(name):
        (pod,) = cluster.wait(lambda: bound(cluster, name))
        return pod["spec"]["containers"][0]

    cluster.apply(virtual_cluster("vision", cluster.namespace, {"gpuType": "H100", "gpus": 8, "within": "node"}))
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    start_berth(cluster)

    assert "use --gpus 8 --nodes 2" in ada("submit t --image x --gpus 16", status=2).stderr
    ada("submit later --image x --gpus 1 --gpu-type B200 --wait-for-nodes")
    done = ada("submit whole --image x --gpus 8 --workdir examples --port 8888")
    assert "runs as user 1000" in done.stderr
    assert "job/whole 8888" in done.stdout
    assert only_pod("whole")["resources"]["requests"]["cpu"] == "172"

    limits = {"limits": [{"type": "Container", "default": {"cpu": "2"}}]}
    cluster.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "small"}, "spec": limits})
    cluster.wait(lambda: "no default CPU" in ada("submit t --image x --gpus 1 --dry-run").stderr)
    ada(f"submit theirs --image x --gpus 1 --kubeconfig {cluster.kubeconfig} -n {cluster.namespace}")
    assert only_pod("theirs")["resources"]["requests"]["cpu"] == "2"

    ada.explanation("later", lambda job: job["virtualCluster"])
    headings, *rows = (re.split(" {2,}", line.strip()) for line in ada("list --mine").stdout.splitlines())
    shown = {row[0]: [row[headings.index(each)] for each in ("TYPE", "USER", "TEAM", "STANDING")] for row in rows}
    user = f"system:serviceaccount:{cluster.namespace}:ada"
    assert shown == {
        "later": ["B200", user, "vision", "-"],
        "whole": ["NVIDIA-H100-80GB-HBM3", user, "vision", "guaranteed"],
    }


def test_a_job_is_replaced_only_by_one_that_is_accepted(cluster, ada):
    def state():
        (secret,) = cluster.get("secrets")
        uid = cluster.get("job", "t")["metadata"]["uid"]
        assert [owner["uid"] for owner in secret["metadata"]["ownerReferences"]] == [uid]
        return uid, base64.b64decode(secret["data"]["TOKEN"])

    assert "hunter" not in ada("submit t --image x -e TOKEN=hunter1 --replace -o json").stdout
    before = state()
    assert "add --replace" in ada("submit t --image x", status=2).stderr
    for mistake in ("--secret absent", "--service-account absent", "--resource a.b/c=0.5"):
        ada(f"submit t --image x -e TOKEN=hunter2 --replace {mistake}", status=2)
    assert state() == before

    ada("submit t --image x -e TOKEN=hunter2 --replace")
    assert state()[0] != before[0]
    assert state()[1] == b"hunter2"
    cluster.kubectl("create", "job", "other", "--image=x")
    assert "delete that Job" in ada("submit other --image x --replace", status=2).stderr


def test_the_cluster_keeps_dependencies_across_a_restart(cluster, ada):
    def end(name, code):
        cluster.end_pod(cluster.wait(lambda: bound(cluster, name))[0]["metadata"]["name"], code)

    def has_event(name, reason):
        events = cluster.get("events")
        return any((each["involvedObject"]["name"], each["reason"]) == (name, reason) for each in events)

    cluster.start_berth(f"--namespace={cluster.namespace}")
    submit = "submit --image x --scheduler berth"
    for line in ("brief --ttl-seconds-after-finished 0", "good", "bad", "dropped"):
        ada(f"{submit} {line}")
    for line in ("w --after brief,good", "x --after bad", "y --after dropped", "z --after x"):
        ada(f"{submit} {line} -- sleep 0")
    assert "no Job 'absent'" in ada(f"{submit} --after absent", status=2).stderr
    assert ada.json("explain w")["reason"] == "It joins the queue once brief and good have succeeded."
    cluster.wait(lambda: has_event("w", "WaitingForJob"))

    end("brief", 0)
    ada.explanation("w", lambda job: job["after"] == ["good"] and job["state"] == "Waiting" and not job["pods"])
    cluster.stop_berth()
    end("good", 0)
    end("bad", 1)
    ada("submit dropped --image x --scheduler berth --replace")
    cluster.start_berth(f"--namespace={cluster.namespace}")

    ada("wait w --timeout 60")
    for name, why in {
        "x": "bad, which has failed",
        "y": "dropped, which was deleted",
        "z": "x, which has fail",
    }.items():
        assert f"It never ran: it was to follow {why}" in ada(f"wait {name} --timeout 60", status=125).stdout
    assert has_event("x", "DependencyFailed")
    assert not [pod for pod in cluster.pods() if pod["metadata"]["name"][0] in "xyz"]
    assert "would never run" in ada(f"{submit} --after bad", status=2).stderr
