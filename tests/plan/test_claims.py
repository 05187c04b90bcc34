"""Pods' own claims, from files."""

import pytest

from berth.plan.planner import make_plan
from berth.sandbox import nvl72
from berth.views.plan import draw_plan
from tests.agents import agent_node, device_names
from tests.build import cell, container, job, loaded, node, nodes_of, plan, pod, team, topo
from tests.claims import (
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

NVIDIA = "gpu.nvidia.com"
OWN = "device.attributes['example.com']"
TOLERANT = {"tolerations": [{"operator": "Exists"}]}


def got(planned):
    return [each["device"] for each in planned.devices]


def one_pod(offered, *requests, more=(), **claim_fields):
    cluster = node("a", 0), device_class(), published("a", offered), *more
    return plan(*cluster, template("t", *requests, **claim_fields), pod("p", spec=using("t")))["p"]


def test_each_pod_of_a_job_gets_devices_of_its_own():
    cluster = node("a", 0), device_class(), published("a", devices(5)), template("t", request("two", count=2))
    result = loaded(*cluster, job("j", 2, spec=using("t")), pod("late", spec=using("t")))
    planned = make_plan(result)
    first, second, late = planned.pods
    assert first.devices[0] == {"claim": "t", "request": "two", "driver": "example.com", "pool": "a", "device": "d0"}
    assert (got(first), got(second), got(late)) == (["d0", "d1"], ["d2", "d3"], [])
    assert "free devices for the claim t" in late.reason
    assert any("claim t (4 devices)" in line.plain for line in draw_plan(planned, result.cluster))


@pytest.mark.parametrize(
    "expression",
    [
        f"{OWN}.size == 2",
        f"{OWN}.fast",
        f"{OWN}.release.isGreaterThan(semver('1.9.0')) && {OWN}.release.isLessThan(semver('1.10.0'))",
        f"{OWN}.release.minor() == 10 && {OWN}.release == semver('v1.10-rc.2', true)",
        "device.capacity['example.com'].memory.compareTo(quantity('40Gi')) >= 0",
        "device.capacity['example.com'].memory.sub(quantity('1Gi')) == quantity('80896Mi')",
        f"cel.bind(d, {OWN}, d.size == 2 && d.fast)",
        f"{OWN}.?only.orValue('') == 'here' && !('x' in device.attributes['other.org'])",
        f"sets.contains([2, 3], [{OWN}.size]) && [1, 2].max() == {OWN}.size",
        f"[1, 2].indexOf({OWN}.size) == 1 && {OWN}.exists(name, value, name == 'only')",
        f"{OWN}.only.find('(e)[(r]') == 'er' && {OWN}.only.findAll('e') == ['e', 'e']",
        f"cidr('10.0.2.9/24').containsIP('10.0.' + string({OWN}.size) + '.1') && ip('::1').family() == 6",
        f"{OWN}.only.upperAscii().matches('^H')",
    ],
)
def test_selectors(expression):
    offered = [
        device("small", {"memory": "10Gi"}, size=1, fast=False, release={"version": "1.2.0"}),
        device("large", {"memory": "80Gi"}, size=2, fast=True, release={"version": "1.10.0-rc.2"}, only="here"),
    ]
    assert got(one_pod(offered, request(where=expression))) == ["large"]


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        ("device.driver ==", "Syntax error"),
        (f"{OWN}.colour == 'red'", 'on device d0 of example.com: Key not found in map : "colour"'),
        ("device.driver", "not true or false"),
        ("size(lists.range(900000)) > 0", "too costly"),
        ("lists.range(1000).all(a, lists.range(1000).all(b, true))", "too costly"),
        ("cel.bind(a, 'x', " + "cel.bind(a, a + a + a + a, " * 20 + "a == ''" + ")" * 21, "too costly"),
        ("'x'" + f".replace('', '{'y' * 3000}')" * 2 + " == ''", "too costly"),
        ("size(lists.range(9999).distinct()) > 0", "too costly"),
    ],
)
def test_a_bad_selector_fails_its_own_pod_alone(expression, why):
    cluster = node("a", 0), device_class(), published("a", devices(2))
    templates = template("bad", request(where=expression)), template("good")
    planned = plan(*cluster, *templates, pod("bad", spec=using("bad")), pod("good", spec=using("good")))
    assert "claim bad: request r: the selector" in planned["bad"].reason
    assert why in planned["bad"].reason
    assert planned["good"].node == "a"


def test_a_selector_that_one_device_could_bear_is_too_costly_for_many():
    slow = "lists.range(40).all(a, lists.range(40).all(b, quantity('1Gi').isGreaterThan(quantity('1Mi'))))"
    assert got(one_pod(devices(2), request(where=slow))) == ["d0"]
    assert "too costly to evaluate for so many devices" in one_pod(devices(300), request(where=slow)).reason


def test_values_of_different_types_do_not_match():
    offered = [
        device("one", x=1),
        device("yes", x=True),
        device("text", x="1.0.0"),
        device("v", x={"version": "1.0.0"}),
    ]
    assert not one_pod(offered, request(count=2), constraints=[{"matchAttribute": "example.com/x"}]).node
    assert one_pod(offered, request(count=4), constraints=[{"distinctAttribute": "example.com/x"}]).node


def test_a_field_that_berth_does_not_know_is_refused_or_hides_its_device():
    assert "spec.devices.requests[0].exactly.novel in its claim t" in one_pod(devices(1), request(novel=1)).reason
    offered = [device("new", more={"novel": 1}), device("listed", x={"ints": [1]}), device("plain")]
    assert got(one_pod(offered, request(count=None))) == ["plain"]
    assert "spec.devices[0].novel is a field that Berth does not know" in loaded(published("a", offered)).notes[-1]


def test_what_is_missing_is_named():
    assert "DeviceClass other, which does not exist" in one_pod(devices(1), request(of="other")).reason
    planned = plan(node("a"), pod("p", spec=using("t")), pod("q", spec=using(claims=["c"])))
    assert "ResourceClaimTemplate t, which does not exist" in planned["p"].reason
    assert "ResourceClaim c, which does not exist" in planned["q"].reason


def test_only_the_newest_generation_of_a_complete_pool_counts():
    newer = published("a", [device("new")], name="newer", generation=2)
    assert got(one_pod(devices(1), request(count=None), more=[newer])) == ["new"]
    assert not one_pod(devices(1), more=[published("a", [device("new")], name="half", generation=2, slices=2)]).node

    lacking = published("b", [device("more")], slices=2, allNodes=True)
    assert one_pod(devices(1), more=[lacking]).node
    assert not one_pod(devices(1), request(count=None), more=[lacking]).node


@pytest.mark.parametrize("apart", [False, True])
def test_half_a_card_blocks_the_whole_even_from_another_node(apart):
    def part(name, amount, **where):
        uses = [{"counterSet": "card", "counters": {"memory": {"value": amount}}}]
        return device(name, more={"consumesCounters": uses, **where})

    parts = [part("whole", "2Gi", nodeName="a"), part("half", "1Gi", nodeName="b")]
    counters = {"sharedCounters": [{"name": "card", "counters": {"memory": {"value": "2Gi"}}}]}
    spec = {"perDeviceNodeSelection": True, "slices": 1 + apart}
    pool = [published("p", parts, **spec, **({} if apart else counters))]
    pool += [published("p", [], name="counters", **spec, **counters)] * apart
    cluster = node("a", 0), node("b", 0), device_class(), *pool, template("t")
    planned = plan(*cluster, pod("p", spec=using("t")), pod("q", spec=using("t")))
    assert [bool(each) for each in nodes_of(planned)] == [True, False]


def test_a_shared_device_serves_claims_up_to_its_capacity():
    policy = {"value": "10G", "requestPolicy": {"default": "1G", "validRange": {"min": "1G", "step": "1G"}}}
    link = published("a", [device("link", {"rate": policy}, {"allowMultipleAllocations": True})])
    asks = template("t", request(capacity={"requests": {"rate": "3100M"}}))
    planned = plan(node("a", 0), device_class(), link, asks, *(pod(f"p{n}", spec=using("t")) for n in range(3)))
    assert nodes_of(planned) == ["a", "a", None]


def test_the_first_alternative_that_can_be_met_is_taken():
    options = [{"name": "many", **wanted(count=3)}, {"name": "few", **wanted(count=2)}]
    assert [each["request"] for each in one_pod(devices(2), {"name": "r", "firstAvailable": options}).devices] == [
        "r/few"
    ] * 2


def test_taints_keep_claims_off_unless_tolerated():
    offered = [device("d0", more={"taints": [{"key": "hot", "effect": "NoExecute"}]}), device("d1"), device("d2")]
    rules = taint_rule("one", device="d1"), taint_rule("note", "None")
    assert got(one_pod(offered, more=rules)) == ["d2"]
    assert one_pod(offered, request(count=3, **TOLERANT), more=rules).node


@pytest.mark.parametrize("by_rule", [False, True])
def test_a_tainted_card_of_the_agent_counts_as_failed(by_rule):
    host, inventory = agent_node("a")
    names = device_names(inventory)
    rules = [taint_rule("r", driver="gpu.berth.dev", pool="a", device=names[0])] * by_rule
    if not by_rule:
        inventory["spec"]["devices"][0]["taints"] = [{"key": "broken", "effect": "NoExecute"}]
    planned = plan(host, inventory, *rules, pod("all", len(names)), pod("rest", len(names) - 1))
    assert (planned["all"].node, planned["rest"].gpus) == (None, tuple(range(1, len(names))))


def test_a_claim_that_is_allocated_confines_its_pod_and_keeps_its_devices():
    cluster = node("a", 0), node("b", 0), device_class(), published("a", devices(1)), published("b", devices(1))
    pods = pod("user", spec=using(claims=["c"])), pod("p", spec=using("t")), pod("q", spec=using("t"))
    planned = plan(*cluster, allocated(claim("c"), "b", "d0"), template("t"), *pods)
    assert (nodes_of(planned), got(planned["user"])) == (["b", "a", None], ["d0"])


@pytest.mark.parametrize("as_gang", [False, True])
def test_pods_that_share_a_claim_run_where_its_devices_are(as_gang):
    cluster = [each for name in "abc" for each in (node(name, 0, cpu=2), published(name, devices(2)))]

    def sharers(number):
        gang = {"gang": "g", "gang_size": number} if as_gang else {}
        pods = (pod(f"p{n}", cpu=1, spec=using(claims=["c"]), **gang) for n in range(number))
        return plan(*cluster, device_class(), claim("c"), *pods)

    two = sharers(2)
    assert two["p0"].node == two["p1"].node
    assert two["p0"].devices == two["p1"].devices != []
    assert nodes_of(sharers(3)).count(None) == (3 if as_gang else 1)


def test_a_gang_shares_a_device_that_a_rack_reaches():
    selector = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "In", "values": ["1"]}]}]}
    hosts = [node(name, 0, cpu=1, labels={"rack": str(int(name in "cd"))}) for name in "abcd"]
    cluster = *hosts, device_class(), published("p", devices(1), nodeSelector=selector), claim("c")
    assert sorted(nodes_of(plan(*cluster, job("j", 2, cpu=1, spec=using(claims=["c"]))))) == ["c", "d"]


def test_devices_that_every_node_reaches_are_given_out_once():
    hosts = [node(name, 0, cpu=1) for name in "abcd"]
    cluster = *hosts, device_class(), published("p", devices(3), allNodes=True), template("t")
    planned = plan(*cluster, job("j", 2, cpu=1, spec=using("t")), *(pod(n, cpu=1, spec=using("t")) for n in "pq"))
    assert sorted(name for each in planned.values() for name in got(each)) == ["d0", "d1", "d2"]
    planned = plan(*cluster, job("j", 4, cpu=1, spec=using("t")), pod("p", cpu=1, spec=using("t")))
    assert "not for those of the whole gang" in planned["j-0"].reason
    assert got(planned["p"]) == ["d0"]


def test_a_class_serves_an_extended_resource_where_no_plugin_does():
    def asking(name):
        return pod(name, spec={"containers": [container(resources={"limits": {"example.com/fpga": "2"}})]})

    cluster = node("a", 0), node("b", 0, more={"example.com/fpga": "2"}), published("a", devices(3))
    served = device_class(extendedResourceName="example.com/fpga")
    planned = plan(*cluster, served, *map(asking, "pqr"))
    assert {each.node: got(each) for each in planned.values()} == {"a": ["d0", "d1"], "b": [], None: []}


def test_plain_gpus_come_from_the_driver_only_if_a_class_serves_them():
    cluster = node("a", 0), nvidia("a"), pod("p", 3), pod("q", 2)
    assert nodes_of(plan(*cluster, device_class(NVIDIA))) == [None, None]
    planned = plan(*cluster, device_class(NVIDIA, extendedResourceName="nvidia.com/gpu"))
    assert (planned["p"].gpus, got(planned["p"]), planned["q"].node) == ((0, 1, 2), ["gpu-0", "gpu-1", "gpu-2"], None)


def test_a_drivers_gpus_have_types_and_links_and_count_in_guarantees():
    cluster = node("a", 0), nvidia("a", model="NVIDIA L4"), node("b", 0, links=topo(4, NV2="13")), nvidia("b")
    two = device_class(NVIDIA), template("t", request(of=NVIDIA, count=2))
    typed = plan(*cluster, *two, pod("p", gpu_type="H100", spec=using("t")))["p"]
    assert (typed.node, got(typed)) == ("b", ["gpu-1", "gpu-3"])
    owner = team("default", cell(2), borrowing={"limits": {"H100": 0, "L4": 0}})
    planned = plan(*cluster, *two, owner, pod("p", spec=using("t")), pod("q", spec=using("t")))
    assert (planned["p"].node, planned["p"].guaranteed, planned["q"].node) == ("b", True, None)


@pytest.mark.parametrize(
    ("driver", "attributes", "model"),
    [
        ("gpu.amd.com", {"productName": "AMD_Instinct_MI300X_OAM"}, "MI300X"),
        ("tpu.google.com", {"accelerator": "tpu-v6e-slice"}, "TPU"),
    ],
)
def test_other_vendors_devices_are_guaranteed_too(driver, attributes, model):
    cluster = node("a", 0), published("a", devices(4, **attributes), driver), device_class(driver)
    owner, every = team("default", cell(4, gpuType=model)), template("t", request(of=driver, count=None))
    planned = plan(*cluster, owner, every, pod("p", spec=using("t")))["p"]
    assert (planned.guaranteed, len(planned.devices)) == (True, 4)


@pytest.mark.parametrize(("driver", "resource"), [("gpu.amd.com", "amd.com/gpu"), ("tpu.google.com", "google.com/tpu")])
def test_a_class_serves_other_vendors_resources_too(driver, resource):
    cluster = node("a", 0), published("a", devices(4), driver), device_class(driver, extendedResourceName=resource)
    spec = {"containers": [container(resources={"limits": {resource: "4"}})]}
    assert [len(each.devices) for each in plan(*cluster, pod("p", spec=spec), pod("q", spec=spec)).values()] == [4, 0]


def test_mig_instances_of_the_driver_meet_no_guarantee_of_cards():
    parts = devices(4, type="mig", profile="1g.10gb", productName="NVIDIA H100 80GB HBM3")
    cluster = (
        node("a", 0),
        published("a", parts, NVIDIA),
        device_class(NVIDIA),
        template("t", request(of=NVIDIA, count=2)),
    )
    for gpu_type, guaranteed in (("H100", False), ("H100 1g.10gb", True)):
        planned = plan(*cluster, team("default", cell(4, gpuType=gpu_type)), pod("p", spec=using("t")))["p"]
        assert (len(planned.devices), planned.guaranteed) == (2, guaranteed)


def test_a_tainted_gpu_goes_only_to_a_claim_that_tolerates_it():
    cluster = node("a", 0), nvidia("a", 2), device_class(NVIDIA), taint_rule("r", device="gpu-0")
    templates = template("t", request(of=NVIDIA, count=2)), template("u", request(of=NVIDIA, count=2, **TOLERANT))
    assert nodes_of(plan(*cluster, *templates, pod("p", spec=using("t")), pod("q", spec=using("u")))) == [None, "a"]


def test_an_owner_evicts_a_pod_of_the_dump_for_its_claims_gpus():
    cluster = node("a", 0), nvidia("a", 2), device_class(NVIDIA), team("default", cell(2))
    running = pod("guest", on="a", namespace="other", spec=using(claims=["c"]))
    held = allocated(claim("c", namespace="other"), "a", "gpu-0", driver=NVIDIA, users=["guest"])
    owner = template("t", request(of=NVIDIA, count=2)), pod("p", spec=using("t"))
    planned = make_plan(loaded(*cluster, running, held, *owner))
    assert ([each["name"] for each in planned.evictions], got(planned.pods[0])) == (["guest"], ["gpu-0", "gpu-1"])


def channel():
    config = {"kind": "ComputeDomainChannelConfig", "domainID": "d"}
    asks = request(of="compute-domain-default-channel.nvidia.com")
    return template("channel", asks, config=[{"opaque": {"driver": "compute-domain.nvidia.com", "parameters": config}}])


@pytest.mark.parametrize("annotations", [{}, {"require_topology": "block"}, {"prefer_topology": "block"}])
def test_a_compute_domain_gang_lands_in_one_clique_or_waits(annotations):
    hosts = [node(name, 4, "b", labels={"nvidia.com/gpu.clique": name[0]}) for name in ("x1", "x2", "y1", "y2", "y3")]
    offer = [device("channel-0", type="channel", id=0)]
    slices = [published(each["metadata"]["name"], offer, "compute-domain.nvidia.com") for each in hosts]
    cluster = *hosts, *slices, *nvl72.device_classes(), channel()
    planned = plan(*cluster, job("j", 3, 4, spec=using("channel"), **annotations))
    assert sorted(nodes_of(planned)) == ["y1", "y2", "y3"]
    assert {(each.gpus, *got(each)) for each in planned.values()} == {((0, 1, 2, 3), "channel-0")}
    assert "in one nvlink-domain" in plan(*cluster, job("j", 4, 4, spec=using("channel"), **annotations))["j-0"].reason


def test_a_gpu_is_paired_with_its_nic():
    same_root = [{"matchAttribute": "resource.kubernetes.io/pcieRoot"}]
    third = request("nic", "dra.net", where="device.attributes['dra.net'].ifName == 'gpu2rdma0'")
    pair = template("pair", request("gpu", NVIDIA), third, constraints=same_root)
    gang = job("j", 18, spec=using("pair", "channel", **TOLERANT))
    planned = plan(*nvl72.rack(), *nvl72.device_classes(), pair, channel(), gang)
    assert {(each.gpus, *got(each)) for each in planned.values()} == {((2,), "gpu-2", "pci-0002-03-00-0", "channel-0")}
