"""Which pods get a claim and a type, and which stand-ins are made for those that wait."""

import asyncio
import json

import msgspec
import pytest

from berth.cache.autoscaling.demand import demand_of
from berth.model.node_rules import Requirement
from berth.scheduler.autoscaling import stand_ins
from berth.scheduler.autoscaling.stand_ins import StandInKeeper
from berth.translate.admission.rules import admit
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from berth.translate.objects.selectors import selects
from berth.translate.workloads.spec.gpu_claim import CLAIMS_GPUS, claim_of
from berth.translate.workloads.spec.node_constraints import node_rules
from tests.agents import IN_POOL, agent_node
from tests.build import H100, cell, node, on_tpus, pod, team
from tests.command import berth
from tests.world import World

GKE, AWS, PRODUCT = "cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name", "nvidia.com/gpu.product"
AGENTS = (Requirement("pool", "In", ("agents",)),)
STOCK = {"nodeSelector": {"pool": "stock"}}
GPU = "nvidia.com/gpu"


def admitted(world, manifest):
    item = from_document(manifest, Pod)
    return admit(item, None, world.cluster.admission_facts(), unique=item.metadata.name).pod


def create(world, *manifests):
    for each in manifests:
        each["metadata"] |= {"uid": each["metadata"]["name"], "creationTimestamp": world.stamp()}
    world.apply(*({"kind": "Pod", **msgspec.to_builtins(admitted(world, each))} for each in manifests))


def gang(name, pods, gpus, **options):
    return [pod(f"{name}-{n}", gpus, gang=name, gang_size=pods, **options) for n in range(pods)]


def accepts(item, labels):
    rules = node_rules(item if isinstance(item, Pod) else from_document(item, Pod))
    return any(selects(term, labels) for term in rules.affinity or [()])


class Server:
    """Keeps the stand-ins, and has the Events that are put in `refused`."""

    def __init__(self, world):
        self.pods, self.refused, self.writes = {}, set(), 0
        self.keeper = StandInKeeper(self, world.cluster)
        self._world = world

    async def request(self, method, path, body=None, **_):
        if path.endswith("selfsubjectreviews"):
            answer = {"status": {"userInfo": {"username": "admin"}}}
        elif path.endswith("/events"):
            answer = {"metadata": {}, "items": [{"involvedObject": {"uid": uid}} for uid in self.refused]}
        elif method == "GET":
            answer = {"metadata": {}, "items": list(self.pods.values())}
        elif method == "POST":
            body["metadata"] |= {"uid": body["metadata"]["name"], "creationTimestamp": stand_ins.timestamp()}
            answer = self.pods[body["metadata"]["name"]] = body
        elif method == "PATCH":
            answer = self.pods[path.split("/")[-2]].update(body)
        else:
            answer = self.pods.pop(path.split("/")[-1])
        self.writes += method != "GET" and "pods" in path
        return json.dumps(answer).encode()

    def settle(self):
        for _ in range(12):
            asyncio.run(self.keeper._reconcile(demand_of(self._world.cluster)))
        return list(self.pods.values())


def gpus_of(pods):
    return [int(each["spec"]["containers"][0].get("resources", {}).get("limits", {}).get(GPU, 0)) for each in pods]


def mixed(**agent_spec):
    host, inventory = agent_node("agent", 2)
    return World(host | {"spec": agent_spec}, inventory, node("stock", model="NVIDIA-L4", labels={"pool": "stock"}))


@pytest.mark.parametrize(
    ("manifest", "has_claim"),
    [
        (pod("either", 1), True),
        (pod("share", gpu_memory="10Gi"), True),
        (pod("too-large-anywhere", 16), True),
        (pod("other-type", 1, gpu_type="L4"), False),
        (pod("type-with-no-nodes", 1, gpu_type="A100"), False),
        (pod("other-pool", 1, spec=STOCK), False),
        (pod("pool-with-no-nodes", 1, spec={"nodeSelector": {"pool": "empty"}}), False),
        (pod("too-large-for-the-agent", 8), False),
    ],
    ids=lambda each: each["metadata"]["name"] if isinstance(each, dict) else "",
)
def test_a_pod_that_can_use_only_device_plugin_nodes_has_no_claim(manifest, has_claim):
    item = admitted(mixed(), manifest)
    assert bool(claim_of(item)) == (CLAIMS_GPUS in item.metadata.labels) == has_claim


def test_a_type_with_no_nodes_gets_a_claim_if_it_could_come_with_the_agent():
    world = World(*agent_node("agent", 2), agent_nodes=AGENTS)
    create(world, pod("p", 1, gpu_type="L4"))
    assert claim_of(world.cluster.pods.by_uid["p"].pod)
    (made,) = Server(world).settle()
    nodes = {GKE: "nvidia-l4"}, {GKE: "nvidia-l4", "pool": "agents"}, {GKE: "nvidia-tesla-t4"}
    assert [accepts(made, labels) for labels in nodes] == [True, False, False]


def test_a_cordon_does_not_cost_a_pod_its_claim_and_a_pools_own_taint_does():
    assert claim_of(admitted(mixed(unschedulable=True), pod("p", 1)))
    assert not claim_of(admitted(mixed(taints=[{"key": "theirs", "effect": "NoSchedule"}]), pod("p", 1)))


def test_the_agents_pool_grows_from_no_nodes():
    world = World(node("cpu", 0), agent_nodes=AGENTS)
    assert not claim_of(admitted(world, pod("p", 1, spec=STOCK)))
    create(world, *gang("g", 6, 0, gpu_memory="40Gi"))
    server = Server(world)
    (first,) = server.settle()
    assert (accepts(first, {"pool": "agents"}), accepts(first, {"pool": "cpu"})) == (True, False)
    world.apply(*agent_node("a", 2))
    assert gpus_of(server.settle()) == [0, 0]
    world.apply(*agent_node("b", 2))
    assert (world.runs("g"), server.settle()) == (True, [])


@pytest.mark.parametrize(
    ("wanted", "right", "wrong"),
    [
        (
            "H100",
            [{GKE: "nvidia-h100-80gb"}, {AWS: "h100"}, {PRODUCT: "H100-NEW"}, {}],
            [{GKE: "nvidia-l4"}, {AWS: "t4"}],
        ),
        (H100, [{GKE: "nvidia-h100-mega-80gb", PRODUCT: H100}], [{PRODUCT: "NVIDIA-H200"}]),
        ("A100-80GB", [{GKE: "nvidia-a100-80gb"}, {AWS: "a100"}], [{GKE: "nvidia-tesla-a100"}]),
        ("A100-3g.40gb", [{GKE: "nvidia-a100-80gb"}], [{AWS: "a10g"}]),
        ("L4,T4", [{AWS: "l4"}, {AWS: "t4"}], [{AWS: "l40s"}]),
        ("80GB", [{AWS: "h100"}, {AWS: "a100"}], []),
    ],
)
def test_a_type_that_has_no_nodes_rules_out_the_other_models(wanted, right, wrong):
    item = admitted(World(), pod("p", 1, gpu_type=wanted))
    assert [accepts(item, labels) for labels in (*right, *wrong)] == [True] * len(right) + [False] * len(wrong)


def test_stand_ins_follow_the_queue_and_a_restart_keeps_them():
    host, inventory = agent_node("agent", 2)
    host["metadata"]["labels"]["karpenter.sh/nodepool"] = "agents"
    world = World(host, inventory)
    create(
        world, pod("running", 2), *gang("g", 3, 2, cpu=4), *gang("incomplete", 3, 1)[1:], pod("l4", 1, gpu_type="L4")
    )
    server = Server(world)
    made = server.settle()
    assert gpus_of(made) == [2, 2, 2]
    assert made[0]["spec"]["containers"][0]["resources"]["limits"]["cpu"] == "4000m"
    assert [accepts(made[0], {"karpenter.sh/nodepool": pool}) for pool in ("stock", "agents")] == [True, False]
    world.restart()
    server.keeper, server.writes = StandInKeeper(server, world.cluster), 0
    assert (server.settle(), server.writes) == (made, 0)
    world.finish("g")
    assert server.settle() == []


def test_a_refusal_turns_to_the_agents_pool_and_a_second_causes_no_churn(monkeypatch):
    monkeypatch.setattr(stand_ins, "_REFUSAL_SECONDS", 0)
    world = World(*agent_node("agent", 2))
    create(world, *(pod(f"p{n}", 1, spec=IN_POOL) for n in range(5)))
    server = Server(world)
    assert gpus_of(server.settle()) == [1, 1, 1]
    server.refused |= server.pods.keys()
    assert gpus_of(server.settle()) == [0, 0]
    server.refused |= server.pods.keys()
    server.settle()
    server.writes = 0
    assert (len(server.settle()), server.writes) == (3, 0)


def test_pods_that_could_share_an_agents_node_ask_for_one_whether_or_not_they_name_its_model():
    world = World(*agent_node("agent", 2))
    create(world, pod("running", 2))
    create(world, pod("typed", gpu_memory="40Gi", gpu_type="H100"), pod("untyped", gpu_memory="40Gi"))
    (made,) = Server(world).settle()
    assert [accepts(made, {PRODUCT: model}) for model in (H100, "NVIDIA-L4")] == [True, False]


def test_a_plan_of_a_dump_leaves_stand_ins_out():
    world = World(*agent_node("agent", 2))
    create(world, *gang("g", 2, 2))
    dump = [node("stock"), *Server(world).settle(), pod("real", 1)]
    done = berth("plan", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": dump}))
    assert (len(dump), "real" in done.stdout, "stand-in" in done.stdout) == (4, True, False)


def test_a_backlog_is_asked_for_in_part_and_a_large_gang_whole():
    world = World(*agent_node("agent", 2))
    create(world, *(pod(f"p{n}", 1) for n in range(200)), *gang("g", 150, 2))
    asked = gpus_of(Server(world).settle())
    assert (asked.count(1), asked.count(2)) == (128, 150)


def vision(*guarantees, **spec):
    return team("vision", *guarantees, namespaces=["default"], **spec)


@pytest.mark.parametrize("limits", [{}, {"H100": 0}])
def test_a_gang_asks_for_the_whole_of_as_many_cells_as_it_needs(limits):
    guarantee = cell(16, count=3, nodeSelector={"pool": "reserved"})
    world = World(
        node("l4", model="NVIDIA-L4"), vision(guarantee, cell(8, gpuType="A100"), borrowing={"limits": limits})
    )
    options = {"gpu_type": "H100"} | ({} if limits else {"capacity": "guaranteed"})
    world.apply(node("spot", labels={"cloud.google.com/gke-spot": "true"}))
    create(world, *gang("a", 1, 8, **options), *gang("b", 1, 8, **options))
    made = Server(world).settle()
    assert gpus_of(made) == [8, 8]
    right = {"pool": "reserved", PRODUCT: H100}
    wrong = [right | each for each in ({"pool": "any"}, {PRODUCT: "NVIDIA-L4"}, {"karpenter.sh/capacity-type": "spot"})]
    assert [accepts(made[0], each) for each in (right, *wrong)] == [True, False, False, False]


def test_a_gang_that_would_fill_its_lost_cell_asks_for_the_nodes_itself():
    world = World(node("a"), node("b"), vision(cell(16)))
    world.delete("Node", "a", "b")
    create(world, *gang("g", 2, 8, capacity="guaranteed", gpu_type="H100"))
    demand = demand_of(world.cluster)
    assert (len(demand.ask_directly), demand.needs) == (1, [])
    keeper, first = Server(world).keeper, world.cluster.pods.by_uid["g-0"]
    keeper.review()
    reason = world.cluster.engine.why(first.gang)
    assert (reason.more_nodes_would_help, keeper.qualify(first.pod, reason).more_nodes_would_help) == (False, True)
    # A spot node looks like room for one of its pods, so stand-ins take over.
    world.apply(node("spot", labels={"cloud.google.com/gke-spot": "true"}))
    assert (demand_of(world.cluster).ask_directly, gpus_of(Server(world).settle())) == (set(), [8, 8])


@pytest.mark.parametrize(
    "waiting",
    [gang("too-large", 3, 8, capacity="guaranteed"), gang("other-type", 1, 8, capacity="guaranteed", gpu_type="L4")],
)
def test_no_node_is_added_for_a_gang_that_its_cells_could_not_hold(waiting):
    world = World(vision(cell(16)))
    create(world, *waiting)
    demand = demand_of(world.cluster)
    assert (demand.needs, demand.ask_directly) == ([], set())


def test_no_node_is_added_while_the_cells_are_only_busy():
    world = World(node("a"), vision(cell(8)))
    create(world, pod("first", 8, capacity="guaranteed"), pod("second", 8, capacity="guaranteed"))
    assert Server(world).settle() == []


def test_a_lost_slice_is_asked_for_by_its_shape():
    world = World(vision({"tpuType": "v4-16"}))
    world.apply(*gang("g", 2, 0, capacity="guaranteed", spec=on_tpus()))
    made = Server(world).settle()
    assert [each["spec"]["containers"][0]["resources"]["limits"] for each in made] == [{"google.com/tpu": "4"}] * 2
    assert (accepts(made[0], on_tpus()["nodeSelector"]), accepts(made[0], on_tpus("2x2x4")["nodeSelector"])) == (
        True,
        False,
    )
