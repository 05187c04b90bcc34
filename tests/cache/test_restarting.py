"""A gang that restarts together never has a replacement placed beside its earlier pods."""

import pytest

from tests.build import pod, racks
from tests.world import World


@pytest.mark.parametrize("loss", ["failed", "terminating", "gone"])
@pytest.mark.parametrize("restart", ["gang", "pod"])
def test_a_lone_replacement_is_placed_only_by_default(loss, restart):
    world = World(*racks(3))
    world.submit("g", 2, 8, restart=restart)
    world.wait(5)
    lost = world.objects["Pod", "g-1"]
    if loss == "gone":
        world.delete("Pod", "g-1")
    elif loss == "failed":
        lost["status"]["phase"] = "Failed"
        world.apply(lost)
    else:
        lost["metadata"]["deletionTimestamp"] = world.stamp(30)
        world.apply(lost)
    world.restart()
    world.apply(pod("g-2", 8, gang="g", gang_size=2, restart=restart))
    assert bool(world.nodes("g")[-1]) == (restart == "pod")

    if restart == "gang":
        assert "starts again together" in world.why("g")
        world.delete("Pod", *["g-0", "g-1"][: 1 if loss == "gone" else 2])
        world.apply(pod("g-3", 8, gang="g", gang_size=2, restart=restart))
        assert world.runs("g")
