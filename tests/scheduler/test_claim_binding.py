"""The scheduler writes claims on other drivers' devices, beside the real claim controller."""

import asyncio
import json

from berth.cache.cluster import Cluster
from berth.engine.cycle.decisions import Start
from berth.informer.watching import SOURCES, Informer
from berth.kube.api import connect
from berth.kube.events import timestamp
from berth.sandbox import nvl72
from berth.scheduler import binder
from berth.translate.objects.settings import Settings
from tests.build import job, node, pod
from tests.claiming import (
    DRIVER,
    FINALIZER,
    WIDGET,
    consumers,
    opaque,
    resource,
    results,
    template,
    using,
    wanting,
    widget_class,
    widget_node,
)
from tests.live import bound, names_of, reason_of, standings, virtual_cluster
from tests.scheduler.test_bind_checks import bar_binds, limit_claims

ATTACHED = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Broken"]}
ODD = {"z": "<é&>", "a": [1.0, 0.5, None]}
"""Parameters that Python and Go spell differently."""
PAIR = {"gang": "pair", "gang_size": 2}


def allocated(cluster, namespace=None):
    return [each for each in cluster.get("resourceclaims", namespace=namespace) if results(each)]


def all_bound(cluster, count, namespace=None):
    return cluster.wait(lambda: len(pods := bound(cluster, namespace=namespace)) == count and pods, timeout=90)


def set_status(cluster, claim, **status):
    patch = json.dumps({"status": status})
    cluster.kubectl("patch", "resourceclaim", claim, "--subresource=status", "--type=merge", "-p", patch)


def allocation(host, device):
    on_host = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [host]}]}
    result = {"request": "r", "driver": DRIVER, "pool": host, "device": device}
    return {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [on_host]}}


def report(cluster, claim, condition):
    """As the driver's controller does."""
    true = {"type": condition, "status": "True", "reason": "Test", "message": "", "lastTransitionTime": timestamp()}
    devices = [{key: each[key] for key in ("driver", "pool", "device")} for each in results(claim)]
    set_status(cluster, claim["metadata"]["name"], devices=[each | {"conditions": [true]} for each in devices])


def test_a_gang_with_gpu_channel_and_nic_claims_fills_one_rack_and_is_reclaimed_by_its_owner(cluster):
    def training(namespace, **annotations):
        pairs = [(f"gpu{n}", f"nic{n}") for n in range(nvl72.GPUS)]
        classes = {name: its for pair in pairs for name, its in zip(pair, ("gpu.nvidia.com", "dra.net"), strict=True)}
        devices = {
            "requests": [{"name": name, "exactly": {"deviceClassName": its}} for name, its in classes.items()],
            "constraints": [{"requests": pair, "matchAttribute": "resource.kubernetes.io/pcieRoot"} for pair in pairs],
        }
        domain = {
            "apiVersion": "resource.nvidia.com/v1beta1",
            "kind": "ComputeDomainChannelConfig",
            "domainID": namespace,
        }
        config = [{"requests": ["r"], "opaque": {"driver": "compute-domain.nvidia.com", "parameters": domain}}]
        spec = using(templates=["cards", "channel"]) | {
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]
        }
        return [
            template("cards", {"devices": devices}, namespace),
            template("channel", wanting(1, "compute-domain-default-channel.nvidia.com", config=config), namespace),
            job("train", nvl72.NODES, namespace=namespace, spec=spec, **annotations),
        ]

    def check_rack(namespace):
        hosts = {each["metadata"]["name"]: each["spec"]["nodeName"] for each in all_bound(cluster, 18, namespace)}
        assert sorted(hosts.values()) == [f"gb200-{n:02}" for n in range(18)]
        claims = allocated(cluster, namespace)
        assert len(claims) == 36
        for claim in claims:
            (user,) = consumers(claim)
            assert {each["pool"] for each in results(claim)} == {hosts[user]}
            assert FINALIZER in claim["metadata"]["finalizers"]
            devices = {each["request"]: each["device"] for each in results(claim)}
            if "r" in devices:
                (config,) = claim["status"]["allocation"]["devices"]["config"]
                assert (devices["r"], config["opaque"]["parameters"]["domainID"]) == ("channel-0", namespace)
            else:
                pairs = {devices[f"gpu{n}"]: devices[f"nic{n}"] for n in range(4)}
                assert pairs == {f"gpu-{n}": f"pci-{n:04}-03-00-0" for n in range(4)}

    guest, part_of_another_rack = cluster.new_namespace(), nvl72.rack("a-few")[:8]
    guarantee = {"gpuType": "GB200", "gpus": 72, "within": "nvlink-domain"}
    cluster.apply(*nvl72.device_classes(), *nvl72.rack(), *part_of_another_rack)
    cluster.apply(virtual_cluster("owner", cluster.namespace, guarantee), *training(guest))
    cluster.start_berth()
    check_rack(guest)
    cluster.apply(*training(cluster.namespace))
    check_rack(cluster.namespace)
    assert set(standings(cluster).values()) == {"guaranteed"}
    assert not bound(cluster, namespace=guest)
    assert not allocated(cluster, guest)


def test_no_member_binds_until_every_device_is_attached_and_one_failure_undoes_all(cluster):
    cluster.apply(widget_class(), *widget_node("a", 2, **ATTACHED), *widget_node("b", 2, **ATTACHED))
    cluster.apply(template("own", wanting()), job("pair", 2, spec=using(templates=["own"], widgets=1)))
    cluster.start_berth()
    first = cluster.wait(lambda: len(claims := allocated(cluster)) == 4 and claims)
    for claim in first[1:]:
        report(cluster, claim, "Attached")
    awaited = f"ResourceClaim {first[0]['metadata']['name']} to report Attached"
    cluster.wait(lambda: all(awaited in reason_of(each)[1] for each in cluster.pods()))
    assert not bound(cluster)

    report(cluster, first[0], "Broken")
    cluster.wait(lambda: all("reports Broken" in reason_of(each)[1] for each in cluster.pods()))
    assert [each["status"] for each in cluster.get("resourceclaims")] == [{}, {}]
    assert not any("extendedResourceClaimStatus" in each["status"] for each in cluster.pods())

    for claim in cluster.wait(lambda: len(claims := allocated(cluster)) == 4 and claims):
        report(cluster, claim, "Attached")
    for each in all_bound(cluster, 2):
        status = each["status"]["extendedResourceClaimStatus"]
        claim = cluster.get("resourceclaim", status["resourceClaimName"])
        assert consumers(claim) == names_of([each])
        mapping = {"containerName": "main", "resourceName": WIDGET, "requestName": results(claim)[0]["request"]}
        assert status["requestMappings"] == [mapping]
    for each in cluster.pods():
        cluster.end_pod(each["metadata"]["name"], exit_code=0)
    cluster.wait(lambda: not cluster.get("resourceclaims"))
    assert len(cluster.pods()) == 2


def test_a_new_leader_undoes_half_written_claims_and_pods_can_share_one(cluster):
    cluster.apply(widget_class(), *widget_node("small", 1), *widget_node("large", 3))
    spec = wanting(config=[opaque(**ODD)])
    claims = [resource("ResourceClaim", name, spec) for name in ("first", "second", "common")]
    claims[0]["metadata"]["finalizers"] = [FINALIZER]
    cluster.apply(*claims, *(pod(name, spec=using(claims=[name, "common"]), **PAIR) for name in ("first", "second")))
    user = {"resource": "pods", "name": "first", "uid": cluster.get("pod", "first")["metadata"]["uid"]}
    set_status(cluster, "first", allocation=allocation("small", "w0"), reservedFor=[user])
    cluster.start_berth()
    all_bound(cluster, 2)
    cluster.apply(*(pod(f"late-{n}", spec=using(claims=["common"])) for n in range(3)))
    assert {each["spec"]["nodeName"] for each in all_bound(cluster, 5)} == {"large"}
    assert sorted(results(each)[0]["device"] for each in allocated(cluster)) == ["w0", "w1", "w2"]
    common = cluster.get("resourceclaim", "common")
    assert consumers(common) == names_of(cluster.pods())
    assert common["status"]["allocation"]["devices"]["config"][0]["opaque"]["parameters"] == ODD
    # A driver can still patch it.
    patch = json.dumps(
        {"status": {"devices": [{"driver": DRIVER, "pool": "large", "device": results(common)[0]["device"]}]}}
    )
    cluster.kubectl("patch", "resourceclaim", "common", "--subresource=status", "-p", patch)


def test_a_pod_joins_and_leaves_a_claim_that_kube_scheduler_allocated(cluster):
    cluster.apply(
        widget_class(), *widget_node("n", 1), resource("ResourceClaim", "common", wanting(config=[opaque(**ODD)]))
    )
    cluster.apply(pod("theirs", spec=using(claims=["common"]) | {"schedulerName": "default-scheduler"}))
    all_bound(cluster, 1)
    before = cluster.get("resourceclaim", "common")["status"]["allocation"]
    bar_binds(cluster, "true")
    cluster.start_berth()
    cluster.apply(*(pod(name, spec=using(claims=["common"])) for name in ("barred", "ours")))
    cluster.wait(lambda: "took back a placement" in cluster.berth_log() and bound(cluster, "ours"))
    cluster.wait(lambda: consumers(cluster.get("resourceclaim", "common")) == ["ours", "theirs"])
    assert cluster.get("resourceclaim", "common")["status"]["allocation"] == before


def test_a_claim_that_cannot_be_written_costs_nobody_a_device(cluster):
    """The API server refuses an allocation with admin access once the namespace has lost its label."""
    label, guest = "resource.kubernetes.io/admin-access", cluster.new_namespace()
    watching = wanting()
    watching["devices"]["requests"][0]["exactly"]["adminAccess"] = True
    cluster.kubectl("label", "namespace", cluster.namespace, f"{label}=true")
    cluster.apply(resource("ResourceClaim", "watch", watching), resource("ResourceClaim", "own", wanting()))
    cluster.kubectl("label", "namespace", cluster.namespace, f"{label}-")
    cluster.apply(widget_class(), node("n", 2, model="L4"), widget_node("n", 2)[1])
    cluster.apply(virtual_cluster("owner", cluster.namespace, {"gpuType": "L4", "gpus": 2}))
    cluster.apply(pod("borrower", 2, namespace=guest, gpu_type="L4"))
    cluster.start_berth()
    all_bound(cluster, 1, guest)

    members = [pod(name, 1, gpu_type="L4", **PAIR) for name in ("own", "watch")]
    for each in members:
        each["spec"] |= using(claims=names_of([each]), main=each["spec"]["containers"][0])
    cluster.apply(*members)
    cluster.wait(lambda: all("admin access" in reason_of(each)[1] for each in cluster.pods()))
    assert "deletionTimestamp" not in cluster.get("pod", "borrower", namespace=guest)["metadata"]

    # With room for the gang, one claim is written before the other is refused.
    cluster.kubectl("delete", "pod", "borrower", "-n", guest)
    cluster.wait(lambda: cluster.get("resourceclaim", "own")["metadata"].get("finalizers"))
    cluster.wait(lambda: cluster.berth_log().rpartition(" placed ")[2].count("took back") and not allocated(cluster))
    assert not bound(cluster)


def test_an_owner_of_gpus_that_a_class_serves_evicts_only_once_its_quota_allows_the_claims(cluster):
    guest, spec = cluster.new_namespace(), {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
    cluster.apply(*nvl72.device_classes(), *nvl72.tray("rack", "tray"))
    cluster.apply(virtual_cluster("owner", cluster.namespace, {"gpuType": "GB200", "gpus": 4}))
    cluster.apply(pod("borrower", 4, namespace=guest, gpu_type="GB200", spec=spec))
    limit_claims(cluster, 1)
    cluster.start_berth()
    all_bound(cluster, 1, guest)
    cluster.apply(job("pair", 2, 2, gpu_type="GB200", spec=spec))
    cluster.wait(lambda: any("exceeded quota" in reason_of(each)[1] for each in cluster.pods()))
    assert "deletionTimestamp" not in cluster.get("pod", "borrower", namespace=guest)["metadata"]
    cluster.kubectl("delete", "resourcequota", "claims")
    named = {each["status"]["extendedResourceClaimStatus"]["resourceClaimName"] for each in all_bound(cluster, 2)}
    claims = cluster.get("resourceclaims")
    assert set(names_of(claims)) == named
    assert sorted(each["device"] for claim in claims for each in results(claim)) == [f"gpu-{n}" for n in range(4)]


def placed_while_blind(cluster, meanwhile):
    """Why a gang is taken back, if the watches show nothing from its placement until a claim has been written."""

    async def run():
        cache, changed = Cluster(Settings()), asyncio.Event()
        async with connect(cluster.kubeconfig) as api, asyncio.timeout(60), asyncio.TaskGroup() as group:
            informer = Informer(api, cache, changed)
            watches = [group.create_task(informer.follow(kind)) for kind in SOURCES]
            while not informer.current:
                await asyncio.sleep(0.05)
            for watch in watches:
                watch.cancel()
            (start,) = cache.decide()
            assert isinstance(start, Start)
            await asyncio.to_thread(meanwhile, start)
            reasons = asyncio.Queue()
            take_back = cache.pods.take_back
            cache.pods.take_back = lambda uid, reason: (reasons.put_nowait(reason), take_back(uid, reason))
            binder.Binder(api, cache, changed, 60, 0).start(start)
            await asyncio.to_thread(cluster.wait, lambda: any(map(consumers, allocated(cluster))))
            watches = [group.create_task(informer.follow(kind)) for kind in SOURCES]
            reason = await reasons.get()
            for watch in watches:
                watch.cancel()
            return reason

    return asyncio.run(run())


def test_a_race_for_a_device_that_is_lost_unseen_overbooks_nothing(cluster):
    cluster.apply(widget_class(), *widget_node("n", 2))
    cluster.apply(*(resource("ResourceClaim", name, wanting()) for name in ("first", "second", "rival")))
    cluster.apply(*(pod(name, spec=using(claims=[name]), **PAIR) for name in ("first", "second")))
    reason = placed_while_blind(cluster, lambda _: set_status(cluster, "rival", allocation=allocation("n", "w1")))
    assert reason.code == "DeviceTaken"
    assert names_of(allocated(cluster)) == ["rival"]
    assert not bound(cluster)


def test_a_device_that_is_never_attached_is_given_up(cluster, monkeypatch):
    monkeypatch.setattr(binder, "BINDING_SECONDS", 1)
    cluster.apply(widget_class(), *widget_node("n", 1, **ATTACHED), resource("ResourceClaim", "own", wanting()))
    cluster.apply(pod("p", spec=using(claims=["own"])))
    assert "did not report Attached within 1 s" in str(placed_while_blind(cluster, lambda _: None))
    assert not allocated(cluster)
    assert not bound(cluster)
