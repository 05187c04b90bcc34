"""What must hold when binds fail, leaders change and events come in odd orders. None of it needs a control plane."""

import asyncio
import gc
import json

import pytest

from berth.engine.cycle.decisions import Cause
from berth.engine.placement.search import Search
from berth.kube.api import ApiError
from berth.model.reasons import BindRefused
from berth.scheduler import binder
from berth.scheduler.pod_conditions import ConditionWriter
from berth.scheduler.pod_events import PodEvents
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from tests.build import cell, node, pod, team
from tests.world import World, fleet


def member(rank, size, **options):
    return pod(f"g-{rank}", 8, gang="g", gang_size=size, **options)


def released(world):
    return [sorted(each.uids) for each in world.evictions if each.cause is Cause.BROKEN]


def half_bound(nodes):
    """A gang of three whose leader died before the last bind, after which that member's node was taken."""
    world = World(*fleet(nodes))
    world.submit("g", 3, 8)
    free = world.objects["Pod", "g-2"]["spec"]["nodeName"]
    for each in (member(2, 3), pod("other", 8, on=free)):
        each["metadata"] |= {"uid": each["metadata"]["name"], "creationTimestamp": world.stamp()}
        world.objects["Pod", each["metadata"]["name"]] = each
    world.now += 3600
    world.restart()
    return world


def test_a_new_leader_completes_a_half_bound_gang_however_late_it_comes():
    world = half_bound(nodes=4)
    world.wait(600)
    assert (world.runs("g"), released(world)) == (True, [])


def test_a_new_leader_soon_releases_a_half_bound_gang_that_has_no_room():
    world = half_bound(nodes=3)
    world.wait(29)
    assert released(world) == []
    world.wait(1)
    assert released(world) == [["g-0", "g-1"]]


def test_the_deadline_for_a_lost_member_outlasts_a_restart():
    world = World(*fleet(2))
    world.submit("g", 2, 8)
    world.wait(60)
    world.delete("Node", world.nodes("g")[1])
    world.delete("Pod", "g-1")
    world.apply(member(2, 2))
    world.wait(400)
    world.restart()
    world.wait(199)
    assert released(world) == []
    world.wait(1)
    assert released(world) == [["g-0"]]


def test_a_new_leader_leaves_alone_a_gang_that_waits_to_grow():
    world = World(*fleet(2))
    world.submit("g", 2, 8)
    world.apply(member(2, 2))
    world.restart()
    for _ in range(3):
        world.wait(600)
    assert (world.nodes("g").count(None), released(world)) == (1, [])


def test_a_gang_that_waits_to_grow_has_the_whole_time_to_replace_a_member():
    world = World(*fleet(2))
    world.submit("g", 2, 8)
    world.wait(60)
    world.apply(member(2, 2))
    world.wait(3600)
    world.delete("Node", world.nodes("g")[1])
    world.delete("Pod", "g-1")
    world.wait(1)
    world.apply(member(3, 2))
    world.wait(300)
    world.restart()
    world.wait(299)
    assert released(world) == []
    world.wait(1)
    assert released(world) == [["g-0"]]


def test_a_gang_is_released_though_its_refused_member_keeps_being_placed():
    world = half_bound(nodes=3)
    workloads = world.cluster.pods
    world.cluster.drop(workloads.by_uid["other"].pod)
    for _ in range(3):
        assert [start.gang for start in world.cluster.decide(world.now)] == ["gang/default/g"]
        workloads.take_back("g-2", BindRefused("g-2", "no"))
        world.wait(10)
        workloads.lift_refusal("g-2")
    assert released(world) == [["g-0", "g-1"]]


def test_of_two_gangs_that_arrive_interleaved_one_gets_every_node():
    world = World(*fleet(100))
    world.apply(*(pod(f"{name}-{n}", 8, gang=name, gang_size=100) for n in range(100) for name in "ab"))
    assert (len(set(world.nodes("a")) - {None}), set(world.nodes("b"))) == (100, {None})


def test_a_gang_that_does_not_fit_leaves_no_charge():
    world = World(*fleet(9))
    world.submit("ten", 10, 8)
    world.submit("nine", 9, 8)
    assert (set(world.nodes("ten")), world.runs("nine")) == ({None}, True)


def test_no_member_binds_until_the_lone_pod_leaves():
    world = World(*fleet(2))
    world.submit("lone", 1, 1)
    world.submit("g", 2, 8)
    assert world.nodes("g") == [None, None]
    world.finish("lone")
    assert world.runs("g")


def test_a_new_leader_reads_the_devices_in_use_from_the_pods():
    world = World(*fleet(1))
    world.submit("p", 1, 3)
    world.restart()
    world.submit("q", 1, 5)
    devices = ",".join(each["metadata"]["annotations"]["berth.dev/gpus"] for each in world.pods())
    assert sorted(devices.split(",")) == list("01234567")


def test_a_node_that_was_absent_comes_back_as_full_as_it_was():
    world = World(*fleet(1))
    world.submit("first", 1, 8)
    world.delete("Node", "a0-0")
    world.submit("second", 1, 1)
    world.apply(*fleet(1))
    assert not world.runs("second")
    world.finish("first")
    assert world.runs("second")


@pytest.mark.parametrize(("absence", "keeps_its_cell"), [(59, True), (60, False)])
def test_a_gang_keeps_its_guarantee_through_a_short_absence_of_its_node(absence, keeps_its_cell):
    world = World(*fleet(4), team("default", cell(16, "subblock")))
    world.submit("first", 2, 8, capacity="guaranteed")
    world.submit("second", 1, 8, capacity="guaranteed")
    its_node = world.objects["Node", world.nodes("first")[0]]
    world.delete("Node", its_node["metadata"]["name"])
    world.wait(absence)
    world.apply(its_node)
    assert (world.guaranteed("first"), world.runs("second")) == (keeps_its_cell, not keeps_its_cell)


@pytest.mark.parametrize("agent", [True, False])
@pytest.mark.parametrize(("nodes", "pods"), [(4, 2), (2, 1), (1, 1)])
@pytest.mark.parametrize(("absence", "keeps_its_cell"), [(59, True), (60, False)])
def test_a_new_leader_waits_for_a_deleted_node_too(absence, keeps_its_cell, nodes, pods, agent):
    hosts = [each for each in fleet(nodes) if agent or each["kind"] == "Node"]
    world = World(*hosts, team("default", cell(8 * pods, "subblock")))
    world.submit("first", pods, 8, capacity="guaranteed")
    world.submit("second", 1, 8, capacity="guaranteed")
    its_node = world.objects["Node", world.nodes("first")[0]]
    world.delete("Node", its_node["metadata"]["name"])
    world.restart()
    world.restart()
    world.wait(absence)
    assert (its_node["metadata"]["name"] in world.cluster.engine.nodes) == keeps_its_cell
    world.apply(its_node)
    if nodes > 1:
        assert (world.guaranteed("first"), world.runs("second")) == (keeps_its_cell, not keeps_its_cell)
    assert world.evictions == []


@pytest.mark.parametrize(("absence", "keeps_its_cell"), [(59, True), (60, False)])
def test_a_new_leader_waits_for_a_slice_that_a_kubelet_has_deleted(absence, keeps_its_cell):
    world = World(*fleet(2), team("default", cell(8)))
    world.submit("first", 1, 8, capacity="guaranteed")
    world.submit("second", 1, 8, capacity="guaranteed")
    (host,) = world.nodes("first")
    world.objects["Node", host]["status"]["conditions"] = [{"type": "BerthAgentOffersGPUs", "status": "True"}]
    del world.objects["Node", host]["status"]["allocatable"]["nvidia.com/gpu"]
    inventory = world.objects.pop(("ResourceSlice", f"{host}-gpus"))
    world.restart()
    world.wait(absence)
    world.apply(inventory)
    assert (world.guaranteed("first"), world.runs("second")) == (keeps_its_cell, not keeps_its_cell)


def test_leaders_that_change_quickly_still_end_a_gang_that_was_bound_in_part():
    world = World(*fleet(2))
    world.submit("half", 2, 8)
    unbound = world.objects["Pod", "half-1"]
    del world.objects["Node", unbound["spec"].pop("nodeName")]
    unbound["status"] = {}
    for _ in range(3):
        assert world.evictions == []
        world.restart()
        world.wait(12)
    assert world.victims() == ["half"]


def test_a_namesake_gets_the_room_of_a_deleted_pod():
    world = World(*fleet(1), pod("p", 8))
    world.delete("Pod", "p")
    again = pod("p", 8)
    again["metadata"]["uid"] = "another"
    world.cluster.put(from_document(again, Pod))
    assert [start.assignments[0].uid for start in world.cluster.decide(world.now)] == ["another"]


def test_nothing_is_kept_of_gangs_that_have_gone():
    world = World(*fleet(2), team("default", cell(8)))

    def entries_after(names):
        for name in names:
            named = {"kueue.x-k8s.io/podset-preferred-topology": f"example.com/{name}"}
            gang = [pod(f"{name}-{n}", 4, gang=name, gang_size=2) for n in range(2)]
            for each in gang:
                each["metadata"]["annotations"] |= named
            world.apply(*gang)
            assert world.runs(name)
            world.finish(name)
            world.wait(1)
        seen, unseen = set(), [world.cluster]
        while unseen:
            each = unseen.pop()
            if id(each) not in seen and not callable(each):
                seen.add(id(each))
                unseen += [*each, *each.values()] if isinstance(each, dict) else gc.get_referents(each)
        return len(seen)

    before = entries_after(f"early{n}" for n in range(100))
    assert entries_after(f"late{n}" for n in range(200)) < before + 100


def test_a_backlog_that_cannot_fit_is_not_tried_again_for_a_new_job(monkeypatch):
    world = World(*fleet(2), *(pod(f"huge-{n}", 16, cpu=1 + n) for n in range(500)))
    searches, search = [], Search.run
    monkeypatch.setattr(Search, "run", lambda *arguments: searches.append(1) or search(*arguments))
    world.wait(1)
    assert searches == []
    world.submit("small", 1, 1)
    assert world.runs("small")
    assert 0 < len(searches) < 5


class Script:
    """An API server that gives these answers in turn, and then succeeds. One that is a function is called first."""

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []

    async def request(self, method, path, body=None, **_):
        self.requests.append((method, path, body))
        answer = self.answers.pop(0) if self.answers else {}
        answer = answer() if callable(answer) else answer
        if isinstance(answer, int):
            raise ApiError(answer, "as scripted")
        return json.dumps(answer).encode()


def condition_writer(api, world):
    return ConditionWriter(api, world.cluster, PodEvents(api, world.cluster), {}, lambda _, reason: reason)


def test_a_waiting_pod_is_told_the_rule_and_the_amounts_once():
    world, api = World(*fleet(1), pod("running", 6), pod("waiting", 4)), Script()
    writer = condition_writer(api, world)
    asyncio.run(writer.write(writer.outdated()))
    ((_, path, patch),) = api.requests
    assert path.endswith("/waiting/status")
    assert "needs 4, at most 2 free" in patch["status"]["conditions"][0]["message"]
    world.apply(world.objects["Pod", "waiting"] | {"status": patch["status"]})
    assert condition_writer(api, world).outdated() == []


def test_a_pod_that_is_stuck_on_a_lost_node_is_named_and_its_gang_restarts_elsewhere():
    world, api = World(*fleet(3)), Script()
    world.submit("g", 2, 8)
    stuck, lost = world.objects["Pod", "g-1"], world.nodes("g")[1]
    stuck["metadata"]["deletionTimestamp"] = world.stamp()
    world.apply(node(lost, at="a/0", taints=[{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]), stuck)
    world.delete("Pod", "g-0")
    world.apply(member(2, 2), member(3, 2))
    assert set(world.nodes("g")[1:]) == {"a0-0", "a0-1", "a0-2"} - {lost}

    asyncio.run(condition_writer(api, world).announce())
    ((method, _, event),) = api.requests
    assert (method, event["reason"], event["involvedObject"]["name"]) == ("POST", "StuckTerminating", "g-1")
    assert lost in event["message"]


WAITS = {"metadata": {"name": "p", "uid": "p"}, "spec": {}}
BOUND = WAITS | {"spec": {"nodeName": "a0-0"}}
GOING = {"metadata": WAITS["metadata"] | {"deletionTimestamp": "2026-01-01T00:00:00Z"}, "spec": {}}
NAMESAKE = {"metadata": {"name": "p", "uid": "another"}, "spec": {}}


@pytest.fixture
def placed(monkeypatch):
    """A cluster in which `p` has a place, and a function that binds it against a script."""
    for name, value in {"_RETRY_SECONDS": 0, "_SERVER_TIMEOUT_SECONDS": 0, "_MOST_TRIES": 3}.items():
        monkeypatch.setattr(binder, name, value)
    world = World(*fleet(1))
    world.cluster.put(from_document(pod("p", 8, cpu=8) | {"metadata": WAITS["metadata"]}, Pod))
    (start,) = world.cluster.decide(0)

    async def bind(api, look=lambda _: None):
        binding = binder.Binder(api, world.cluster, asyncio.Event(), volume_timeout=1, term=1)
        look(binding)
        binding.start(start)
        await binding.finish(10)

    return world.cluster, bind


@pytest.mark.parametrize(
    ("answers", "keeps_room"),
    [
        pytest.param([0, 409, BOUND], True, id="no answer, and it had landed"),
        pytest.param(["lose the node", 409, BOUND], True, id="its node goes while it is in doubt"),
        pytest.param([504, 403, BOUND, 409, BOUND], True, id="refused after it had landed"),
        pytest.param([0, 403, 0, {}], True, id="refused, and it cannot be looked up"),
        pytest.param([0, 403, WAITS], False, id="refused, and it had not landed"),
        pytest.param([403], False, id="refused at once"),
        pytest.param([409, WAITS, {}], True, id="a conflict that was etcd's is tried again"),
        pytest.param([404, 0, {}], True, id="not found, and it cannot be looked up"),
        pytest.param([404, 404], True, id="gone"),
        pytest.param([409, GOING], True, id="going"),
        pytest.param([409, NAMESAKE], True, id="replaced by a namesake"),
        pytest.param([500, 500, 500, WAITS], False, id="it keeps failing"),
        pytest.param([500, 500, 500, BOUND, 409, BOUND], True, id="it keeps failing, but had landed"),
        pytest.param([429, 429, 429], False, id="it is never let in"),
    ],
)
def test_a_bind_is_tried_until_its_fate_is_known_and_keeps_its_room_till_then(placed, answers, keeps_room):
    cluster, bind = placed

    def lose_the_node():
        cluster.drop(cluster.nodes.items["a0-0"])
        cluster.sync()
        return 0

    api = Script(*(lose_the_node if each == "lose the node" else each for each in answers))
    asyncio.run(bind(api))
    assert (bool(cluster.pods.assignment("p")), len(api.requests)) == (keeps_room, len(answers))


def test_a_pod_is_told_why_while_its_bind_fails(placed):
    _, bind = placed
    binders, told = [], []
    asyncio.run(bind(Script(500, lambda: told.append(str(binders[0].delayed["p"])) or {}), binders.append))
    assert (["as scripted" in each for each in told], binders[0].delayed) == ([True], {})


@pytest.mark.parametrize("answers", [[lambda: 1 / 0], [500, 409, "not a pod"]], ids=["a bug", "an unreadable answer"])
def test_a_bind_that_breaks_frees_its_room_and_says_so(placed, answers, caplog):
    cluster, bind = placed
    binders = []
    asyncio.run(bind(Script(*answers), binders.append))
    assert (cluster.pods.assignment("p"), binders[0].delayed) == (None, {})
    assert isinstance(cluster.pods.by_uid["p"].blocked, binder.BindFailed)
    assert "Traceback" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "cpu", "is_bound"), [(0, 1000, False), (1, 1, False), (0, 1, True)], ids=["its CPUs", "a GPU", "neither"]
)
def test_no_bind_is_sent_to_room_that_another_scheduler_is_known_to_have_taken(placed, gpus, cpu, is_bound):
    cluster, bind = placed
    cluster.put(from_document(pod("theirs", gpus, cpu=cpu, on="a0-0", spec={"schedulerName": "other"}), Pod))
    asyncio.run(bind(api := Script()))
    assert (bool(cluster.pods.assignment("p")), len(api.requests)) == (is_bound, is_bound)
