from collections import Counter

import pytest

from berth.plan.planner import make_plan
from berth.translate.objects.core import REQUIRED
from berth.translate.objects.selectors import parse_selector
from tests.build import cell, job, loaded, node, nodes_of, plan, pod, team
from tests.world import World, on, with_agent

HOST, POOL = "kubernetes.io/hostname", "cloud.google.com/gke-nodepool"
X = {"app": "x"}


def zones(key="zone", **sizes):
    """Nodes named like `a0`, in the zone `a`."""
    return [node(f"{zone}{n}", labels={key: zone}) for zone, size in sizes.items() for n in range(size)]


def term(key, labels=X, **fields):
    return {"topologyKey": key, "labelSelector": {"matchLabels": labels}, **fields}


def rules(near=(), apart=()):
    return {"affinity": {"podAffinity": {REQUIRED: list(near)}, "podAntiAffinity": {REQUIRED: list(apart)}}}


def near(key, labels=X, **fields):
    return rules(near=[term(key, labels, **fields)])


def apart(key, labels=X, **fields):
    return rules(apart=[term(key, labels, **fields)])


def even(*keys, **fields):
    rule = {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **fields}
    return {"topologySpreadConstraints": [term(key) | rule for key in keys]}


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def by_zone(planned):
    return Counter(name and name[0] for name in nodes_of(planned))


def reason(*manifests):
    result = loaded(*manifests)
    make_plan(result)
    (gang,) = result.cluster.pods.waiting
    return result.cluster.engine.why(gang)


# Single pods.


def test_affinity_and_anti_affinity_to_a_running_pod():
    pods = [pod("near", spec=near("zone")), pod("apart", spec=apart("zone"))]
    assert nodes_of(plan(*zones(a=1, b=1), pod("x", on="b0", labels=X), *pods)) == ["b0", "a0"]


def test_a_running_pods_anti_affinity_binds_newcomers():
    pods = [pod("p", labels=X), pod("q", labels={"app": "y"}), pod("r", labels=X, namespace="o")]
    planned = plan(*zones(a=2), pod("x", on="a0", spec=apart("zone")), *pods)
    assert [bool(name) for name in nodes_of(planned)] == [False, True, True]
    assert "another pod's podAntiAffinity" in planned["p"].reason


def test_a_node_without_the_key_passes_anti_affinity_and_fails_the_rest():
    pods = [pod(f"p{n}", labels=X, spec=spec) for n, spec in enumerate([near("zone"), even("zone"), apart("zone")])]
    assert nodes_of(plan(node("bare"), *pods)) == [None, None, "bare"]


def test_the_first_pod_of_its_kind_may_go_anywhere_and_the_rest_join_it():
    pods = [pod(f"p{n}", 8, labels=X, spec=near("zone")) for n in range(3)]
    assert sorted(by_zone(plan(*zones(a=2, b=2), *pods)).values()) == [1, 2]


def test_a_pod_that_waits_for_another_starts_when_that_one_does():
    planned = plan(*zones(a=1, b=1), pod("p", spec=near("zone")), pod("x", labels=X, spec=on("b0")))
    assert nodes_of(planned) == ["b0", "b0"]


@pytest.mark.parametrize(
    ("scope", "repelled"),
    [
        ({}, False),
        ({"namespaces": ["other"]}, True),
        ({"namespaceSelector": {}}, True),
        ({"namespaceSelector": {"matchLabels": {"tier": "gold"}}}, True),
        ({"namespaceSelector": {"matchLabels": {"tier": "tin"}}}, False),
        ({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "other"}}}, True),
    ],
)
def test_the_namespaces_of_a_term(scope, repelled):
    cluster = [node("n"), namespace("other", tier="gold"), pod("x", on="n", labels=X, namespace="other")]
    assert (plan(*cluster, pod("p", spec=apart(HOST, **scope)))["p"].node is None) == repelled


def test_a_namespace_that_has_not_been_seen_repels_and_does_not_attract():
    gold = {"namespaceSelector": {"matchLabels": {"tier": "gold"}}}
    pods = [pod("p", spec=apart(HOST, **gold)), pod("q", spec=near(HOST, **gold))]
    assert nodes_of(plan(node("n"), pod("x", on="n", labels=X), *pods)) == [None, None]


@pytest.mark.parametrize(("field", "host"), [("matchLabelKeys", "a0"), ("mismatchLabelKeys", "b0")])
def test_label_keys_take_the_pods_own_values(field, host):
    running = [pod("old", on="b0", labels=X | {"v": "1"}), pod("new", on="a0", labels=X | {"v": "2"})]
    wanting = pod("p", labels={"v": "2"}, spec=near("zone", **{field: ["v"]}))
    assert plan(*zones(a=1, b=1), *running, wanting)["p"].node == host


def test_pods_on_nodes_that_berth_does_not_use_still_count():
    cluster = [*zones(a=2), pod("x", on="a1", labels=X), pod("p", spec=apart("zone"))]
    assert plan(*cluster, node_selector=parse_selector(f"{HOST}=a0"))["p"].node is None


@pytest.mark.parametrize(
    ("fields", "placed"),
    [({}, 1), ({"nodeTaintsPolicy": "Honor"}, 3), ({"nodeTaintsPolicy": "Honor", "minDomains": 2}, 1)],
)
def test_which_domains_a_spread_counts(fields, placed):
    tainted = node("b0", labels={"zone": "b"}, taints=[{"key": "k", "effect": "NoSchedule"}])
    pods = [pod(f"p{n}", labels=X, spec=even("zone", **fields)) for n in range(3)]
    assert by_zone(plan(*zones(a=1), tainted, *pods))["a"] == placed


def test_a_malformed_rule_is_named():
    assert "maxSkew" in plan(node("n"), pod("p", spec=even("zone", maxSkew=0)))["p"].reason


# Gangs.


@pytest.mark.parametrize(("key", "most"), [(HOST, 5), ("zone", 3)])
def test_a_gang_that_shuns_itself_takes_one_domain_a_pod(key, most):
    cluster = zones(a=2, b=2, c=1)
    assert len(set(nodes_of(plan(*cluster, job("j", most, 1, labels=X, spec=apart(key)))))) == most
    too_many = reason(*cluster, job("j", most + 1, 1, labels=X, spec=apart(key)))
    assert "podAntiAffinity" in str(too_many)
    assert too_many.more_nodes_would_help


def test_a_gang_that_follows_itself_takes_one_domain_that_holds_it():
    assert by_zone(plan(*zones(a=2, b=3, c=1), job("j", 3, 8, labels=X, spec=near("zone")))) == {"b": 3}
    assert by_zone(plan(*zones(a=2, b=2), job("j", 3, 8, labels=X, spec=near("zone")))) == {None: 3}


def test_a_gang_spreads_evenly_over_zones_and_nodes():
    planned = plan(*zones(a=2, b=2, c=2), job("j", 12, 1, labels=X, spec=even("zone", HOST)))
    assert set(Counter(nodes_of(planned)).values()) == {2}


@pytest.mark.parametrize(("pods", "expected"), [(3, {"a": 2, "b": 1}), (4, {None: 4})])
def test_a_full_zone_limits_a_spread(pods, expected):
    assert by_zone(plan(*zones(a=4, b=1), job("j", pods, 8, labels=X, spec=even("zone")))) == expected


def test_a_launcher_goes_where_its_workers_can_follow():
    gang = {"gang": "g", "gang_size": 4}
    workers = [pod(f"w{n}", 8, spec=near("zone"), **gang) for n in range(3)]
    cluster = zones(**{f"s{n}-": 2 for n in range(300)}, z=3)
    assert by_zone(plan(*cluster, *workers, pod("launcher", cpu=1, labels=X, **gang))) == {"z": 4}


def exclusive(name, pods, size):
    """A child Job of a JobSet with exclusive topology."""
    others = [{"key": "job-key", "operator": "Exists"}, {"key": "job-key", "operator": "NotIn", "values": [name]}]
    own = term(POOL, {"job-key": name}, namespaceSelector={})
    spec = rules([own], [own | {"labelSelector": {"matchExpressions": others}}])
    return job(name, pods, 8, labels={"job-key": name}, spec=spec, gang="set", gang_size=size)


def pools_by_job(planned):
    pools = {}
    for name, each in planned.items():
        pools.setdefault(name.partition("-")[0], set()).add(each.node and each.node.partition("-")[0])
    return pools


def test_each_job_of_a_gang_gets_a_pool_of_its_own():
    cluster = zones(POOL, **{"tiny-": 1, "large-": 5, "small-": 2, "medium-": 3})
    planned = plan(*cluster, exclusive("a", 2, 7), exclusive("b", 3, 7), exclusive("c", 2, 7))
    assert pools_by_job(planned) == {"a": {"small"}, "b": {"medium"}, "c": {"large"}}
    assert set(nodes_of(plan(*cluster, *(exclusive(name, 2, 8) for name in "abcd")))) == {None}


def test_sixty_four_exclusive_jobs_remain_sixty_four_roles():
    cluster = zones(POOL, **{f"p{n}-": 4 - n % 2 for n in range(128)})
    result = loaded(*cluster, *(exclusive(f"j{n}", 4, 256) for n in range(64)))
    result.cluster.pods.sync()
    assert [len(gang.members) for gang in result.cluster.engine.in_turn()] == [64]
    pools = pools_by_job({each.name: each for each in make_plan(result).pods})
    assert len({pool for (pool,) in pools.values()} - {None}) == 64


def test_no_pod_has_ties_in_a_cluster_without_such_rules():
    result = loaded(node("n"), namespace("default"), pod("x", on="n", labels=X), job("j", 2, 1, labels=X))
    assert all(each.node for each in make_plan(result).pods)
    assert not result.cluster.engine._cluster.affinity_index.residents


# Autoscalers.


def test_new_nodes_do_not_help_a_pod_with_nobody_to_follow_or_tied_to_a_full_node():
    running = [*zones(a=1), pod("x", 8, on="a0", labels=X)]
    assert not reason(*running, pod("p", spec=near("zone", {"app": "absent"}))).more_nodes_would_help
    assert not reason(*running, pod("p", 1, spec=near(HOST))).more_nodes_would_help
    assert reason(*running, pod("p", 1, spec=near("zone"))).more_nodes_would_help
    assert reason(*running, pod("p", spec=apart(HOST))).more_nodes_would_help


# Evictions.


def world(*more, **sizes):
    return World(*(manifest for each in zones(**sizes) for manifest in with_agent(each)), *more)


@pytest.mark.parametrize(("priority_in_b", "victims"), [(5, 1), (20, 0)])
def test_preemption_chooses_a_legal_node_or_evicts_nobody(priority_in_b, victims):
    w = world(a=2, b=2)
    w.submit("stays", gpus=0, priority=20, labels=X, spec=on("a0"))
    for host in ("a0", "a1", "b0", "b1"):
        w.submit(host, gpus=8, priority=priority_in_b if host[0] == "b" else 0, spec=on(host))
    w.submit("urgent", gpus=8, priority=10, spec=apart("zone"))
    w.let_victims_go()
    assert [name[0] for name in w.victims()] == ["b"] * victims
    assert w.nodes("urgent") == (w.victims() or [None])


def test_a_pod_does_not_evict_the_one_that_it_follows():
    w = world(a=1)
    w.submit("leader", gpus=8, labels=X)
    w.submit("urgent", gpus=8, priority=10, spec=near(HOST))
    assert (w.victims(), w.runs("urgent")) == ([], False)


@pytest.mark.parametrize(("key", "victims"), [(HOST, ["low"]), ("zone", [])])
def test_a_pods_own_anti_affinity_may_empty_a_node_but_not_a_zone(key, victims):
    w = world(a=1)
    w.submit("low", labels=X)
    w.submit("urgent", priority=10, spec=apart(key))
    assert not w.runs("urgent")
    w.let_victims_go()
    assert (w.victims(), w.runs("urgent")) == (victims, bool(victims))


def test_an_owner_evicts_a_borrower_whose_anti_affinity_alone_is_in_its_way():
    w = world(team("t", cell(8), namespaces=["own"]), a=2)
    w.submit("squatter", spec=apart("zone", namespaceSelector={}))
    w.submit("owner", gpus=8, namespace="own", labels=X)
    assert (w.victims(), w.runs("owner")) == (["squatter"], False)
    w.let_victims_go()
    assert w.guaranteed("owner")


@pytest.mark.parametrize("host", ["a0", "b0"])
def test_an_idle_cell_moves_rather_than_evict_for_anti_affinity(host):
    w = world(team("t", cell(8), namespaces=["own"]), a=1, b=1)
    w.submit("squatter", gpus=0, spec=apart("zone", namespaceSelector={}) | on(host))
    w.submit("owner", gpus=8, namespace="own", labels=X)
    assert (w.victims(), w.guaranteed("owner")) == ([], True)
    assert w.nodes("owner") != [host]


def test_an_owner_waits_for_another_schedulers_pod_and_starts_when_it_goes():
    foreign = pod("x", on="a0", spec=apart("zone", namespaceSelector={}) | {"schedulerName": "other"})
    w = world(team("t", cell(8), namespaces=["own"]), foreign, a=2)
    w.submit("owner", gpus=8, namespace="own", labels=X, capacity="guaranteed")
    assert "another pod's podAntiAffinity" in w.why("owner")
    w.delete("Pod", "x")
    assert w.guaranteed("owner")


def test_room_that_is_held_is_not_spoilt_by_a_newcomer():
    w = world(a=2)
    w.submit("low", gpus=8, spec=on("a0"))
    w.submit("urgent", gpus=8, priority=10, spec=apart("zone") | on("a0"))
    w.submit("newcomer", labels=X)
    w.let_victims_go()
    assert (w.runs("urgent"), w.runs("newcomer")) == (True, False)


def test_relabelling_a_running_pod_frees_those_that_shun_it():
    w = world(pod("x", on="a0", labels=X), a=1)
    w.submit("p", spec=apart(HOST))
    assert not w.runs("p")
    w.apply(pod("x", on="a0"))
    assert w.runs("p")
