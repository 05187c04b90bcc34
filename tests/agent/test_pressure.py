from inspect import signature

import pytest

from berth.agent.pressure import MemoryLimit, choose_victim, parse_threshold, tightest_limit
from berth.cli.agent import agent
from berth.model.errors import BadInput
from berth.model.quantity import GIB, MIB
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from tests import build


def pod(name, memory=None, *, meta=(), status=(), **spec):
    manifest = build.pod(name, memory=memory, spec=spec)
    manifest["metadata"] |= {"uid": name, **dict(meta)}
    return from_document({**manifest, "status": dict(status)}, Pod)


def victim(pods, **mib):
    chosen = choose_victim(pods, {name: used * MIB for name, used in mib.items()})
    return chosen and chosen.pod.metadata.name


@pytest.mark.parametrize(("text", "size"), [("5%", 10 * GIB), (" 0.5 % ", GIB), ("2Gi", 2 * GIB), ("1GB", 10**9)])
def test_a_threshold_is_a_share_or_a_size(text, size):
    assert parse_threshold(text).of(200 * GIB) == size


@pytest.mark.parametrize("text", ["", "%", "0%", "100%", "-5%", "nan%", "5%%", "5", "0", "0.05", "500m", "lots"])
def test_a_bad_threshold_is_refused_with_a_fix(text):
    with pytest.raises(BadInput, match=r"write|add a unit"):
        parse_threshold(text)


def test_the_default_is_above_the_kubelets_even_on_a_small_node():
    assert parse_threshold(signature(agent).parameters["memory_threshold"].default).of(2 * GIB) > 100 * MIB


def test_a_share_is_of_each_rooms_own_size():
    host, cap = MemoryLimit("host", 1000, 60), MemoryLimit("cap", 100, 10)
    assert tightest_limit([host, cap], parse_threshold("6%")) is None
    assert tightest_limit([host, cap], parse_threshold("7%")) == host
    assert tightest_limit([host, cap], parse_threshold("11%")) == cap


def test_the_victim_is_furthest_above_its_request_in_bytes():
    pods = [pod("largest", "900Mi"), pod("steepest", "1Mi"), pod("furthest", "200Mi"), pod("unmeasured")]
    assert victim(pods, largest=1000, steepest=100, furthest=400, stranger=5000) == "furthest"


def _resized(to, held):
    held = {"memory": held}
    status = {"name": "main", "allocatedResources": held, "resources": {"requests": held}}
    return pod("p", to, status={"containerStatuses": [status]})


@pytest.mark.parametrize(
    "asks_100",
    [
        pytest.param(pod("p", "100Mi"), id="plain"),
        pytest.param(
            pod("p", "60Mi", initContainers=[build.container("side", memory="40Mi", restartPolicy="Always")]),
            id="sidecar",
        ),
        pytest.param(pod("p", "10Mi", initContainers=[build.container("init", memory="100Mi")]), id="init"),
        pytest.param(pod("p", "70Mi", overhead={"memory": "30Mi"}), id="overhead"),
        pytest.param(pod("p", "10Mi", resources={"requests": {"memory": "100Mi"}}), id="pod-level"),
        pytest.param(_resized(to="100Mi", held="10Mi"), id="growing"),
        pytest.param(_resized(to="10Mi", held="100Mi"), id="shrinking"),
    ],
)
def test_a_pod_is_safe_up_to_its_request_and_no_further(asks_100):
    assert victim([asks_100], p=100) is None
    assert victim([asks_100], p=101) == "p"


@pytest.mark.parametrize(
    "spared",
    [
        pytest.param(pod("p", meta={"namespace": "kube-system"}), id="kube-system"),
        pytest.param(pod("p", meta={"annotations": {"kubernetes.io/config.mirror": "abc"}}), id="static"),
        pytest.param(pod("p", meta={"ownerReferences": [{"kind": "DaemonSet"}]}), id="daemon"),
        pytest.param(pod("p", priority=2_000_000_000), id="critical"),
        pytest.param(pod("p", status={"phase": "Succeeded"}), id="finished"),
        pytest.param(pod("p", "1e100"), id="unreadable"),
    ],
)
def test_some_pods_are_never_chosen(spared):
    assert victim([spared, pod("other", priority=1_000_000_000)], p=1000, other=1) == "other"
