import pytest

from berth.model.errors import BadInput
from berth.translate.objects.core import REQUIRED
from berth.translate.objects.selectors import parse_selector
from tests.build import container, node, nodes_of, plan, pod

SIDECAR = {"restartPolicy": "Always"}
RESIZED = {
    "containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "3"}, "resources": {"requests": {"cpu": "1"}}}]
}
INFEASIBLE = {"conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]}


def test_a_sidecars_cpu_counts_towards_the_pods_requests():
    wanting = pod("p", cpu=4, spec={"initContainers": [container("side", cpu="250m", **SIDECAR)]})
    planned = plan(node("n", cpu="4100m"), wanting)["p"]
    assert planned.node is None
    assert "needs 4250m, at most 4100m free" in planned.reason
    assert plan(node("n", cpu="4250m"), wanting)["p"].node == "n"


def test_a_sidecars_gpu_counts_towards_the_pods_requests():
    assert len(plan(node("n"), pod("p", 1, spec={"initContainers": [container("side", 1, **SIDECAR)]}))["p"].gpus) == 2


@pytest.mark.parametrize(
    ("spec", "cpu"),
    [
        (
            {"initContainers": [container(cpu=1, **SIDECAR), container(cpu=4)], "overhead": {"cpu": "0.25"}},
            "5250m",
        ),
        (
            {"initContainers": [container(cpu=4), container(cpu=1, **SIDECAR)], "overhead": {"cpu": "0.25"}},
            "4250m",
        ),
        ({"resources": {"requests": {"cpu": "7"}}}, "7"),
        ({"resources": {"limits": {"cpu": "7"}}}, "2"),
        ({"containers": [{"resources": {"limits": {"cpu": 1.5}}}, container(cpu="1e-4")]}, "1501m"),
    ],
)
def test_the_request_formula(spec, cpu):
    assert plan(pod("p", cpu=2, spec=spec))["p"].requests["cpu"] == cpu


@pytest.mark.parametrize(("cpu", "status", "left"), [(2, RESIZED, 5), (6, RESIZED, 2), (6, RESIZED | INFEASIBLE, 5)])
def test_a_resize_is_charged_at_its_greatest(cpu, status, left):
    running = pod("x", cpu=cpu, on="n") | {"status": status}
    assert nodes_of(plan(node("n", cpu=8), running, pod("over", cpu=left + 1), pod("p", cpu=left))) == [
        None,
        "n",
    ]


@pytest.mark.parametrize(
    ("phase", "fits"), [("Running", False), ("Pending", False), ("Succeeded", True), ("Failed", True)]
)
def test_a_terminating_pod_is_charged_until_it_has_finished(phase, fits):
    running = pod("x", 8, on="n", spec={"schedulerName": "other"}) | {"status": {"phase": phase}}
    running["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    assert bool(plan(node("n"), running, pod("p", 1))["p"].node) == fits


def test_pod_count_and_extended_resources():
    rdma = {"containers": [{"resources": {"limits": {"example.com/rdma": 1}}}]}
    planned = plan(node("n", more={"pods": "1"}), pod("rdma", spec=rdma), pod("a"), pod("b"))
    assert nodes_of(planned) == [None, "n", None]
    assert "example.com/rdma" in planned["rdma"].reason
    assert "the pod count" in planned["b"].reason


def term(key, operator, *values, kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("terms", "fits"),
    [
        ([term("tier", "In", "4", "5")], True),
        ([term("tier", "NotIn", "5")], False),
        ([term("absent", "NotIn", "5")], True),
        ([term("absent", "Exists")], False),
        ([term("absent", "DoesNotExist")], True),
        ([term("tier", "Gt", "4")], True),
        ([term("tier", "Lt", "5")], False),
        ([term("tier", "Gt", "four")], False),
        ([term("tier", "NotIn")], False),
        ([term("kubernetes.io/hostname", "Gt", "1")], False),
        ([term("metadata.name", "In", "n", kind="matchFields")], True),
        ([term("metadata.name", "NotIn", "n", kind="matchFields")], False),
        ([term("tier", "In", "5") | term("metadata.name", "In", "m", kind="matchFields")], False),
        ([term("absent", "Exists"), term("tier", "Exists")], True),
        ([{}], False),
        ([], False),
    ],
)
def test_node_affinity(terms, fits):
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    assert bool(plan(node("n", labels={"tier": "5"}), pod("p", spec={"affinity": affinity}))["p"].node) == fits


@pytest.mark.parametrize(
    ("effect", "toleration", "fits"),
    [
        ("NoSchedule", {"key": "other", "operator": "Exists"}, False),
        ("PreferNoSchedule", {"key": "other", "operator": "Exists"}, True),
        ("NoExecute", {"operator": "Exists"}, True),
        ("NoExecute", {"key": "k", "value": "1", "effect": "NoSchedule"}, False),
        ("NoSchedule", {"key": "k", "value": "1"}, True),
        ("NoSchedule", {"key": "k"}, False),
        ("NoSchedule", {"key": "k", "operator": "Lt", "value": "5"}, True),
        ("NoSchedule", {"key": "k", "operator": "Lt", "value": "1"}, False),
        ("NoExecute", {"key": "k", "operator": "Gt", "value": "-10"}, True),
        ("NoSchedule", {"key": "k", "operator": "Gt", "value": "1"}, False),
        ("NoSchedule", {"key": "other", "operator": "Gt", "value": "0"}, False),
    ],
)
def test_taints(effect, toleration, fits):
    tainted = node("n", taints=[{"key": "k", "value": "1", "effect": effect}])
    assert bool(plan(tainted, pod("p", spec={"tolerations": [toleration]}))["p"].node) == fits


@pytest.mark.parametrize("value", ["", "high", "07", "+7", "7.5", str(2**63)])
def test_a_comparison_takes_only_plain_integers(value):
    def planned(taint, toleration):
        spec = {"tolerations": [{"key": "k", "operator": "Gt", "value": toleration}]}
        return plan(node("n", taints=[{"key": "k", "value": taint, "effect": "NoSchedule"}]), pod("p", spec=spec))["p"]

    assert "the taint k" in planned(value, "0").reason
    with pytest.raises(BadInput, match=r"tolerations\[0\]\.value: Gt needs a number"):
        planned("7", value)


RESTARTS_ALL = {"restartPolicyRules": [{"action": "RestartAllContainers"}]}
MOUNTS = [{"name": "a", "mountPath": "/a"}, {"name": "b", "mountPath": "/b", "bindMountOptions": ["noexec"]}]


@pytest.mark.parametrize(
    ("feature", "spec"),
    [
        ("RestartAllContainersOnContainerExits", {"containers": [container(gpus=1, **RESTARTS_ALL)]}),
        ("RestartAllContainersOnContainerExits", {"initContainers": [container("first", **RESTARTS_ALL)]}),
        ("UserNamespacesHostNetworkSupport", {"hostNetwork": True, "hostUsers": False}),
        ("VolumeBindMountOptions", {"containers": [container(gpus=1, volumeMounts=MOUNTS)]}),
    ],
)
def test_a_pod_goes_only_where_the_feature_that_it_needs_is_declared(feature, spec):
    old, new = node("a", 2), node("b")
    old["status"]["declaredFeatures"], new["status"]["declaredFeatures"] = ["Another"], ["Another", feature]
    assert plan(old, new, pod("p", 1, spec=spec))["p"].node == "b"
    assert f"the declared feature {feature}" in plan(old, pod("p", 1, spec=spec))["p"].reason


def test_the_harmless_neighbours_of_those_fields_need_no_feature():
    main = container(restartPolicyRules=[{"action": "Restart"}], volumeMounts=MOUNTS[:1])
    pods = pod("p", spec={"containers": [main], "hostUsers": False}), pod("q", spec={"hostNetwork": True})
    assert nodes_of(plan(node("n"), *pods)) == ["n", "n"]


MAPPED = {"mapping": [{"name": "cpu", "quantity": "4"}]}


@pytest.mark.parametrize(
    ("claim", "spec", "status", "cpu"),
    [
        (MAPPED, {}, {}, 5),
        ({"resources": {"cpu": "4"}}, {}, {}, 5),
        ({"containers": ["a", "b"], "overhead": [{"name": "cpu", "perPod": "1", "perContainer": "2"}]}, {}, {}, 6),
        (MAPPED, {"resources": {"requests": {"cpu": "6"}}}, {}, 6),
        (MAPPED, {}, RESIZED, 7),
    ],
    ids=["mapped", "as-in-1.36", "overhead", "within-pod-level", "resized"],
)
def test_cpu_that_a_running_pod_holds_through_claims_is_not_free(claim, spec, status, cpu):
    holder = pod("holder", cpu=1, on="n", spec=spec)
    holder["status"] = {"nodeAllocatableResourceClaimStatuses": [claim], **status}
    assert [plan(node("n", cpu=10), holder, pod("p", cpu=n))["p"].node for n in (10 - cpu, 11 - cpu)] == ["n", None]


def test_a_cordon_stops_all_but_those_who_tolerate_it():
    tolerant = {"tolerations": [{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]}
    assert nodes_of(plan(node("n", unschedulable="yes"), pod("p"), pod("q", spec=tolerant))) == [None, "n"]


def test_selectors_and_operating_systems():
    cluster = [
        node("l", labels={"kubernetes.io/os": "linux"}),
        node("w", labels={"kubernetes.io/os": "windows"}),
    ]
    pods = [pod("a", spec={"os": {"name": "windows"}}), pod("b", spec={"nodeSelector": {"pool": "x"}})]
    planned = plan(*cluster, *pods)
    assert nodes_of(planned) == ["w", None]
    assert "nodeSelector pool=x" in planned["b"].reason


@pytest.mark.parametrize(
    ("port", "spec", "fits"),
    [
        ({"hostPort": 80}, {}, False),
        ({"hostPort": 80, "hostIP": "10.0.0.1"}, {}, False),
        ({"hostPort": 80, "hostIP": "10.0.0.2"}, {}, True),
        ({"hostPort": 80, "protocol": "UDP"}, {}, True),
        ({"containerPort": 80}, {}, True),
        ({"containerPort": 80}, {"hostNetwork": True}, False),
    ],
)
def test_host_ports(port, spec, fits):
    running = pod("x", on="n", spec={"containers": [container(ports=[{"hostPort": 80, "hostIP": "10.0.0.1"}])]})
    wanting = pod("p", spec={"containers": [container(ports=[port])], **spec})
    assert bool(plan(node("n"), running, wanting)["p"].node) == fits


def test_members_of_a_gang_do_not_share_a_host_port():
    spec = {"containers": [container(ports=[{"hostPort": 80}])]}
    gang = [pod(name, spec=spec, gang="g", gang_size=2) for name in "pq"]
    assert nodes_of(plan(node("a"), node("b"), *gang)) == ["a", "b"]


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"volumes": [{"emptyDir": {}}, {"gcePersistentDisk": {}}]}, "volumes[1].gcePersistentDisk"),
        ({"resourceClaims": [{"name": "c"}]}, "resourceClaims"),
        ({"schedulingGates": [{"name": "example.com/gate"}]}, "schedulingGates"),
        ({"schedulingGroup": {"podGroupName": "g"}}, "schedulingGroup"),
        ({"securityContext": {"supplementalGroupsPolicy": "Strict"}}, "supplementalGroupsPolicy"),
    ],
)
def test_any_other_hard_constraint_holds_the_gang_and_is_named(spec, field):
    planned = plan(node("n"), pod("plain", gang="g", gang_size=2), pod("odd", gang="g", gang_size=2, spec=spec))
    assert nodes_of(planned) == [None, None]
    assert field in planned["plain"].reason


def test_soft_constraints_hold_nobody():
    soft = {
        "topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}],
        "affinity": {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}},
    }
    assert plan(node("n"), pod("p", spec=soft))["p"].node == "n"


@pytest.mark.parametrize(
    ("selector", "fits"),
    [
        ("pool=a", True),
        ("pool==a, !old", True),
        ("pool!=a", False),
        ("pool in (b, a),pool", True),
        ("pool notin (a)", False),
    ],
)
def test_a_node_selector_confines_the_scheduler(selector, fits):
    assert (
        bool(plan(node("n", labels={"pool": "a"}), pod("p"), node_selector=parse_selector(selector))["p"].node) == fits
    )


def test_a_reason_names_the_labels_of_a_node_affinity():
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": ["other"]}]}]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    assert "ruled out by node affinity on pool" in plan(node("n"), pod("p", spec={"affinity": affinity}))["p"].reason


def test_a_gpu_type_that_the_webhook_repeated_as_affinity_is_still_named_as_the_type():
    def reason(**of_node):
        terms = [{"matchExpressions": [{"key": "nvidia.com/gpu.product", "operator": "In", "values": ["NVIDIA-L4"]}]}]
        affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
        return plan(node("n", **of_node), pod("p", 1, gpu_type="L4", spec={"affinity": affinity}))["p"].reason

    assert "ruled out by gpu-type L4" in reason()
    assert "affinity" not in reason() + reason(gpus=0)
    assert "ruled out by node affinity" in reason(model="Other-L4")
