import pytest

from berth.model.quantity import parse_duration
from berth.views.tables import age


@pytest.mark.parametrize("text", ["119s", "2m", "2m58s", "119m", "2h", "2h58m", "9h59m", "47h", "2d23h", "7d"])
def test_a_short_time_is_written_whole(text):
    assert age(parse_duration(text)) == text


@pytest.mark.parametrize(("seconds", "text"), [(-500, "0s"), (10_739.9, "2h58m"), (37_000, "10h"), (900_000, "10d")])
def test_what_is_left_out_of_a_time_is_under_a_tenth_of_it(seconds, text):
    assert age(seconds) == text
