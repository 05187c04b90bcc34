"""Nodes and pods with all that a real cluster stores on them, most of which Berth does not read."""

import hashlib
import time
import uuid
from collections.abc import Iterator

from benchmarks.harness import GPUS_PER_NODE, node_manifest, pod_manifest

DAEMONS = ("kube-proxy", "nvidia-device-plugin", "dcgm-exporter", "node-exporter")
NODES_PER_SUBBLOCK, NODES_PER_BLOCK, IMAGES = 20, 500, 30

_LIST_KEYS = ("name", "type", "mountPath", "uid", "ip")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _uid(text: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, text))


def _time(text: str) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1_750_000_000 + int(_digest(text)[:5], 16)))


def _fields(value: object) -> dict:
    """The API server's record of which fields a manager has set."""
    if isinstance(value, dict):
        return {f"f:{key}": _fields(each) for key, each in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        key = next((key for key in _LIST_KEYS if key in value[0]), None)
        return {f'k:{{"{key}":"{each[key]}"}}': {".": {}, **_fields(each)} for each in value} if key else {}
    return {}


def _stored(manifest: dict, creator: str) -> dict:
    meta = manifest["metadata"]
    status = {key: None if key in ("containerStatuses", "images") else v for key, v in manifest["status"].items()}
    parts = {creator: {"metadata": dict(meta), "spec": manifest["spec"]}, "kubelet": {"status": status}}
    entry = {"apiVersion": "v1", "fieldsType": "FieldsV1", "operation": "Update", "time": _time(meta["name"])}
    meta["managedFields"] = [{**entry, "manager": who, "fieldsV1": _fields(part)} for who, part in parts.items()]
    version = str(int(_digest(meta["name"])[:7], 16))
    meta |= {"uid": _uid(meta["name"]), "resourceVersion": version, "creationTimestamp": _time(meta["name"])}
    return manifest


def node(number: int) -> dict:
    name = f"n{number}"
    manifest = node_manifest(name, (f"b{number // NODES_PER_BLOCK}", f"s{number // NODES_PER_SUBBLOCK}", name))
    manifest["metadata"]["labels"] |= {
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/os": "linux",
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
        **{f"feature.node.kubernetes.io/cpu-cpuid.FEATURE{n}": "true" for n in range(40)},
    }
    manifest["metadata"]["annotations"] |= {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}
    manifest["spec"] = {"podCIDR": f"10.{number // 250}.{number % 250}.0/24", "providerID": f"gce://lab/a/{name}"}
    times = {"lastHeartbeatTime": _time(name), "lastTransitionTime": _time(name)}
    states = {"MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False", "Ready": "True"}
    manifest["status"] |= {
        "capacity": dict(manifest["status"]["allocatable"]),
        "addresses": [{"type": "InternalIP", "address": f"10.128.{number // 250}.{number % 250}"}],
        "conditions": [
            {"type": kind, "status": state, "reason": f"Kubelet{kind}", "message": "kubelet is posting status", **times}
            for kind, state in states.items()
        ],
        "images": [
            {"names": [f"example.com/image-{n}@sha256:{_digest(str(n))}", f"example.com/image-{n}:v1"], "sizeBytes": n}
            for n in range(IMAGES)
        ],
        "nodeInfo": {"bootID": _uid(f"boot-{name}"), "kubeletVersion": "v1.34.3", "operatingSystem": "linux"},
    }
    return _stored(manifest, "node-feature-discovery")


def _running(pod: dict, namespace: str, kind: str, owner: str) -> dict:
    meta, spec = pod["metadata"], pod["spec"]
    name, (container,) = meta["name"], spec["containers"]
    reference = {"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": _uid(owner), "controller": True}
    meta |= {"namespace": namespace, "generateName": f"{owner}-", "ownerReferences": [reference]}
    meta["labels"] = {"app.kubernetes.io/name": owner, "controller-revision-hash": _digest(owner)[:10]}
    token = {"sources": [{"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}}], "defaultMode": 420}
    spec["volumes"] = [
        *({"name": path, "hostPath": {"path": f"/{path}", "type": ""}} for path in ("proc", "sys")),
        {"name": f"kube-api-access-{_digest(name)[:5]}", "projected": token},
    ]
    mounts = [{"name": each["name"], "mountPath": f"/host/{each['name']}"} for each in spec["volumes"]]
    container |= {
        "env": [{"name": f"SETTING_{n}", "value": f"value-{n}"} for n in range(9)],
        "imagePullPolicy": "IfNotPresent",
        "terminationMessagePath": "/dev/termination-log",
        "volumeMounts": mounts,
    }
    troubles = ["not-ready", "unreachable"]
    troubles += ["disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"] if kind == "DaemonSet" else []
    spec["tolerations"] = [{"key": f"node.kubernetes.io/{each}", "operator": "Exists"} for each in troubles]
    spec |= {"dnsPolicy": "ClusterFirst", "priority": 0, "restartPolicy": "Always", "serviceAccountName": owner}
    conditions = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    status = {
        "name": container["name"],
        "containerID": f"containerd://{_digest(name)}",
        "imageID": f"example.com/{owner}@sha256:{_digest(owner)}",
        "ready": True,
        "restartCount": 0,
        "allocatedResources": container["resources"]["requests"],
        "resources": container["resources"],
        "state": {"running": {"startedAt": _time(name)}},
        "volumeMounts": mounts,
    }
    pod["status"] = {
        "phase": "Running",
        "startTime": _time(name),
        "conditions": [
            {"type": each, "status": "True", "lastProbeTime": None, "lastTransitionTime": _time(name + each)}
            for each in conditions
        ],
        "containerStatuses": [status],
    }
    return _stored(pod, "kube-controller-manager")


def daemon_pods(number: int) -> Iterator[dict]:
    """Those on one node."""
    for daemon in DAEMONS:
        pod = pod_manifest(f"{daemon}-{number}", 0, {}, node=f"n{number}")
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [f"n{number}"]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
        pod["spec"] |= {"schedulerName": "default-scheduler", "affinity": affinity}
        yield _running(pod, "kube-system", "DaemonSet", daemon)


def dump(nodes: int) -> Iterator[dict]:
    """Each node has its DaemonSets' pods, and a server on half of its GPUs."""
    yield from map(node, range(nodes))
    for number in range(nodes):
        yield from daemon_pods(number)
        server = pod_manifest(f"server-{number}", GPUS_PER_NODE // 2, {}, cpu=32, node=f"n{number}")
        yield _running(server, "default", "ReplicaSet", f"server-{number // 50}")
