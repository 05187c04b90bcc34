"""Workloads that only make other workloads, and the exit status when one is left out."""

import json

import pytest

from berth.model.errors import BadInput
from tests.build import container, job, loaded, node, nodes_of, plan, pod
from tests.command import berth
from tests.operators import pytorch, ray, template, workload


def manifest(api_version, kind, spec, **metadata):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "x", **metadata}, "spec": spec}


def cron_job(gpus, **spec):
    return manifest("batch/v1", "CronJob", {"jobTemplate": {"spec": job("j", 2, gpus)["spec"]}, **spec})


def owned(child, kind):
    child["metadata"]["ownerReferences"] = [{"apiVersion": "example.com/v1", "kind": kind, "name": "x"}]
    return child


def run(*manifests):
    return berth("plan", "-", stdin=json.dumps([node("a"), *manifests]))


def test_a_cron_jobs_next_run_is_planned():
    assert nodes_of(plan(node("a"), cron_job(4))) == ["a", "a"]
    done = run(cron_job(8, suspend=True))
    assert done.returncode == 1
    assert "CronJob default/x is suspended, and is planned as if resumed" in done.stderr


def test_so_is_that_of_volcanos():
    spec = {"jobTemplate": {"spec": {"tasks": [{"name": "w", "replicas": 2, "template": template(8)}]}}}
    assert nodes_of(plan(node("a"), manifest("batch.volcano.sh/v1alpha1", "CronJob", spec))) == [None] * 2


def test_a_cron_job_that_has_a_job_in_the_input_makes_no_other():
    assert list(plan(node("a"), cron_job(4), owned(job("run", 1), "CronJob"))) == ["run-0"]


def test_an_annotation_that_a_cron_job_would_not_pass_on_is_refused():
    cron = cron_job(1)
    cron["metadata"]["annotations"] = {"berth.dev/gpu-type": "H100"}
    with pytest.raises(BadInput, match=r"move it to spec\.jobTemplate\.metadata\.annotations"):
        loaded(cron)


def test_children_are_in_their_parents_namespace():
    wrapper = manifest(
        "workload.codeflare.dev/v1beta2", "AppWrapper", {"components": [{"template": pytorch("p", 1)}]}, namespace="n"
    )
    cron = manifest("ray.io/v1", "RayCronJob", {"jobTemplate": {"rayClusterSpec": ray("r", 1)["spec"]}}, namespace="n")
    planned = plan(node("a"), wrapper, cron).values()
    assert [(each.namespace, each.gang) for each in planned] == [("n", "p")] * 2 + [("n", "x-next")] * 2


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"submitterPodTemplate": template(cpu=3)}, {"r-head-0": "1", "r-0": "3"}),
        ({"submitterPodTemplate": template(cpu=3), "submissionMode": "HTTPMode"}, {"r-head-0": "1"}),
        ({"submissionMode": "SidecarMode"}, {"r-head-0": "1500m"}),
        ({"rayClusterSpec": None, "clusterSelector": {"ray.io/cluster": "other"}}, {"r-0": "500m"}),
        ({"rayClusterSpec": ray("r", 0, least=0)["spec"]}, {"r-head-0": "1500m"}),
    ],
)
def test_a_ray_jobs_submitter_and_autoscaler_take_room(spec, expected):
    planned = plan(node("a"), workload("RayJob", "r", {"rayClusterSpec": ray("r", 0)["spec"], **spec}))
    assert {name: each.requests["cpu"] for name, each in planned.items()} == expected


@pytest.mark.parametrize(
    "unread",
    [
        manifest("example.com/v1", "Simulation", {"stages": [{"template": template(1)}], "suspend": True}),
        manifest("sparkoperator.k8s.io/v1beta2", "SparkApplication", {"image": "spark", "executor": {"instances": 2}}),
        manifest("apps/v1", "DaemonSet", {"template": template()}),
        job("x", 1) | {"apiVersion": "apps/v1"},
    ],
)
def test_a_workload_that_is_not_read_fails_the_plan_of_the_rest(unread):
    done = run(pod("p", 1), unread)
    assert done.returncode == 1
    assert f"not planned: standard input: {unread['kind']} x: Berth does not read this kind" in done.stderr
    assert done.stdout.endswith("1 of 1 pods placed.\n1 workload was not planned.\n")


def test_what_makes_no_pods_or_has_made_them_does_not():
    inside = {"template": template(1)}
    others = [
        manifest("v1", "Service", {"ports": [{"port": 80}]}),
        manifest("v1", "ResourceQuota", {"hard": {"limits.nvidia.com/gpu": 1}}),
        manifest("apps/v1", "DaemonSet", inside, uid="1"),
        manifest("example.com/v1", "Simulation", inside),
        owned(pod("p", 1), "Simulation"),
        owned(manifest("kueue.x-k8s.io/v1beta2", "Workload", {"podSets": [inside]}), "Simulation"),
    ]
    assert run(*others).returncode == 0


@pytest.mark.parametrize("kind", ["JobSet", "PyTorchJob", "RayJob", "RayService"])
def test_a_workload_whose_templates_are_under_a_misspelt_field_is_refused(kind):
    with pytest.raises(BadInput, match="no pod template is where"):
        loaded(workload(kind, "x", {"replicaSpecs": {"template": {"spec": {"containers": [container()]}}}}))


@pytest.mark.parametrize(
    ("text", "status"), [("", 2), ("\n# no items\n---\n", 2), ("null", 2), ("kind: List\nitems: []\n", 0)]
)
def test_an_empty_file_is_refused_and_an_empty_list_is_not(tmp_path, text, status):
    (path := tmp_path / "jobs.yaml").write_text(text)
    done = berth("plan", "-", path, stdin=json.dumps(node("a")))
    assert (done.returncode, "jobs.yaml: it is empty" in done.stderr) == (status, bool(status))


def test_a_kind_with_a_stray_character_is_not_skipped():
    with pytest.raises(BadInput, match="did you mean 'Node'"):
        loaded(node("a") | {"kind": "Node."})
