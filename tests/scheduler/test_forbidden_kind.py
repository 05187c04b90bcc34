"""A scheduler that the real API server does not let list one optional kind."""

import json

import pytest

from berth.translate.workloads.kinds import KINDS
from tests.build import pod
from tests.live import bound

FORBIDDEN = "scheduling.x-k8s.io"


@pytest.fixture
def limited(cluster, tmp_path):
    """The kubeconfig of a user with rights to everything else."""
    groups = {kind.group for kind in KINDS.values()} - {FORBIDDEN} | {"coordination.k8s.io", "events.k8s.io"}
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "limited"}}
    cluster.apply(role | {"rules": [{"apiGroups": sorted(groups), "resources": ["*"], "verbs": ["*"]}]})
    cluster.kubectl("create", "clusterrolebinding", "limited", "--clusterrole=limited", "--user=limited")
    config = json.loads(cluster.kubeconfig.read_text())
    config["users"][0]["user"]["as"] = "limited"
    (tmp_path / "limited").write_text(json.dumps(config))
    yield tmp_path / "limited"
    cluster.kubectl("delete", "clusterrolebinding,clusterrole", "limited")


def test_only_the_pods_of_that_kind_wait_and_they_say_why(cluster, limited):
    cluster.start_berth(f"--kubeconfig={limited}")
    cluster.apply(pod("grouped", 1, labels={f"{FORBIDDEN}/pod-group": "g"}), pod("plain", 1))
    cluster.wait(lambda: bound(cluster, "plain"))
    (condition,) = cluster.wait(lambda: cluster.get("pod", "grouped")["status"].get("conditions"))
    assert "PodGroup g, which Berth cannot read" in condition["message"]
    assert "grant list and watch on it" in condition["message"]
