"""Other projects' workloads, and imitations of their operators, which cannot be installed here.

The functions exported here write manifests. In a live test, the `play` fixture installs some kinds and reconciles
them in the test's namespaces until the test ends:

    def test_it(cluster, play):
        play("PyTorchJob", "JobSet")
        cluster.start_berth()
        slow = {"annotations": {"sandbox.berth.dev/stop-seconds": "2"}}
        cluster.apply(pytorch("torch", 1, restart="Never", pod_options=slow))
        cluster.wait(lambda: holds(cluster.get("pytorchjob", "torch"), "Running"))
        cluster.end_pod("torch-worker-0", exit_code=1)
        cluster.wait(lambda: holds(cluster.get("pytorchjob", "torch"), "Failed"))

`playing.OPERATORS` has the kinds. Each operator's module says which release it follows and what it leaves out.
An operator reconciles after every event, so it sees each passing state that a real one only might.
"""

from tests.operators.manifests import (
    API_VERSIONS,
    INDEX,
    JOBSET,
    KUBEFLOW,
    LWS,
    POOL,
    definition,
    from_template,
    job_key,
    jobset,
    jobset_pod,
    kubeflow_pod,
    lws,
    lws_pod,
    mpi,
    pytorch,
    ray,
    ray_job,
    ray_pod,
    template,
    train_job,
    workload,
)
from tests.operators.objects import holds

__all__ = [
    "API_VERSIONS",
    "INDEX",
    "JOBSET",
    "KUBEFLOW",
    "LWS",
    "POOL",
    "definition",
    "from_template",
    "holds",
    "job_key",
    "jobset",
    "jobset_pod",
    "kubeflow_pod",
    "lws",
    "lws_pod",
    "mpi",
    "pytorch",
    "ray",
    "ray_job",
    "ray_pod",
    "template",
    "train_job",
    "workload",
]
