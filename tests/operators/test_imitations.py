"""The imitations are as harsh as the operators, in the ways that have lost work. kube-scheduler places the pods."""

import json

from tests.live import bound
from tests.operators import holds, pytorch

SLOW_TO_STOP = {"annotations": {"sandbox.berth.dev/stop-seconds": "30"}, "spec": {"schedulerName": "default-scheduler"}}


def change(cluster, kind, name, **spec):
    cluster.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps({"spec": spec}))


def test_a_pytorchjob_fails_if_it_is_resumed_while_its_pods_terminate(cluster, play):
    play("PyTorchJob")
    cluster.apply(pytorch("torch", 1, restart="Never", pod_options=SLOW_TO_STOP))
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "torch"), "Running") and len(bound(cluster)) == 2)
    change(cluster, "pytorchjob", "torch", runPolicy={"suspend": True})
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "torch"), "Suspended"))
    change(cluster, "pytorchjob", "torch", runPolicy={"suspend": False})
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "torch"), "Failed"))
