"""The KubeRay TPU webhook's worked examples, the absence of its faults, and the same identity for Jobs."""

import json
from pathlib import Path

import pytest
import yaml

from berth.model.errors import BadInput
from berth.translate.admission.rules import admit_for_another_scheduler
from berth.translate.admission.tpu.mutate import TpuFacts
from berth.translate.admission.tpu.worker_ids import WorkerId, next_id
from berth.translate.nodes.tpu_shapes import hosts_per_slice
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from tests.build import container, job, loaded, node, nodes_of, plan, pod, tpu_slice
from tests.command import berth
from tests.operators import POOL, jobset
from tests.tpus import GROUP, V4, V6E, V7X, group, ray_cluster, tpu_spec, worker

S = "test-cluster-headless"
TWO_SLICES = {"MEGASCALE_NUM_SLICES": "2"}
EXAMPLES = Path(__file__).parents[3] / "examples"


def admitted(*manifests):
    """The last pod."""
    return loaded(*manifests).unbound[-1]


def env(pod, position=0):
    return {each.name: each.value for each in pod.spec.containers[position].env}


def existing(its_group, *ids, **options):
    """Pods as admission left them, each given as replica and host."""
    pods = []
    for replica, host in ids:
        name = f"{its_group['groupName']}-{replica}"
        pods.append(worker(its_group, f"{name}-{host}", labels={"replicaIndex": name}, **options))
        pods[-1]["spec"] |= {"hostname": f"{name}-{host}"} if its_group["numOfHosts"] > 1 else {}
    return pods


def full(replica, hosts=4):
    return [(replica, host) for host in range(hosts)]


@pytest.mark.parametrize("replica", [0, 1])
def test_single_host(replica):
    single = group("2x2x1", 1)
    new = admitted(*existing(single, *[(0, 0)][:replica]), worker(single, "new"))
    assert list(env(new).items()) == [
        ("TPU_WORKER_ID", "0"),
        ("TPU_NAME", f"test-group-{replica}"),
        ("TPU_DEVICE_PLUGIN_HOST_IP", ""),
        ("TPU_DEVICE_PLUGIN_ADDR", "$(TPU_DEVICE_PLUGIN_HOST_IP):2112"),
    ]
    assert new.spec.containers[0].env[2].value_from == {"fieldRef": {"fieldPath": "status.hostIP"}}
    assert (new.spec.hostname, new.spec.subdomain, new.spec.affinity) == ("", "", None)
    assert new.metadata.labels["replicaIndex"] == f"test-group-{replica}"


@pytest.mark.parametrize(
    ("taken", "replica", "host"),
    [
        pytest.param([], 0, 0, id="first"),
        pytest.param(full(0, 3), 0, 3, id="last"),
        pytest.param(full(0), 1, 0, id="second replica"),
        pytest.param([*full(0), (1, 0)], 1, 1, id="second replica's second host"),
        pytest.param([(0, 3), (0, 0), (0, 1)], 0, 2, id="replaced"),
        pytest.param([*full(0, 3), *full(1)], 0, 3, id="replaced, of two replicas"),
        pytest.param([*full(0), *full(2)], 1, 0, id="gap between replicas"),
    ],
)
def test_multi_host(taken, replica, host):
    new, name = admitted(*existing(group(), *taken), worker(group(), "new")), f"test-group-{replica}"
    assert (env(new)["TPU_WORKER_ID"], env(new)["TPU_NAME"]) == (str(host), name)
    assert env(new)["TPU_WORKER_HOSTNAMES"] == f"{name}-0.{S},{name}-1.{S},{name}-2.{S},{name}-3.{S}"
    assert (new.spec.hostname, new.spec.subdomain, new.metadata.labels["replicaIndex"]) == (f"{name}-{host}", S, name)
    assert new.spec.affinity is None


def test_each_group_and_each_cluster_counts_from_zero():
    other = group("2x2x2", 2, name="another-worker-group")
    before = [*existing(group(), *full(0)), *existing(other, (0, 0), cluster="elsewhere")]
    new = admitted(*before, worker(other, "new"))
    assert (env(new)["TPU_WORKER_ID"], env(new)["TPU_NAME"]) == ("0", "another-worker-group-0")
    assert (new.spec.hostname, new.spec.subdomain) == ("another-worker-group-0-0", S)


def test_groups_of_four_by_four_and_three_by_two():
    groups = group(replicas=4), group("2x2x2", 2, 3, name="small")
    pods = [
        worker(each, f"{each['groupName']}-{n}")
        for each, size in zip(groups, (16, 6), strict=True)
        for n in range(size)
    ]
    assert [each.spec.hostname for each in loaded(*pods).unbound] == [
        *(f"test-group-{replica}-{host}" for replica in range(4) for host in range(4)),
        *(f"small-{replica}-{host}" for replica in range(3) for host in range(2)),
    ]


@pytest.mark.parametrize("replica", [0, 1])
def test_multi_slice_with_index_labels(replica):
    new = admitted(worker(group(env=TWO_SLICES), "new", (replica, 0)))
    assert list(env(new).items())[1:4] == [
        ("MEGASCALE_SLICE_ID", str(replica)),
        ("MEGASCALE_COORDINATOR_ADDRESS", f"test-group-0-0.{S}"),
        ("MEGASCALE_PORT", "8081"),
    ]
    assert "replicaIndex" not in new.metadata.labels


def test_v7x():
    v7x = group("2x2x2", 2, accelerator=V7X, chips=2, containers=2, env=TWO_SLICES)
    v7x["template"]["spec"]["containers"].insert(0, container("sidecar"))
    first = admitted(worker(v7x, "new", (0, 0)))
    assert env(first) == {}
    assert [env(first, 2)[name] for name in ("TPU_WORKER_ID", "TPU_PROCESS_PORT", "MEGASCALE_PORT")] == [
        "1",
        "8472",
        "8082",
    ]
    assert env(first, 2)["MEGASCALE_COORDINATOR_ADDRESS"] == f"test-group-0-0.{S}:8081"
    last = plan(worker(v7x, "new", (1, 1)))["new"].env
    assert (last["TPU_WORKER_ID"], last["TPU_PROCESS_PORT"]) == ("2", "8471")
    assert last["TPU_PROCESS_ADDRESSES"] == (
        f"test-group-1-0.{S}:8471,test-group-1-0.{S}:8472,test-group-1-1.{S}:8471,test-group-1-1.{S}:8472"
    )


@pytest.mark.parametrize(
    ("topology", "chips", "hosts"), [("2x2x1", 4, 1), ("2x2x4", 4, 4), ("2x4", 4, 2), ("2x4", 8, 1), ("4x4", 4, 4)]
)
def test_hosts_per_slice(topology, chips, hosts):
    assert hosts_per_slice(from_document({"spec": tpu_spec(topology, chips=chips)}, Pod).spec) == hosts


def test_the_subdomain_is_the_services_real_name():
    cluster = "extremely-long-raycluster-name-to-be-truncated"
    manifest = worker(group(), "new", (0, 0), cluster)
    assert admitted(manifest).spec.subdomain == f"{cluster}-headless"
    short = "mely-long-raycluster-name-to-be-truncated-headless"
    new = admit_for_another_scheduler(from_document(manifest, Pod), TpuFacts(service=short)).pod
    assert new.spec.subdomain == short
    assert env(new)["TPU_WORKER_HOSTNAMES"].startswith(f"test-group-0-0.{short},")


@pytest.mark.parametrize(
    ("name", "value", "stands"),
    [
        ("TPU_NAME", "mine", True),
        ("TPU_NAME", "", False),
        ("TPU_NAME", {"fieldRef": {"fieldPath": "metadata.name"}}, False),
        ("TPU_DEVICE_PLUGIN_HOST_IP", {"fieldRef": {"fieldPath": "status.podIP"}}, True),
        ("TPU_WORKER_HOSTNAMES", "a,b", True),
        ("TPU_WORKER_HOSTNAMES", "localhost", False),
        ("TPU_PROCESS_ADDRESSES", "localhost:8471", False),
        ("TPU_WORKER_ID", "7", True),
        ("TPU_WORKER_ID", "0", False),
    ],
)
def test_a_users_value_stands_unless_it_is_a_placeholder(name, value, stands):
    new = plan(worker(group(accelerator=V7X, env={name: value}), "new", (0, 1)))["new"]
    assert (name not in new.env) is stands


@pytest.mark.parametrize(
    ("change", "host"),
    [({"status": {"phase": "Failed"}}, "0"), ({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}, "1")],
)
def test_a_failed_pod_frees_its_id_and_a_terminating_one_keeps_it(change, host):
    (old,) = existing(group(), (0, 0))
    old |= {key: old.get(key, {}) | part for key, part in change.items()}
    assert env(admitted(old, worker(group(), "new")))["TPU_WORKER_ID"] == host


def test_a_single_host_that_is_created_again_gets_the_same_name():
    single = group("2x2x1", 1)
    new = env(admitted(*existing(single, (0, 0), (2, 0)), worker(single, "new")))
    assert (new["TPU_WORKER_ID"], new["TPU_NAME"]) == ("0", "test-group-1")


def test_no_id_is_out_of_range():
    assert next_id({WorkerId(*each) for each in full(0)}, 4, replicas=1) is None
    assert next_id({WorkerId(*each) for each in full(2, 3)}, 4, replicas=1) == (2, 3)
    with pytest.raises(BadInput, match="set numOfHosts to 4"):
        admitted(worker(group(), "new", (0, 4)))


def test_two_containers_never_share_an_id():
    new = admitted(worker(group(chips=2, containers=2), "new", (0, 1)))
    assert [env(new, position)["TPU_WORKER_ID"] for position in (0, 1)] == ["2", "3"]
    assert env(new, 1)["TPU_PROCESS_ADDRESSES"].split(",")[3] == f"test-group-0-1.{S}:8472"


def test_single_host_slices_are_given_no_coordinator_that_does_not_resolve():
    result = loaded(node("n"), ray_cluster(group("2x2x1", 1, 2, env=TWO_SLICES)))
    assert env(result.unbound[-1])["MEGASCALE_SLICE_ID"] == "1"
    assert "MEGASCALE_COORDINATOR_ADDRESS" not in env(result.unbound[-1])
    assert ["must set MEGASCALE_COORDINATOR_ADDRESS" in note for note in result.notes] == [True]


@pytest.mark.parametrize(("index", "key"), [(None, "replicaIndex"), ((0, 0), "ray.io/worker-group-replica-name")])
def test_slice_affinity_names_the_cluster_and_a_label_that_the_pod_has(index, key):
    new = admit_for_another_scheduler(from_document(worker(group(), "new", index), Pod), TpuFacts()).pod
    terms = [*new.spec.affinity.pod_affinity.required, *new.spec.affinity.pod_anti_affinity.required]
    own, cluster = [new.metadata.labels[key]], ["test-cluster"]
    assert [[(e.key, e.operator, e.values) for e in term.label_selector.match_expressions] for term in terms] == [
        [(key, "In", own), ("ray.io/cluster", "In", cluster)],
        [(key, "NotIn", own), ("ray.io/cluster", "In", cluster)],
        [("ray.io/cluster", "NotIn", cluster), (key, "Exists", [])],
    ]
    assert [(term.topology_key, bool(term.namespace_selector)) for term in terms] == [(POOL, False)] * 2 + [
        (POOL, True)
    ]


def test_a_host_without_an_index_label_is_ranked_by_its_hostname():
    pair = group("2x2x2", 2)
    planned = plan(node("head", 0), *tpu_slice("a"), ray_cluster(pair), *existing(pair, (0, 1), (0, 0)))
    assert [planned[f"{GROUP}-0-{host}"].rank for host in (0, 1)] == [1, 2]


@pytest.mark.parametrize("indexed", [True, False])
def test_the_pods_that_a_ray_cluster_lacks_fill_its_gaps(indexed):
    pair, ids = group("2x2x2", 2, 3), [(0, 0), (0, 1), (2, 1)]
    present = [worker(pair, f"old-{r}-{h}", (r, h)) for r, h in ids] if indexed else existing(pair, *ids)
    names = [each.spec.hostname for each in loaded(ray_cluster(pair), *present).unbound if each.spec.hostname]
    assert sorted(names) == [f"{GROUP}-{replica}-{host}" for replica in range(3) for host in range(2)]


def test_an_indexed_job_of_two_slices():
    nodes = [*tpu_slice("a"), *tpu_slice("b")]
    planned = plan(*nodes, job("j", 4, spec=tpu_spec("2x2x2", env=TWO_SLICES, subdomain="svc")))
    assert nodes_of(planned) == ["a-0", "a-1", "b-0", "b-1"]
    assert planned["j-3"].env == {
        "MEGASCALE_SLICE_ID": "1",
        "MEGASCALE_COORDINATOR_ADDRESS": "j-0.svc",
        "MEGASCALE_PORT": "8081",
        "TPU_WORKER_HOSTNAMES": "j-2.svc,j-3.svc",
        "TPU_WORKER_ID": "1",
        "TPU_NAME": "j-1",
        "TPU_DEVICE_PLUGIN_HOST_IP": "<status.hostIP>",
        "TPU_DEVICE_PLUGIN_ADDR": "$(TPU_DEVICE_PLUGIN_HOST_IP):2112",
    }


def test_a_job_keeps_whatever_was_set_and_is_told_of_the_service_that_it_needs():
    own = {"TPU_WORKER_ID": {"fieldRef": {"fieldPath": "metadata.name"}}, "TPU_WORKER_HOSTNAMES": "localhost"}
    result = loaded(node("n"), job("j", 2, spec=tpu_spec("2x2x2", env=own)))
    assert not set(own) & set(result.env["default/j-1"])
    assert result.notes == ["j has no subdomain, so its hosts need a headless Service named j"]


@pytest.mark.parametrize(("network", "subdomain"), [({}, "s"), ({"subdomain": "net"}, "net")])
def test_a_jobset(network, subdomain):
    owner = jobset("s", 2, 2, 0, POOL, spec=tpu_spec("2x2x2", env=TWO_SLICES))
    owner["spec"]["network"] = network
    last = plan(owner)["s-w-1-1"].env
    assert (last["TPU_NAME"], last["TPU_WORKER_ID"], last["MEGASCALE_SLICE_ID"]) == ("s-w-1", "1", "1")
    assert last["TPU_WORKER_HOSTNAMES"] == f"s-w-1-0.{subdomain},s-w-1-1.{subdomain}"
    assert last["MEGASCALE_COORDINATOR_ADDRESS"] == f"s-w-0-0.{subdomain}"


def test_other_pods_get_a_toleration_and_no_identity():
    planned = plan(*tpu_slice("a", "2x2x1"), pod("p", spec=tpu_spec("2x2x1")))
    assert (planned["p"].node, planned["p"].env) == ("a-0", {})


def test_a_multi_host_job_without_indexes_is_told_that_it_gets_no_identity():
    def notes(topology, **options):
        return "".join(loaded(node("n"), job("j", 2, indexed=False, spec=tpu_spec(topology, **options))).notes)

    assert "set completionMode: Indexed" in notes("2x2x2")
    assert notes("2x2x1") == notes("2x2x2", env={"TPU_WORKER_ID": "$(OWN)"}) == ""


def test_only_tpu_containers_keep_their_environment():
    manifest = pod("p", spec={"containers": [container(env=[{"name": "A", "value": "1"}])]})
    assert from_document(manifest, Pod).spec.containers[0].env == []


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (ray_cluster(group("2x2x1", 2)), r"\[0\].numOfHosts: 2 will not do, as 2x2x1 is 1 host of 4 chips; write 1"),
        (ray_cluster(group(hosts=0)), "write 4"),
        (ray_cluster(group(hosts=2, replicas=0)), "write 4"),
        (ray_cluster(group("2x3x3")), "no topology '2x3x3'; the nearest is 2x2x4"),
        (ray_cluster(group("big")), "no topology 'big'"),
        (ray_cluster(group("")), "add the shape of its slice"),
        (ray_cluster(group(name="g" * 60)), f"at most 59 characters, such as '{'g' * 59}'"),
        (ray_cluster(group(name="tpuGroup")), "write 'tpugroup'"),
        (ray_cluster(group(), name="c" * 55), "at most 53 characters"),
        (job("j", 6, spec=tpu_spec()), "spec.parallelism: 6 is not a whole number of slices.*; write 8"),
        (job("j" * 62, 4, spec=tpu_spec()), "at most 61 characters"),
        (jobset("s", 2, 3, 0, spec=tpu_spec()), r"replicatedJobs\[0\].template: spec.parallelism.*; write 4"),
        (jobset("s" * 58, 2, 4, 0, spec=tpu_spec()), "at most 57 characters"),
        (ray_cluster(group("2x2x2", 2, chips=8)), "google.com/tpu comes to 8.*ask for 4$"),
        (ray_cluster(group("2x4", 2, accelerator=V6E, chips=1)), "ask for 4 or 8$"),
        (job("j", 4, spec=tpu_spec(), job_spec={"completions": 8}), "must run at once; write 8"),
        (job("j", 4, spec=tpu_spec(), gang_size=1), "would split a slice.*write 4"),
        (pod("p", spec=tpu_spec("4x5", V6E)), "the nearest is 4x4"),
        (pod("p", spec=tpu_spec("999x999", "tpu-next")), "ask for all the chips of a host"),
    ],
)
def test_refusals_give_a_value_that_works(manifest, message):
    with pytest.raises(BadInput, match=message):
        loaded(manifest)


def test_a_group_name_leaves_room_for_the_autoscaler():
    owner = ray_cluster(group(name="g" * 59) | {"maxReplicas": 20})
    assert loaded(owner).unbound
    owner["spec"]["enableInTreeAutoscaling"] = True
    with pytest.raises(BadInput, match="at most 58 characters"):
        loaded(owner)


def test_a_refusal_is_exit_status_two(tmp_path):
    (tmp_path / "ray.json").write_text(json.dumps(ray_cluster(group(hosts=3))))
    done = berth("plan", tmp_path / "ray.json")
    assert (done.returncode, done.stderr.endswith("write 4\n")) == (2, True)


@pytest.mark.parametrize(
    ("file", "topology", "accelerator"),
    [("v4-singlehost", "2x2x1", V4), ("v4-multihost", "2x2x2", V4), ("v6e-16", "4x4", V6E)],
)
def test_kuberays_samples(data, file, topology, accelerator):
    sample = yaml.safe_load((data / f"manifests/kuberay-tpu-{file}.yaml").read_text())
    nodes = tpu_slice("a", topology, accelerator)
    head, *workers = plan(node("cpu", 0, more={"ephemeral-storage": "1Ti"}), *nodes, sample).values()
    assert (head.node, head.env) == ("cpu", {})
    assert [(each.node, each.env["TPU_WORKER_ID"], each.env["TPU_NAME"]) for each in workers] == [
        (f"a-{host}", str(host), "tpu-group-0") for host in range(len(nodes))
    ]


def test_the_examples():
    done = berth("plan", EXAMPLES / "tpu-cluster.yaml", EXAMPLES / "tpu-jobs.yaml", "-o", "json")
    assert (done.returncode, done.stderr) == (0, "")
    pods = [each for each in json.loads(done.stdout)["pods"] if each["env"]]
    assert [(each["env"]["TPU_NAME"], each["env"]["TPU_WORKER_ID"], each["node"]) for each in pods] == [
        ("train-0", "0", "v5p-a-0"),
        ("train-0", "1", "v5p-a-1"),
        ("learners-0", "0", "v5p-b-0"),
        ("learners-0", "1", "v5p-b-1"),
        ("samplers-0", "0", "v6e-0"),
    ]
