"""The alert rules, as Prometheus evaluates them."""

import pytest
from prometheus_client import generate_latest

from berth.scheduler import metrics
from tests.monitoring.shipped import ALERTS, RULES, unknown_names

pytestmark = pytest.mark.live

DAY = 86400

# A sample each minute, for an hour. The test's clock starts at 0.
LEADS, STANDS_BY, NOW = "1x60", "0x60", "0+60x60"
LEADER, CURRENT, ESTIMATES = (
    f'berth_{name}{{pod="a"}}' for name in ("leader", "view_current", "estimates_timestamp_seconds")
)
OTHER_LEADER, OTHER_CURRENT, OTHER_ESTIMATES = (each.replace('"a"', '"b"') for each in (LEADER, CURRENT, ESTIMATES))
FAILED_BINDS, BROKEN = 'berth_binds_total{result="failed"}', 'berth_evicted_gangs_total{cause="broken"}'
UNSEATED = 'berth_virtual_cluster_gpus{pod="a", virtual_cluster="vision", state="unseated"}'
FAILED_GPUS = 'berth_gpus{model="H100", state="failed"}'
EXPIRY, RECORDED = "berth_webhook_certificate_expiry_timestamp_seconds", "berth_recorded_until_timestamp_seconds"

HEALTHY = {
    **dict.fromkeys((LEADER, CURRENT), LEADS),
    **dict.fromkeys((OTHER_LEADER, OTHER_CURRENT, OTHER_ESTIMATES), STANDS_BY),
    **dict.fromkeys((ESTIMATES, RECORDED), NOW),
    'berth_binds_total{result="bound"}': "0+100x60",
    'berth_binds_total{result="outdated"}': "0+5x60",
    'berth_evicted_gangs_total{cause="reclaim"}': "0+5x60",
    'berth_gpus{model="H100", state="busy"}': "8x60",
    UNSEATED.replace("unseated", "guaranteed"): "8x60",
    **dict.fromkeys((FAILED_BINDS, BROKEN, UNSEATED, FAILED_GPUS), "0x60"),
    "berth_deciding_seconds_sum": "0+20x60",
    EXPIRY: f"{120 * DAY}x60",
}

CASES = {
    "all is well": ({}, None),
    "both replicas stand by": ({LEADER: STANDS_BY, CURRENT: STANDS_BY, ESTIMATES: STANDS_BY}, "BerthNoLeader"),
    "no replica runs": (dict.fromkeys(each for each in HEALTHY if "pod=" in each), "BerthNoLeader"),
    "the other replica takes over": (
        {
            **dict.fromkeys((LEADER, CURRENT), "1x56 0x3"),
            ESTIMATES: "0+60x56 0x3",
            OTHER_LEADER: "0x58 1 1",
        },
        None,
    ),
    "a watch is broken": ({CURRENT: "1x20 0x39", ESTIMATES: "0+60x20 1200x39"}, "BerthViewStale"),
    "binds keep failing": ({FAILED_BINDS: "0+1x60"}, "BerthBindsFailing"),
    "binds failed for a moment": ({FAILED_BINDS: "0x52 50x7"}, None),
    "it never rests": ({"berth_deciding_seconds_sum": "0+57x60"}, "BerthSchedulerSaturated"),
    "estimates stop": ({ESTIMATES: "0+60x20 1200x39"}, "BerthEstimatesStale"),
    "a guarantee is short under two leaders": (
        {UNSEATED: "8x50 stale", UNSEATED.replace('"a"', '"b"'): "_x51 8x9"},
        "BerthGuaranteeShort",
    ),
    "a guarantee is short while a node reboots": ({UNSEATED: "0x45 8x14"}, None),
    "a GPU has failed": ({FAILED_GPUS: "0x40 1x19"}, "BerthGPUsFailed"),
    "a GPU is being reset": ({FAILED_GPUS: "0x55 1x4"}, None),
    "gangs keep breaking": ({BROKEN: "0x20 3x19 6x19"}, "BerthGangsBreaking"),
    "one gang broke": ({BROKEN: "0x20 1x39"}, None),
    "no webhook runs": ({EXPIRY: None}, "BerthWebhookDown"),
    "the certificate is not renewed": ({EXPIRY: f"{13 * DAY}x60"}, "BerthCertificateExpiring"),
    "no recorder runs": ({RECORDED: None}, "BerthRecorderDown"),
    "the recorder restarts": ({RECORDED: "0+60x52 stale _x3 0 0 3540 3600"}, None),
    "the recorder's disk is full": ({RECORDED: "0+60x20 1200x39"}, "BerthRecorderBehind"),
    "the recorder cannot open its database": ({RECORDED: "0x60"}, "BerthRecorderBehind"),
}


def test_the_rules_are_valid_and_read_only_what_berth_exports(promtool):
    promtool("check", "rules", "--lint-fatal", ALERTS)
    for rule in RULES:
        assert not unknown_names(rule["expr"], " ".join(rule["annotations"].values())), rule["alert"]


def test_each_trouble_fires_its_own_alert_and_no_other(promtool):
    assert {alert for _, alert in CASES.values() if alert} == {rule["alert"] for rule in RULES}
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [
                {"series": key, "values": values} for key, values in (HEALTHY | changes).items() if values
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "60m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for name, (changes, alert) in CASES.items()
    ]
    promtool("test", "rules", "cases", cases={"rule_files": [str(ALERTS)], "tests": tests})


def test_the_counters_that_alerts_read_exist_before_their_first_event():
    assert FAILED_BINDS in generate_latest(metrics.BINDS).decode()
    assert BROKEN in generate_latest(metrics.EVICTIONS).decode()
