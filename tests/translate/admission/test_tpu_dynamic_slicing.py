"""Pods that ask GKE for a part of a node pool, or for several pools joined into one slice."""

import pytest

from berth.model.errors import BadInput
from berth.translate.admission.rules import admit_for_another_scheduler
from berth.translate.admission.tpu.mutate import TpuFacts
from berth.translate.admission.tpu.validate import check_tpu_workload
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from berth.translate.workloads.operators.ray import RayCluster
from tests.build import job, nodes_of, plan, tpu_slice
from tests.tpus import V6E, V7X, group, ray_cluster, tpu_spec, worker

SHAPE, TOPOLOGY = "cloud.google.com/gke-tpu-slice-topology", "cloud.google.com/gke-tpu-topology"


def sliced(template, shape):
    template["metadata"]["annotations"][SHAPE] = shape
    if not template["spec"]["nodeSelector"][TOPOLOGY]:
        del template["spec"]["nodeSelector"][TOPOLOGY]


def sliced_job(shape, selected, accelerator):
    made = job("j", 2, spec=tpu_spec(selected, accelerator))
    sliced(made["spec"]["template"], shape)
    return made


@pytest.mark.parametrize(("shape", "selected", "accelerator"), [("2x2x2", "", V7X), ("2x4", "4x4", V6E)])
def test_berths_own_pods_wait_and_name_the_annotation(shape, selected, accelerator):
    nodes = [tpu_slice(pool, selected or "4x4x4", accelerator)[0] for pool in "ab"]
    planned = plan(*nodes, sliced_job(shape, selected, accelerator))
    assert nodes_of(planned) == [None, None]
    assert SHAPE in planned["j-0"].reason


def test_an_annotation_that_repeats_the_selector_asks_for_a_whole_slice():
    nodes = [tpu_slice("a", accelerator=V7X)[0], *tpu_slice("b", accelerator=V7X)]
    assert nodes_of(plan(*nodes, sliced_job("2x2x2", "2x2x2", V7X))) == ["b-0", "b-1"]


def test_pools_that_gke_has_joined_are_one_slice():
    nodes = [tpu_slice(pool, accelerator=V7X)[0] for pool in "ab"]
    for each in nodes:
        each["metadata"]["labels"]["cloud.google.com/gke-tpu-slice"] = "joined"
    assert nodes_of(plan(*nodes, sliced_job("2x2x2", "2x2x2", V7X))) == ["a-0", "b-0"]


@pytest.mark.parametrize(
    ("shape", "selected", "accelerator", "hosts"),
    [("2x2x2", "", V7X, 2), ("2x4", "4x4", V6E, 2), ("4x4x8", "4x4x8", V7X, 32)],
)
def test_another_schedulers_ray_pods_get_their_identity_and_no_pool(shape, selected, accelerator, hosts):
    workers = group(selected, hosts, accelerator=accelerator, schedulerName="default-scheduler")
    sliced(workers["template"], shape)
    check_tpu_workload(from_document(ray_cluster(workers, scheduler="default-scheduler"), RayCluster))
    admitted = admit_for_another_scheduler(from_document(worker(workers, "w", (0, 1)), Pod), TpuFacts())
    assert (admitted.env["TPU_WORKER_ID"], admitted.env["TPU_WORKER_HOSTNAMES"].count(",") + 1) == ("1", hosts)
    assert admitted.pod.spec.affinity is None


def test_a_shape_of_too_many_hosts_is_refused():
    workers = group("", 2, accelerator=V7X)
    sliced(workers["template"], "999x999x999")
    with pytest.raises(BadInput, match=f"{SHAPE}.*more than 4096"):
        admit_for_another_scheduler(from_document(worker(workers, "w", (0, 1)), Pod), TpuFacts())
