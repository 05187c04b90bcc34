"""A LeaderWorkerSet's subgroups, TPU slices and exclusive domains, as its own webhook works them out."""

import pytest

from tests.build import node, on_tpus, plan, tpu_slice
from tests.operators import POOL, jobset, lws, pytorch, template

EXCLUSIVE, SUBGROUP_EXCLUSIVE = (f"leaderworkerset.sigs.k8s.io/{key}exclusive-topology" for key in ("", "subgroup-"))


def served(size, *, annotations=(), **templates):
    owner = lws("l", 1, size)
    owner["metadata"]["annotations"] = dict(annotations)
    owner["spec"]["leaderWorkerTemplate"] |= templates
    return owner


def pools(**sizes):
    return [node(f"{pool}-{n}", labels={POOL: pool}) for pool, size in sizes.items() for n in range(size)]


def sharing(planned):
    """The ranks in each pool."""
    by_pool = {}
    for each in planned.values():
        assert each.node, each.reason
        by_pool.setdefault(each.node.partition("-")[0], []).append(each.rank)
    return sorted(map(sorted, by_pool.values()))


@pytest.mark.parametrize("policy", [{"subGroupPolicy": {"subGroupSize": 2}}, {}])
def test_a_leader_on_tpus_shares_the_first_slice(policy):
    owner = served(4, leaderTemplate=None, workerTemplate=template(spec=on_tpus()), **policy)
    assert sharing(plan(*tpu_slice("a"), *tpu_slice("b"), owner)) == [[0, 1], [2, 3]]


def test_slices_start_at_the_first_worker_if_the_leader_has_no_tpus():
    templates = {"leaderTemplate": template(), "workerTemplate": template(spec=on_tpus())}
    owner = served(5, subGroupPolicy={"subGroupSize": 2}, **templates)
    assert sharing(plan(node("cpu", 0), *tpu_slice("a"), *tpu_slice("b"), owner)) == [[0], [1, 2], [3, 4]]


def test_a_master_on_tpus_shares_its_slice_with_the_first_workers():
    owner = pytorch("p", 3)
    for role in owner["spec"]["pytorchReplicaSpecs"].values():
        role["template"] = template(spec=on_tpus())
    assert sharing(plan(*tpu_slice("a"), *tpu_slice("b"), owner)) == [[0, 1], [2, 3]]


def test_an_excluded_leader_is_in_no_subgroup():
    policy = {"subGroupSize": 2, "subGroupPolicyType": "LeaderExcluded"}
    leader = template(spec={"nodeSelector": {POOL: "c"}})
    owner = served(5, annotations={SUBGROUP_EXCLUSIVE: POOL}, subGroupPolicy=policy, leaderTemplate=leader)
    assert sharing(plan(*pools(a=2, b=2), node("c-0", 0, labels={POOL: "c"}), owner)) == [[0], [1, 2], [3, 4]]


@pytest.mark.parametrize(("size", "each", "expected"), [(3, 1, [[0], [1], [2]]), (5, 2, [[0, 1, 2], [3, 4]])])
def test_the_leader_is_an_extra_only_where_the_size_does_not_divide(size, each, expected):
    owner = served(size, annotations={SUBGROUP_EXCLUSIVE: POOL}, subGroupPolicy={"subGroupSize": each})
    assert sharing(plan(*pools(a=3, b=3, c=3), owner)) == expected


@pytest.mark.parametrize(
    ("make", "namespace", "shares"),
    [
        (lambda: served(2, annotations={EXCLUSIVE: POOL}), "other", True),
        (lambda: served(2, annotations={EXCLUSIVE: POOL}), "default", False),
        (lambda: jobset("s", 1, 2, exclusive=POOL), "other", False),
    ],
)
def test_only_a_jobset_keeps_other_namespaces_out_of_its_domain(make, namespace, shares):
    second = make()
    second["metadata"] |= {"name": "second", "namespace": namespace, "uid": "second"}
    planned = plan(*pools(a=4), make(), second)
    assert [bool(each.node) for each in planned.values()] == [True, True, shares, shares]
