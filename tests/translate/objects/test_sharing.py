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
from berth.translate.workloads.operators.job import Job
from tests.build import job, node, plan, pod


def decoded(manifest):
    return from_json(msgspec.json.encode(manifest), {"Node": Node, "Pod": Pod, "Job": Job}[manifest["kind"]])


def test_sharing_changes_no_value():
    manifests = list(dump(2))
    shared = [with_shared_parts(decoded(each)) for each in manifests]
    assert shared == list(map(decoded, manifests))
    first, second = (each for each in shared if each.metadata.name.startswith("server-"))
    assert first.spec.containers is second.spec.containers


def test_the_waiting_pods_of_a_template_share_their_spec_despite_their_tokens_random_names():
    tokens = ({"name": f"kube-api-access-{letter}", "projected": {"sources": []}} for letter in "ab")
    first, second = (with_shared_parts(decoded(pod("a", 1, spec={"volumes": [each]}))).spec for each in tokens)
    assert first.containers is second.containers
    assert first.volumes[0] is second.volumes[0]


def test_like_jobs_share_their_templates_spec():
    manifests = [job(name, 1, gpus, labels={"job-name": name}) for name, gpus in (("a", 1), ("b", 1), ("c", 2))]
    shared = [with_shared_parts(decoded(each)) for each in manifests]
    assert shared == list(map(decoded, manifests))
    assert shared[0].spec.template.spec is shared[1].spec.template.spec


def test_a_pod_keeps_what_is_its_own_and_passes_none_of_it_on():
    own = {
        "nodeName": "n",
        "hostname": "h",
        "subdomain": "s",
        "affinity": {"podAffinity": {}},
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}],
        "resourceClaims": [{"name": "c", "resourceClaimName": "c"}],
    }
    statuses = {"conditions": [{"type": "Ready"}]}, {"startTime": "x"}, {"resourceClaimStatuses": [{"name": "c"}]}
    manifests = [pod("a", 7, spec=each) for each in (own, *({key: own[key]} for key in own), {})]
    manifests += [pod("a", 7) | {"status": {"phase": "Unusual", **each}} for each in (*statuses, {})]
    assert [with_shared_parts(decoded(each)) for each in manifests] == list(map(decoded, manifests))


def test_a_plans_defaults_are_not_written_into_a_shared_spec():
    manifest = pod("a", 5)
    usual = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "usual"}}
    plan(node("n"), usual | {"value": 7, "globalDefault": True}, manifest)
    assert with_shared_parts(decoded(manifest)).spec.priority is None


def requirements(manifest):
    cluster = Cluster(Settings(offline=True))
    cluster.put(item := decoded(manifest))
    return cluster.pods.by_uid[item.identity].requirements


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("metadata", {"labels": {"kubernetes.io/os": "windows"}}),
        ("metadata", {"annotations": {"berth.dev/gpu-type": "H100"}}),
        ("metadata", {"annotations": {"berth.dev/gpu-memory": "10Gi"}}),
        ("metadata", {"annotations": {"gpu-fraction": "0.5"}}),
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


def test_nor_those_of_one_that_differs_only_in_its_link_or_in_another_schedulers_count_of_gpus():
    assert requirements(pod("a", 2)) != requirements(pod("a", 2, gpu_link="NVLINK"))
    two, three = (pod("a", annotations={"gpu-fraction": "0.5", "gpu-fraction-num-devices": n}) for n in "23")
    assert (requirements(two).gpus.count, requirements(three).gpus.count) == (2, 3)
