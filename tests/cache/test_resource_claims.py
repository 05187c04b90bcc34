"""Claims and quarantine, fed to a live cluster's model one object at a time."""

from copy import deepcopy

import pytest

from berth.cache.cluster import Cluster
from berth.engine.cycle.decisions import Start
from berth.model.errors import BadInput
from berth.translate.admission.rules import admit
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from berth.translate.objects.settings import Settings
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.spec.gpu_claim import claim_of, claim_status, new_claim
from tests import claims as dra
from tests.agents import agent_node, device_names
from tests.build import cell, container, node, plan, pod, team

TYPES = {kind.__name__: kind for kind in KINDS}
GIB = 2**30


class Live:
    def __init__(self, *manifests):
        self.cluster = Cluster(Settings())
        self.put(*manifests)

    def put(self, *manifests):
        for manifest in manifests:
            self.cluster.put(from_document(manifest, TYPES[manifest["kind"]]))

    def create(self, manifest):
        """As the API server would store it, after the webhook."""
        item = from_document(manifest, Pod)
        item = admit(item, None, self.cluster.admission_facts(), unique=item.metadata.name).pod
        item.metadata.uid = item.metadata.name
        self.cluster.put(item)
        return item

    def decide(self, now=0):
        starts = [each for each in self.cluster.decide(now) if isinstance(each, Start)]
        self.cluster.engine.validate()
        return {assignment.uid: assignment for start in starts for assignment in start.assignments}

    def why(self, uid):
        return str(self.cluster.engine.why(self.cluster.pods.by_uid[uid].gang))

    def reject(self, name, now, reason="UnexpectedAdmissionError", message="Pod was rejected: GPU is lost"):
        """Whether the pod found a place, to be rejected there."""
        item = self.create(pod(name, 1, spec={"tolerations": [{"operator": "Exists"}]}))
        if assignment := self.decide(now).get(name):
            item.spec.node_name, item.status.phase = assignment.node, "Failed"
            item.status.reason, item.status.message = reason, message
            self.cluster.put(item)
        self.cluster.drop(item)
        self.decide(now)
        return bool(assignment)


def claim(name, host, devices, user="someone", driver="gpu.berth.dev", config=(), **more):
    results = [{"request": "r", "driver": driver, "pool": host, "device": each, **more} for each in devices]
    allocation = {"devices": {"results": results, "config": list(config)}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name, "uid": f"uid-of-{name}"},
        "status": {"allocation": allocation, "reservedFor": [{"uid": user}]},
    }


def running(name, gpus, host, **berth_annotations):
    claims = {"resourceClaims": [{"name": "berth-gpus", "resourceClaimName": f"berth-{name}"}]}
    manifest = pod(name, gpus, on=host, spec=claims, **berth_annotations)
    manifest["metadata"]["uid"] = name
    return manifest


def devices_by_container(item, devices):
    status = claim_status(item, "n", devices, 0)
    results = status["allocation"]["devices"]["results"]
    assert {each["request"] for each in results} == {r["name"] for r in new_claim(item)["spec"]["devices"]["requests"]}
    return {
        each.name: "".join(r["device"] for use in each.resources.claims for r in results if r["request"] == use.request)
        for each in (*item.spec.init_containers, *item.spec.containers)
    }


def test_containers_that_run_together_get_different_gpus_and_init_containers_lend_theirs():
    spec = {
        "initContainers": [container("early", 4), container("side", 1, restartPolicy="Always"), container("late", 2)],
        "containers": [container("one", 1), container("logs"), container("two", 2)],
    }
    live = Live(*agent_node("n"))
    item = live.create(pod("p", spec=spec))
    assert len(live.decide()["p"].gpus) == 4
    assert devices_by_container(item, "abcd") == {
        "early": "abcd",
        "side": "a",
        "late": "bc",
        "one": "b",
        "logs": "",
        "two": "cd",
    }


def test_a_pod_whose_claim_kubernetes_would_refuse_is_refused_when_it_is_created():
    def with_init_containers(*counts):
        inits = [container(f"init{count}", count) for count in counts]
        return pod("p", spec={"initContainers": inits, "containers": [container("a", 8), container("b", 8)]})

    live = Live(*agent_node("n", 16))
    assert claim_of(live.create(with_init_containers(16, 8)))
    with pytest.raises(BadInput, match="add up to 36"):
        live.create(with_init_containers(16, 4))


def test_a_share_that_no_container_asks_for_goes_to_all_of_them():
    spec = {"initContainers": [container("fetch")], "containers": [container("a"), container("b")]}
    item = Live(*agent_node("n")).create(pod("p", gpu_memory="10Gi", spec=spec))
    assert devices_by_container(item, "x") == {"fetch": "x", "a": "x", "b": "x"}


def test_a_skus_gpus_are_claimed_too():
    skus = [{"name": "one", "gpus": 1, "cpu": "1", "memory": "1Gi"}]
    live = Live(*agent_node("n"), team("t", namespaces=["default"], skus=skus))
    assert devices_by_container(live.create(pod("p", sku="one", sku_count=2)), "ab") == {"main": "ab"}


def test_only_gpu_pods_get_a_claim_and_only_where_there_are_agents():
    agents = Live(*agent_node("n"))
    assert claim_of(agents.create(pod("gpu", 1))) == "berth-gpu"
    assert claim_of(agents.create(pod("cpu", cpu=1))) is None
    assert claim_of(Live(node("stock")).create(pod("gpu", 1))) is None


def test_pods_still_get_a_claim_while_a_restarted_kubelet_has_deleted_the_inventory():
    host, _ = agent_node("n")
    host["status"]["conditions"].append({"type": "BerthAgentOffersGPUs", "status": "True"})
    assert claim_of(Live(host).create(pod("p", 1)))


def offering(name, gpus, status="True"):
    host, inventory = agent_node(name, gpus)
    host["status"]["conditions"].append({"type": "BerthAgentOffersGPUs", "status": status})
    return host, inventory


def test_a_kubelets_restart_evicts_nobody_and_costs_no_gang_its_guarantee():
    host, inventory = offering("a", 4)
    live = Live(host, inventory, team("t", cell(4), namespaces=["default"]), running("own", 4, "a", devices="0,1,2,3"))
    live.decide()
    live.put(*offering("b", 4), running("other", 4, "b", devices="0,1,2,3", capacity="opportunistic"))
    live.create(pod("next", 4, capacity="guaranteed"))
    assert not list(live.cluster.decide(0))
    live.cluster.drop(from_document(inventory, TYPES["ResourceSlice"]))
    assert not [*live.cluster.decide(1), *live.cluster.decide(30)]
    live.put(inventory)
    assert not list(live.cluster.decide(1000))
    assert "own" in live.cluster.engine._seat_map.seat_of


@pytest.mark.parametrize(("status", "now"), [("True", 60), ("False", 0)])
def test_a_deleted_slice_stands_for_a_minute_at_most_and_not_once_the_agent_withdraws(status, now):
    host, inventory = offering("n", 1)
    live = Live(host, inventory)
    live.cluster.drop(from_document(inventory, TYPES["ResourceSlice"]))
    live.decide(0)
    live.put(offering("n", 1, status)[0])
    live.decide(now)
    assert not live.cluster.engine.nodes["n"].devices.gpus


def test_a_copy_of_a_running_pod_gets_a_claim_of_its_own():
    copy = running("original", 1, None)
    copy["metadata"]["name"] = "copy"
    item = Live(*agent_node("n")).create(copy)
    assert [each.resource_claim_name for each in item.spec.resource_claims] == ["berth-copy"]


def test_a_gpu_pod_without_a_claim_never_goes_to_an_agents_node():
    live = Live(*agent_node("n"), pod("p", 1), pod("cpu", cpu=1))
    assert list(live.decide()) == ["default/cpu"]
    assert "`berth webhook` gave a claim" in live.why("default/p")
    live.put(node("stock"))
    assert live.decide()["default/p"].node == "stock"


@pytest.mark.parametrize("claim_first", [True, False])
def test_someone_elses_claim_counts_as_used_until_it_is_released(claim_first):
    host, inventory = agent_node("n", 2)
    theirs = claim("theirs", "n", [device_names(inventory)[0]])
    live = Live(theirs if claim_first else host)
    live.decide()
    live.put(host, inventory, theirs)
    live.create(pod("a", 1))
    live.create(pod("b", 1))
    assert {uid: assignment.gpus for uid, assignment in live.decide().items()} == {"a": (1,)}
    live.put({**theirs, "status": {}})
    assert live.decide()["b"].gpus == (0,)


@pytest.mark.parametrize("harmless", [{"adminAccess": True}, {"driver": "gpu.nvidia.com"}])
def test_a_monitors_claim_or_another_drivers_takes_nothing(harmless):
    host, inventory = agent_node("n", 1)
    live = Live(host, inventory, claim("theirs", "n", device_names(inventory).values(), **harmless))
    live.create(pod("p", 1))
    assert live.decide()["p"].gpus == (0,)


def test_a_plan_counts_claims_too():
    host, inventory = agent_node("n", 2)
    assert plan(host, inventory, claim("theirs", "n", [device_names(inventory)[0]]), pod("p", 1))["p"].gpus == (1,)


def test_after_a_restart_the_claim_overrides_edited_annotations():
    host, inventory = agent_node("n", 2)
    share = {"opaque": {"driver": "gpu.berth.dev", "parameters": {"memory": "60Gi"}}}
    own = claim("berth-p", "n", [device_names(inventory)[1]], user="p", config=[share])
    live = Live(host, inventory, own, running("p", 0, "n", devices="0", gpu_memory="1Gi"))
    live.decide()
    (assignment,) = live.cluster.engine._cluster.assignments.values()
    assert (assignment.gpus, assignment.requirements.gpus.memory) == ((1,), 60 * GIB)


def test_a_pod_keeps_its_card_when_a_reboot_renumbers_it():
    host, inventory = agent_node("n", 2)
    own = claim("berth-p", "n", [device_names(inventory)[1]], user="p")
    live = Live(host, inventory, team("t", cell(1), namespaces=["default"]), own, running("p", 1, "n", devices="1"))
    live.decide()
    swapped = deepcopy(inventory)
    for device in swapped["spec"]["devices"]:
        device["attributes"]["index"]["int"] ^= 1
    live.put(swapped)
    live.create(pod("q", 1))
    assert live.decide()["q"].gpus == (1,)


@pytest.mark.parametrize(("held", "free"), [((0, 2), [0, 2]), ((0,), [0, 1, 2]), ((1, 3), [1])])
def test_pods_keep_their_other_cards_when_a_lost_one_leaves_the_count(held, free):
    host, inventory = agent_node("n", 4)
    own = claim("berth-p", "n", [device_names(inventory)[index] for index in held], user="p")
    live = Live(host, inventory, own, running("p", len(held), "n", devices=",".join(map(str, held))))
    live.decide()
    _, fewer = agent_node("n", 3)
    for device, was in zip(fewer["spec"]["devices"], list(device_names(inventory).values())[1:], strict=True):
        device["name"] = was
    live.put(fewer)
    for n in range(4):
        live.create(pod(f"q{n}", 1))
    assert sorted(gpu for assignment in live.decide().values() for gpu in assignment.gpus) == free


def test_the_agents_clique_is_an_nvlink_domain():
    manifests = []
    for name, clique in (("a", "x.1"), ("b", "y.1"), ("c", "x.1")):
        host, inventory = agent_node(name)
        for device in inventory["spec"]["devices"]:
            device["attributes"]["clique"] = {"string": clique}
        manifests += [host, inventory]
    gang = [pod(f"p{n}", 8, gang="g", gang_size=2, require_topology="nvlink-domain") for n in range(2)]
    assert {each.node for each in plan(*manifests, *gang).values()} == {"a", "c"}


def test_each_quarantine_is_twice_as_long_until_the_node_has_behaved():
    live = Live(node("n"))
    assert [live.reject(f"a{n}", now=0) for n in range(4)] == [True, True, True, False]
    assert [live.reject(f"b{now}", now) for now in (59, 60, 179, 180, 419)] == [False, True, False, True, False]
    assert [message.split()[5] for _, message in live.cluster.quarantine.notices] == ["60", "120", "240"]
    assert [live.reject(f"c{n}", now=1100) for n in range(4)] == [True, True, True, False]


def test_rejections_that_are_far_apart_or_the_pods_own_fault_quarantine_nothing():
    live = Live(node("n"))
    assert all(live.reject(f"rare{n}", now=400 * n) for n in range(5))
    assert all(live.reject(f"own{n}", 9000, "SysctlForbidden") for n in range(5))
    assert all(live.reject(f"hog{n}", 9000, "Evicted", "The node was low on resource") for n in range(5))


def test_pods_that_name_their_own_node_cannot_quarantine_it():
    live = Live(node("n"))
    for n in range(5):
        greedy = pod(f"greedy{n}", cpu=999, on="n")
        live.put(greedy, {**greedy, "status": {"phase": "Failed", "reason": "OutOfcpu"}})
    assert live.reject("p", now=0)


@pytest.mark.parametrize("containers", [1, 2])
def test_the_claim_of_shares_on_one_card_leaves_their_assignment_as_it_was(containers):
    live = Live(*agent_node("n"))
    spec = {"containers": [container(f"c{n}", 1) for n in range(containers)]}
    item = live.create(pod("p", gpu_memory="10Gi", spec=spec))
    placed = live.decide()["p"]
    assert placed.gpus == placed.gpus[:1] * containers

    item = deepcopy(item)
    item.spec.node_name = "n"
    live.cluster.put(item)
    before, offered = live.cluster.pods.assignment("p"), live.cluster.nodes.devices("n")
    written = new_claim(item) | {"status": claim_status(item, "n", [offered[gpu] for gpu in placed.gpus], 10 * GIB)}
    live.put(written)
    live.decide()
    assert live.cluster.pods.assignment("p") == before


def test_one_pod_has_the_agents_gpus_and_another_drivers_device():
    live = Live(*agent_node("a"), dra.device_class(), dra.published("a", dra.devices(1)), dra.claim("nic"))
    assert claim_of(live.create(pod("p", 2, spec=dra.using(claims=["nic"]))))
    assignment = live.decide()["p"]
    assert (len(assignment.gpus), [each.device.name for each in assignment.allocation]) == (2, ["d0"])
    assert live.cluster.pods.assignment("p") == assignment
