"""Windows, bookings and estimates under the real scheduler and webhook."""

import json
import re
import time

from berth.model.quantity import format_time
from berth.translate.objects.core import seconds
from berth.translate.objects.names import MAINTENANCE_AT
from tests.build import job, window
from tests.command import berth
from tests.live import bound, reason_of, standings, virtual_cluster

HOST = "kubernetes.io/hostname"
ONE_NODE = f"--node-selector={HOST}=h100-a1-0"


def from_now(ahead):
    return format_time(time.time() + ahead)


def command(cluster, verb, *arguments):
    return berth(verb, "--kubeconfig", cluster.kubeconfig, "-n", cluster.namespace, *arguments)


def test_a_window_empties_its_nodes_fails_no_job_and_ends_by_itself_across_a_restart(cluster):
    cluster.start_berth(ONE_NODE)
    cluster.apply(job("train", 2, 4, job_spec={"backoffLimit": 0}))
    first = cluster.wait(lambda: len(found := bound(cluster)) == 2 and found)
    drain = json.loads(command(cluster, "plan", "--live", "--without-node=h100-a1-0", "-o", "json").stdout)
    assert [(each["name"], each["pods"]) for each in drain["interrupted"]] == [("train", 2)]

    start = from_now(10)
    cluster.apply(window("soon", start, "12s", **{HOST: "h100-a1-0"}))
    cluster.wait(lambda: all(each["metadata"]["annotations"].get(MAINTENANCE_AT) == start for each in cluster.pods()))
    cluster.wait(lambda: any(each["reason"] == "Maintenance" for each in cluster.get("events")))
    cluster.wait(lambda: not bound(cluster))
    assert time.time() >= seconds(start)
    cluster.stop_berth()
    cluster.start_berth(ONE_NODE)
    again = cluster.wait(lambda: len(found := bound(cluster)) == 2 and found, timeout=60)
    assert time.time() >= seconds(start) + 12
    assert {each["metadata"]["uid"] for each in again}.isdisjoint(each["metadata"]["uid"] for each in first)
    status = cluster.get("job", "train")["status"]
    assert not status.get("failed")
    assert not any(each["type"] == "Failed" for each in status.get("conditions", ()))


def test_a_waiting_job_is_told_when_it_will_start_and_a_running_one_how_long_it_has(cluster):
    cluster.start_berth(ONE_NODE)
    cluster.apply(job("first", 1, 8, max_runtime="3h"))
    cluster.wait(lambda: bound(cluster))
    cluster.wait(
        lambda: json.loads(berth("status", "--kubeconfig", cluster.kubeconfig, "-o", "json").stdout or "{}").get(
            "estimatesStarts"
        )
    )
    submitted = command(cluster, "submit", "second", "--image=example", "--gpus=8")
    assert "It is expected to start in" in submitted.stdout
    [second] = [each for each in cluster.pods() if each["metadata"]["name"].startswith("second")]
    assert f"In its way: {cluster.namespace}/first. Expected to start at" in reason_of(second)[1]
    running, waiting = sorted(
        json.loads(command(cluster, "list", "-o", "json").stdout)["jobs"], key=lambda j: j["name"]
    )
    assert 0 < seconds(waiting["start"]["latest"]) - seconds(running["ends"]) <= 130  # Time for it to stop
    assert "Expected" not in waiting["reason"]
    assert "at the latest, unless a node fails" in command(cluster, "explain", "second").stdout
    assert re.search(r"2h[0-9]+m left", command(cluster, "list").stdout)


def test_a_booking_is_checked_when_it_is_applied_and_starts_at_its_date(cluster):
    def booking(name, **dates):
        return virtual_cluster(name, cluster.namespace, {"gpus": 8, "nodeSelector": {HOST: "h100-a1-0"}, **dates})

    cluster.start_webhook()
    cluster.start_berth(ONE_NODE)
    assert "it needs a time and a time zone" in cluster.refusal(booking("a", until="2040-01-01T00:00:00"))
    assert "is in the past; give a later time" in cluster.refusal(booking("a", until=from_now(-60)))
    assert "is not after from" in cluster.refusal(booking("a", until=from_now(60), **{"from": from_now(90)}))
    assert "is in the past, so it ended" in cluster.refusal(window("w", from_now(-90), "1m"))

    guests, start = cluster.new_namespace(), from_now(12)
    cluster.apply(job("guest", 1, 8, namespace=guests))
    cluster.wait(lambda: bound(cluster, namespace=guests))
    cluster.apply(booking("a", **{"from": start}), job("run", 1, 8))
    other = booking("b", **{"from": (later := from_now(3600))})
    other["spec"]["namespaces"] = []
    assert f"at {later}, 8 GPUs" in cluster.try_kubectl("apply", "-f", "-", stdin=json.dumps(other)).stderr
    cluster.wait(lambda: later in cluster.get("vc", "b").get("status", {}).get("message", ""))
    cluster.wait(lambda: list(standings(cluster).values()) == ["guaranteed"], timeout=60)
    assert time.time() >= seconds(start)
