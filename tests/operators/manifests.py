"""Workloads of other projects, and their pods as each project's operator labels them."""

import copy

from tests.build import pod

JOBSET, LWS, KUBEFLOW = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/", "training.kubeflow.org/"
INDEX = "batch.kubernetes.io/job-completion-index"
POOL = "cloud.google.com/gke-nodepool"
API_VERSIONS = {
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "MPIJob": "kubeflow.org/v2beta1",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "TrainingRuntime": "trainer.kubeflow.org/v1alpha1",
    "RayCluster": "ray.io/v1",
    "RayJob": "ray.io/v1",
    "RayService": "ray.io/v1",
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
}


def workload(kind, name, spec, annotations=()):
    metadata = {"name": name, "annotations": dict(annotations)}
    return {"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata, "spec": spec}


def template(gpus=0, **options):
    made = pod("", gpus, **options)
    return {"metadata": {key: made["metadata"][key] for key in ("labels", "annotations")}, "spec": made["spec"]}


def from_template(name, its_template, labels, **spec):
    made = copy.deepcopy(its_template)
    made["metadata"] |= {"name": name, "labels": made["metadata"]["labels"] | labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": made["metadata"], "spec": made["spec"] | spec}


def jobset(name, jobs, pods, gpus=8, exclusive=None, **options):
    job = {"spec": {"parallelism": pods, "completions": pods, "template": template(gpus, **options)}}
    annotations = {"alpha.jobset.sigs.k8s.io/exclusive-topology": exclusive} if exclusive else {}
    return workload("JobSet", name, {"replicatedJobs": [{"name": "w", "replicas": jobs, "template": job}]}, annotations)


def jobset_pod(owner, job, index, **spec):
    name = owner["metadata"]["name"]
    labels = {
        f"{JOBSET}jobset-name": name,
        f"{JOBSET}replicatedjob-name": "w",
        f"{JOBSET}job-index": str(job),
        f"{JOBSET}job-key": job_key(owner, job),
        INDEX: str(index),
    }
    its_template = owner["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    return from_template(f"{name}-w-{job}-{index}", its_template, labels, **spec)


def job_key(owner, job):
    return f"key-{owner['metadata']['name']}-{job}"


def lws(name, replicas, size, gpus=8, **options):
    templates = {
        "size": size,
        "leaderTemplate": template(gpus, cpu=2, **options),
        "workerTemplate": template(gpus, **options),
    }
    return workload("LeaderWorkerSet", name, {"replicas": replicas, "leaderWorkerTemplate": templates})


def lws_pod(owner, group, index, **spec):
    name, templates = owner["metadata"]["name"], owner["spec"]["leaderWorkerTemplate"]
    labels = {f"{LWS}name": name, f"{LWS}group-index": str(group), f"{LWS}worker-index": str(index)}
    its_template = templates["workerTemplate" if index else "leaderTemplate"]
    return from_template(f"{name}-{group}" + (f"-{index}" if index else ""), its_template, labels, **spec)


def pytorch(name, workers, gpus=8, *, restart=None, pod_options=(), **spec):
    """`restart` is each role's restartPolicy, and `pod_options` are those of `tests.build.pod`."""
    policy, options = {"restartPolicy": restart} if restart else {}, dict(pod_options)
    roles = {
        "Worker": {"replicas": workers, "template": template(gpus, **options), **policy},
        "Master": {"template": template(gpus, cpu=2, **options), **policy},
    }
    return workload("PyTorchJob", name, {"pytorchReplicaSpecs": roles, **spec})


def mpi(name, workers, gpus=8, **spec):
    roles = {"Launcher": {"template": template(cpu=1)}, "Worker": {"replicas": workers, "template": template(gpus)}}
    return workload("MPIJob", name, {"mpiReplicaSpecs": roles, **spec})


def train_job(name, nodes, gpus=8, **options):
    """A TrainingRuntime, and a TrainJob that uses it."""
    pods = template(**options)
    pods["spec"]["containers"][0]["name"] = "node"
    job = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {"template": pods},
    }
    runtime = {
        "mlPolicy": {"numNodes": 1},
        "template": {"spec": {"replicatedJobs": [{"name": "node", "template": job}]}},
    }
    trainer = {"numNodes": nodes, "resourcesPerNode": {"limits": {"nvidia.com/gpu": str(gpus)}}}
    spec = {
        "runtimeRef": {"apiGroup": "trainer.kubeflow.org", "kind": "TrainingRuntime", "name": name},
        "trainer": trainer,
    }
    return workload("TrainingRuntime", name, runtime), workload("TrainJob", name, spec)


def kubeflow_pod(owner, role, index=0):
    name, torch = owner["metadata"]["name"], owner["kind"] == "PyTorchJob"
    labels = {
        f"{KUBEFLOW}job-name": name,
        f"{KUBEFLOW}operator-name": "pytorchjob-controller" if torch else "mpi-operator",
    }
    labels[f"{KUBEFLOW}replica-type" if torch else f"{KUBEFLOW}job-role"] = role.lower()
    labels |= {f"{KUBEFLOW}replica-index": str(index)} if role != "Launcher" else {}
    its_template = owner["spec"]["pytorchReplicaSpecs" if torch else "mpiReplicaSpecs"][role]["template"]
    return from_template(f"{name}-{role.lower()}-{index}", its_template, labels)


def ray(name, replicas, least=None, hosts=1, gpus=8, **options):
    group = {"groupName": "g", "replicas": replicas, "numOfHosts": hosts, "template": template(gpus, **options)}
    spec = {"headGroupSpec": {"template": template(cpu=1, **options)}, "workerGroupSpecs": [group]}
    if least is not None:
        group["minReplicas"], spec["enableInTreeAutoscaling"] = least, True
    return workload("RayCluster", name, spec)


def ray_job(cluster, **spec):
    """A RayJob that runs on what `ray` made, and has its name."""
    return workload("RayJob", cluster["metadata"]["name"], {"rayClusterSpec": cluster["spec"], **spec})


def ray_pod(owner, replica=None, host=0):
    name, spec = owner["metadata"]["name"], owner["spec"]
    if replica is None:
        labels = {"ray.io/cluster": name, "ray.io/node-type": "head", "ray.io/group": "headgroup"}
        return from_template(f"{name}-head", spec["headGroupSpec"]["template"], labels)
    group = spec["workerGroupSpecs"][0]
    labels = {"ray.io/cluster": name, "ray.io/node-type": "worker", "ray.io/group": "g"}
    if group["numOfHosts"] > 1:
        labels |= {"ray.io/worker-group-replica-name": f"g-r{replica}", "ray.io/replica-host-index": str(host)}
    return from_template(f"{name}-g-{replica}-{host}", group["template"], labels)


def definition(kind):
    """A CRD that accepts anything. As in the real ones, the status is a subresource."""
    group, version = API_VERSIONS[kind].split("/")
    plural = f"{kind.lower()}s"
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served | {"schema": schema}],
        },
    }
