"""The watchdog on a real kubelet: real processes in real cgroups, whose GPU memory the fake NVML reports."""

import json

from berth.model.quantity import GIB, MIB
from tests.agent.hosts import install_driver, make_devices, write
from tests.command import berth
from tests.node.gpus import RESERVED
from tests.node.node import pod

CONTEXT = 700 * MIB
EXPORTER = 9400


def sharer(name, seconds):
    """Its process is known by its argument. It ignores SIGTERM, and asks for an hour to stop."""
    return pod(
        name, 1, gpu_memory="10Gi", script=f"sleep {seconds}; true", spec={"terminationGracePeriodSeconds": 3600}
    )


def pid_of(node, seconds):
    """In the node's PID namespace, which the agent shares. None once it has ended."""
    for process in node.machine.path("/proc").glob("[0-9]*"):
        try:
            if (process / "cmdline").read_bytes() == f"sleep\0{seconds}\0".encode():
                return int(process.name)
        except OSError:
            continue
    return None


def test_a_process_over_its_share_is_evicted_and_its_neighbour_stays(node, gpus):
    node.apply(sharer("greedy", 70001), sharer("neighbour", 70002))
    held = gpus.held_by("greedy", "neighbour")
    (card,) = held["greedy"]
    assert held["neighbour"] == [card]
    greedy, neighbour = pid_of(node, 70001), pid_of(node, 70002)
    # As JAX does, it takes its fraction of what CUDA reports, on top of its context.
    fraction = float(gpus.given("neighbour")[1]["XLA_PYTHON_CLIENT_MEM_FRACTION"])
    jax = {"pid": neighbour, "memory": int(fraction * (80 * GIB - RESERVED)) + CONTEXT, "sm": 30}

    # A new agent knows the shares from its files alone.
    node.kill("agent")
    gpus.nvml.change(card, processes=[jax, {"pid": greedy, "memory": 12 * GIB}])
    gpus.start_agent(f"--http=127.0.0.1:{EXPORTER}", "--dcgm-mapping-dir=/run/job-mapping")

    node.wait(lambda: not node.get("pod", "greedy"))
    (event,) = (each for each in node.get("events") if each["reason"] == "Evicted")
    assert event["involvedObject"]["name"] == "greedy"
    assert f"uses 12Gi of {gpus.nvml.uuids[card]} on {node.name}, over its share of 10Gi" in event["message"]
    assert (pid_of(node, 70001), pid_of(node, 70002)) == (None, neighbour)
    assert "deletionTimestamp" not in node.get("pod", "neighbour")["metadata"]

    metrics = node.run("busybox", "wget", "-qO-", f"http://127.0.0.1:{EXPORTER}/metrics")
    labels = f'gpu="{card}",namespace="{node.namespace}",pod="neighbour",uuid="{gpus.nvml.uuids[card]}"'
    assert f"berth_pod_gpu_utilization_ratio{{{labels}}} 0.3" in metrics
    node.wait(lambda: node.machine.path(f"/run/job-mapping/{card}").read_text() == f"{node.namespace}/neighbour\n")
    assert gpus.condition()["message"] == "8 of 8 GPUs are offered; shares are watched"
    doctor = berth("doctor", "--output=json", f"--kubeconfig={node.kubeconfig}")
    assert f"Shares are watched on {node.name}" in doctor.stdout


def test_a_stale_spec_is_replaced_by_one_from_the_nodes_toolkit(node, gpus):
    """The toolkit is a stand-in that prints a spec. The runtime that applies it is real."""
    root, driver, toolkit = node.machine.path("/"), "/run/nvidia/driver", "/run/toolkit"
    stale = json.loads((root / "run/cdi/nvidia.json").read_text())
    library = f"{driver}/usr/lib/x86_64-linux-gnu/libcuda.so"
    mount = {"hostPath": f"{library}.580.82.07", "containerPath": "/lib/libcuda.so.1", "options": ["ro", "bind"]}
    fresh = stale | {"kind": "gpu.berth.dev/card", "containerEdits": {"mounts": [mount]}}
    stale["containerEdits"] = {
        "mounts": [mount | {"hostPath": f"{library}.570.1"}],
        "hooks": [{"hookName": "createContainer", "path": f"{toolkit}/nvidia-cdi-hook"}],
    }
    try:
        install_driver(root, driver, "580.82.07")
        make_devices(root, driver)
        write(root, f"{toolkit}/nvidia-ctk", f"#!/bin/sh\necho '{json.dumps(fresh)}'\n").chmod(0o755)
        write(root, "/run/cdi/nvidia.json", json.dumps(stale))
        node.wait(lambda: "is for driver 570.1 and the node has 580.82.07" in node.berth_log())
        node.apply(pod("after", 2))
        assert len(gpus.held_by("after")["after"]) == 2
        assert node.kubectl("exec", "after", "--", "ls", "/lib").split() == ["libcuda.so.1"]
    finally:
        node.run("rm", "-rf", "/run/nvidia", toolkit)
