"""TPU workloads through the real admission path. These tests play KubeRay and the JobSet controller."""

import asyncio
import json

import pytest

from berth.kube.api import ApiError, connect
from berth.translate.objects.core import REQUIRED
from tests.build import job, pod, tpu_slice
from tests.live import bound
from tests.operators import POOL, definition, jobset, jobset_pod, ray, ray_pod
from tests.tpus import V6E, env_of, group, headless_service, ray_cluster, tpu_spec, worker

DEFAULT = "default-scheduler"


@pytest.fixture
def cluster(cluster):
    definitions = [definition(kind) for kind in ("RayCluster", "JobSet")]
    cluster.apply(*definitions)
    cluster.kubectl("wait", "--for=condition=Established", *(f"crd/{each['metadata']['name']}" for each in definitions))
    return cluster


def create(cluster, *pods, **params):
    """All at once, and with generated names. Gives each as it was stored, or its refusal."""

    async def create_all():
        async with connect(cluster.kubeconfig) as api:
            return await asyncio.gather(*(create_one(api, each) for each in pods))

    async def create_one(api, manifest):
        metadata = manifest["metadata"] | {"name": "", "generateName": f"{manifest['metadata']['name']}-"}
        path = f"/api/v1/namespaces/{cluster.namespace}/pods"
        try:
            return json.loads(await api.request("POST", path, manifest | {"metadata": metadata}, params=params))
        except ApiError as error:
            return str(error)

    return asyncio.run(create_all())


def placed(cluster, count, prefix=""):
    return cluster.wait(lambda: len(found := bound(cluster, prefix)) == count and found)


def slices(pods):
    """For each TPU_NAME: the pool and the worker ID of each of its hosts."""
    found = {}
    for each in pods:
        pool, env = each["spec"]["nodeName"].rpartition("-")[0], env_of(each)
        found.setdefault(env["TPU_NAME"], []).append((pool, int(env["TPU_WORKER_ID"])))
    return {name: sorted(hosts) for name, hosts in found.items()}


def whole(pool, hosts=2):
    return [(pool, host) for host in range(hosts)]


@pytest.mark.parametrize("indexed", [True, False], ids=["with index labels", "without"])
def test_one_ray_cluster_with_single_host_multi_host_and_multi_slice_groups(cluster, indexed):
    cluster.apply(*tpu_slice("one", "2x2x1"), *tpu_slice("wide", "4x4", V6E), *tpu_slice("a"), *tpu_slice("b"))
    cluster.start_webhook()
    cluster.start_berth()
    groups = [
        group("2x2x1", 1, name="single"),
        group("4x4", 4, name="multi", accelerator=V6E),
        group("2x2x2", 2, 2, name="mega", env={"MEGASCALE_NUM_SLICES": "2"}),
    ]
    owner = ray_cluster(*groups)
    cluster.apply(owner, headless_service("peers"), ray_pod(owner))
    workers = [
        worker(each, "worker", (replica, host) if indexed else None)
        for each in groups
        for replica in range(each["replicas"])
        for host in range(each["numOfHosts"])
    ]
    assert [each for each in create(cluster, *workers) if isinstance(each, str)] == []

    pods = placed(cluster, 9, "worker")
    found = slices(pods)
    assert sorted([found.pop("mega-0"), found.pop("mega-1")]) == [whole("a"), whole("b")]
    assert found == {"single-0": whole("one", 1), "multi-0": whole("wide", 4)}
    assert not any("affinity" in each["spec"] for each in pods)
    named = {each["spec"].get("hostname"): each for each in pods}
    assert named["mega-1-1"]["spec"]["subdomain"] == "peers"
    assert named["mega-1-1"]["metadata"]["labels"].get("replicaIndex") == (None if indexed else "mega-1")
    assert env_of(named["mega-1-1"]) == {
        "MEGASCALE_NUM_SLICES": "2",
        "MEGASCALE_SLICE_ID": "1",
        "MEGASCALE_COORDINATOR_ADDRESS": "mega-0-0.peers",
        "MEGASCALE_PORT": "8081",
        "TPU_WORKER_HOSTNAMES": "mega-1-0.peers,mega-1-1.peers",
        "TPU_WORKER_ID": "1",
        "TPU_NAME": "mega-1",
        "TPU_DEVICE_PLUGIN_HOST_IP": None,
        "TPU_DEVICE_PLUGIN_ADDR": "$(TPU_DEVICE_PLUGIN_HOST_IP):2112",
    }


def test_the_default_scheduler_keeps_replicas_on_their_slices(cluster):
    cluster.apply(*tpu_slice("a"), *tpu_slice("b"))
    cluster.start_webhook()
    term = {"topologyKey": POOL, "labelSelector": {"matchLabels": {"noisy": "yes"}}}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]}
    own = {"podAffinity": preferred, "podAntiAffinity": {REQUIRED: [term]}}
    pair = group("2x2x2", 2, 2, schedulerName=DEFAULT, affinity=own)
    cluster.apply(ray_cluster(pair, scheduler=DEFAULT))
    create(cluster, *[worker(pair, "worker")] * 4)

    pods = placed(cluster, 4)
    assert sorted(slices(pods).values()) == [whole("a"), whole("b")]
    affinity = pods[0]["spec"]["affinity"]
    assert (affinity["podAffinity"].items() > preferred.items(), affinity["podAntiAffinity"][REQUIRED][0]) == (
        True,
        term,
    )


def test_refusals_at_apply_and_what_an_outage_spares(cluster):
    cluster.start_webhook()
    for scheduler in ("berth", DEFAULT):
        assert "write 4" in cluster.refusal(ray_cluster(group(hosts=2, schedulerName=scheduler), scheduler=scheduler))
    assert "the nearest is" in cluster.refusal(jobset("s", 1, 4, 0, spec=tpu_spec("3x3x3")))
    assert "at most 59 characters" in cluster.refusal(ray_cluster(group(name="g" * 60)))
    assert "write 4" in cluster.refusal(job("j", 3, spec=tpu_spec()))
    assert "needs a virtual cluster" in cluster.refusal(jobset("s", 1, 1, sku="small"))
    cluster.apply(ray_cluster(group()))
    assert "write 4" in cluster.refusal(ray_cluster(group(hosts=2)))

    cluster.stop_webhook()
    assert "failed calling webhook" in cluster.refusal(worker(group(schedulerName=DEFAULT), "tpu"))
    plain = json.loads(json.dumps([ray("gpus", 1), jobset("gpus", 1, 1)]).replace('"berth"', f'"{DEFAULT}"'))
    cluster.apply(*plain, ray_pod(plain[0], 0), pod("not-ray", spec=tpu_spec(schedulerName=DEFAULT)))
    cluster.apply(ray_cluster(group(replicas=2)), jobset("theirs", 1, 4, 0, spec=tpu_spec(schedulerName=DEFAULT)))


def test_worker_ids_stay_unique_and_dense_across_two_webhooks(cluster):
    cluster.start_webhook(name="left", only={"via": "left"})
    cluster.start_webhook(name="right", only={"via": "right"})
    big = group("16x16", 64, accelerator=V6E)
    cluster.apply(ray_cluster(big))
    left, right = (worker(big, "worker", labels={"via": side}) for side in ("left", "right"))

    def ids(pods):
        return [each if isinstance(each, str) else int(env_of(each)["TPU_WORKER_ID"]) for each in pods]

    def delete(*hosts):
        for each in cluster.pods():
            if ids([each])[0] in hosts:
                cluster.kubectl("delete", "pod", each["metadata"]["name"])

    def records():
        return json.loads(cluster.kubectl("get", "configmaps", "-l", "ray.io/cluster", "-o", "json"))["items"]

    assert (ids(create(cluster, left, right, dryRun="All")), records()) == ([0, 0], [])
    assert sorted(ids(create(cluster, *[left, right] * 32)), key=str) == sorted(range(64), key=str)
    assert "every TPU worker ID" in create(cluster, left)[0]

    cluster.wait(lambda: not records()[0].get("data"))
    delete(3, 40)
    cluster.stop_webhook("left")
    cluster.start_webhook("--reserve-for=12", name="left", only={"via": "left"})
    # The API server validates a pod after the webhook has seen it.
    assert "restartPolicy" in create(cluster, left | {"spec": left["spec"] | {"restartPolicy": "Sometimes"}})[0]
    cluster.stop_webhook("left")
    assert ids(create(cluster, right)) == [40]
    assert "every TPU worker ID" in create(cluster, right)[0]
    cluster.wait(lambda: ids(create(cluster, right)) == [3])
    assert sorted(ids(cluster.pods())) == list(range(64))


def test_a_two_slice_jobset_passes_over_a_slice_with_a_missing_host(cluster):
    cluster.apply(*tpu_slice("a")[:1], *tpu_slice("b"), *tpu_slice("c"))
    cluster.start_webhook()
    cluster.start_berth()
    tolerations = [{"key": "google.com/tpu", "operator": "Exists"}]
    spec = tpu_spec("2x2x2", hostNetwork=True, dnsPolicy="ClusterFirstWithHostNet", tolerations=tolerations)
    spec["containers"][0] |= {"name": "jax-tpu", "ports": [{"containerPort": 8471}, {"containerPort": 8080}]}
    owner = jobset("xpk", 2, 2, 0, POOL, spec=spec)
    owner["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "multislice-queue", "xpk.google.com/workload": "xpk"}

    cluster.apply(owner, *(jobset_pod(owner, index, 0, subdomain="xpk") for index in range(2)))
    for index, leader in enumerate(placed(cluster, 2)):
        selector = spec["nodeSelector"] | {POOL: leader["spec"]["nodeName"].rpartition("-")[0]}
        cluster.apply(jobset_pod(owner, index, 1, subdomain="xpk", nodeSelector=selector))
    pods = placed(cluster, 4)
    assert sorted(slices(pods).values()) == [whole("b"), whole("c")]
    assert env_of(pods[-1])["TPU_WORKER_HOSTNAMES"] == "xpk-w-1-0.xpk,xpk-w-1-1.xpk"
    cluster.wait(lambda: {each["status"]["phase"] for each in cluster.pods()} == {"Running"})


def test_an_indexed_job_through_its_real_controller(cluster):
    cluster.start_webhook()
    cluster.apply(job("train", 2, spec=tpu_spec("2x2x2", subdomain="peers")))
    pods = cluster.wait(lambda: len(found := cluster.pods()) == 2 and found)
    assert [(each["spec"]["hostname"], env_of(each)["TPU_WORKER_ID"]) for each in pods] == [
        ("train-0", "0"),
        ("train-1", "1"),
    ]
    assert env_of(pods[0])["TPU_WORKER_HOSTNAMES"] == "train-0.peers,train-1.peers"


def test_another_schedulers_dynamic_slice_is_let_through(cluster):
    cluster.start_webhook()
    part = group("4x4", 2, accelerator=V6E, schedulerName=DEFAULT)
    part["template"]["metadata"]["annotations"]["cloud.google.com/gke-tpu-slice-topology"] = "2x4"
    cluster.apply(ray_cluster(part, scheduler=DEFAULT))
    pods = create(cluster, worker(part, "worker"), worker(part, "worker"))
    assert sorted(env_of(each)["TPU_WORKER_ID"] for each in pods) == ["0", "1"]
    assert not any(each["spec"].get("affinity") for each in pods)
