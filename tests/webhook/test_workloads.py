"""StatefulSets and TrainJobs through the real admission path."""

from tests.operators import definition, template, workload


def stateful_set(name, policy, **annotations):
    labels = {"app": name}
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template(1, labels=labels, **annotations)}
    spec["template"]["spec"]["restartPolicy"] = "Always"
    return workload("StatefulSet", name, spec | {"podManagementPolicy": policy})


def test_only_a_gang_that_is_created_in_order_is_refused(cluster):
    cluster.start_webhook()
    gang = {"gang": "g", "gang_size": 2}
    assert "podManagementPolicy must be Parallel" in cluster.refusal(stateful_set("s", "OrderedReady", **gang))
    cluster.apply(stateful_set("parallel", "Parallel", **gang), stateful_set("s", "OrderedReady"))
    assert "podManagementPolicy must be Parallel" in cluster.refusal(stateful_set("s", "OrderedReady", **gang))


def test_a_train_jobs_annotations_are_checked(cluster):
    cluster.apply(definition("TrainJob"))
    cluster.kubectl("wait", "--for=condition=Established", "crd/trainjobs.trainer.kubeflow.org")
    cluster.start_webhook()
    misspelt = workload("TrainJob", "t", {}, {"berth.dev/gpu-typ": "H100"})
    assert "did you mean 'berth.dev/gpu-type'" in cluster.refusal(misspelt)
    cluster.apply(workload("TrainJob", "t", {}, {"berth.dev/gpu-type": "H100"}))
    assert "did you mean 'berth.dev/gpu-type'" in cluster.refusal(misspelt)
