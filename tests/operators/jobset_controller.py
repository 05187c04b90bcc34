"""JobSets, as JobSet 0.12 runs them. Kubernetes' own controller runs their Jobs.

It leaves out Services, volumes, the TTL, and what is behind a feature gate.
"""

import hashlib
import re

from tests.operators.manifests import INDEX, JOBSET
from tests.operators.objects import (
    annotations_of,
    child,
    condition,
    controller_of,
    holds,
    is_true,
    labels_of,
    name_of,
    require,
    set_condition,
    stamped,
    terminating,
)
from tests.operators.webhook import Denied

EXCLUSIVE = f"alpha.{JOBSET}exclusive-topology"
_ATTEMPT, _ROLE, _KEY, _PRIORITY = (
    JOBSET + key for key in ("restart-attempt", "replicatedjob-name", "job-key", "priority")
)


def reconcile(client, jobset, status):
    spec, owned = jobset["spec"], client.owned("Job", jobset)
    previous = [job for job in owned if int(labels_of(job)[_ATTEMPT]) < status.setdefault("restarts", 0)]
    jobs = [job for job in owned if job not in previous]
    active = [job for job in jobs if not holds(job, "Complete") and not holds(job, "Failed")]
    status["replicatedJobsStatus"] = [_counts(role["name"], jobs, active) for role in spec["replicatedJobs"]]
    # In the foreground, so a Job's name is taken until its last pod has gone.
    for job in active if "terminalState" in status else previous:
        client.delete(job, "Foreground")
    if "terminalState" in status:
        return
    if failed := [job for job in jobs if holds(job, "Failed")]:
        _apply_failure_policy(spec.get("failurePolicy"), status, failed)
    elif _succeeded(spec, status):
        _end(status, "Completed", "AllJobsCompleted")
    else:
        blocked = previous and spec.get("failurePolicy", {}).get("restartStrategy") == "BlockingRecreate"
        _run(client, jobset, status, active, taken=None if blocked else set(map(name_of, owned)))


def _run(client, jobset, status, active, taken):
    """`taken` has the names in use, or is None while no Job may be created."""
    spec, suspended = jobset["spec"], bool(jobset["spec"].get("suspend"))
    startable = list(_startable(spec, status))
    for role in startable if taken is not None else ():
        for index in range(role.get("replicas", 1)):
            if f"{name_of(jobset)}-{role['name']}-{index}" not in taken:
                client.create(_job(jobset, status.get("restarts", 0), role, index))
    templates = {role["name"]: role["template"]["spec"]["template"] for role in startable}
    for job in active:
        if suspended and not job["spec"]["suspend"]:
            client.update(job, spec=job["spec"] | {"suspend": True})
        elif not suspended and job["spec"]["suspend"] and labels_of(job)[_ROLE] in templates:
            _resume(client, job, templates[labels_of(job)[_ROLE]])
    if suspended or condition(status, "Suspended"):
        set_condition(status, "Suspended", suspended, "SuspendedJobs" if suspended else "ResumeJobs")
    ready = sum(each["ready"] + each["succeeded"] for each in status["replicatedJobsStatus"])
    if is_true(status, "Restarting") and ready == sum(role.get("replicas", 1) for role in spec["replicatedJobs"]):
        set_condition(status, "Restarting", False, "JobsReady")


def _startable(spec, status):
    counts = {each["name"]: each for each in status["replicatedJobsStatus"]}
    replicas = {role["name"]: role.get("replicas", 1) for role in spec["replicatedJobs"]}

    def reached(name, state):
        return counts[name]["succeeded"] + (counts[name]["ready"] if state == "Ready" else 0) == replicas[name]

    in_order = spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder" and not spec.get("suspend")
    for role in spec["replicatedJobs"]:
        if all(reached(each["name"], each["status"]) for each in role.get("dependsOn", ())):
            yield role
        if in_order and not reached(role["name"], "Ready"):
            return


def _resume(client, job, template):
    if "startTime" in job["status"]:
        client.update_status(job, {key: value for key, value in job["status"].items() if key != "startTime"})
        return
    merged = stamped(job["spec"]["template"], labels_of(template), annotations_of(template))
    merged["spec"]["nodeSelector"] = merged["spec"].get("nodeSelector", {}) | template["spec"].get("nodeSelector", {})
    client.update(job, spec=job["spec"] | {"suspend": False, "template": merged})


def _counts(role, jobs, active):
    def is_ready(job):
        wanted = min(job["spec"]["parallelism"], job["spec"].get("completions", float("inf")))
        return job["status"].get("ready", 0) + job["status"].get("succeeded", 0) >= wanted

    jobs, active = ([job for job in each if labels_of(job)[_ROLE] == role] for each in (jobs, active))
    return {
        "name": role,
        "ready": sum(map(is_ready, active)),
        "active": sum(bool(job["status"].get("active")) for job in active),
        "suspended": sum(job["spec"]["suspend"] for job in active),
        "succeeded": sum(holds(job, "Complete") for job in jobs),
        "failed": sum(holds(job, "Failed") for job in jobs),
    }


def _succeeded(spec, status):
    policy = spec.get("successPolicy", {})
    targets = policy.get("targetReplicatedJobs") or [role["name"] for role in spec["replicatedJobs"]]
    done = sum(each["succeeded"] for each in status["replicatedJobsStatus"] if each["name"] in targets)
    every = sum(role.get("replicas", 1) for role in spec["replicatedJobs"] if role["name"] in targets)
    return done >= (1 if policy.get("operator") == "Any" else every)


def _apply_failure_policy(policy, status, failed):
    if policy is None:
        _end(status, "Failed", "FailedJobs")
        return
    matching = (rule["action"] for rule in policy.get("rules", ()) if any(_matches(rule, job) for job in failed))
    action, counted = next(matching, "RestartJobSet"), status.get("restartsCountTowardsMax", 0)
    if action == "FailJobSet":
        _end(status, "Failed", "FailJobSetFailurePolicyAction")
    elif action == "RestartJobSet" and counted >= policy.get("maxRestarts", 0):
        _end(status, "Failed", "ReachedMaxRestarts")
    else:
        status["restarts"] += 1
        status["restartsCountTowardsMax"] = counted + (action == "RestartJobSet")
        set_condition(status, "Restarting", True, "FailurePolicy")


def _matches(rule, job):
    failure, role = condition(job["status"], "Failed"), labels_of(job)[_ROLE]
    return (
        failure["reason"] in (rule.get("onJobFailureReasons") or [failure["reason"]])
        and role in (rule.get("targetReplicatedJobs") or [role])
        and any(re.search(each, failure["message"]) for each in rule.get("onJobFailureMessagePatterns") or [""])
    )


def _end(status, state, reason):
    status["terminalState"] = state
    set_condition(status, state, True, reason)
    condition(status, "Restarting")["status"] = "False"


def _job(jobset, attempt, role, index):
    name, roles = f"{name_of(jobset)}-{role['name']}-{index}", jobset["spec"]["replicatedJobs"]
    values = {
        "jobset-name": name_of(jobset),
        "jobset-uid": jobset["metadata"]["uid"],
        "replicatedjob-name": role["name"],
        "replicatedjob-replicas": role.get("replicas", 1),
        "global-replicas": sum(each.get("replicas", 1) for each in roles),
        "restart-attempt": attempt,
        "job-index": index,
        "job-global-index": index + sum(each.get("replicas", 1) for each in roles[: roles.index(role)]),
        "job-key": hashlib.sha1(f"{jobset['metadata']['namespace']}/{name}".encode()).hexdigest(),
    }
    labels = {JOBSET + key: str(value) for key, value in values.items()}
    level = (annotations_of(jobset) | annotations_of(role["template"])).get(EXCLUSIVE)
    annotations = labels | ({EXCLUSIVE: level} if level else {})
    job = stamped(role["template"], labels, annotations)
    pods = stamped(job["spec"]["template"], labels, annotations)
    pods["spec"] = {"restartPolicy": "OnFailure", "subdomain": name_of(jobset)} | pods["spec"]
    suspend = bool(jobset["spec"].get("suspend"))
    job["spec"] = {"completionMode": "Indexed"} | job["spec"] | {"template": pods, "suspend": suspend}
    return child(jobset, "Job", job, name=name)


def admit(client, pod):
    """With exclusive placement, a Job's first pod takes a domain and the others are pinned to it."""
    labels, annotations = pod["metadata"]["labels"], annotations_of(pod)
    if f"{JOBSET}jobset-name" not in annotations:
        return
    labels[_PRIORITY] = str(pod["spec"].get("priority", 0))
    if not (level := annotations.get(EXCLUSIVE)):
        return
    if annotations.get(INDEX) == "0":
        others = [(_KEY, "Exists"), (_KEY, "NotIn", labels[_KEY]), (_PRIORITY, "In", labels[_PRIORITY])]
        require(pod, "podAffinity", level, [(_KEY, "In", labels[_KEY])], namespaceSelector={})
        require(pod, "podAntiAffinity", level, others, namespaceSelector={})
    else:
        pod["spec"].setdefault("nodeSelector", {})[level] = _leaders_domain(client, pod, level)


def _leaders_domain(client, pod, level):
    """A leader that has failed still counts until it is deleted, so with its replacement there are two."""
    leaders = [
        each
        for each in client.read("Pod", pod["metadata"]["namespace"])["items"]
        if labels_of(each).get(_KEY) == labels_of(pod)[_KEY] and annotations_of(each).get(INDEX) == "0"
        if not terminating(each)
    ]
    if len(leaders) != 1 or controller_of(leaders[0]) != controller_of(pod):
        raise Denied(f"its Job needs one leader, and has {len(leaders)}")
    if not (host := leaders[0]["spec"].get("nodeName")):
        raise Denied("its leader has no node yet")
    if not (domain := labels_of(client.read("Node", name=host) or {}).get(level)):
        raise Denied(f"its leader's node has gone, or has no label {level}")
    return domain
