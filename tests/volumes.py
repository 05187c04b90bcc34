"""Short ways to write claims, volumes and classes."""

DRIVER = "disk.example.com"
ZONE = "topology.kubernetes.io/zone"
SELECTED_NODE = "volume.kubernetes.io/selected-node"


def claim(name, mode="ReadWriteOnce", *, of="late", selected=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "annotations": {SELECTED_NODE: selected} if selected else {}},
        "spec": {"accessModes": [mode], "storageClassName": of, "resources": {"requests": {"storage": "1Gi"}}, **spec},
    }


def volume(name, mode="ReadWriteOnce", *, of="late", at=None, labels=(), **spec):
    """`at` has the labels that a node needs to reach it."""
    needs = [{"key": key, "operator": "In", "values": [value]} for key, value in (at or {}).items()]
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name, "labels": dict(labels)},
        "spec": {
            "accessModes": [mode],
            "capacity": {"storage": "1Gi"},
            "storageClassName": of,
            "csi": {"driver": DRIVER, "volumeHandle": name},
            **({"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": needs}]}}} if at else {}),
            **spec,
        },
    }


def storage_class(name="late", **fields):
    return {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": name},
        "provisioner": DRIVER,
        "volumeBindingMode": "WaitForFirstConsumer",
        **fields,
    }


def mounting(*claims):
    """For a pod's spec."""
    return {"volumes": [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]}


def scratch(of="late"):
    """For a pod's spec: a generic ephemeral volume."""
    return {"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim("", of=of)["spec"]}}}]}
