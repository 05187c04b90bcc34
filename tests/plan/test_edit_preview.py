"""The warnings for a VirtualCluster that is about to be applied."""

import json

from berth.plan.edit_preview import warnings_for
from berth.plan.files import read_entries
from berth.translate.objects.settings import Settings
from tests.build import cell, node, pod, racks, team

DEMOTED = "running work loses its guarantee, and can then be evicted: "


def warnings(edited, *stored):
    def read(manifests):
        return [item for _, item in read_entries([("input.json", json.dumps(manifests))], [], "default")]

    return warnings_for(*read([edited]), read(stored), Settings(), now=0)


def test_a_guarantee_that_fits_only_by_moving_another_gets_no_warning():
    nodes = node("h"), node("l", model="L4")
    assert warnings(team("b", cell(8)), *nodes, team("a", cell(8, gpuType=""))) == []


def test_only_the_edited_teams_problems_are_told():
    told = warnings(team("b", cell(8)), node("n"), team("a", cell(8)), team("c", cell(64)))
    assert told == ["VirtualCluster b: 8 H100 is short of 8 GPUs: no suitable GPU is left unpromised"]


def test_a_smaller_guarantee_names_the_work_that_no_longer_fits():
    running = pod("big", 8, on="a0-0", namespace="a"), pod("small", 2, on="a0-1", namespace="a")
    assert warnings(team("a", cell(4)), *racks(2), team("a", cell(16)), *running) == [DEMOTED + "a/big"]


def test_taking_a_namespace_away_demotes_its_work():
    running = [pod(f"p{n}", 1, on="n", namespace="a") for n in range(7)]
    told = warnings(team("a", cell(8), namespaces=["b"]), node("n"), team("a", cell(8)), *running)
    assert told == [DEMOTED + "a/p0, a/p1, a/p2, a/p3, a/p4 and 2 more"]


def test_a_spec_that_cannot_be_read_is_told():
    (told,) = warnings(team("a", cell(8, "NVLNK")), node("n"))
    assert told.startswith("VirtualCluster a: this spec will not be in force: spec.guarantees[0]: within:")


def test_many_problems_are_cut_short():
    told = warnings(team("a", *(cell(gpus) for gpus in range(9, 29))), node("n"))
    assert (len(told), told[-1]) == (9, "12 more guarantees cannot be kept; `berth plan --live` lists them")
