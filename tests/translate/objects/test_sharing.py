"""Pods that are alike share their parts and what is read from them. Pods that differ must not."""

import copy

import msgspec
import pytest

from benchmarks.dump_objects import dump
from berth.cache.cluster import Cluster
from berth.translate.objects import names
from berth.translate.objects.core import Node, Pod
from berth.translate.objects.decode import from_json
from berth.translate.objects.settings import Settings
from berth.translate.objects.sharing import with_shared_parts
from tests.build import pod


def decoded(manifest):
    return from_json(msgspec.json.encode(manifest), Node if manifest["kind"] == "Node" else Pod)


def test_sharing_changes_no_value():
    manifests = list(dump(2))
    shared = [with_shared_parts(decoded(each)) for each in manifests]
    assert shared == list(map(decoded, manifests))
    first, second = (each for each in shared if each.metadata.name.startswith("server-"))
    assert first.spec.containers is second.spec.containers


def requirements(manifest):
    cluster = Cluster(Settings(offline=True))
    cluster.put(item := decoded(manifest))
    return cluster.pods.by_uid[item.identity].requirements


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("metadata", {"labels": {"kubernetes.io/os": "windows"}}),
        ("metadata", {"annotations": {"berth.dev/gpu-type": "H100"}}),
        ("spec", {"nodeSelector": {"pool": "a"}}),
        ("spec", {"overhead": {"cpu": "1"}}),
        ("spec", {"resources": {"requests": {"cpu": "77"}}}),
        ("spec", {"resourceClaims": [{"name": names.CLAIM, "resourceClaimName": "a"}]}),
        ("status", {"nodeAllocatableResourceClaimStatuses": [{"resources": {"cpu": "3"}}]}),
    ],
)
def test_a_pod_does_not_get_the_requirements_of_one_that_is_nearly_the_same(part, change):
    usual = pod("a", 1)
    other = copy.deepcopy(usual)
    other.setdefault(part, {}).update(change)
    assert requirements(usual) != requirements(other)
