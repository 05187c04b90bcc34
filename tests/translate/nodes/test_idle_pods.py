import json

import pytest

from berth.model.errors import BadInput
from berth.translate.nodes.idle_pods import IDLE_PODS, IdlePods, idle_pods_annotation, read_idle_pods


def test_a_report_is_json_with_kubernetes_times():
    annotations = idle_pods_annotation(IdlePods(3600.7, {"a": 60.2}))
    written = {"observed": "1970-01-01T01:00:00Z", "since": {"a": "1970-01-01T00:01:00Z"}}
    assert json.loads(annotations["berth.dev/idle-pods"]) == written
    assert read_idle_pods(annotations) == IdlePods(3600, {"a": 60})


def test_no_idle_pod_means_no_annotation():
    assert idle_pods_annotation(IdlePods(3600, {})) == {}
    assert read_idle_pods({}) is None


@pytest.mark.parametrize(
    "text", ["", "[]", "\ud800", '{"since": {}}', '{"observed": "2027-01-01T00:00:00", "since": {}}']
)
def test_an_unreadable_report_names_the_annotation(text):
    with pytest.raises(BadInput, match=IDLE_PODS):
        read_idle_pods({IDLE_PODS: text})
