"""What `list` and `explain` make of objects that the sandbox has no controller or kubelet for."""

import pytest

from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from berth.translate.status.last_lines import LastLines, worth_keeping
from berth.translate.status.workload_state import reports_of, tightest_domain, weakest_link
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.job import Job
from berth.translate.workloads.operators.jobset import JobSet
from berth.translate.workloads.operators.trainer import TrainJob
from berth.views.jobs import devices_of
from tests.operators import lws, pytorch, ray, workload

SPEC = {"schedulerName": "berth", "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": "2"}}}]}


def job(name, labels=None, **status):
    spec = {"completionMode": "Indexed", "parallelism": 2, "template": {"metadata": {"labels": labels}, "spec": SPEC}}
    return from_document({"metadata": {"name": name, "uid": name}, "spec": spec, "status": status}, Job)


def pod(owner, index, phase="Running", *, name=None, node="n", **written):
    name = name or f"{owner.metadata.name}-{index}"
    annotations = {f"berth.dev/{key.replace('_', '-')}": value for key, value in written.items()}
    metadata = {
        "name": name,
        "uid": name,
        "labels": owner.spec.template.metadata.labels,
        "annotations": annotations | {"batch.kubernetes.io/job-completion-index": str(index)},
        "ownerReferences": [{"kind": "Job", "name": owner.metadata.name, "uid": owner.metadata.uid}],
    }
    return from_document({"metadata": metadata, "spec": SPEC | {"nodeName": node}, "status": {"phase": phase}}, Pod)


def test_a_jobset_is_one_line_with_ranks_across_its_jobs():
    jobs = [job(f"lm-workers-{n}", {"jobset.sigs.k8s.io/jobset-name": "lm"}) for n in (10, 2)]
    (report,) = reports_of(jobs, [pod(each, index) for each in jobs for index in (1, 0)], {})

    assert (report.kind, report.name, report.state, report.size, report.devices) == ("JobSet", "lm", "Running", 4, 8)
    in_order = ["lm-workers-2-0", "lm-workers-2-1", "lm-workers-10-0", "lm-workers-10-1"]
    assert [(worker.rank, worker.name) for worker in report.pods] == list(enumerate(in_order))


def test_a_restarted_rank_shows_its_latest_try_and_why_that_cannot_start():
    train = job("train")
    pods = [pod(train, 0), pod(train, 1, "Pending", name="second"), pod(train, 1, "Failed", name="first")]
    (report,) = reports_of([train], pods, {"second": "ImagePullBackOff", "first": "exit status 1"})

    assert [worker.name for worker in report.pods] == ["train-0", "second"]
    assert (report.state, report.reason) == ("Starting", "Rank 1: ImagePullBackOff")


def test_the_weakest_link_and_the_shared_domain_are_of_the_whole_gang():
    train = job("train")
    links = enumerate(["NV18", "NV2", "forged"])
    pods = [pod(train, n, node=f"n{n}", weakest_link=link, domains=f"zone=z,block=a,subblock={n}") for n, link in links]
    (report,) = reports_of([train], pods, {})

    assert (weakest_link(report.pods), tightest_domain(report.pods)) == ("NV2", "block a")


def test_a_job_that_succeeded_still_has_while_it_is_being_removed():
    done = job("done", conditions=[{"type": "Complete", "status": "True"}])
    done.metadata.deletion_timestamp = "2026-01-31T08:00:00Z"

    assert [report.state for report in reports_of([done], [], {})] == ["Succeeded"]


def test_a_jobset_that_kueue_suspended_is_resumed_as_a_whole():
    part = job("lm-workers-0", {"jobset.sigs.k8s.io/jobset-name": "lm"})
    part.spec.suspend = True
    metadata = {"name": "lm", "labels": {"kueue.x-k8s.io/queue-name": "vision"}}
    owner = from_document({"metadata": metadata, "spec": {"suspend": True}}, JobSet)
    (report,) = reports_of([part], [], {}, workloads=[owner])

    assert (report.state, "Kueue" in report.reason) == ("Suspended", True)
    assert report.reason.endswith("""kubectl patch jobset lm -n default --type=merge -p '{"spec":{"suspend":false}}'""")


@pytest.mark.parametrize(
    ("marks", "state", "words"),
    [
        ({names.REQUEUED_FOR: "other"}, "Waiting", "going back to the queue"),
        ({names.WAITS_FOR_QUOTA: "{}"}, "Waiting", "ResourceQuota"),
        ({names.ENDED: "Its time is up."}, "Suspended", "Its time is up. To run it again: kubectl patch trainjob lm "),
        ({}, "Suspended", "kubectl patch trainjob lm "),
    ],
)
def test_a_trainjob_says_why_its_jobset_is_suspended(marks, state, words):
    part = job("lm-node-0", {"jobset.sigs.k8s.io/jobset-name": "lm"})
    part.spec.suspend, spec = True, {"suspend": True}
    made_by = [{"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "name": "lm"}]
    child = from_document({"metadata": {"name": "lm", "ownerReferences": made_by}, "spec": spec}, JobSet)
    parent = from_document({"metadata": {"name": "lm", "annotations": marks}, "spec": spec}, TrainJob)
    (report,) = reports_of([part], [], {}, workloads=[child, parent])

    assert report.state == state
    assert words in report.reason


def bare(name, phase, minute=0, *, owner=None, labels=None, **said):
    """Made at that minute, and placed at once unless it is pending."""
    stamp = f"2026-01-31T08:{minute:02}:00Z"
    annotations = {f"berth.dev/{key.replace('_', '-')}": str(value) for key, value in said.items()}
    metadata = {"name": name, "uid": name, "creationTimestamp": stamp, "annotations": annotations, "labels": labels}
    status = {"phase": phase, "conditions": [{"type": "PodScheduled", "status": "True", "lastTransitionTime": stamp}]}
    spec = SPEC | {"nodeName": "" if phase == "Pending" else "n"}
    return from_document({"metadata": metadata | {"ownerReferences": owner}, "spec": spec, "status": status}, Pod)


@pytest.mark.parametrize("ranked", [False, True])
@pytest.mark.parametrize(
    ("first", "later", "state", "shown"),
    [
        (["Succeeded", "Succeeded"], {}, "Succeeded", "a0 a1"),
        (["Succeeded"], {}, "Failed", "a0"),
        (["Running", "Failed"], {}, "Failed", "a0 a1"),
        (["Running", "Failed"], {1: "Running"}, "Running", "a0 b1"),
        (["Succeeded", "Failed"], {1: "Succeeded"}, "Succeeded", "a0 b1"),
        (["Succeeded", "Succeeded"], {0: "Running", 1: "Running"}, "Running", "b0 b1"),
        (["Succeeded", "Failed"], {0: "Failed", 1: "Succeeded"}, "Failed", "b0 b1"),
    ],
)
def test_a_gang_of_bare_pods_stands_by_the_latest_try_of_all_its_members(ranked, first, later, state, shown):
    def member(name, rank, phase, minute):
        return bare(f"{name}{rank}", phase, minute, gang="g", gang_size=2, **({"rank": rank} if ranked else {}))

    pods = [member("a", *each, 0) for each in enumerate(first)] + [member("b", *each, 5) for each in later.items()]
    (report,) = reports_of([], pods, {})

    assert (report.state, [worker.name for worker in report.pods], report.size) == (state, shown.split(), 2)
    assert sorted([*report.replaced, *shown.split()]) == [each.metadata.name for each in pods]


@pytest.mark.parametrize(
    ("pods", "placed", "state"),
    [
        ([("Succeeded", 0)] * 3, 2, "Succeeded"),
        ([("Succeeded", 0)], 2, "Failed"),
        ([("Running", 0), ("Failed", 0), ("Running", 5)], 2, "Running"),
        ([("Running", 0), ("Running", 0), ("Pending", 0)], "", "Running"),
    ],
)
def test_a_pod_group_stands_by_the_minimum_that_its_pods_record(pods, placed, state):
    group = {"scheduling.x-k8s.io/pod-group": "g"}
    (report,) = reports_of([], [bare(f"p{n}", *each, labels=group, placed=placed) for n, each in enumerate(pods)], {})

    assert report.state == state


@pytest.mark.parametrize(("placed", "state"), [(2, "Running"), (3, "Waiting")])
def test_a_gang_runs_with_pods_waiting_unless_it_is_short(placed, state):
    group = {"scheduling.x-k8s.io/pod-group": "g"}
    pods = [bare(f"p{n}", "Running", labels=group, placed=placed) for n in range(2)]
    (report,) = reports_of([], [*pods, bare("p2", "Pending", labels=group)], {})

    assert (report.state, report.reason) == (state, "1 of its pods waits." * (state == "Running"))


def test_a_deployment_is_one_line_under_its_own_name():
    def replica(version, phase):
        owner = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"my-model-{version}"}]
        return bare(f"my-model-{version}-x", phase, owner=owner, labels={"pod-template-hash": version})

    (report,) = reports_of([], [replica("c5b56", "Running"), replica("7d9f8", "Pending")], {})

    assert (report.kind, report.name, report.state, report.size) == ("Deployment", "my-model", "Running", 2)


@pytest.mark.parametrize(("parallelism", "completions", "devices"), [(2, 6, 4), (8, 2, 4)])
def test_a_job_counts_all_its_pods_and_the_devices_of_those_that_run_at_once(parallelism, completions, devices):
    sweep = job("sweep")
    sweep.spec.parallelism, sweep.spec.completions = parallelism, completions

    for pods in ([], [pod(sweep, 0)]):
        assert [(each.size, each.devices) for each in reports_of([sweep], pods, {})] == [(completions, devices)]


@pytest.mark.parametrize(
    ("manifest", "devices", "advice"),
    [
        (pytorch("w", 2, runPolicy={"suspend": True}), 24, '{"spec":{"runPolicy":{"suspend":false}}}'),
        (workload("RayJob", "w", {"suspend": True, "rayClusterSpec": ray("c", 2)["spec"]}), 16, "patch rayjob w"),
        (lws("w", 0, 2), 0, "scale it up"),
    ],
)
def test_a_workload_that_berth_has_ended_is_listed_though_it_has_no_pods(manifest, devices, advice):
    manifest["metadata"]["annotations"] = {names.ENDED: "It has reached its max-runtime."}
    kind = next(each for each in KINDS if manifest["kind"] == each.KIND)
    (report,) = reports_of([], [], {}, workloads=[from_document(manifest, kind)])
    assert (report.name, report.state, report.devices) == ("w", "Suspended", devices)
    assert report.reason.startswith("It has reached its max-runtime.")
    assert advice in report.reason


def test_the_retry_of_a_job_with_no_indexes_is_not_another_rank():
    def attempt(name, phase, minute):
        owners = [{"kind": "Job", "name": "once", "uid": "once"}]
        meta = {
            "name": name,
            "uid": name,
            "ownerReferences": owners,
            "creationTimestamp": f"2027-01-01T00:0{minute}:00Z",
        }
        return from_document({"metadata": meta, "spec": SPEC | {"nodeName": "n"}, "status": {"phase": phase}}, Pod)

    once = from_document({"metadata": {"name": "once", "uid": "once"}, "spec": {"template": {"spec": SPEC}}}, Job)
    (report,) = reports_of(
        [once], [attempt("a", "Failed", 0), attempt("b", "Failed", 1), attempt("c", "Running", 2)], {}
    )

    assert [(worker.rank, worker.name) for worker in report.pods] == [(0, "c")]
    assert (report.state, set(report.replaced)) == ("Running", {"a", "b"})


def test_tpu_chips_are_called_that():
    spec = {"schedulerName": "berth", "containers": [{"name": "main", "resources": {"limits": {names.TPU: "4"}}}]}
    (report,) = reports_of([], [from_document({"metadata": {"name": "p"}, "spec": spec}, Pod)], {})

    assert devices_of(report) == "4 TPU chips"


def test_of_a_large_gang_the_lines_of_rank_0_and_of_the_first_to_fail_are_kept():
    def lines(run, rank, second):
        return LastLines(f"2027-01-01T00:0{run}:{second:02}Z", f"t-{rank}", rank, 1, str(run), "text")

    runs = [lines(run, rank, 50 - rank) for run in range(3) for rank in range(50)]
    kept = worth_keeping(runs)

    assert [(each.run, each.rank) for each in kept] == [(run, rank) for run in "12" for rank in (49, 48, 47, 0)]
    assert worth_keeping([*kept, *runs]) == kept
