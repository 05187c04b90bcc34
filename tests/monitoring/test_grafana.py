"""The Grafana dashboard's queries, as Prometheus evaluates them."""

import re
from itertools import product

import pytest

from tests.monitoring.shipped import dashboard, exported, unknown_names

QUERIES = [
    (
        re.sub(r"\$(model|virtual_cluster)", ".*", each["expr"]).replace("$__rate_interval", "5m"),
        each.get("legendFormat", ""),
    )
    for panel in dashboard()["panels"]
    for each in panel.get("targets", ())
]


def test_a_misspelt_name_is_found():
    query = 'sum by (modle) (rate(berth_gpus{stat="idle"}[5m])) / berth_gpu + up'
    assert unknown_names(query, "{{pod}}") == {"modle", "stat", "berth_gpu", "up", "pod"}


def test_it_names_only_what_berth_exports_and_leaves_nothing_out():
    for query, legend in QUERIES:
        assert not unknown_names(query, legend), query
    for variable in dashboard()["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in exported()[metric]
    shown = " ".join(query for query, _ in QUERIES)
    assert [name for name in exported() if re.sub("_(bucket|sum)$", "", name) not in shown] == []


@pytest.mark.live
def test_every_query_parses_and_gives_series_with_the_labels_of_its_legend(promtool):
    values = {
        ("berth_gpus", "state"): ["idle", "held", "busy", "failed"],
        ("berth_virtual_cluster_gpus", "state"): ["guaranteed", "used", "borrowed", "unseated"],
    }
    series = [
        name + "{" + ",".join(map('{}="{}"'.format, labels, chosen)) + "}"
        for name, labels in exported().items()
        for chosen in product(*(values.get((name, label), ["1", "+Inf"]) for label in labels))
    ]
    rules = [{"record": f"query{number}", "expr": query} for number, (query, _) in enumerate(QUERIES)]
    checks, found = [], [{"labels": "{}", "value": 1}]
    for rule, (_, legend) in zip(rules, QUERIES, strict=True):
        has_labels = ",".join(f'{label}!=""' for label in re.findall(r"{{(\w+)}}", legend))
        checks.append({"expr": f"group({rule['record']}{{{has_labels}}})", "eval_time": "10m", "exp_samples": found})
    test = {"input_series": [{"series": each, "values": "0+100x10"} for each in series], "promql_expr_test": checks}
    cases = {"rule_files": ["rules"], "tests": [test | {"interval": "1m"}]}
    promtool("test", "rules", "cases", cases=cases, rules={"groups": [{"name": "panels", "rules": rules}]})
