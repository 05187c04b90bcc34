import asyncio

import pytest
from yarl import URL

from berth.cache.status.detail import detail_of
from berth.cache.status.summary import summarise
from berth.dashboard.legend import Legend
from berth.dashboard.pages import cluster
from berth.dashboard.visit import Visit
from berth.translate.status.cluster_summary import Overview
from tests.build import node, racks
from tests.world import World, fleet


def drawn(world, query=""):
    overview = Overview("leader", summarise(world.cluster), detail_of(world.cluster))
    return asyncio.run(cluster.show(Visit(URL(f"/?{query}"), world.now, None, "", overview, None, ())))


def test_a_large_cluster_is_drawn_as_domains_which_open_to_nodes():
    world = World(*racks(100, 100), *racks(100, 20, block="b"), node("alone"))
    world.submit("train", 3, 8, spec={"nodeSelector": {"cloud.google.com/gce-topology-block": "b"}})
    whole = drawn(world)
    assert whole["depth"] == 2
    tallies = [whole["tally"](part) for part in whole["root"].parts]
    assert [(each.devices, each.counts["idle"]) for each in tallies] == [(1600, 1600), (960, 936), (8, 8)]
    for part in whole["root"].parts:
        opened = drawn(world, URL().with_query({"in": part.path}).query_string)
        assert (opened["depth"], opened["page"].items) == (None, part.nodes)


def test_a_large_cluster_with_no_topology_has_pages():
    last = drawn(World(*(node(f"n{number:03}") for number in range(300))), "page=2")
    assert [each.name for each in last["root"].nodes] == [f"n{number}" for number in range(256, 300)]


def test_held_and_shared_devices_have_their_own_marks():
    world = World(*fleet(1))
    world.submit("share", 1, 0, gpu_memory="20Gi", max_runtime="1h")
    world.submit("wide", 1, 8)
    world.wait(1800)
    values = drawn(world)
    looks = [values["looks"][state] for state in values["root"].nodes[0].devices]
    assert sorted((each.mark, each.classes) for each in looks) == [("~", "")] * 7 + [("·", "striped part1")]


@pytest.mark.parametrize(
    ("names", "marks"),
    [(["ml-speech", "ml-serving", "s", "x.s"], ["S", "Se", "S2", "S3"]), (["team-1", "team-12"], ["T1", "12"])],
)
def test_no_two_teams_have_one_mark(names, marks):
    legend = Legend(names)
    assert [legend.key(name).mark for name in names] == marks
