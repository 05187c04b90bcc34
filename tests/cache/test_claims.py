"""Other drivers' claims over time, and what the binder is told to write for them."""

import pytest

from berth.cache.claims.writes import abandoned, rival_of, writes_for
from berth.engine.cycle.decisions import Start
from berth.translate.objects.decode import from_document
from berth.translate.objects.resource_claims import ResourceClaim
from tests.build import cell, container, node, pod, team
from tests.claims import (
    ClaimWorld,
    allocated,
    claim,
    device,
    device_class,
    devices,
    nvidia,
    published,
    request,
    taint_rule,
    template,
    using,
    wanted,
)
from tests.world import World

NVIDIA = "gpu.nvidia.com"


def one_node(offered, *more):
    return ClaimWorld(node("a", 0), device_class(), published("a", offered), *more)


def gpu_world(*hosts):
    cluster = (each for host in hosts for each in (node(host, 0), nvidia(host)))
    return ClaimWorld(*cluster, device_class(NVIDIA), template("t", request(of=NVIDIA, count=4)), team("own", cell(4)))


def test_a_pod_waits_until_its_own_claim_has_been_made():
    world, waiting = one_node(devices(1), template("t")), pod("p-0", spec=using("t"))
    World.apply(world, waiting)
    assert "has yet to be made from template t" in world.why("p")
    [made] = world.make_claims(waiting)
    meta = made["metadata"]
    World.apply(world, waiting, made | {"metadata": meta | {"ownerReferences": []}})
    assert "was made for another pod" in world.why("p")
    world.apply(made | {"metadata": meta | {"deletionTimestamp": world.stamp()}})
    assert "is being deleted" in world.why("p")
    world.apply(made)
    assert world.devices("p-0-t") == ["a/d0"]


def test_a_pod_starts_when_its_class_and_devices_appear():
    world = ClaimWorld(node("a", 0), template("t"))
    world.submit("p", gpus=0, spec=using("t"))
    world.apply(device_class())
    world.apply(published("a", devices(1)), taint_rule("r"))
    assert not world.runs("p")
    world.delete("DeviceTaintRule", "r")
    assert world.runs("p")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("where", [{}, {"allNodes": True}])
def test_devices_are_in_use_until_the_claim_is_cleared(restarts, where):
    world = ClaimWorld(node("a", 0), node("b", 0), device_class(), published("a", devices(1), **where), template("t"))
    world.submit("p", gpus=0, spec=using("t"))
    world.submit("q", gpus=0, spec=using("t"))
    world.finish("p")
    if restarts:
        world.restart()
    assert not world.runs("q")
    world.clear_claims()
    assert world.runs("q")


@pytest.mark.parametrize("restarts", [False, True])
def test_an_owner_evicts_once_and_keeps_its_place_while_the_victims_claim_is_cleared(restarts):
    world = gpu_world("a", "b")
    for name in ("x", "y"):
        world.submit(name, gpus=0, spec=using("t"))
    if restarts:
        world.restart()
    world.apply(template("t", request(of=NVIDIA, count=4), namespace="own"))
    world.submit("owner", gpus=0, namespace="own", spec=using("t"))
    nominated = world.cluster.engine.nominated_node("owner-0")
    world.let_victims_go()
    world.wait(5)
    assert world.cluster.engine.nominated_node("owner-0") == nominated is not None
    world.clear_claims()
    assert (len(world.victims()), world.nodes("owner"), world.guaranteed("owner")) == (1, [nominated], True)
    world.restart()
    assert world.guaranteed("owner")
    assert world.cluster.tenants.status("own").used == 4


def test_a_pod_keeps_its_gpus_if_its_claim_is_seen_to_be_cleared_before_its_end_is():
    world = gpu_world("a")
    world.apply(template("t", request(of=NVIDIA, count=2), namespace="own"))
    world.submit("owner", 2, gpus=0, namespace="own", spec=using("t"))
    world.delete("ResourceClaim", "owner-0-t")
    assert (world.guaranteed("owner"), world.cluster.tenants.status("own").used) == (True, 4)


def test_a_higher_priority_evicts_for_a_device_that_is_no_gpu():
    world = one_node(devices(1), template("t"))
    world.submit("low", gpus=0, spec=using("t"))
    world.submit("high", gpus=0, priority=9, spec=using("t"))
    world.let_victims_go()
    world.clear_claims()
    assert (world.victims(), world.runs("high")) == (["low"], True)


def test_nobody_is_evicted_for_a_claim_that_another_pod_would_keep():
    world = one_node(devices(1), template("t"), claim("c"))
    world.submit("low", gpus=0, spec=using(claims=["c"]))
    world.submit("top", gpus=0, priority=99, spec=using(claims=["c"]))
    assert world.writes["top-0"].claims[0].allocation is None
    world.submit("high", gpus=0, priority=9, spec=using("t"))
    assert world.victims() == []
    world.finish("top")
    world.clear_claims()
    assert world.victims() == ["low"]


def test_a_slice_that_is_gone_for_a_moment_moves_no_cell():
    world = gpu_world("a")
    world.apply(template("t", request(of=NVIDIA, count=4), namespace="own"))
    world.submit("owner", gpus=0, namespace="own", spec=using("t"))
    world.delete("ResourceSlice", f"a-{NVIDIA}")
    world.wait(1)
    world.wait(30)
    assert world.guaranteed("owner")
    world.wait(40)
    assert world.cluster.tenants.status("own").unseated == 4
    world.apply(nvidia("a"))
    assert world.guaranteed("owner")


def test_an_allocation_or_an_unchanged_slice_rebuilds_no_layout():
    world = gpu_world("a", "b")
    layout = world.cluster.engine.free_view.layout
    world.submit("p", gpus=0, spec=using("t"))
    again = nvidia("a")
    again["spec"]["pool"]["generation"] = 2
    world.apply(again, node("b", 0))
    assert world.runs("p")
    assert world.cluster.engine.free_view.layout is layout


def test_the_allocation_has_all_that_drivers_and_controllers_read():
    def config(word, **more):
        return {"opaque": {"driver": "example.com", "parameters": {"word": word}}, **more}

    fields = {"allowMultipleAllocations": True, "bindingConditions": ["Up"], "bindingFailureConditions": ["Down"]}
    tolerations = [{"key": "hot", "operator": "Exists", "tolerationSeconds": 5}]
    small = wanted(capacity={"requests": {"memory": "1Gi"}}, tolerations=tolerations)
    options = [{"name": "large", **wanted(count=2)}, {"name": "small", **small}]
    configs = [config("lost", requests=["r/large"]), config("won", requests=["r"]), config("all")]
    world = one_node([device("d", {"memory": "4Gi"}, fields)], device_class(config=[config("class")]))
    world.apply(template("t", {"name": "r", "firstAvailable": options}, config=configs))
    world.submit("p", gpus=0, spec=using("t"))
    result = {"request": "r/small", "driver": "example.com", "pool": "a", "device": "d", "shareID": ""}
    result |= {"tolerations": tolerations, "consumedCapacity": {"memory": "1Gi"}}
    result |= {"bindingConditions": ["Up"], "bindingFailureConditions": ["Down"]}
    written = [config("class", source="FromClass", requests=["r/small"])]
    written += [each | {"source": "FromClaim"} for each in configs[1:]]
    assert world.writes["p-0"].claims[0].allocation == {
        "devices": {"results": [result], "config": written},
        "nodeSelector": allocated({}, "a")["status"]["allocation"]["nodeSelector"],
    }


def test_extended_resources_get_one_claim_with_a_request_for_each_container():
    world = ClaimWorld(node("a", 0), nvidia("a"), device_class(NVIDIA, extendedResourceName="nvidia.com/gpu"))
    spec = {"initContainers": [container("setup", 1)], "containers": [container("x", 2), container("y", 1)]}
    world.submit("p", spec=spec)
    extended = world.writes["p-0"].extended
    mappings = {each["containerName"]: each["requestName"] for each in extended.request_mappings}
    assert mappings == {"x": "container-1-request-0", "y": "container-2-request-0", "setup": "container-2-request-0"}
    assert [each["exactly"]["count"] for each in extended.manifest["spec"]["devices"]["requests"]] == [2, 1]
    world.restart()
    world.submit("q", gpus=2)
    world.submit("r", gpus=1)
    assert (world.runs("q"), world.devices("r-0-extended")) == (False, ["a/gpu-3"])


def test_nothing_is_written_for_a_device_that_has_been_tainted_since():
    world = one_node(devices(1), claim("c"))
    world.store(pod("p", spec=using(claims=["c"])))
    assert isinstance(world.cluster.decide()[0], Start)
    world.apply(taint_rule("r"))
    reason = writes_for(world.cluster.claims, world.cluster.pods.by_uid["default/p"].pod, "a")
    assert "has lost the devices" in str(reason)


def test_a_rival_is_a_claim_that_overbooks_a_device_its_capacity_or_its_counters():
    def rivals(offered, theirs, ours, **spec):
        world = ClaimWorld(node("a", 0), published("a", offered, **spec))
        for name, result in (("theirs", theirs), ("ours", ours)):
            manifest = allocated(claim(name), "a", "d0")
            manifest["status"]["allocation"]["devices"]["results"][0] |= result
            world.cluster.put(from_document(manifest, ResourceClaim))
        return rival_of(world.cluster.claims, "default", "ours")

    assert rivals(devices(2), {}, {}) == "default/theirs"
    assert rivals(devices(2), {"device": "d1"}, {}) is rivals(devices(2), {"adminAccess": True}, {}) is None
    shared = devices(1, capacity={"rate": "5"}, more={"allowMultipleAllocations": True})
    two, three = ({"shareID": "x", "consumedCapacity": {"rate": amount}} for amount in "23")
    assert (rivals(shared, two, three), rivals(shared, three, three)) == (None, "default/theirs")
    counters = {"counters": {"n": {"value": "1"}}}
    parts = devices(2, more={"consumesCounters": [{"counterSet": "s", **counters}]})
    assert rivals(parts, {"device": "d1"}, {}, sharedCounters=[{"name": "s", **counters}]) == "default/theirs"


def test_a_claim_that_was_allocated_for_a_pod_which_still_waits_is_abandoned():
    claims = allocated(claim("c"), "a", "d0", users=["p-0"]), allocated(claim("d"), "a", "d1", users=["p-0", "other"])
    world = one_node(devices(2), *claims)
    world.submit("p", gpus=0, cpu=999, spec=using(claims=["c", "d"]))
    assert abandoned(world.cluster.pods, world.cluster.engine) == {"p-0"}


def test_a_gang_that_lacks_a_device_which_all_nodes_reach_starts_when_one_is_freed():
    hosts = (node(name, 0, cpu=1) for name in "abc")
    world = ClaimWorld(*hosts, device_class(), published("p", devices(2), allNodes=True), template("t"))
    world.submit("first", gpus=0, cpu=1, spec=using("t"))
    world.submit("g", 2, gpus=0, cpu=1, spec=using("t"))
    assert "not for those of the whole gang" in world.why("g")
    world.finish("first")
    world.clear_claims()
    assert sorted(world.devices("g-0-t") + world.devices("g-1-t")) == ["p/d0", "p/d1"]


def test_a_worker_keeps_its_placeholders_devices_until_its_claim_is_made():
    worker = pod("w", spec=using("t"))["spec"]
    spec = {"replicas": 1, "startupPolicy": "LeaderReady", "leaderWorkerTemplate": {"size": 2}}
    spec["leaderWorkerTemplate"]["workerTemplate"] = {"spec": worker}
    world = one_node(devices(2), template("t"), {"kind": "LeaderWorkerSet", "metadata": {"name": "s"}, "spec": spec})

    def member(name, index):
        labels = {"name": "s", "group-index": "0", "worker-index": str(index)}
        return pod(name, labels={f"leaderworkerset.sigs.k8s.io/{k}": v for k, v in labels.items()}, spec=using("t"))

    world.apply(member("s-0", 0))
    world.submit("other", gpus=0, spec=using("t"))
    World.apply(world, late := member("s-0-1", 1))
    assert (world.devices("s-0-t"), world.runs("other"), late["spec"].get("nodeName")) == (["a/d0"], False, None)
    world.apply(late)
    assert (world.devices("s-0-1-t"), world.runs("other")) == (["a/d1"], False)


def test_a_failed_member_is_replaced_in_its_guarantee():
    world = gpu_world("a")
    world.apply(template("t", request(of=NVIDIA, count=2), namespace="own"))
    world.submit("owner", 2, gpus=0, namespace="own", spec=using("t"))
    world.delete("Pod", "owner-1")
    world.apply(pod("owner-2", gang="owner", gang_size=2, namespace="own", spec=using("t")))
    world.clear_claims()
    assert (world.devices("owner-2-t"), world.guaranteed("owner")) == (["a/gpu-2", "a/gpu-3"], True)
    assert world.victims() == []


@pytest.mark.parametrize("licences", [1, 2])
def test_nobody_is_evicted_for_a_gang_that_would_still_lack_a_device_which_all_nodes_reach(licences):
    world = ClaimWorld(node("a"), node("b"), device_class(), published("p", devices(licences), allNodes=True))
    world.apply(template("t"))
    world.submit("low", 2, gpus=8)
    world.submit("high", 2, gpus=8, priority=9, spec=using("t"))
    world.apply(node("c", 0))
    world.let_victims_go()
    assert (world.victims(), world.runs("high")) == ((["low"], True) if licences == 2 else ([], False))


@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.parametrize("claims_come_last", [False, True])
def test_a_pod_whose_gpus_a_class_serves_keeps_its_guarantee_over_a_restart(gpus, claims_come_last):
    served = device_class(NVIDIA, extendedResourceName="nvidia.com/gpu")
    world = ClaimWorld(node("a", 0), nvidia("a"), served, team("own", cell(4)))
    world.submit("owner", gpus=gpus, namespace="own")
    made = world.objects.pop(("ResourceClaim", "owner-0-extended")) if claims_come_last else None
    world.restart()
    world.apply(*filter(None, [made]))
    assert (world.guaranteed("owner"), world.cluster.tenants.status("own").used) == (True, gpus)


def shared_gpus():
    world = gpu_world("a")
    world.apply(claim("c", request(of=NVIDIA, count=4)), template("t", request(of=NVIDIA, count=4), namespace="own"))
    return world


@pytest.mark.parametrize("gangs", ["x", "xyz"])
def test_an_owner_reclaims_gpus_from_all_who_share_their_claim_and_from_whoever_comes_to_share_it(gangs):
    world = shared_gpus()
    for name in gangs:
        world.submit(name, gpus=0, spec=using(claims=["c"]))
    world.submit("owner", gpus=0, namespace="own", spec=using("t"))
    assert sorted(world.victims()) == list(gangs)
    world.submit("again", gpus=0, spec=using(claims=["c"]))
    assert "which is being reclaimed" in world.why("again")
    world.let_victims_go()
    assert not world.runs("again")
    world.clear_claims()
    assert (world.guaranteed("owner"), world.runs("again")) == (True, False)
    world.finish("owner")
    world.clear_claims()
    assert world.runs("again")


def test_gpus_that_several_gangs_share_are_as_safe_as_the_highest_priority_among_them():
    world = shared_gpus()
    world.apply(template("t", request(of=NVIDIA, count=4)))
    for name, priority in (("low", 0), ("top", 99)):
        world.submit(name, gpus=0, priority=priority, spec=using(claims=["c"]))
    world.submit("high", gpus=0, priority=9, spec=using("t"))
    assert world.victims() == []


def test_gpus_stay_guaranteed_when_another_of_the_teams_pods_shares_their_claim():
    world = gpu_world("a")
    world.apply(claim("c", request(of=NVIDIA, count=4), namespace="own"))
    for name in "yx":
        world.submit(name, gpus=0, namespace="own", spec=using(claims=["c"]))
    assert world.cluster.tenants.status("own").used == 4
    world.finish("y")
    world.clear_claims()
    assert (world.guaranteed("x"), world.cluster.tenants.status("own").used) == (True, 4)


def test_a_drivers_cards_are_not_given_out_where_a_device_plugin_gives_them_out_too():
    world = gpu_world("a")
    world.apply(node("both", 4), nvidia("both"), team("own", cell(4), borrowing={"limits": {"H100": 0}}))
    world.apply(template("t", request(of=NVIDIA, count=4), namespace="own"))
    world.submit("plain", gpus=4)
    for name in "xy":
        world.submit(name, gpus=0, namespace="own", spec=using("t"))
    assert (world.nodes("plain"), world.nodes("x"), world.nodes("y")) == (["both"], ["a"], [None])
    assert "node both: the cards of gpu.nvidia.com are passed over" in str(
        list(world.cluster.nodes.claimable.passed_over())
    )


def test_an_owner_reclaims_a_card_from_an_instance_that_is_cut_on_demand():
    def uses(slots):
        return {"consumesCounters": [{"counterSet": "card", "counters": {"slots": {"value": str(slots)}}}]}

    card = device("gpu-0", {"memory": "80Gi"}, uses(7), type="gpu", productName="NVIDIA H100 80GB HBM3")
    part = device("gpu-0-mig", {"memory": "10Gi"}, uses(1), type="mig", profile="1g.10gb")
    counters = [{"name": "card", "counters": {"slots": {"value": "7"}}}]
    world = ClaimWorld(node("a", 0), published("a", [card, part], NVIDIA, sharedCounters=counters))
    of_type = f"device.attributes['{NVIDIA}'].type == '%s'"
    world.apply(device_class(NVIDIA), team("own", cell(1)), template("mig", request(of=NVIDIA, where=of_type % "mig")))
    world.apply(template("t", request(of=NVIDIA, where=of_type % "gpu"), namespace="own"))
    world.submit("part", gpus=0, spec=using("mig"))
    world.submit("owner", gpus=0, namespace="own", spec=using("t"))
    world.let_victims_go()
    world.clear_claims()
    assert (world.victims(), world.guaranteed("owner")) == (["part"], True)
