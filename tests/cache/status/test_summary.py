"""The summary that `berth status` shows."""

import gzip
import json
from collections import Counter

import pytest
from rich.console import Console

from berth.cache.status.map_outline import MOST_NODES
from berth.cache.status.summary import summarise
from berth.informer import stored_summary
from berth.translate.status.cluster_detail import Detail
from berth.translate.status.cluster_summary import subtree
from berth.views.status import draw_status
from tests.build import H100, cell, pod, team
from tests.world import World, fleet


@pytest.mark.parametrize(("nodes", "line"), [(1, "# ~ ~ ~ ~ ~ ~ ~"), (MOST_NODES + 1, "0 of 520 GPUs idle, 7 held")])
def test_devices_that_are_kept_for_a_waiting_gang_show_as_held(nodes, line):
    world = World(*fleet(nodes))
    world.submit("notebook")
    world.submit("rest", nodes - 1, 8)
    world.submit("large", 1, 8)
    assert [(kind.idle, kind.held) for kind in summarise(world.cluster).types] == [(7, 0)]

    world.wait(world.settings.hold_after)
    summary = summarise(world.cluster)
    assert [(kind.idle, kind.held) for kind in summary.types] == [(0, 7)]
    assert sum(place.held for place in summary.places) == 7
    screen = Console(width=200, record=True)
    screen.print(*draw_status(summary, "leader", world.now), sep="\n")
    text = screen.export_text()
    assert line in text
    assert f"0/{8 * nodes}, 7 held" in text


def drawn(summary):
    screen = Console(width=200, record=True)
    screen.print(*draw_status(summary, "leader", 0), sep="\n")
    return screen.export_text()


@pytest.mark.parametrize(
    ("nodes", "spec", "line"),
    [
        (1, {"unschedulable": True}, f"x x x x x x x x  {H100}  cordoned"),
        (2, {"taints": [{"key": "repair", "effect": "NoSchedule"}]}, f"x x x x x x x x  {H100}  tainted"),
        (MOST_NODES + 1, {"unschedulable": True}, "512 of 520 GPUs idle, 8 cordoned or tainted"),
    ],
)
def test_a_node_that_takes_no_jobs_is_marked_and_its_gpus_are_not_shown_as_idle(nodes, spec, line):
    first, *others = fleet(nodes)
    assert "cordoned" not in drawn(summarise(World(first, *others).cluster))
    summary = summarise(World(first | {"spec": spec}, *others).cluster)
    (kind,) = summary.types
    assert (kind.idle, kind.unschedulable, bool(kind.largest_share)) == (8 * nodes, 8, nodes > 1)
    assert line in drawn(summary)
    assert f"{8 * nodes - 8}/{8 * nodes}, 8 cordoned or tainted" in drawn(summary)


def test_status_says_why_it_shows_less_guaranteed_than_the_virtual_cluster_does():
    world = World(*fleet(1), team("a", cell(8, "node", count=2)))
    summary = summarise(world.cluster)
    assert (world.cluster.tenants.status("a").guaranteed, summary.virtual_clusters[0].types[0].guaranteed) == (16, 8)
    assert "a: of the 16 promised, GUARANTEED leaves out the 8 unseated." in drawn(summary)


def test_a_subtree_has_every_level_and_no_sibling():
    teams = team("a", parent="mid"), team("mid", parent="top"), team("b", parent="top"), team("top"), team("z")
    shares = summarise(World(*fleet(1), *teams).cluster).virtual_clusters
    found = [subtree(shares, name) for name in ("top", "mid", "z", "none")]
    assert found == [["top", "b", "mid", "a"], ["mid", "a"], ["z"], []]


def test_a_long_queue_is_stored_whole_and_past_the_limit_no_namespace_crowds_out_another(monkeypatch):
    world = World(*fleet(1))
    world.apply(*(pod(f"p-{number}", 9, namespace="busy") for number in range(600)), pod("last", 9, namespace="quiet"))
    summary = summarise(world.cluster)

    def stored():
        packed = stored_summary.pack(summary, Detail(), world.now).packed
        read = json.loads(gzip.decompress(packed))
        assert (read["waiting"], len(packed) <= stored_summary._MOST_BYTES) == (601, True)
        return Counter(each["namespace"] for each in read["queue"] if each["namespace"] == "busy" or each["reason"])

    assert stored() == {"busy": 600, "quiet": 1}
    monkeypatch.setattr(stored_summary, "_MOST_BYTES", 2000)
    assert (0 < stored()["busy"] < 600, stored()["quiet"]) == (True, 1)


@pytest.mark.parametrize(("sound", "label"), [(0, H100), (1, H100), (1, "nvidia-h100-80gb")])
def test_a_node_whose_gpus_have_all_failed_counts_under_the_model_in_its_labels(sound, label):
    broken, inventory, *others = fleet(1 + sound)
    broken["metadata"]["labels"]["nvidia.com/gpu.product"] = label
    inventory["spec"]["devices"] = []
    summary = summarise(World(broken, inventory, *others).cluster)
    assert [(kind.model, kind.gpus, kind.failed) for kind in summary.types] == [(H100, 8 * sound, 8)]
    assert label in str(summary.places[0])
