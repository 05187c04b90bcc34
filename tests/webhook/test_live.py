"""The real `berth webhook`, called by the sandbox's API server."""

import http.client
import json
import socket
import ssl
from functools import partial
from urllib.parse import urlsplit

from berth.serving.certificates import Authority
from berth.translate.objects.core import REQUIRED
from berth.translate.objects.names import GPU, GPU_MEMORY, REQUEUED_FOR, SKU_APPLIED, USER
from tests.build import H100, cell, container, job, pod
from tests.command import berth
from tests.live import standings, virtual_cluster

VISIBLE = "NVIDIA_VISIBLE_DEVICES"
SKUS = [
    {"name": "small", "gpus": 1, "cpu": 4, "memory": "40Gi"},
    {"name": "notebook", "gpuMemory": "10Gi", "cpu": 0.5, "memory": "8Gi", "memoryLimit": "host"},
]


def test_a_pod_is_changed_only_where_the_rules_say(cluster):
    cluster.start_webhook()
    main = container("main", 2, cpu=1)
    main["resources"]["claims"] = [{"name": "nic"}]
    zone = {"key": "topology.kubernetes.io/zone", "operator": "Exists"}
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": {"matchExpressions": [zone]}}]
    }
    patient = {"key": "flaky", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 7}
    spec = {
        "containers": [container("proxy", env=[{"name": VISIBLE, "value": "all"}, {"name": "A", "value": "b"}]), main],
        "resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}],
        "affinity": {"nodeAffinity": preferred},
        "tolerations": [patient],
    }
    team = virtual_cluster("vision", cluster.namespace, skus=SKUS)
    items = [team, pod("rich", sku="small", sku_count=2, gpu_type="H100", spec=spec), pod("share", 1, sku="notebook")]
    done = cluster.try_kubectl("create", "-f", "-", stdin="\n".join(map(json.dumps, items)))
    assert done.returncode == 0, done.stderr
    assert "Warning: SKU small sets cpu to 8, not 1" in done.stderr

    rich = cluster.get("pod", "rich")["spec"]
    assert [each["resources"] for each in rich["containers"]] == [
        {},
        {
            "claims": [{"name": "nic"}],
            "requests": {"cpu": "8", "memory": "80Gi", GPU: "2"},
            "limits": {"memory": "80Gi", GPU: "2"},
        },
    ]
    hidden = [{"name": "A", "value": "b"}, {"name": VISIBLE, "value": "void"}]
    assert [each.get("env") for each in rich["containers"]] == [hidden, None]
    assert rich["tolerations"][0] == patient
    assert rich["tolerations"][-1] == {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
    of_type = {"key": "nvidia.com/gpu.product", "operator": "In", "values": [H100]}
    required = {"nodeSelectorTerms": [{"matchExpressions": [of_type]}]}
    assert rich["affinity"] == {"nodeAffinity": {**preferred, REQUIRED: required}}

    share = cluster.get("pod", "share")
    assert share["metadata"]["annotations"][GPU_MEMORY] == "10Gi"
    resources = share["spec"]["containers"][0]["resources"]
    assert resources == {"requests": {"cpu": "500m", "memory": "8Gi"}, "limits": {"memory": "1788Gi"}}


def test_a_jobs_pods_get_its_sku_and_the_job_is_left_as_written(cluster):
    cluster.start_webhook()
    train = job("train", 2)
    train["metadata"]["annotations"] = {"berth.dev/sku": "small"}
    cluster.apply(virtual_cluster("vision", cluster.namespace, skus=SKUS), train)
    pods = cluster.wait(lambda: len(found := cluster.pods()) == 2 and found)
    assert [each["metadata"]["annotations"][SKU_APPLIED] for each in pods] == ["1 x small"] * 2
    template = cluster.get("job", "train")["spec"]["template"]["spec"]
    assert (template["containers"][0]["resources"], template.get("tolerations")) == ({}, None)


def test_a_record_of_a_sku_that_a_tenant_wrote_is_not_stored(cluster):
    cluster.start_webhook()
    forged = pod("plain", sku_applied="8 x small"), pod("sized", sku="small", sku_applied="8 x small")
    cluster.apply(virtual_cluster("vision", cluster.namespace, skus=SKUS), *forged)
    assert [each["metadata"]["annotations"].get(SKU_APPLIED) for each in cluster.pods()] == [None, "1 x small"]


def test_bad_values_are_refused_at_apply(cluster):
    cluster.start_webhook()
    cluster.apply(virtual_cluster("vision", cluster.namespace, skus=SKUS), job("good", 1, sku="small"))
    for berth_annotations, message in [
        ({"sku": "huge"}, "'huge' is not a SKU of vision; use one of small, notebook"),
        ({"gpu_memroy": "1Gi"}, "did you mean 'berth.dev/gpu-memory'"),
        ({"virtual_cluster": "nlp"}, "'nlp' does not exist"),
    ]:
        assert message in cluster.refusal(pod("bad", **berth_annotations))
        assert message in cluster.refusal(job("bad", 1, **berth_annotations))
    assert "is not a duration" in cluster.try_kubectl("annotate", "job", "good", "berth.dev/max-runtime=soon").stderr
    cluster.kubectl("annotate", "job", "good", "berth.dev/max-runtime=1h")


def test_an_outage_blocks_only_berths_pods(cluster):
    cluster.start_webhook()
    held = job("held", 1, 1)
    held["metadata"] |= {"finalizers": ["example.com/hold"], "annotations": {"berth.dev/max-runtime": "1h"}}
    cluster.apply(held, pod("before", 1))
    cluster.stop_webhook()

    assert "failed calling webhook" in cluster.refusal(pod("ours", 1))
    assert "failed calling webhook" in cluster.refusal(job("ours", 1, 1))
    assert "failed calling webhook" in cluster.try_kubectl("annotate", "job", "held", "berth.dev/max-runtime-").stderr

    other = {"schedulerName": "default-scheduler"}
    cluster.apply(pod("theirs", spec=other), job("theirs", 1, spec=other))
    cluster.kubectl("label", "pod", "before", "still=editable")
    for patch in (
        {"metadata": {"annotations": {REQUEUED_FOR: "a/b"}}, "spec": {"suspend": True}},
        {"metadata": {"annotations": {REQUEUED_FOR: None}}, "spec": {"suspend": False}},
        {"metadata": {"finalizers": None}},
    ):
        cluster.kubectl("patch", "job", "held", "--type=merge", "-p", json.dumps(patch))


def post(url, path, body, authority=None):
    """On a new connection. The server's certificate is checked only if there is an `authority`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority:
        context.load_verify_locations(cadata=authority.certificate.decode())
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(urlsplit(url).netloc, context=context, timeout=10)
    try:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    finally:
        connection.close()


def review(item):
    return {"request": {"uid": "1", "namespace": "default", "object": item}}


def test_malformed_requests_get_an_answer(cluster):
    url = cluster.start_webhook()
    for body in (b"", b"\xff", b'{"request": {"uid": "\xff"}}', b"[]", {"request": {"uid": "1"}}, review(None)):
        status, text = post(url, "/mutate", body)
        assert (status, text.partition(":")[0]) == (400, "this is not an AdmissionReview of an object")
    for path, item, message in [
        ("/mutate", job("j", 1), "only a Pod"),
        ("/validate", pod("p"), "only a Job"),
        ("/mutate", {"kind": "Pod"}, "spec.containers: there are none"),
        ("/mutate", {"kind": "Pod", "spec": {"containers": 3}}, "write a list"),
    ]:
        response = json.loads(post(url, path, review(item))[1])["response"]
        assert (response["uid"], response["allowed"]) == ("1", False)
        assert message in response["status"]["message"]
    assert "Traceback" not in cluster.berth_log()


def test_a_new_certificate_is_served_without_a_restart(cluster, tmp_path):
    url = cluster.start_webhook()
    authority = Authority("renewed")
    renewed = authority.server("webhook", "127.0.0.1")

    (tmp_path / "webhook.crt").write_bytes(renewed.certificate)
    cluster.apply(pod("half-way", 1))
    assert "keeping the old certificate" in cluster.berth_log()

    (tmp_path / "webhook.key").write_bytes(renewed.key)
    assert post(url, "/mutate", review(pod("p")), authority)[0] == 200


def test_a_bad_certificate_or_a_taken_port_is_one_line(sandbox, tmp_path):
    cert, key = tmp_path / "cert", tmp_path / "key"
    identity = Authority("test").server("webhook", "127.0.0.1")
    cert.write_bytes(identity.certificate)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--kubeconfig", sandbox.kubeconfig, "--port", taken.getsockname()[1]]
        for content, message in [(b"not a key", "berth: cannot use"), (identity.key, "berth: cannot listen")]:
            key.write_bytes(content)
            done = berth("webhook", "--cert-file", cert, "--key-file", key, *flags)
            assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
            assert done.stderr.startswith(message)


def test_kubectl_warns_of_a_guarantee_that_is_too_large_or_demotes_work(cluster):
    def apply(*guarantees):
        manifest = virtual_cluster("vision", cluster.namespace, *guarantees)
        done = cluster.try_kubectl("apply", "-f", "-", stdin=json.dumps(manifest))
        assert done.returncode == 0, done.stderr
        return done.stderr

    cluster.start_webhook()
    cluster.start_berth()
    assert "Warning: VirtualCluster vision: 64 H100 within subblock is short of 64 GPUs" in apply(cell(64, "subblock"))
    assert apply(cell(16)) == ""
    cluster.apply(job("train", 2, 8))
    cluster.wait(lambda: list(standings(cluster).values()) == ["guaranteed"] * 2)
    assert apply(cell(24)) == ""
    demotion = f"Warning: running work loses its guarantee, and can then be evicted: {cluster.namespace}/train\n"
    assert apply(cell(8)) == demotion
    cluster.wait(lambda: list(standings(cluster).values()) == ["borrowing"] * 2)
    cluster.stop_webhook()
    assert apply(cell(4096)) == ""


def test_a_workloads_pods_carry_its_creator_whatever_it_says_itself(cluster):
    cluster.start_webhook()
    cluster.kubectl("create", "rolebinding", "ada", "--clusterrole=cluster-admin", "--user=ada")
    forged = job("train", 1, 1)
    forged["spec"]["template"].setdefault("metadata", {})["annotations"] = {USER: "bob"}
    items = "\n".join(map(json.dumps, [forged, pod("bare", 1, user="bob")]))
    cluster.wait(lambda: not cluster.try_kubectl("--as=ada", "create", "-f", "-", stdin=items).returncode)
    cluster.kubectl("annotate", "job", "train", f"{USER}=bob", "--overwrite")
    cluster.wait(lambda: len(cluster.get("pod")) == 2)
    stored = [cluster.get("job", "train"), *cluster.get("pod")]
    assert [each["metadata"]["annotations"][USER] for each in stored] == ["ada"] * 3


def test_a_cycle_of_parents_and_a_job_past_its_teams_runtime_are_refused(cluster):
    cluster.start_webhook()
    cluster.apply(virtual_cluster("a", cluster.namespace, parent="b", jobs={"maxRuntime": "1d"}))
    refused = {
        "b -> a -> b is a cycle": virtual_cluster("b", "other", parent="a"),
        "allows 1d at most": job("long", 1, 1, max_runtime="2d"),
    }
    for why, item in refused.items():
        create = partial(cluster.try_kubectl, "create", "--dry-run=server", "-f", "-", stdin=json.dumps(item))
        cluster.wait(lambda why=why, create=create: why in create().stderr)
