"""What a container's variables say of its cards, once it is admitted."""

import pytest

from berth.translate.admission.rules import admit
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from berth.webhook.hidden_gpus import hide_gpus
from tests.build import container, loaded, node, pod

HIVED = "hivedscheduler.microsoft.com/"
OTHER = {"name": "A", "value": "b"}


def patched_env(manifest):
    admitted = admit(from_document(manifest, Pod), None, loaded(node("n")).cluster.admission_facts()).pod
    return {each["path"]: each["value"] for each in hide_gpus(manifest, admitted)}


@pytest.mark.parametrize("key", ["pod-leaf-cell-isolation", "pod-gpu-isolation"])
@pytest.mark.parametrize("name", ["NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_a_hived_pod_is_not_left_with_an_empty_list_of_cards(name, key):
    cards = {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{HIVED}{key}']"}}}
    main = container(env=[cards, OTHER], resources={"limits": {HIVED + "pod-scheduling-enable": "1"}})
    manifest = pod("p", annotations={HIVED + "pod-scheduling-spec": "leafCellNumber: 2"}, spec={"containers": [main]})
    assert patched_env(manifest) == {"/spec/containers/0/env": [OTHER]}


def test_a_container_with_a_gpu_cannot_name_the_nodes_other_cards():
    among_its_own = {"name": "CUDA_VISIBLE_DEVICES", "value": "0"}
    greedy = container("greedy", 1, env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, among_its_own])
    manifest = pod("p", spec={"containers": [container("plain", 1, env=[OTHER]), greedy]})
    assert patched_env(manifest) == {"/spec/containers/1/env": [among_its_own]}
