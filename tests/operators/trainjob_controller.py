"""TrainJobs, as Kubeflow Trainer 2.3 runs them, on a TrainingRuntime of their own namespace.

It leaves out ClusterTrainingRuntimes, MPI, initializers, PodGroups, and patches of anything but the JobSet's metadata.
"""

from tests.operators.objects import (
    annotations_of,
    child,
    condition,
    holds,
    is_true,
    labels_of,
    name_of,
    seconds_since,
    set_condition,
    stamped,
)


def reconcile(client, job, status):
    spec, suspended = job["spec"], bool(job["spec"].get("suspend"))
    jobset = client.named("JobSet", job, name_of(job))
    runtime = client.named("TrainingRuntime", job, spec["runtimeRef"]["name"])
    if not runtime or is_true(status, "Complete") or is_true(status, "Failed"):
        return
    if not jobset:
        client.create(_jobset(job, runtime))
    elif suspended or jobset["spec"].get("suspend"):
        # So a JobSet that someone else suspends is resumed at once.
        wanted = _jobset(job, runtime)["spec"]
        if wanted != jobset["spec"]:
            client.update(jobset, spec=wanted)
    # It says Suspended at once, while the pods are still there.
    if suspended or condition(status, "Suspended"):
        set_condition(status, "Suspended", suspended, "Suspended" if suspended else "Resumed")
    for outcome, kind in ("Completed", "Complete"), ("Failed", "Failed"):
        if jobset and holds(jobset, outcome):
            set_condition(status, kind, True, condition(jobset["status"], outcome)["reason"])
            return
    started = condition(status, "Suspended").get("lastTransitionTime", job["metadata"]["creationTimestamp"])
    if jobset and not suspended and 0 < spec.get("activeDeadlineSeconds", 0) < seconds_since(started):
        set_condition(status, "Failed", True, "DeadlineExceeded")
        client.delete(jobset)


def _jobset(job, runtime):
    """The TrainJob's own labels and annotations are not passed on."""
    made, trainer = stamped(runtime["spec"]["template"]), job["spec"].get("trainer", {})
    for patch in job["spec"].get("runtimePatches", ()):
        template = patch.get("trainingRuntimeSpec", {}).get("template", {})
        made = stamped(made, labels_of(template), annotations_of(template))
    nodes = trainer.get("numNodes", runtime["spec"].get("mlPolicy", {}).get("numNodes", 1))
    for role in made["spec"]["replicatedJobs"]:
        if labels_of(role["template"]).get("trainer.kubeflow.org/trainjob-ancestor-step") == "trainer":
            role["replicas"] = 1
            role["template"]["spec"] |= {"parallelism": nodes, "completions": nodes}
            _set_resources(role["template"]["spec"]["template"], trainer.get("resourcesPerNode", {}))
    made["spec"]["suspend"] = bool(job["spec"].get("suspend"))
    return child(job, "JobSet", made, name=name_of(job))


def _set_resources(template, wanted):
    for container in template["spec"]["containers"]:
        for kind, amounts in wanted.items() if container["name"] == "node" else ():
            container.setdefault("resources", {}).setdefault(kind, {}).update(amounts)
