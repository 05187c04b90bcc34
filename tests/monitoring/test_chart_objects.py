"""What the chart makes of the dashboard and the rules."""

import json

import pytest

from berth.sandbox.chart import manifests, render
from tests.monitoring.shipped import RULES, dashboard

pytestmark = pytest.mark.usefixtures("binaries")

OPERATOR = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]


def rendered(*flags, **values):
    """The objects for monitoring by kind, and all the pod templates."""
    objects = manifests(render({"image": "x", **values}, *flags))
    ours = (each for each in objects if "monitoring" in each["metadata"].get("labels", {}).values())
    pods = [each["spec"]["template"] for each in objects if each["kind"] in ("Deployment", "DaemonSet")]
    return {each["kind"]: each for each in ours}, pods


def test_nothing_is_made_unasked_nor_of_a_kind_that_the_cluster_lacks():
    assert not rendered(*OPERATOR)[0]
    assert list(rendered(monitoring={"enabled": True})[0]) == ["ConfigMap"]


def test_the_objects_hold_the_files_and_the_monitor_reaches_every_part():
    agent = {"enabled": True, "guardOnly": True}
    made, pods = rendered(*OPERATOR, monitoring={"enabled": True, "labels": {"release": "stack"}}, agent=agent)
    assert [each["metadata"]["labels"]["release"] for each in made.values()] == ["stack"] * 3
    assert made["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(made["ConfigMap"]["data"]["berth.json"]) == dashboard()
    assert made["PrometheusRule"]["spec"]["groups"] == [{"name": "berth", "rules": RULES}]
    monitor = made["PodMonitor"]["spec"]
    assert len(pods) == 4
    for pod in pods:
        assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert monitor["podMetricsEndpoints"][0]["port"] in [
            each["name"] for each in pod["spec"]["containers"][0]["ports"]
        ]


def test_without_a_recorder_no_alert_misses_it():
    made, _ = rendered(*OPERATOR, monitoring={"enabled": True}, recorder={"enabled": False})
    assert made["PrometheusRule"]["spec"]["groups"][0]["rules"] == [r for r in RULES if "recorded" not in r["expr"]]
