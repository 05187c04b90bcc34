"""The dashboard and the alert rules, and the metrics that Berth's programs define."""

import json
import re
from importlib import import_module

import yaml
from prometheus_client.metrics import MetricWrapperBase

from berth.agent.usage.exports import pod_metrics
from berth.sandbox.chart import CHART

ALERTS = CHART / "monitoring" / "alerts.yaml"
DASHBOARD = CHART / "monitoring" / "grafana-dashboard.json"

RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]

_MODULES = "scheduler.metrics", "webhook.server", "webhook.certificate", "recorder.recording", "agent.usage.watchdog"


def dashboard():
    return json.loads(DASHBOARD.read_text())


def exported():
    """The labels of each series, by its name."""
    series = {family.name: family._labelnames for family in pod_metrics([], {}, {})}
    for module in _MODULES:
        for metric in vars(import_module(f"berth.{module}")).values():
            if isinstance(metric, MetricWrapperBase):
                suffixes = {"gauge": [""], "counter": ["_total"], "histogram": ["_bucket", "_sum"]}[metric._type]
                series |= {metric._name + each: metric._labelnames + ("le",) * (each == "_bucket") for each in suffixes}
    return series


def unknown_names(query, text=""):
    """The metrics in a query that Berth lacks, and the labels there or in its text that its metrics lack."""
    series, query = exported(), re.sub(r'"[^"]*"|\[[^]]*]', "", query)
    unknown = set()
    for metric, matchers in re.findall(r"(\w+)\{([^}]*)}", query):
        unknown |= set(re.findall(r"\w+", matchers)) - set(series.get(metric, ()))
    # What is left is metrics, the labels to group by, and PromQL's own words. A function has a bracket after it.
    words = set(re.findall(r"\b[a-z_]\w*\b(?!\(| by )", re.sub(r"\{[^}]*}", "", query)))
    words |= set(re.findall(r"\{\{(?: \$labels\.)?(\w+)", text))
    labels = {label for metric in words & series.keys() for label in series[metric]}
    return unknown | (words - series.keys() - labels - {"by", "and", "or", "unless", "bool"})
