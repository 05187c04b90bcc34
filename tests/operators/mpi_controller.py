"""MPIJobs, as the MPI operator 0.8 runs them. It leaves out Services, keys, PodGroups and `runLauncherAsWorker`."""

from berth.kube.events import timestamp
from tests.operators.manifests import KUBEFLOW
from tests.operators.objects import child, condition, holds, is_true, name_of, phase_of, set_condition, stamped


def reconcile(client, job, status):
    policy, workers = job["spec"].get("runPolicy", {}), client.owned("Pod", job)
    launcher, suspended = client.named("Job", job, f"{name_of(job)}-launcher"), bool(policy.get("suspend"))
    clean, finished = policy.get("cleanPodPolicy", "None"), "completionTime" in status
    if clean != "None" if finished else suspended:
        for pod in workers:
            if clean != "Running" or phase_of(pod) in ("Pending", "Running"):
                client.delete(pod)
    if finished:
        return
    _set(status, "Created")
    for outcome, kind in ("Complete", "Succeeded"), ("Failed", "Failed"):
        if launcher and holds(launcher, outcome):
            _set(status, kind)
            _set(status, "Running", False)
            status["completionTime"] = timestamp()
            return
    if not suspended:
        status.setdefault("startTime", timestamp())
        _create_workers(client, job, workers)
    ready = all(holds(pod, "Ready") for pod in client.owned("Pod", job))
    if not launcher and (ready or job["spec"].get("launcherCreationPolicy", "AtStartup") == "AtStartup"):
        client.create(_launcher(job, policy))
    elif launcher and launcher["spec"]["suspend"] != suspended:
        client.update(launcher, spec=launcher["spec"] | {"suspend": suspended})
    # It says Suspended at once, while the pods are still there.
    if suspended or condition(status, "Suspended"):
        _set(status, "Suspended", suspended)
    if not suspended and any(pod["status"].get("reason") == "Evicted" for pod in workers):
        _set(status, "Failed")
    if suspended or (ready and launcher and launcher["status"].get("ready") and not is_true(status, "Failed")):
        _set(status, "Running", not suspended)


def _create_workers(client, job, workers):
    """A worker that has failed is never replaced, unless it is deleted."""
    for index in range(job["spec"]["mpiReplicaSpecs"].get("Worker", {}).get("replicas", 0)):
        if (name := f"{name_of(job)}-worker-{index}") not in map(name_of, workers):
            template = _template(job, "Worker", "Never", {f"{KUBEFLOW}replica-index": str(index)})
            client.create(child(job, "Pod", template, name=name))


def _launcher(job, policy):
    spec = {key: policy[key] for key in ("activeDeadlineSeconds", "backoffLimit", "suspend") if key in policy}
    spec |= {"template": _template(job, "Launcher", "OnFailure", {}), "podReplacementPolicy": "Failed"}
    return child(job, "Job", {"metadata": {}, "spec": spec}, name=f"{name_of(job)}-launcher")


def _template(job, role, default_restart, labels):
    spec = job["spec"]["mpiReplicaSpecs"][role]
    own = {"operator-name": "mpi-operator", "job-name": name_of(job), "job-role": role.lower()}
    made = stamped(spec["template"], labels | {KUBEFLOW + key: value for key, value in own.items()})
    made["spec"]["restartPolicy"] = spec.get("restartPolicy", default_restart).replace("ExitCode", "Never")
    return made


def _set(status, kind, value=True):
    set_condition(status, kind, value, f"MPIJob{kind}")
