"""PyTorchJobs, as training-operator 1.9 runs them. It leaves out Services, PodGroups, the autoscaler and the TTL."""

from collections import Counter

from berth.kube.events import timestamp
from tests.operators.manifests import KUBEFLOW
from tests.operators.objects import (
    child,
    condition,
    is_true,
    labels_of,
    name_of,
    phase_of,
    seconds_since,
    set_condition,
    stamped,
    terminating,
)

_FIRST_SIGNAL_CODE = 128


def reconcile(client, job, status):
    policy, pods = job["spec"].get("runPolicy", {}), client.owned("Pod", job)
    if not status:
        _set(status, "Created")
    if _finished(status):
        _clean_up(client, policy, pods)
    elif policy.get("suspend"):
        _suspend(client, status, pods)
    else:
        if is_true(status, "Suspended"):
            _set(status, "Suspended", False, "Resumed")
            status["startTime"] = timestamp()
        _run(client, job, status, pods)


def _suspend(client, status, pods):
    """It says Suspended as soon as it has asked for the pods to go."""
    for pod in pods:
        client.delete(pod)
    for counts in status.get("replicaStatuses", {}).values():
        counts["active"] = 0
    if is_true(status, "Running"):
        _set(status, "Running", False, "Suspended")
    _set(status, "Suspended")


def _clean_up(client, policy, pods):
    """By default a job that has ended leaves its pods running, even one that passed its deadline."""
    which = policy.get("cleanPodPolicy", "None")
    for pod in pods:
        if which == "All" or (which == "Running" and phase_of(pod) in ("Pending", "Running")):
            client.delete(pod)


def _run(client, job, status, pods):
    roles, policy = job["spec"]["pytorchReplicaSpecs"], job["spec"].get("runPolicy", {})
    started = status.setdefault("startTime", timestamp())
    if seconds_since(started) >= policy.get("activeDeadlineSeconds", float("inf")):
        _set(status, "Failed", message="It was active longer than its deadline.")
        return
    # The real one also counts its own retries, which a healthy API server leaves at none.
    failed_before = sum(each["failed"] for each in status.get("replicaStatuses", {}).values())
    if policy.get("backoffLimit") == 0 and sum(phase_of(pod) == "Failed" for pod in pods) > failed_before:
        _set(status, "Failed", message="It has reached its backoff limit.")
        return
    counts = status["replicaStatuses"] = {role: _reconcile_role(client, job, status, role, pods) for role in roles}
    deciding = "Master" if "Master" in roles else "Worker"
    enough = 1 if "elasticPolicy" in job["spec"] else roles[deciding].get("replicas", 1)
    if counts[deciding]["succeeded"] >= enough:
        _set(status, "Succeeded")
    elif counts[deciding]["active"]:
        _set(status, "Running")
    for role, spec in roles.items():
        if counts[role]["failed"]:
            outcome = "Failed" if spec.get("restartPolicy") == "Never" else "Restarting"
            _set(status, outcome, message=f"{counts[role]['failed']} {role} replica(s) failed.")


def _reconcile_role(client, job, status, role, pods):
    """A pod keeps its index until it has gone, and a Failed one counts even if it was deleted first."""
    spec = job["spec"]["pytorchReplicaSpecs"][role]
    replicas, restart = spec.get("replicas", 1), spec.get("restartPolicy", "OnFailure")
    own = (pod for pod in pods if labels_of(pod)[f"{KUBEFLOW}replica-type"] == role.lower())
    by_index = {int(labels_of(pod)[f"{KUBEFLOW}replica-index"]): pod for pod in own}
    for index in range(replicas):
        if index not in by_index:
            client.create(_pod(job, role, index, restart))
    for index, pod in by_index.items():
        failed = phase_of(pod) == "Failed"
        if failed and restart == "ExitCode" and _exit_code(pod) < _FIRST_SIGNAL_CODE:
            _set(status, "Failed", message=f"A {role} replica failed.")
        elif index >= replicas or (failed and restart != "Never"):
            client.delete(pod)
    phases = Counter(
        "Failed" if phase_of(pod) == "Running" and terminating(pod) else phase_of(pod) for pod in by_index.values()
    )
    return {"active": phases["Running"], "succeeded": phases["Succeeded"], "failed": phases["Failed"]}


def _exit_code(pod):
    states = (each["state"] for each in pod["status"].get("containerStatuses", ()))
    return next((each["terminated"]["exitCode"] for each in states if "terminated" in each), _FIRST_SIGNAL_CODE)


def _pod(job, role, index, restart):
    labels = {"job-name": name_of(job), "operator-name": "pytorchjob-controller"}
    labels |= {"replica-type": role.lower(), "replica-index": str(index)}
    labels |= {"job-role": "master"} if role == "Master" else {}
    template = job["spec"]["pytorchReplicaSpecs"][role]["template"]
    made = stamped(template, {KUBEFLOW + key: value for key, value in labels.items()})
    made["spec"]["restartPolicy"] = "Never" if restart == "ExitCode" else restart
    return child(job, "Pod", made, name=f"{name_of(job)}-{role.lower()}-{index}")


def _finished(status):
    return is_true(status, "Succeeded") or is_true(status, "Failed")


def _set(status, kind, value=True, reason=None, message=""):
    if _finished(status):
        return
    if displaced := condition(status, {"Running": "Restarting", "Restarting": "Running"}.get(kind)):
        status["conditions"].remove(displaced)
    set_condition(status, kind, value, f"PyTorchJob{reason or kind}", message)
    if _finished(status):
        status["completionTime"] = timestamp()
        condition(status, "Running")["status"] = "False"
