"""StatefulSets and TrainJobs through the real admission path."""

import json

from berth.sandbox.kubelet import STOP_SECONDS
from tests.build import job
from tests.command import berth
from tests.live import virtual_cluster
from tests.operators import definition, jobset, jobset_pod, pytorch, template, workload
from tests.operators.playing import install
from tests.plan.test_train_job import runtime, train_job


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


def test_what_a_train_job_makes_is_admitted_with_its_annotations(cluster):
    definitions = [definition(kind) for kind in ("TrainJob", "JobSet")]
    cluster.apply(*definitions)
    cluster.kubectl("wait", "--for=condition=Established", *(f"crd/{each['metadata']['name']}" for each in definitions))
    cluster.start_webhook()
    skus = [{"name": "small", "gpus": 1}]
    cluster.apply(*(virtual_cluster(name, cluster.namespace, skus=skus) for name in ("vision", "speech")))
    cluster.apply(workload("TrainJob", "t", {}, {"berth.dev/virtual-cluster": "vision", "berth.dev/sku": "small"}))
    uid, child = cluster.get("trainjob", "t")["metadata"]["uid"], jobset("t", 1, 1, gpus=0)
    reference = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "name": "t", "uid": uid}
    child["metadata"]["ownerReferences"] = [reference]
    labels = jobset_pod(child, 0, 0)["metadata"]["labels"]
    cluster.apply(child, job("t-w-0", 1, labels=labels))
    (made,) = cluster.wait(cluster.pods)
    assert made["metadata"]["annotations"]["berth.dev/sku-applied"] == "1 x small"


def test_a_live_plan_finds_the_runtime_in_the_cluster(cluster):
    cluster.apply(definition("TrainingRuntime"))
    cluster.kubectl("wait", "--for=condition=Established", "crd/trainingruntimes.trainer.kubeflow.org")
    cluster.apply(runtime(kind="TrainingRuntime", namespace=cluster.namespace))
    wanted = json.dumps(train_job(runtimeRef={"name": "r", "kind": "TrainingRuntime"}))
    done = berth("plan", "--live", "-", "--kubeconfig", cluster.kubeconfig, "-n", cluster.namespace, stdin=wanted)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "2 of 2 pods placed."), done.stderr


def test_a_job_runs_a_drained_pod_again_though_it_exits_with_0_and_no_scheduler_leads(cluster):
    cluster.start_webhook()
    manifest = job("j", 2, 1)
    manifest["spec"]["template"]["metadata"].setdefault("annotations", {})[STOP_SECONDS] = "30"
    cluster.apply(manifest)
    cluster.wait(lambda: len(cluster.pods()) == 2)
    drained, done = sorted(each["metadata"]["name"] for each in cluster.pods())
    node = cluster.kubectl("get", "nodes", "-o", "jsonpath={.items[0].metadata.name}")

    def post(name, subresource, body):
        path = f"/api/v1/namespaces/{cluster.namespace}/pods/{name}/{subresource}"
        cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps({"metadata": {"name": name}, **body}))

    def exit_with_0(name):
        cluster.wait(lambda: cluster.get("pod", name)["status"]["phase"] == "Running")
        if name == drained:
            post(name, "eviction", {"apiVersion": "policy/v1", "kind": "Eviction"})
        patch = json.dumps({"status": {"phase": "Succeeded"}})
        return cluster.kubectl("patch", "pod", name, "--subresource=status", "-p", patch, "-ojsonpath={.status.phase}")

    for name in (drained, done):
        post(name, "binding", {"apiVersion": "v1", "kind": "Binding", "target": {"name": node}})
    assert (exit_with_0(drained), exit_with_0(done)) == ("Failed", "Succeeded")
    cluster.wait(lambda: cluster.get("job", "j")["status"].get("succeeded"))
    status = cluster.get("job", "j")["status"]
    assert (status["completedIndexes"], status.get("failed", 0)) == ("1", 0)


def test_while_the_webhook_is_down_only_berths_kubeflow_jobs_cannot_be_failed(cluster):
    install(cluster, "PyTorchJob")
    cluster.start_webhook()
    theirs = pytorch("theirs", 1)
    for role in theirs["spec"]["pytorchReplicaSpecs"].values():
        del role["template"]["spec"]["schedulerName"]
    cluster.apply(pytorch("ours", 1), theirs)
    cluster.stop_webhook()

    def mark(name, condition):
        patch = json.dumps({"status": {"conditions": [{"type": condition, "status": "True"}]}})
        return cluster.try_kubectl("patch", "pytorchjob", name, "--subresource=status", "--type=merge", "-p", patch)

    assert 'failed calling webhook "kubeflow-status.berth.dev"' in mark("ours", "Failed").stderr
    assert [mark("ours", "Succeeded").stderr, mark("theirs", "Failed").stderr] == ["", ""]


def test_a_sweeps_rule_on_exit_codes_does_not_apply_to_a_disruption(cluster):
    cluster.start_webhook()
    rule = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0, 42]}}
    sweep = job("sweep", 2, 1, indexed=False, job_spec={"podFailurePolicy": {"rules": [rule]}})
    cluster.apply(sweep)
    cluster.apply(sweep)
    first, second = cluster.get("job", "sweep")["spec"]["podFailurePolicy"]["rules"]
    assert (first["action"], first["onPodConditions"][0]["type"], second) == ("Ignore", "DisruptionTarget", rule)
