"""Groups of bare pods that have a minimum, or several roles."""

import pytest

from berth.model.errors import BadInput
from tests.build import SUBBLOCK, cell, plan, pod, racks, team
from tests.translate.workloads.compat.test_compat import KUEUE, coscheduling, kai_group, racks_of, saying, volcano

HARD = {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}


@pytest.mark.parametrize("rule", [HARD, {}], ids=["required", "by default"])
@pytest.mark.parametrize("teams", [[], [team("default", cell(24, "subblock"), cell(32, "subblock"))]])
def test_a_group_with_a_minimum_goes_where_all_of_it_fits(rule, teams):
    planned = plan(*racks(3, 4), *teams, *volcano(4, minMember=2, **rule))
    assert racks_of(planned) == ["a1"] * 4
    assert {each.guaranteed for each in planned.values()} == {bool(teams)}


def test_where_all_of_it_does_not_fit_its_minimum_starts():
    assert racks_of(plan(*racks(2, 1), *volcano(4, minMember=2, **HARD))) == ["a0", "a0", None, None]


def test_a_member_that_cannot_start_holds_back_no_minimum():
    *pods, group = coscheduling(3, minMember=2)
    pods[-1]["spec"]["schedulingGates"] = [{"name": "example.com/later"}]
    assert racks_of(plan(*racks(3), *pods, group)) == ["a0", "a0", None]


def kueue_group(*roles):
    """Each role is its number of pods, their GPUs and CPUs, and what they say."""
    total = {KUEUE + "pod-group-total-count": str(sum(pods for pods, *_ in roles))}
    return [
        saying(pod(f"r{role}-{n}", gpus, cpu=cpu), total | said, {KUEUE + "pod-group-name": "g"})
        for role, (pods, gpus, cpu, said) in enumerate(roles)
        for n in range(pods)
    ]


def test_kueues_rule_covers_each_role_of_a_pod_group_unless_they_are_grouped():
    rule = {KUEUE + "podset-required-topology": SUBBLOCK}
    assert racks_of(plan(*racks(3, 4), *kueue_group((3, 8, 1, rule), (4, 8, 2, rule)))) == ["a0"] * 3 + ["a1"] * 4
    rule |= {KUEUE + "podset-group-name": "both"}
    assert racks_of(plan(*racks(3, 4), *kueue_group((3, 8, 1, rule), (4, 8, 2, rule)))) == [None] * 7


def test_a_driver_takes_no_place_in_its_workers_slices():
    pairs = {KUEUE + "podset-slice-required-topology": SUBBLOCK, KUEUE + "podset-slice-size": "2"}
    _, first, second, third, fourth = racks_of(plan(*racks(2, 2), *kueue_group((1, 0, 1, {}), (4, 8, 1, pairs))))
    assert first == second != third == fourth


@pytest.mark.parametrize(
    ("manifests", "meant"),
    [
        (volcano(2, minMembers=2), "minMember"),
        (volcano(2, networkTopology={"highestTierAlowed": 1}), "highestTierAllowed"),
        (coscheduling(2, minmember=2), "minMember"),
        (kai_group(2, topologyConstraints={}), "topologyConstraint"),
    ],
)
def test_a_misspelt_field_of_a_pod_group_is_an_error(manifests, meant):
    with pytest.raises(BadInput, match=f"did you mean '{meant}'"):
        plan(*racks(2), *manifests)
