"""A TrainJob is planned as the JobSet that Trainer would make of it and its runtime."""

import pytest

from berth.model.errors import BadInput
from tests.build import container, loaded, node, nodes_of, plan, racks

API_VERSION = "trainer.kubeflow.org/v1alpha1"
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"


def role(name, step=None, **fields):
    spec = {"containers": [container("node", cpu=1)]}
    template = {"metadata": {"labels": {STEP: step} if step else {}}, "spec": {"template": {"spec": spec}}}
    return {"name": name, "template": template, **fields}


def runtime(*roles, kind="ClusterTrainingRuntime", namespace=None, **spec):
    template = {"spec": {"replicatedJobs": list(roles or [role("node", "trainer")])}}
    spec = {"mlPolicy": {"numNodes": 1, "torch": {}}, "template": template, **spec}
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": "r", "namespace": namespace}, "spec": spec}


def train_job(nodes=2, annotations=(), **spec):
    trainer = {"resourcesPerNode": {"limits": {"nvidia.com/gpu": 8}}, **({"numNodes": nodes} if nodes else {})}
    metadata = {"name": "t", "annotations": dict(annotations)}
    spec = {"runtimeRef": {"name": "r"}, "trainer": trainer, **spec}
    return {"apiVersion": API_VERSION, "kind": "TrainJob", "metadata": metadata, "spec": spec}


def gpus(planned):
    return {name: each.requests.get("nvidia.com/gpu") for name, each in planned.items()}


def test_its_nodes_and_resources_are_laid_over_the_runtimes():
    planned = plan(*racks(2), train_job(), runtime())
    assert [(each.gang, each.requests) for each in planned.values()] == [("t", {"cpu": "1", "nvidia.com/gpu": "8"})] * 2
    assert sorted(nodes_of(planned)) == ["a0-0", "a0-1"]
    assert nodes_of(plan(*racks(2), runtime(mlPolicy={"numNodes": 3}), train_job(None))) == [None] * 3


def test_an_initializer_runs_first_and_gets_no_gpus():
    roles = (
        role("data", "dataset-initializer"),
        role("node", "trainer", dependsOn=[{"name": "data", "status": "Complete"}]),
    )
    planned = plan(*racks(2), runtime(*roles), train_job())
    assert gpus(planned) == {"t-data-0-0": None, "t-node-0-0": "8", "t-node-0-1": "8"}
    assert len({each.gang for each in planned.values()}) == 2


def test_an_mpi_launcher_counts_as_one_of_the_nodes():
    mpi = runtime(role("launcher", "trainer"), role("node"), mlPolicy={"mpi": {"runLauncherAsNode": True}})
    assert gpus(plan(*racks(3), mpi, train_job(3))) == dict.fromkeys(
        ["t-launcher-0-0", "t-node-0-0", "t-node-0-1"], "8"
    )


ON_B = {"nodeSelector": {"kubernetes.io/hostname": "b"}}
PATCH = {"spec": {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": {"spec": ON_B}}}}]}}


@pytest.mark.parametrize(
    "spec",
    [
        {"runtimePatches": [{"manager": "me", "trainingRuntimeSpec": {"template": PATCH}}]},
        {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": ON_B}]},
        {"podSpecOverrides": [{"targetJobs": [{"name": "node"}], **ON_B}]},
    ],
)
def test_every_version_of_its_patches_is_applied(spec):
    assert nodes_of(plan(node("a"), node("b"), node("c"), runtime(), train_job(1, **spec))) == ["b"]


def test_a_topology_rule_holds_wherever_it_is_written():
    together = {"berth.dev/require-topology": "subblock"}
    volcano = runtime(podGroupPolicy={"volcano": {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}})
    assert all(nodes_of(plan(*racks(1, 1), runtime(), train_job())))
    for manifests in (
        (runtime(), train_job(annotations=together)),
        (
            runtime(),
            train_job(runtimePatches=[{"trainingRuntimeSpec": {"template": {"metadata": {"annotations": together}}}}]),
        ),
        (volcano, train_job()),
    ):
        assert nodes_of(plan(*racks(1, 1), *manifests)) == [None] * 2


def test_a_runtime_of_another_namespace_is_not_used():
    job = train_job(runtimeRef={"name": "r", "kind": "TrainingRuntime"})
    assert len(plan(*racks(2), job, runtime(kind="TrainingRuntime"))) == 2
    (why,) = loaded(*racks(2), job, runtime(), runtime(kind="TrainingRuntime", namespace="other")).unplanned
    assert "TrainJob t: its TrainingRuntime 'r' is not in the input" in why


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({"resourcesPerNode": {"limit": {"cpu": 1}}}, "resourcesPerNode: 'limit' is not a field"),
        ({"numNodes": "many"}, "numNodes: found text"),
        ({"numNodes": 10**9}, "the limit of"),
        ({"numNodes": -1}, "-1 will not do"),
    ],
)
def test_a_mistake_is_named(trainer, message):
    with pytest.raises(BadInput, match=f"TrainJob t: .*{message}"):
        loaded(runtime(), train_job(trainer=trainer))
