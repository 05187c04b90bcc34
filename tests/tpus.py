"""TPU workloads, and their pods as KubeRay creates them."""

from tests.build import on_tpus
from tests.operators import from_template, template, workload

V4, V6E, V7X = "tpu-v4-podslice", "tpu-v6e-slice", "tpu7x"
CLUSTER, GROUP = "test-cluster", "test-group"


def tpu_spec(topology="2x2x4", accelerator=V4, chips=4, containers=1, env=(), **spec):
    """It has no toleration: that is admission's to add."""
    made = on_tpus(topology, accelerator, chips)
    variables = [
        {"name": name, "value" if isinstance(value, str) else "valueFrom": value} for name, value in dict(env).items()
    ]
    each = [made["containers"][0] | {"name": f"tpu-{n}", "env": variables} for n in range(containers)]
    return {"nodeSelector": made["nodeSelector"], "containers": each, **spec}


def group(topology="2x2x4", hosts=4, replicas=1, name=GROUP, **options):
    its_template = template(spec=tpu_spec(topology, **options))
    return {"groupName": name, "replicas": replicas, "numOfHosts": hosts, "template": its_template}


def ray_cluster(*groups, name=CLUSTER, scheduler="berth"):
    head = {"template": template(cpu=1, spec={"schedulerName": scheduler})}
    return workload("RayCluster", name, {"headGroupSpec": head, "workerGroupSpecs": list(groups)})


def worker(its_group, name, index=None, cluster=CLUSTER, labels=()):
    """`index` is the replica and the host, which only a KubeRay with multi-host indexing gives."""
    labels = {"ray.io/cluster": cluster, "ray.io/group": its_group["groupName"], "ray.io/node-type": "worker"} | dict(
        labels
    )
    if index:
        labels["ray.io/worker-group-replica-index"] = str(index[0])
    if index and its_group["numOfHosts"] > 1:
        labels["ray.io/replica-host-index"] = str(index[1])
        labels["ray.io/worker-group-replica-name"] = f"{its_group['groupName']}-xyz{index[0]}"
    return from_template(name, its_group["template"], labels)


def headless_service(name, cluster=CLUSTER):
    metadata = {"name": name, "labels": {"ray.io/headless-worker-svc": cluster}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}}


def env_of(pod, container=0):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][container].get("env", [])}
