"""Berth's resources, as the API server enforces them."""

import msgspec.inspect
import pytest
import yaml

from berth.sandbox.extensions import definitions
from berth.translate.objects.maintenance_window import MaintenanceWindow
from berth.translate.objects.virtual_cluster import VirtualCluster
from tests.live import virtual_cluster

EXAMPLE = """
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {name: vision}
spec:
  namespaces: [vision]
  guarantees:
    - {gpuType: H100, gpus: 32, within: subblock}
    - {gpuType: H100, gpus: 8, within: node, count: 2}
    - {gpuType: V100, gpus: 2, within: NVLINK}
    - {gpuType: L4, gpus: 16, nodeSelector: {pool: serving}, tolerations: []}
    - {tpuType: v5p-128}
  skus:
    - {name: small, gpus: 1, cpu: 4, memory: 40Gi}
    - {name: wide, gpus: 1, cpu: 8, memory: 40Gi, memoryLimit: 120Gi}
    - {name: notebook, gpuMemory: 10Gi, cpu: 2, memory: 8Gi, memoryLimit: host}
    - {name: odd, gpuMemory: 3gb, cpu: 0.5, memory: 1073741824, memoryLimit: 1.5 GiB}
    - {name: tiny, cpu: 500m}
  borrowing: {limits: {H100: 16}, weight: 1, maxPriority: 100}
  lending: {limits: {H100: 8}}
"""


def declared(schema):
    if "properties" in schema:
        return {name: declared(field) for name, field in schema["properties"].items()}
    return declared(schema["items"]) if "items" in schema else None


def read(kind):
    match kind:
        case msgspec.inspect.StructType(fields=fields):
            return {field.encode_name: read(field.type) for field in fields}
        case msgspec.inspect.ListType(item_type=inner) | msgspec.inspect.UnionType(types=[inner, _]):
            return read(inner)
    return None


@pytest.mark.parametrize("kind", [VirtualCluster, MaintenanceWindow])
def test_it_declares_exactly_the_fields_that_berth_reads_and_writes(kind):
    (definition,) = (each for each in definitions() if each["spec"]["names"]["kind"] == kind.KIND)
    fields = read(msgspec.inspect.type_info(kind))
    schema = declared(definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"])
    assert schema | {"metadata": None} == fields | {"metadata": None}


def test_a_full_spec_is_stored_as_written(cluster):
    cluster.kubectl("apply", "-f", "-", stdin=EXAMPLE)
    assert cluster.get("vc", "vision")["spec"] == yaml.safe_load(EXAMPLE)["spec"]


def test_mistakes_are_refused_at_apply(cluster):
    def refusal(*guarantees, **spec):
        return cluster.refusal(virtual_cluster("bad", "team", *guarantees, **spec))

    assert "give either gpus or tpuType" in refusal({"gpuType": "H100"})
    assert "unknown field" in refusal({"gpus": 8, "witihn": "node"})
    assert "greater than or equal to 1" in refusal({"gpus": 0})
    assert "greater than or equal to 0" in refusal(borrowing={"weight": -1})
    assert "less than or equal to 2147483647" in refusal(borrowing={"maxPriority": 2**31})
    assert "greater than or equal to 0" in refusal(lending={"limits": {"H100": -1}})
    assert "Duplicate value" in refusal(skus=[{"name": "a"}, {"name": "a"}])
    for fields, message in [
        ({"memory": "40Gi", "memoryLimit": "8Gi"}, "memoryLimit is below memory"),
        ({"memoryLimit": "host"}, "memoryLimit needs memory"),
        ({"memory": 40}, "under 1 MiB"),
        ({"gpuMemory": "500m"}, "under 1 MiB"),
        ({"cpu": "four"}, "should match"),
        ({"cpu": -1}, "greater than or equal to 0"),
    ]:
        assert message in refusal(skus=[{"name": "a", **fields}])
