import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from berth.sandbox.errors import SandboxUnavailable

# The same examples on every run and every machine, however busy.
settings.register_profile("berth", derandomize=True, deadline=None, database=None)
settings.load_profile("berth")

# The control plane, kubectl and Helm then take more memory, and spend much less time collecting it.
os.environ.setdefault("GOGC", "400")

REQUIRE_LIVE = os.environ.get("BERTH_REQUIRE_LIVE") == "1"


@pytest.fixture(scope="session")
def data():
    """The directory of third-party samples and traces, which are not in the repository."""
    if not (directory := os.environ.get("BERTH_TEST_DATA")):
        pytest.skip("BERTH_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def binaries():
    """The directory that holds kubectl and the control plane."""
    from berth.sandbox.binaries import fetch_binaries

    try:
        return fetch_binaries()
    except SandboxUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def sandbox(binaries, tmp_path_factory):
    """A control plane with the default fleet and the VirtualCluster resource. No part of Berth is running in it."""
    from berth.sandbox.lifecycle import Sandbox

    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.up(with_berth=False)
    yield sandbox
    sandbox.down()


@pytest.fixture
def cluster(sandbox, binaries, tmp_path):
    """The sandbox with no pods in it, and a fresh namespace."""
    from tests.live import Cluster

    cluster = Cluster(sandbox.kubeconfig, binaries, tmp_path)
    yield cluster
    cluster.reset()


@pytest.fixture
def play(cluster, tmp_path):
    """`play("JobSet", ...)` installs those kinds and runs their operators until the test ends."""
    from tests.operators.playing import playing

    with ExitStack() as running:
        yield lambda *kinds: running.enter_context(playing(cluster, tmp_path, *kinds))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "binaries" in item.fixturenames:
            item.add_marker(pytest.mark.live)
    # Begun last, these would run on for minutes after all the others.
    items.sort(key=lambda item: item.path.name not in ("test_faults.py", "test_differential.py"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if REQUIRE_LIVE and report.skipped and item.get_closest_marker("live") and not hasattr(report, "wasxfail"):
        _file, _line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"BERTH_REQUIRE_LIVE=1, so this test must run. {reason}"
    return report
