import pytest

from berth.cache.pauses import Pauses


@pytest.mark.parametrize(("now", "is_over"), [(1000, False), (1000.9, False), (1001, True), (400, True)])
def test_a_pause_ends_on_time_or_when_the_clock_is_set_back(now, is_over):
    pauses = Pauses()
    pauses.begin("gang", 1000, pods=1000)
    assert pauses.put_off("gang")
    assert pauses.due(now) == ["gang"] * is_over
