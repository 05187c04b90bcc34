"""RayClusters and RayJobs, as KubeRay 1.7 runs them. It leaves out Services, the autoscaler, upgrades and the TTL.

No Ray runs, so a RayJob succeeds when the test ends its submitter's pod with 0. It fails as soon as its head has gone,
except in HTTPMode, where it is submitted again. With a submitter, a real one fails only once that has given up.
"""

import secrets
from collections import defaultdict
from itertools import count, islice

from berth.kube.events import timestamp
from tests.operators.objects import (
    annotations_of,
    child,
    holds,
    is_true,
    labels_of,
    name_of,
    phase_of,
    seconds_since,
    set_condition,
    stamped,
)

_CLUSTER, _TYPE, _GROUP = "ray.io/cluster", "ray.io/node-type", "ray.io/group"
_REPLICA_NAME, _REPLICA_INDEX = "ray.io/worker-group-replica-name", "ray.io/worker-group-replica-index"
_KEEP_NO_HEAD = "ray.io/disable-provisioned-head-restart"
_SUSPENDING, _SUSPENDED, _PROVISIONED = "RayClusterSuspending", "RayClusterSuspended", "RayClusterProvisioned"
_SUBMITTER = {"spec": {"restartPolicy": "Never", "containers": [{"name": "ray-job-submitter", "image": "example"}]}}


def reconcile_cluster(client, cluster, status):
    suspend, pods = cluster["spec"].get("suspend"), _pods(client, cluster)
    if is_true(status, _SUSPENDING):
        # Once begun, a suspension runs to its end even if the spec is changed back.
        for pod in pods:
            client.delete(pod)
        if not pods:
            _set(status, **{_PROVISIONED: False, _SUSPENDING: False, _SUSPENDED: True})
    elif is_true(status, _SUSPENDED):
        # Removing the field does not resume it.
        _set(status, **{_SUSPENDED: suspend is not False})
    else:
        _set(status, **{_SUSPENDED: False, _SUSPENDING: bool(suspend)})
        if not suspend:
            _run(client, cluster, status)
    if suspend and not pods:
        status["state"] = "suspended"


def _run(client, cluster, status):
    spec, groups = cluster["spec"], cluster["spec"].get("workerGroupSpecs", ())
    heads = _pods(client, cluster, {_TYPE: "head"})
    _set(status, HeadPodReady=any(holds(head, "Ready") for head in heads))
    if heads and _has_ended(heads[0]):
        client.delete(heads[0])
        return
    if not heads:
        if is_true(status, _PROVISIONED) and annotations_of(cluster).get(_KEEP_NO_HEAD) == "true":
            return
        client.create(_pod(cluster, spec["headGroupSpec"], "head", {_TYPE: "head", _GROUP: "headgroup"}))
    for group in groups:
        _reconcile_group(client, cluster, group)
    pods = _pods(client, cluster)
    all_ready = all(holds(pod, "Ready") for pod in pods)
    _set(status, **{_PROVISIONED: all_ready or is_true(status, _PROVISIONED)})
    if all_ready and len(pods) == 1 + sum(_wanted(group) * group.get("numOfHosts", 1) for group in groups):
        status["state"] = "ready"


def _reconcile_group(client, cluster, group):
    """A replica of several hosts goes whole. A pod that is terminating is not replaced until it has gone."""
    labels, hosts = {_TYPE: "worker", _GROUP: group["groupName"]}, group.get("numOfHosts", 1)
    replicas = defaultdict(list)
    for pod in _pods(client, cluster, labels):
        replicas[labels_of(pod).get(_REPLICA_NAME, name_of(pod))].append(pod)
    unwanted = group.get("scaleStrategy", {}).get("workersToDelete", ())
    doomed = [
        pods
        for pods in replicas.values()
        if len(pods) < hosts or any(_has_ended(pod) or name_of(pod) in unwanted for pod in pods)
    ]
    if not doomed and not cluster["spec"].get("enableInTreeAutoscaling"):
        doomed = list(replicas.values())[: max(0, len(replicas) - _wanted(group))]
    for pod in (pod for pods in doomed for pod in pods):
        client.delete(pod)
    used = {labels_of(pods[0])[_REPLICA_INDEX] for pods in replicas.values()}
    free = (index for index in map(str, count()) if index not in used)
    for index in islice(free, 0 if doomed else max(0, _wanted(group) - len(replicas))):
        replica = _suffixed(group["groupName"])
        for host in range(hosts):
            several = {_REPLICA_NAME: replica, "ray.io/replica-host-index": str(host)} if hosts > 1 else {}
            own = labels | several | {_REPLICA_INDEX: index}
            client.create(_pod(cluster, group, f"{group['groupName']}-worker", own))


def _wanted(group):
    asked = min(group.get("replicas", 0), group.get("maxReplicas", 2**31 - 1))
    return 0 if group.get("suspend") else max(asked, group.get("minReplicas", 0))


def _pods(client, cluster, labels=()):
    return client.labelled("Pod", cluster, {_CLUSTER: name_of(cluster), **dict(labels)})


def _pod(cluster, group, role, labels):
    made = stamped(group["template"], {"ray.io/is-ray-node": "yes", _CLUSTER: name_of(cluster), **labels})
    return child(cluster, "Pod", made, generateName=f"{name_of(cluster)}-{role}-")


def _has_ended(pod):
    return phase_of(pod) in ("Succeeded", "Failed")


def _set(status, **conditions):
    for kind, value in conditions.items():
        set_condition(status, kind, value, kind)


def _suffixed(name):
    return f"{name}-{secrets.token_hex(3)[:5]}"


def reconcile_job(client, job, status):
    spec, state = job["spec"], status.get("jobDeploymentStatus", "")
    cluster = client.named("RayCluster", job, status.get("rayClusterName"))
    if spec.get("suspend") and (not spec.get("shutdownAfterJobFinishes") or spec.get("clusterSelector")):
        state = "ValidationFailed"
        status |= {"reason": state, "message": "It cannot be suspended unless its cluster ends with it."}
    elif state == "":
        chosen = spec.get("clusterSelector", {}).get(_CLUSTER)
        status |= {"rayClusterName": chosen or _suffixed(name_of(job)), "startTime": timestamp()}
        state = "Initializing"
    elif state in ("Initializing", "Running"):
        state = "Suspending" if spec.get("suspend") else _advance(client, job, status, cluster)
    elif state in ("Suspending", "Retrying"):
        state = _clear_attempt(client, job, status)
    elif state == "Suspended" and not spec.get("suspend"):
        state = ""
    elif state in ("Complete", "Failed") and spec.get("shutdownAfterJobFinishes"):
        for each in client.owned("RayCluster", job):
            client.delete(each)
    status["jobDeploymentStatus"] = state


def _advance(client, job, status, cluster):
    spec, state = job["spec"], status["jobDeploymentStatus"]
    if seconds_since(status["startTime"]) >= spec.get("activeDeadlineSeconds", float("inf")):
        return _fail(spec, status, "DeadlineExceeded")
    if cluster is None:
        if not spec.get("clusterSelector"):
            client.create(_cluster(job, status["rayClusterName"]))
        return state
    heads = [pod["metadata"]["uid"] for pod in _pods(client, cluster, {_TYPE: "head"}) if not _has_ended(pod)]
    submitters = client.owned("Job", job)
    if state == "Initializing":
        if cluster.get("status", {}).get("state") != "ready" or not heads:
            return state
        if spec.get("submissionMode", "K8sJobMode") == "K8sJobMode" and not submitters:
            template = {"backoffLimit": 2, "template": spec.get("submitterPodTemplate", _SUBMITTER)}
            client.create(child(job, "Job", {"metadata": {}, "spec": template}, name=name_of(job)))
        # Ray keeps a job in its head's memory, so here the head's UID serves as the job's ID.
        status |= {"jobId": heads[0], "jobStatus": "RUNNING"}
    elif spec.get("submissionMode") == "HTTPMode":
        status["jobId"] = next(iter(heads), "")
    elif status["jobId"] not in heads or any(holds(each, "Failed") for each in submitters):
        return _fail(spec, status, "SubmissionFailed" if submitters else "AppFailed")
    elif any(holds(each, "Complete") for each in submitters):
        status |= {"jobStatus": "SUCCEEDED", "succeeded": 1, "endTime": timestamp()}
        return "Complete"
    return "Running"


def _fail(spec, status, reason):
    status |= {"reason": reason, "failed": status.get("failed", 0) + 1}
    return "Retrying" if reason != "DeadlineExceeded" and status["failed"] <= spec.get("backoffLimit", 0) else "Failed"


def _clear_attempt(client, job, status):
    """It waits for the cluster's object to go, and not for its pods."""
    state, left = status["jobDeploymentStatus"], client.owned("RayCluster", job) + client.owned("Job", job)
    for each in left:
        client.delete(each)
    if left:
        return state
    for key in ("rayClusterName", "jobId", "jobStatus", "reason"):
        status.pop(key, None)
    return "Suspended" if state == "Suspending" else ""


def _cluster(job, name):
    labels = {"ray.io/originated-from-cr-name": name_of(job), "ray.io/originated-from-crd": "RayJob"}
    annotations = {_KEEP_NO_HEAD: "true"} if job["spec"].get("submissionMode") == "SidecarMode" else {}
    made = stamped({"metadata": job["metadata"], "spec": job["spec"]["rayClusterSpec"]}, labels, annotations)
    return child(job, "RayCluster", made, name=name)
