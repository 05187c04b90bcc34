"""What every operator does with objects, with no I/O."""

import copy
import time
from datetime import datetime

from berth.kube.events import timestamp


def name_of(item):
    return item["metadata"]["name"]


def labels_of(item):
    return item.get("metadata", {}).get("labels") or {}


def annotations_of(item):
    return item.get("metadata", {}).get("annotations") or {}


def phase_of(pod):
    return pod.get("status", {}).get("phase", "Pending")


def terminating(item):
    return "deletionTimestamp" in item["metadata"]


def controller_of(item):
    """Its controller's UID."""
    return next((each["uid"] for each in item["metadata"].get("ownerReferences", ()) if each.get("controller")), None)


def condition(status, kind):
    return next((each for each in status.get("conditions", ()) if each["type"] == kind), {})


def is_true(status, kind):
    return condition(status, kind).get("status") == "True"


def holds(item, kind):
    """True if the object has this condition."""
    return is_true(item.get("status", {}), kind)


def set_condition(status, kind, value, reason, message=""):
    old = condition(status, kind)
    if old.get("status") != str(value):
        if not old:
            status.setdefault("conditions", []).append(old)
        old["lastTransitionTime"] = timestamp()
    old.update(type=kind, status=str(value), reason=reason, message=message)


def seconds_since(stamp):
    return time.time() - datetime.fromisoformat(stamp).timestamp()


def stamped(template, labels=(), annotations=()):
    """A copy of a template, with more labels and annotations."""
    metadata = {
        "labels": labels_of(template) | dict(labels),
        "annotations": annotations_of(template) | dict(annotations),
    }
    return copy.deepcopy({"metadata": metadata, "spec": template["spec"]})


def child(owner, kind, template, **metadata):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True, "blockOwnerDeletion": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    metadata |= {"namespace": owner["metadata"]["namespace"], "ownerReferences": [reference]}
    return {"kind": kind, "metadata": template["metadata"] | metadata, "spec": template["spec"]}


def require(pod, affinity, topology_key, expressions, **term):
    """Add a required term of `podAffinity` or `podAntiAffinity`, of (key, operator, *values) expressions."""
    matches = [{"key": key, "operator": operator, "values": values} for key, operator, *values in expressions]
    rules = pod["spec"].setdefault("affinity", {}).setdefault(affinity, {})
    terms = rules.setdefault("requiredDuringSchedulingIgnoredDuringExecution", [])
    terms.append({"topologyKey": topology_key, "labelSelector": {"matchExpressions": matches}, **term})
