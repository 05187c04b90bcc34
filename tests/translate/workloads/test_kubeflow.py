"""The training operator's kinds, with pods labelled as it labels them."""

import pytest

from berth.translate.objects.decode import from_document
from berth.translate.workloads.operators.kubeflow import MPIJobV1
from tests.build import node, plan
from tests.operators import KUBEFLOW, from_template, template
from tests.world import World, fleet

KINDS = [
    ("TFJob", "tf", {"Chief": 1, "Worker": 2, "PS": 1, "Evaluator": 1}),
    ("JAXJob", "jax", {"Worker": 3}),
    ("XGBoostJob", "xgb", {"Master": 1, "Worker": 2}),
    ("PaddleJob", "paddle", {"Master": 1, "Worker": 2}),
    ("MPIJob", "mpi", {"Launcher": 1, "Worker": 2}),
]


def training_job(kind, prefix, roles, **spec):
    specs = {role: {"replicas": roles[role], "template": template(8)} for role in sorted(roles)}
    spec = {f"{prefix}ReplicaSpecs": specs, **spec}
    return {"apiVersion": "kubeflow.org/v1", "kind": kind, "metadata": {"name": "j", "uid": "j"}, "spec": spec}


def pods_of(kind, roles):
    for role, index in ((role.lower(), index) for role, count in roles.items() for index in range(count)):
        labels = {"job-name": "j", "operator-name": f"{kind.lower()}-controller", "replica-type": role}
        labels |= {} if kind == "MPIJob" else {"replica-index": str(index)}
        name = "j-launcher" if role == "launcher" else f"j-{role}-{index}"
        made = from_template(name, template(8), {KUBEFLOW + key: value for key, value in labels.items()})
        made["metadata"]["ownerReferences"] = [{"apiVersion": "kubeflow.org/v1", "kind": kind, "name": "j", "uid": "j"}]
        yield made


@pytest.mark.parametrize(("kind", "prefix", "roles"), KINDS)
def test_all_replicas_are_one_gang(kind, prefix, roles):
    owner, size = training_job(kind, prefix, roles), sum(roles.values())
    nodes = [node(f"n{n}") for n in range(size)]
    assert [bool(each.node) for each in plan(*nodes, owner).values()] == [True] * size
    assert [each.node for each in plan(*nodes[1:], owner).values()] == [None] * size


@pytest.mark.parametrize(("kind", "prefix", "roles"), KINDS)
def test_ranks_do_not_depend_on_the_order_in_which_pods_arrive(kind, prefix, roles):
    pods = list(pods_of(kind, roles))
    planned = plan(node("n"), training_job(kind, prefix, roles), *reversed(pods))
    assert {name: each.rank for name, each in planned.items()} == {
        each["metadata"]["name"]: rank for rank, each in enumerate(pods)
    }


@pytest.mark.parametrize(("kind", "prefix", "roles"), KINDS)
def test_nothing_is_bound_until_the_last_pod_exists(kind, prefix, roles):
    owner, (last, *others) = training_job(kind, prefix, roles), pods_of(kind, roles)
    world = World(*fleet(5))
    world.cluster.put(from_document(owner, MPIJobV1)) if kind == "MPIJob" else world.apply(owner)
    world.apply(*others)
    assert not any(world.nodes(None))
    world.apply(last)
    assert all(world.nodes(None))


def test_an_elastic_paddle_job_starts_with_its_minimum():
    owner = training_job("PaddleJob", "paddle", {"Worker": 3}, elasticPolicy={"minReplicas": 2})
    assert [bool(each.node) for each in plan(node("a"), node("b"), owner).values()] == [True, True, False]
