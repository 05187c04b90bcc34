"""`berth explain` and `berth logs` number an operator's pods as the scheduler does."""

import json

import pytest

from tests.build import plan, racks
from tests.command import berth
from tests.operators import JOBSET, jobset, jobset_pod, kubeflow_pod, lws, lws_pod, pytorch, ray, ray_pod


def ray_cluster():
    owner = ray("a", 2)
    return owner, [ray_pod(owner), ray_pod(owner, 0), ray_pod(owner, 1)]


def trainer_and_evaluator():
    owner, pods = jobset("a", 1, 2), []
    (role,) = owner["spec"]["replicatedJobs"]
    owner["spec"]["replicatedJobs"] = [role | {"name": name} for name in ("trainer", "evaluator")]
    for name in ("trainer", "evaluator"):
        for index in range(2):
            pods.append(jobset_pod(owner, 0, index))
            pods[-1]["metadata"]["name"] = f"a-{name}-0-{index}"
            pods[-1]["metadata"]["labels"][f"{JOBSET}replicatedjob-name"] = name
    return owner, pods


def pytorch_job():
    owner = pytorch("a", 2)
    return owner, [kubeflow_pod(owner, "Master"), kubeflow_pod(owner, "Worker", 0), kubeflow_pod(owner, "Worker", 1)]


def name_of(pod):
    return pod["metadata"]["name"]


def serve(api, owner, pods):
    for each in pods:
        each["metadata"]["uid"], each["spec"]["nodeName"] = name_of(each), "n"
        each.setdefault("status", {"phase": "Running"})
    api.objects = [owner, *sorted(pods, key=name_of)]


def explained():
    done = berth("explain", "a", "-o", "json")
    assert done.returncode == 0, done.stderr
    return [(each["rank"], each["name"]) for each in json.loads(done.stdout)["pods"]]


@pytest.mark.parametrize("workload", [ray_cluster, trainer_and_evaluator, pytorch_job])
def test_explain_and_logs_agree_with_the_scheduler(stub_api, workload):
    owner, pods = workload()
    scheduled = sorted((each.rank, name) for name, each in plan(*racks(4), owner, *pods).items())
    serve(stub_api, owner, pods)

    assert explained() == scheduled == list(enumerate(map(name_of, pods)))
    assert berth("logs", "a").stdout == f"from {name_of(pods[0])}\n"


def test_a_failed_pod_keeps_its_rank(stub_api):
    owner, pods = trainer_and_evaluator()
    pods[1]["status"] = {"phase": "Failed"}
    serve(stub_api, owner, pods)

    assert explained() == list(enumerate(map(name_of, pods)))


def test_a_replacement_takes_the_rank_of_a_failed_pod(stub_api):
    owner, (head, failed, worker) = ray_cluster()
    failed["status"], replacement = {"phase": "Failed"}, ray_pod(owner, 2)
    serve(stub_api, owner, [head, failed, worker, replacement])

    assert explained() == list(enumerate(map(name_of, [head, worker, replacement, failed])))


def test_later_gangs_of_a_workload_are_numbered_on_from_the_first(stub_api):
    owner = lws("a", 2, 2)
    pods = [lws_pod(owner, group, index) for group in range(2) for index in range(2)]
    serve(stub_api, owner, pods)

    assert explained() == list(enumerate(map(name_of, pods)))


def test_pods_are_numbered_by_name_for_someone_who_may_not_read_their_workload(stub_api):
    owner, pods = ray_cluster()
    serve(stub_api, owner, pods)
    stub_api.forbidden = {"rayclusters"}

    assert explained() == list(enumerate(sorted(map(name_of, pods))))
