"""LeaderWorkerSets, as LeaderWorkerSet 0.10 runs them. Kubernetes' own controller runs their StatefulSets.

It leaves out Services, volumes, TPU variables and rolling updates.
"""

import hashlib

from tests.operators.manifests import LWS
from tests.operators.objects import (
    annotations_of,
    child,
    controller_of,
    holds,
    labels_of,
    name_of,
    phase_of,
    require,
    set_condition,
    stamped,
    terminating,
)

_NAME, _GROUP, _WORKER, _KEY = (LWS + key for key in ("name", "group-index", "worker-index", "group-key"))
_EXCLUSIVE, _SUBGROUP_EXCLUSIVE = f"{LWS}exclusive-topology", f"{LWS}subgroup-exclusive-topology"


def reconcile(client, lws, status):
    replicas, templates = lws["spec"].get("replicas", 1), lws["spec"]["leaderWorkerTemplate"]
    if not (leaders := client.named("StatefulSet", lws, name_of(lws))):
        template = templates.get("leaderTemplate", templates["workerTemplate"])
        client.create(_stateful_set(lws, lws, template, {_WORKER: "0"}, replicas=replicas))
    elif leaders["spec"]["replicas"] != replicas:
        client.update(leaders, spec=leaders["spec"] | {"replicas": replicas})
    ready = 0
    for leader in client.labelled("Pod", lws, {_NAME: name_of(lws), _WORKER: "0"}):
        if not terminating(leader):
            ready += _reconcile_group(client, lws, leader)
    status |= {"replicas": replicas, "readyReplicas": ready}
    set_condition(status, "Available", ready == replicas, "AllGroupsReady")
    set_condition(status, "Progressing", ready != replicas, "GroupsProgressing")


def _reconcile_group(client, lws, leader):
    """True if the group is ready."""
    size = lws["spec"]["leaderWorkerTemplate"].get("size", 1)
    workers = client.named("StatefulSet", lws, name_of(leader))
    is_own = workers and controller_of(workers) == leader["metadata"]["uid"]
    pods = [leader, *(client.owned("Pod", workers) if is_own else ())]
    if _must_recreate(lws, pods, size):
        # In the foreground, so the leader's name is taken until its last worker has gone.
        client.delete(leader, "Foreground")
        return False
    if size > 1 and not workers:
        _create_workers(client, lws, leader, size)
    return sum(holds(pod, "Ready") for pod in pods) == size


def _must_recreate(lws, pods, size):
    policy = lws["spec"]["leaderWorkerTemplate"].get("restartPolicy", "RecreateGroupOnPodRestart")
    started = len(pods) == size and all(phase_of(pod) != "Pending" for pod in pods)
    containers = (each for pod in pods for each in pod["status"].get("containerStatuses", ()))
    disturbed = any(map(terminating, pods)) or any(each["restartCount"] for each in containers)
    return disturbed and (policy == "RecreateGroupOnPodRestart" or (policy == "RecreateGroupAfterStart" and started))


def _create_workers(client, lws, leader, size):
    if lws["spec"].get("startupPolicy") == "LeaderReady" and not holds(leader, "Ready"):
        return
    template = stamped(
        lws["spec"]["leaderWorkerTemplate"]["workerTemplate"], (), {f"{LWS}leader-name": name_of(leader)}
    )
    if level := annotations_of(lws).get(_EXCLUSIVE):
        if not (host := leader["spec"].get("nodeName")):
            return
        domain = labels_of(client.read("Node", name=host) or {}).get(level, "")
        template["spec"].setdefault("nodeSelector", {})[level] = domain
    labels = {key: labels_of(leader)[key] for key in (_GROUP, _KEY)}
    client.create(_stateful_set(lws, leader, template, labels, replicas=size - 1, ordinals={"start": 1}))


def _stateful_set(lws, owner, template, labels, **spec):
    templates, labels = lws["spec"]["leaderWorkerTemplate"], {_NAME: name_of(lws), **labels}
    annotations = {key: value for key, value in annotations_of(lws).items() if key in (_EXCLUSIVE, _SUBGROUP_EXCLUSIVE)}
    annotations[f"{LWS}size"] = str(templates.get("size", 1))
    if policy := templates.get("subGroupPolicy"):
        annotations[f"{LWS}subgroup-size"] = str(policy["subGroupSize"])
        annotations[f"{LWS}subgroup-policy-type"] = policy.get("subGroupPolicyType", "LeaderWorker")
    pods = stamped(template, labels, annotations)
    pods["spec"]["restartPolicy"] = "Always"
    spec |= {"serviceName": name_of(lws), "podManagementPolicy": "Parallel", "selector": {"matchLabels": labels}}
    made = stamped({"metadata": lws["metadata"], "spec": spec | {"template": pods}}, labels)
    return child(owner, "StatefulSet", made, name=name_of(owner))


def admit(_client, pod):
    """Give a pod its indexes, from its name, and the rules of exclusive placement."""
    labels, annotations = pod["metadata"]["labels"], annotations_of(pod)
    leader, _, ordinal = name_of(pod).rpartition("-")
    if labels.get(_WORKER) == "0":
        leader = name_of(pod)
        labels |= {_GROUP: ordinal, _KEY: _digest(pod["metadata"]["namespace"], leader)}
        _exclude_others(pod, annotations.get(_EXCLUSIVE), _KEY)
    else:
        labels[_WORKER] = ordinal
    if (subgroup := _subgroup(annotations, int(labels[_WORKER]))) is not None:
        labels |= {f"{LWS}subgroup-index": str(subgroup), f"{LWS}subgroup-key": _digest(leader, subgroup)}
        _exclude_others(pod, annotations.get(_SUBGROUP_EXCLUSIVE), f"{LWS}subgroup-key")


def _subgroup(annotations, worker):
    size, each = int(annotations.get(f"{LWS}size", 1)), int(annotations.get(f"{LWS}subgroup-size", 0))
    if not each or (worker == 0 and annotations[f"{LWS}subgroup-policy-type"] == "LeaderExcluded"):
        return None
    leader_is_extra = size % each == 1
    return max(0, worker - leader_is_extra) // each


def _exclude_others(pod, level, key):
    if level:
        require(pod, "podAffinity", level, [(key, "In", labels_of(pod)[key])])
        require(pod, "podAntiAffinity", level, [(key, "Exists"), (key, "NotIn", labels_of(pod)[key])])


def _digest(first, second):
    return hashlib.sha1(f"{first}/{second}".encode()).hexdigest()
