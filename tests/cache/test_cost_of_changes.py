"""A change costs work in proportion to itself. Calls are counted, and nothing is timed."""

from collections import Counter

import pytest
from msgspec.structs import replace

from benchmarks import busy_changes
from benchmarks.busy_changes import apply, typed
from benchmarks.harness import pod_manifest
from berth.cache import affinity, nodes, owners
from berth.cache.cluster import Cluster
from berth.cache.gangs import gang_cache, kept_room
from berth.engine.cycle.departures import Departures
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.state import cluster_state
from berth.translate.objects.core import Pod
from berth.translate.objects.settings import Settings
from tests.build import cell, node, pod, team
from tests.world import World, fleet


@pytest.fixture
def count(monkeypatch):
    """Adds up the calls of a function, or a weight of their arguments."""
    work = Counter()

    def watch(owner, name, weight=lambda *_: 1):
        original = getattr(owner, name)

        def counting(*arguments, **options):
            work[name] += weight(*arguments)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counting)
        return work

    return watch


def edit(world, name, labels=(), **spec):
    manifest = world.objects["Node", name]
    manifest["metadata"]["labels"] |= dict(labels)
    world.store(manifest | {"spec": spec})
    return world.cluster.decide(world.now)


@pytest.mark.parametrize("change", [{"unschedulable": True}, {"labels": {"firmware": "new"}}])
def test_an_edit_of_one_node_leaves_the_others_unread(count, change):
    world = World(*fleet(8, 8), team("a", cell(8, count=2)), team("b", cell(8, count=8)))
    for number in range(6):
        world.submit(f"job{number}", gpus=8, namespace="a")
    spare = next(name for name in world.cluster.engine.nodes if name not in world.cluster.engine.kept_nodes())
    count(nodes, "detect_levels"), count(Reconciler, "sound"), count(Promoter, "promote")
    work = count(cluster_state, "Layout")
    edit(world, spare, **change)
    assert work.total() <= 1  # The borrower that may be on it.
    world.decide()


def test_a_label_that_names_a_domain_still_moves_its_node():
    world = World(*fleet(1, 1))
    world.submit("pair", pods=2, gpus=8, require_topology="subblock")
    assert not world.runs("pair")
    labels = world.objects["Node", "a0-0"]["metadata"]["labels"]
    assert edit(world, "a1-0", {key: value for key, value in labels.items() if key.endswith("subblock")})


def test_a_borrower_is_promoted_once_the_seat_in_its_way_can_go_to_an_uncordoned_node():
    anywhere, cordoned = {"pool": "any"}, {"spec": {"unschedulable": True}}
    hosts = node("n0", labels=anywhere), node("n1"), node("n2", labels=anywhere) | cordoned
    world = World(*hosts, team("a", cell(8)), team("b", cell(8, nodeSelector=anywhere)))
    world.apply(pod("p-0", 8, namespace="a", on="n0"))
    assert not world.guaranteed("p")
    edit(world, "n2")
    assert world.guaranteed("p")


def test_a_resource_that_no_row_has_is_looked_for_once():
    """Seats are scored for CPU and memory, in views that have neither."""
    view = World(*fleet(1)).cluster.engine.free_view
    assert view.free("example.com/absent") is view.free("example.com/absent")


def arriving(manifests):
    cluster = Cluster(Settings())
    apply(cluster, map(busy_changes.node, range(8)))
    return cluster, [typed(each, "default") for each in manifests]


def reason(cluster):
    (gang,) = cluster.pods.waiting
    return str(cluster.engine.why(gang))


@pytest.mark.parametrize("manifests", [busy_changes.bare_pods, busy_changes.job_pods, busy_changes.jobset_pods])
def test_a_gang_that_arrives_and_is_bound_pod_by_pod_is_not_read_again_for_each(count, manifests):
    cluster, items = arriving(manifests(400))
    count(gang_cache, "assemble", lambda members, *_: len(members))
    work = count(owners, "match_pods", lambda _, pods, *__: len(pods))
    assert [apply(cluster, [item]) for item in items] == [0] * (len(items) - 1) + [400]
    for each in busy_changes.bound(cluster, items):
        apply(cluster, [each])
    assert work.total() < 30 * 400


@pytest.mark.parametrize("manifests", [busy_changes.pytorch_pods, busy_changes.ray_pods, busy_changes.lws_pods])
def test_an_operators_pods_are_not_all_matched_again_for_each_that_arrives_or_is_bound(count, manifests):
    cluster, items = arriving(manifests(200))
    work = count(owners, "match_pods", lambda _, pods, *__: len(pods))
    started = [apply(cluster, [item]) for item in items]
    assert sum(started) == 200
    assert started[-1] == 200 or manifests is busy_changes.lws_pods  # Its leader's arrival places them all.
    for each in busy_changes.bound(cluster, items):
        apply(cluster, [each])
    assert work.total() < 45 * 200
    cluster.decide(cluster.engine.now + 1)
    together, _ = arriving(())
    apply(together, [each for each in items if not isinstance(each, Pod)] + busy_changes.bound(cluster, items))
    assert memberships(cluster) == memberships(together)


def test_the_pods_that_take_over_placeholders_together_read_their_gang_once(count):
    cluster, items = arriving(busy_changes.lws_pods(100))
    assert apply(cluster, items[:2]) == 1
    work = count(affinity, "has_pod_affinity")
    assert apply(cluster, items[2:]) == 99
    assert work.total() < 10 * 100


def memberships(cluster):
    return {uid: info.membership for uid, info in cluster.pods.by_uid.items()}


def running(manifests):
    cluster, items = arriving(manifests)
    apply(cluster, items)
    pods = busy_changes.bound(cluster, items)
    apply(cluster, pods)
    return cluster, pods


@pytest.mark.parametrize(
    ("manifests", "how"),
    [
        (busy_changes.bare_pods, "Deleted"),
        (busy_changes.job_pods, "Succeeded"),
        (busy_changes.job_pods, "Deleted"),
        (busy_changes.jobset_pods, "Failed"),
        (busy_changes.pytorch_pods, "Failed"),
    ],
)
def test_a_gang_whose_pods_end_one_by_one_is_not_read_again_for_each(count, manifests, how):
    cluster, pods = running(manifests(200))
    count(gang_cache.GangCache, "_lacks_pods", lambda cache, key: len(cache.members.get(key, ())))
    count(Departures, "_is_usable"), count(kept_room, "lacks_pods", lambda _, pods: len(pods))
    work = count(owners, "match_pods", lambda _, pods, *__: len(pods))
    for each in pods:
        busy_changes.end(cluster, each, how)
    assert work["_is_usable"] <= 2 * 200
    assert max(work["_lacks_pods"], work["lacks_pods"]) < 50 * 200
    assert work["match_pods"] < 120 * 200  # Once the gang is small, each ending is read at once.
    cluster.engine.validate()


@pytest.mark.parametrize("manifests", [busy_changes.job_pods, busy_changes.pytorch_pods])
def test_a_large_gang_that_loses_pods_in_quick_succession_waits_for_all_their_replacements(manifests):
    cluster, pods = running(manifests(100))
    for each in pods[:3]:
        busy_changes.end(cluster, each, "Deleted")
    metadata = (replace(each.metadata, uid=f"{each.identity}-again") for each in pods[:3])
    again = [Pod(each, replace(pods[0].spec, node_name="")) for each in metadata]
    assert [apply(cluster, [each]) for each in again] == [0, 0, 3]


def test_a_large_gangs_room_is_freed_after_the_pause_if_no_pod_is_to_be_replaced():
    manifests = list(busy_changes.job_pods(100))
    cluster, pods = running(manifests)
    gang = cluster.pods.by_uid[pods[0].identity].gang
    apply(cluster, [typed(manifests[0] | {"status": {"failedIndexes": "0-1"}}, "default")])
    for each in pods[:2]:
        busy_changes.end(cluster, each, "Failed")
    assert cluster.engine.keeps_room(gang)
    cluster.decide(cluster.engine.now + 0.1)
    assert not cluster.engine.keeps_room(gang)


def test_a_deployments_new_pod_starts_after_the_pause_though_the_rest_never_come():
    spec = {"replicas": 100, "template": {"spec": pod_manifest("", 0, {})["spec"]}}
    manifests = [pod_manifest(f"web-{number}", 0, {}) for number in range(71)]
    for each in manifests:
        each["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web"}]
    cluster, items = arriving([{"kind": "ReplicaSet", "metadata": {"name": "web"}, "spec": spec}, *manifests])
    assert [apply(cluster, items[:-1]), apply(cluster, items[-1:])] == [70, 0]
    assert len(cluster.decide(cluster.engine.now + 0.1)) == 1


def test_the_count_in_a_large_gangs_reason_catches_up_by_itself():
    cluster, items = arriving(busy_changes.bare_pods(100))
    apply(cluster, items[:90])
    apply(cluster, items[90:91])
    assert reason(cluster) == "Only 90 of the gang's 100 pods exist."
    cluster.decide(cluster.engine.now + 0.1)
    assert reason(cluster) == "Only 91 of the gang's 100 pods exist."


@pytest.mark.parametrize("indexed", [True, False])
def test_a_jobsets_pods_get_the_same_ranks_one_by_one_as_all_at_once(indexed):
    manifests = list(busy_changes.jobset_pods(12, jobs=3))
    for each in manifests if not indexed else ():
        each["metadata"].get("labels", {}).pop("batch.kubernetes.io/job-completion-index", None)
    order = sorted(manifests, key=lambda each: (each["kind"] == "Pod", each["metadata"]["name"][::-1]))
    (singly, items), (together, _) = arriving(order), arriving(())
    assert sum(apply(singly, [item]) for item in items) == apply(together, items) == 12
    assert memberships(singly) == memberships(together)


def test_a_jobset_does_not_wait_for_a_job_that_has_finished_and_has_no_pods():
    manifests = list(busy_changes.jobset_pods(4, jobs=2))
    manifests[4]["status"] = {"succeeded": 2}
    cluster, (jobset, first, pod_0, pod_1, finished, *_) = arriving(manifests)
    assert [apply(cluster, [item]) for item in (jobset, first, pod_0, finished, pod_1)] == [0, 0, 0, 0, 2]


def test_a_jobset_does_not_wait_for_a_pod_that_leaves_its_gang():
    manifests = list(busy_changes.jobset_pods(3, jobs=1))
    manifests[-1]["metadata"]["annotations"] = {"berth.dev/gang-size": "1"}
    cluster, items = arriving(manifests)
    assert [apply(cluster, [item]) for item in items] == [0, 0, 0, 0, 3]


@pytest.mark.parametrize("before", [[], [node("n1") | {"spec": {"unschedulable": True}}]], ids=["joins", "uncordoned"])
def test_a_crowded_seat_moves_to_a_new_node_before_a_newer_team_takes_it(before):
    world = World(node("n0"), *before, team("a", cell(8)))
    world.apply(pod("hog", cpu=60, on="n0", namespace="infra", spec={"schedulerName": "default-scheduler"}))
    world.wait(60)
    world.apply(team("b", cell(8)))
    world.apply(node("n1"))
    world.submit("own", 1, 8, cpu=32, namespace="a")
    assert world.nodes("own") == ["n1"]
    assert not world.cluster.engine.tenant_status("a").problems
