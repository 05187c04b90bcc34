"""A selector is not evaluated on the devices of a driver that it plainly rules out."""

import pytest

from berth.model.claims import DeviceId, PublishedDevice
from berth.translate.dra.selectors import selector_of


@pytest.mark.parametrize(
    ("rest", "driver", "selects_another"),
    [
        ("", "a", False),
        (" && (true || device.?x.orValue(false)) && '||' != '?'", "a", False),
        (" && true || true", None, True),
        (" && true ? false : true", None, True),
        (" && '(' != '' || true", None, True),
        (" && '\\'(' != '' || true", None, True),
        (" && true // (\n || true", None, True),
        (" == false", None, True),
    ],
)
def test_only_a_leading_test_of_the_driver_that_decides_is_taken_as_such(rest, driver, selects_another):
    selector = selector_of(f"device.driver == 'a'{rest}")
    assert (selector.driver, selector.result(PublishedDevice(DeviceId("b", "p", "d")))) == (driver, selects_another)
