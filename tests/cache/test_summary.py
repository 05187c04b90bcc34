"""The summary that `berth status` shows."""

import pytest
from rich.console import Console

from berth.cache.map_outline import MOST_NODES
from berth.cache.summarise import summarise
from berth.views.status import draw_status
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
