import json

import pytest

from berth.cache.cluster import Cluster
from berth.translate.objects.core import Node, Pod
from berth.translate.objects.decode import from_document, from_json, trimmed
from berth.translate.objects.settings import Settings
from tests.build import node, on_tpus, pod

_RULE = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone", "labelSelector": {}}]}
_SPEC = {"affinity": {"podAntiAffinity": _RULE}, "volumes": [{"ephemeral": {}}, {"projected": {"a": 1}}], **on_tpus()}


@pytest.mark.parametrize(
    ("manifest", "kind"), [(pod("a", 1, gang="g", gang_size=2, spec=_SPEC), Pod), (node("n", unschedulable=True), Node)]
)
def test_a_trimmed_object_reads_the_same(manifest, kind):
    manifest["metadata"]["managedFields"] = [{"manager": "kubelet"}]
    whole = json.dumps(manifest).encode()
    assert b"kubelet" not in trimmed(whole, kind)
    assert from_json(trimmed(whole, kind), kind) == from_json(whole, kind)


def test_an_unreadable_object_is_left_for_its_reader_to_report():
    data = b'{"spec": {"containers": 3}}'
    assert trimmed(data, Pod) == data


def test_a_heartbeat_keeps_the_layout_and_one_copy_of_the_labels():
    cluster = Cluster(Settings())
    cluster.put(from_document(node("n"), Node))
    cluster.sync()
    ledger = cluster.engine._cluster
    layout = ledger.layout
    cluster.put(from_document(node("n"), Node))
    cluster.sync()
    assert ledger.layout is layout
    assert ledger.nodes["n"].labels is cluster.nodes.labels_of("n")
