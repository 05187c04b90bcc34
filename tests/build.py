"""Short ways to write manifests, and to plan them."""

import json
import math

from berth.plan.loader import load
from berth.plan.planner import make_plan
from berth.translate.objects.settings import Settings

BLOCK = "cloud.google.com/gce-topology-block"
SUBBLOCK = "cloud.google.com/gce-topology-subblock"
H100 = "NVIDIA-H100-80GB-HBM3"


def topo(gpus, default="SYS", **links):
    """The text of a link table: `topo(4, NV2="01 23")`."""
    named = {frozenset(int(gpu, 16) for gpu in pair): link for link, pairs in links.items() for pair in pairs.split()}
    rows = [
        [f"GPU{a}", *("X" if a == b else named.get(frozenset((a, b)), default) for b in range(gpus))]
        for a in range(gpus)
    ]
    return "\n".join("\t".join(row) for row in [["", *(row[0] for row in rows)], *rows])


def node(
    name,
    gpus=8,
    at="",
    *,
    cpu=64,
    memory="512Gi",
    model=H100,
    mib=81559,
    links=None,
    labels=(),
    more=(),
    **spec,
):
    """`at` is `block/subblock`."""
    labels = {
        "kubernetes.io/hostname": name,
        **dict(zip((BLOCK, SUBBLOCK), filter(None, at.split("/")), strict=False)),
        **dict(labels),
    }
    allocatable = {"cpu": str(cpu), "memory": memory, "pods": "110", **dict(more)}
    if gpus:
        labels = {"nvidia.com/gpu.product": model, "nvidia.com/gpu.memory": str(mib), **labels}
        allocatable["nvidia.com/gpu"] = str(gpus)
    annotations = {"berth.dev/gpu-topology": links} if links else {}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
        "spec": spec,
        "status": {"allocatable": allocatable, "capacity": allocatable},
    }


def tpu_slice(pool, topology="2x2x2", accelerator="tpu-v4-podslice", chips=4, **options):
    """The nodes of one slice, as GKE labels and taints them."""
    keys = "cloud.google.com/gke-tpu-accelerator", "cloud.google.com/gke-tpu-topology", "cloud.google.com/gke-nodepool"
    labels = dict(zip(keys, (accelerator, topology, pool), strict=True))
    taints = [{"key": "google.com/tpu", "value": "present", "effect": "NoSchedule"}]
    more = {"google.com/tpu": str(chips), "ephemeral-storage": "1Ti"}
    hosts = max(1, math.prod(map(int, topology.split("x"))) // chips)
    return [node(f"{pool}-{n}", 0, labels=labels, more=more, taints=taints, **options) for n in range(hosts)]


def on_tpus(topology="2x2x2", accelerator="tpu-v4-podslice", chips=4):
    """The part of a pod's spec that asks for one host of such a slice."""
    selector = {"cloud.google.com/gke-tpu-accelerator": accelerator, "cloud.google.com/gke-tpu-topology": topology}
    main = {"name": "main", "image": "example", "resources": {"limits": {"google.com/tpu": str(chips)}}}
    return {
        "nodeSelector": selector,
        "containers": [main],
        "tolerations": [{"key": "google.com/tpu", "operator": "Exists"}],
    }


def container(name="main", gpus=0, cpu=0, memory=None, **fields):
    requests = {key: str(value) for key, value in (("cpu", cpu), ("memory", memory)) if value}
    limits = {"nvidia.com/gpu": str(gpus)} if gpus else {}
    return {"name": name, "image": "example", "resources": {"requests": requests, "limits": limits}, **fields}


def pod(
    name,
    gpus=0,
    *,
    cpu=0,
    memory=None,
    namespace=None,
    on=None,
    sleep=None,
    labels=(),
    annotations=(),
    spec=(),
    **berth_annotations,
):
    """Further keywords are berth.dev/ annotations. `devices` is berth.dev/gpus."""
    annotations = dict(annotations) | {
        f"berth.dev/{key.replace('devices', 'gpus').replace('_', '-')}": str(value)
        for key, value in berth_annotations.items()
    }
    command = {"command": ["sleep", str(sleep)]} if sleep else {}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": dict(labels),
            "annotations": annotations,
            **({"namespace": namespace} if namespace else {}),
        },
        "spec": {
            "schedulerName": "berth",
            "restartPolicy": "Never",
            "containers": [container("main", gpus, cpu, memory, **command)],
            **({"nodeName": on} if on else {}),
            **dict(spec),
        },
    }


def job(name, pods, gpus=0, *, indexed=True, job_spec=(), **options):
    template = pod(name, gpus, **options)
    meta = {key: template["metadata"].pop(key) for key in ("name", "namespace") if key in template["metadata"]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": meta,
        "spec": {
            "parallelism": pods,
            "completions": pods,
            "completionMode": "Indexed" if indexed else "NonIndexed",
            "template": {"metadata": template["metadata"], "spec": template["spec"]},
            **dict(job_spec),
        },
    }


def team(name, *guarantees, namespaces=None, **spec):
    """A VirtualCluster, by default for the namespace of the same name."""
    spec = {"namespaces": namespaces or [name], "guarantees": list(guarantees), **spec}
    return {"apiVersion": "berth.dev/v1alpha1", "kind": "VirtualCluster", "metadata": {"name": name}, "spec": spec}


def cell(gpus, within=None, count=1, **fields):
    return {"gpuType": "H100", "gpus": gpus, "count": count, **({"within": within} if within else {}), **fields}


def window(name, start, duration="4h", every=None, **selector):
    spec = {"nodeSelector": selector, "start": start, "duration": duration, **({"every": every} if every else {})}
    return {"apiVersion": "berth.dev/v1alpha1", "kind": "MaintenanceWindow", "metadata": {"name": name}, "spec": spec}


def racks(*sizes, block="a", **options):
    """A sub-block of each size, with nodes named like `a0-1`."""
    return [
        node(f"{block}{rack}-{n}", at=f"{block}/{rack}", **options)
        for rack, size in enumerate(sizes)
        for n in range(size)
    ]


def loaded(*manifests, **settings):
    return load([("input.json", json.dumps(manifests))], Settings(offline=True, **settings))


def plan(*manifests, **settings):
    """The planned pods, by name."""
    result = loaded(*manifests, **settings)
    pods = {planned.name: planned for planned in make_plan(result).pods}
    result.cluster.engine.validate()
    return pods


def nodes_of(planned):
    return [each.node for each in planned.values()]
