"""`plan` gives a new pod what the API server would."""

from contextlib import nullcontext

import pytest

from berth.model.errors import BadInput
from tests.build import container, job, node, nodes_of, plan, pod
from tests.volumes import claim

KATA = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "kata"},
    "handler": "kata",
    "overhead": {"podFixed": {"cpu": "1"}},
    "scheduling": {"nodeSelector": {"runtime": "kata"}, "tolerations": [{"key": "kata", "operator": "Exists"}]},
}


def limit_range(namespace="default", **limit):
    spec = {"limits": [{"type": "Container", **limit}]}
    return {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "l", "namespace": namespace}, "spec": spec}


@pytest.mark.parametrize(
    ("limit", "resources", "requested"),
    [
        ({"defaultRequest": {"cpu": 2}, "default": {"cpu": 4}}, {}, "2"),
        ({"default": {"cpu": 4}, "max": {"cpu": 8}}, {}, "4"),
        ({"max": {"cpu": 8}, "min": {"cpu": 1}}, {}, "8"),
        ({"min": {"cpu": 1}}, {}, "1"),
        ({"defaultRequest": {"cpu": 2}}, {"limits": {"cpu": 3}}, "3"),
        ({"default": {"cpu": 4}}, {"requests": {"cpu": 1}}, "1"),
    ],
)
def test_a_limit_range_fills_in_what_a_container_leaves_out(limit, resources, requested):
    manifest = pod("p", spec={"containers": [container(resources=resources)]})
    assert plan(node("n"), limit_range(**limit), manifest)["p"].requests["cpu"] == requested


def test_a_limit_range_counts_only_for_new_pods_of_its_namespace():
    dumped = pod("p")
    dumped["metadata"]["resourceVersion"] = "7"
    assert nodes_of(plan(node("n", cpu=4), limit_range(default={"cpu": 3}), job("j", 2))) == [None, None]
    assert nodes_of(plan(node("n", cpu=4), limit_range("other", default={"cpu": 3}), job("j", 2))) == ["n", "n"]
    assert plan(node("n", cpu=4), limit_range(default={"cpu": 5}), dumped)["p"].node == "n"


def test_a_runtime_class_adds_its_overhead_and_its_nodes():
    nodes = (
        node("plain"),
        node("own", cpu=4, labels={"runtime": "kata"}, taints=[{"key": "kata", "effect": "NoSchedule"}]),
    )
    pods = (pod(name, cpu=2, spec={"runtimeClassName": "kata"}) for name in "pq")
    assert nodes_of(plan(*nodes, KATA, *pods)) == ["own", None]
    with pytest.raises(BadInput, match="RuntimeClass kata sets 'runtime' to 'kata'"):
        plan(*nodes, KATA, pod("p", spec={"runtimeClassName": "kata", "nodeSelector": {"runtime": "runc"}}))


@pytest.mark.parametrize(
    ("limit", "resources", "fault"),
    [
        ({"max": {"cpu": 4}}, {"limits": {"cpu": 4}}, None),
        ({"max": {"cpu": 4}}, {"requests": {"cpu": 5}}, "container main has a request of 5 cpu, and the maximum is 4"),
        ({"max": {"cpu": 4}}, {"requests": {"cpu": 1}, "limits": {"cpu": 5}}, "a limit of 5 cpu"),
        ({"max": {"nvidia.com/gpu": 2}}, {"limits": {"nvidia.com/gpu": 4}}, "the maximum is 2"),
        ({"min": {"cpu": 2}}, {"requests": {"cpu": 2}}, None),
        ({"min": {"cpu": 2}}, {"requests": {"cpu": 1}}, "the minimum is 2"),
        ({"default": {"cpu": 2}}, {"requests": {"cpu": 3}}, "above the default limit of 2"),
        ({"maxLimitRequestRatio": {"cpu": 1.5}}, {"requests": {"cpu": 2}, "limits": {"cpu": 3}}, None),
        ({"maxLimitRequestRatio": {"cpu": 1.5}}, {"requests": {"cpu": 2}, "limits": {"cpu": 4}}, "at most 1.5 times"),
        ({"type": "Pod", "max": {"cpu": 4}}, {"limits": {"cpu": 2}}, None),
        ({"type": "Pod", "max": {"cpu": 4}}, {"limits": {"cpu": 3}}, "the pod has a request of 6 cpu"),
        ({"type": "Pod", "max": {"cpu": 4}}, {}, "the pod has no limit of cpu"),
    ],
)
def test_a_new_pod_outside_a_limit_ranges_bounds_is_refused(limit, resources, fault):
    spec = {"containers": [container(name, resources=resources) for name in ("main", "side")]}
    with pytest.raises(BadInput, match=f"LimitRange l: .*{fault}") if fault else nullcontext():
        assert plan(node("n"), limit_range(**limit), job("j", 1, spec=spec))["j-0"].node == "n"
    assert plan(node("n"), limit_range("other", **limit), job("j", 1, spec=spec))["j-0"].node == "n"


def test_a_new_claim_outside_a_limit_ranges_bounds_is_refused():
    with pytest.raises(BadInput, match=r"the claim has a request of .*, and the maximum is 1Mi"):
        plan(node("n"), limit_range(type="PersistentVolumeClaim", max={"storage": "1Mi"}), claim("c"), pod("p"))
