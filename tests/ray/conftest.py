import pytest

from tests.ray.clusters import Gate, connected, until_booked
from tests.ray.isolation import is_isolated


@pytest.fixture(scope="session", autouse=True)
def _only_in_isolation():
    if not is_isolated():
        pytest.exit("These tests start Ray, which must be isolated; run: python -m tests.ray [PYTEST ARGUMENTS]", 4)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture(scope="module")
def two_sizes():
    small = {"gib": 40, "labels": {"zone": "a"}, "resources": {"accelerator_type:A100": 1}}
    large = {"gib": 80, "labels": {"zone": "b"}, "resources": {"accelerator_type:H100": 1}}
    with connected(small, large) as cluster:
        yield cluster


@pytest.fixture
def idle(two_sizes):
    until_booked(0)
