"""Gang keys are stored in the cluster, so an upgrade must find the same ones."""

import pytest

from berth.translate.workloads.spec.gke_gate import GATE
from tests.build import job, loaded, pod
from tests.operators import jobset, lws, lws_pod, mpi, pytorch, ray


@pytest.mark.parametrize(
    ("manifest", "key"),
    [
        (job("a", 2), "job/default/a/u"),
        (jobset("a", 1, 2), "jobset/default/a/u"),
        (lws("a", 1, 2), "leaderworkerset/default/a-0/u"),
        (lws_pod(lws("a", 1, 2), 0, 0), "leaderworkerset/default/a-0/"),
        (pytorch("a", 1), "pytorchjob/default/a/u"),
        (mpi("a", 1), "mpijob/default/a/u"),
        (ray("a", 1), "raycluster/default/a/u"),
        (pod("p", gang="a", gang_size=1), "gang/default/a"),
        (pod("p", spec={"schedulingGates": [{"name": f"{GATE}a"}]}), "gate/default/a"),
        (pod("p"), "pod/u"),
    ],
)
def test_a_gang_has_the_key_that_earlier_releases_stored(manifest, key):
    manifest["metadata"]["uid"] = "u"

    assert list(loaded(manifest).cluster.pods.gangs) == [key]
