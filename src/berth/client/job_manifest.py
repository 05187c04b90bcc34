"""The Indexed Job and the headless Service that `berth submit` creates."""

import re
from typing import Any, TypeAlias

from berth.client.job_request import Order
from berth.client.schedulers import BERTH, DEFAULT, GKE, Choice
from berth.model.quantity import parse_duration
from berth.translate.admission.tpu.environment import COORDINATOR, NUM_SLICES
from berth.translate.nodes.tpu_shapes import ACCELERATOR, NODE_POOL, TOPOLOGY
from berth.translate.nodes.vendors import TPU, vendor_of
from berth.translate.objects import names
from berth.translate.objects.core import REQUIRED
from berth.translate.status.workload_report import SUBMITTED
from berth.translate.workloads.spec.gke_gate import GATE

Manifest: TypeAlias = dict[str, Any]

_CONTAINER = "main"
_TORCH_PORT, _JAX_PORT = 29500, 6002
_GKE_ACCELERATOR = "cloud.google.com/gke-accelerator"
_RANK = {"fieldRef": {"fieldPath": f"metadata.annotations['{names.COMPLETION_INDEX}']"}}


def job_of(order: Order, choice: Choice, namespace: str | None) -> Manifest:
    annotations = {} if choice.scheduler == DEFAULT else order.annotations
    if choice.by_berth and order.max_restarts:
        annotations = {**annotations, names.RESTART: "gang"}
    template = {"metadata": _given(labels=SUBMITTED, annotations=annotations), "spec": _pod(order, choice)}
    pods = order.devices.pods
    spec = _given(
        completionMode="Indexed",
        completions=pods,
        parallelism=pods,
        **_restarts(order, choice),
        ttlSecondsAfterFinished=order.ttl_seconds,
        template=template,
    )
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": _metadata(order, namespace), "spec": spec}


def service_of(order: Order, namespace: str | None) -> Manifest:
    """It gives rank N the name NAME-N.NAME, even before that pod is ready."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": order.name}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(order, namespace), "spec": spec}


def _metadata(order: Order, namespace: str | None) -> Manifest:
    return _given(name=order.name, namespace=namespace, labels=SUBMITTED)


def _restarts(order: Order, choice: Choice) -> Manifest:
    """A drain costs none. One crash usually takes every rank with it, so without Berth they are counted by rank."""
    rules: list[Manifest] = [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
    if order.restart_codes:
        rules.append({"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": order.restart_codes}})
    limit = {"backoffLimit": order.max_restarts}
    if order.max_restarts and not choice.by_berth:
        limit = {"backoffLimitPerIndex": order.max_restarts, "maxFailedIndexes": 0}
    return {**limit, "podFailurePolicy": {"rules": rules}}


def _pod(order: Order, choice: Choice) -> Manifest:
    devices, runtime = order.devices, order.annotations.get(names.MAX_RUNTIME)
    on_gpus = devices.gpus or names.GPU_MEMORY in order.annotations or names.SKU in order.annotations
    vendor = TPU if devices.tpu else vendor_of(devices.resource) if on_gpus else None
    taint = vendor and vendor.resource
    claims = dict.fromkeys(mount.claim for mount in order.mounts)
    return _given(
        schedulerName=BERTH if choice.scheduler == BERTH else None,
        schedulingGates=[{"name": GATE + order.name}] if choice.scheduler == GKE else None,
        priorityClassName=order.priority,
        restartPolicy="Never",
        subdomain=order.name,
        # On the pod, because a Job's deadline also runs while it waits.
        activeDeadlineSeconds=parse_duration(runtime) if runtime and not choice.by_berth else None,
        terminationGracePeriodSeconds=order.grace_seconds,
        serviceAccountName=order.service_account,
        imagePullSecrets=[{"name": order.pull_secret}] if order.pull_secret else None,
        nodeSelector=_node_selector(order, choice),
        affinity=_affinity(order, choice),
        tolerations=[{"key": taint, "operator": "Exists", "effect": "NoSchedule"}] if taint else None,
        containers=[_container(order, choice, list(claims))],
        volumes=[
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            *({"name": f"volume-{n}", "persistentVolumeClaim": {"claimName": claim}} for n, claim in enumerate(claims)),
        ],
    )


def _container(order: Order, choice: Choice, claims: list[str]) -> Manifest:
    counts = {order.devices.resource: order.devices.gpus, names.TPU: order.devices.chips}
    limits = {resource: str(count) for resource, count in counts.items() if count}
    variables = _rendezvous(order) | _tpu_identity(order, choice) | order.env
    mounts = (
        _given(name=f"volume-{claims.index(claim)}", mountPath=path, readOnly=read_only or None)
        for claim, path, read_only in order.mounts
    )
    return _given(
        name=_CONTAINER,
        image=order.image,
        command=list(map(_literal, order.command)),
        resources=_given(requests=order.requests, limits=limits),
        env=[
            {"name": name, "valueFrom": value} if isinstance(value, dict) else {"name": name, "value": _literal(value)}
            for name, value in variables.items()
        ],
        volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}, *mounts],
    )


def _rendezvous(order: Order) -> dict[str, str | Manifest]:
    devices, first = order.devices, _host(order, 0)
    pods, processes = str(devices.pods), "auto" if names.SKU in order.annotations else str(devices.gpus or 1)
    return {
        # torchrun takes each of its options from PET_<OPTION>.
        "PET_NNODES": pods,
        "PET_NPROC_PER_NODE": processes,
        "PET_NODE_RANK": _RANK,
        "PET_MASTER_ADDR": first,
        "PET_MASTER_PORT": str(_TORCH_PORT),
        # torch.distributed, for one process in each pod. torchrun sets these afresh for its workers.
        "MASTER_ADDR": first,
        "MASTER_PORT": str(_TORCH_PORT),
        "WORLD_SIZE": pods,
        "RANK": _RANK,
        "JAX_COORDINATOR_ADDRESS": f"{first}:{_JAX_PORT}",
        "JAX_NUM_PROCESSES": pods,
        "JAX_PROCESS_ID": _RANK,
        # Scripts that were written for xpk read these.
        "JAX_COORDINATOR_PORT": str(_JAX_PORT),
        "NNODES": pods,
        "NODE_RANK": _RANK,
        **({"GPUS_PER_NODE": str(devices.gpus)} if devices.gpus else {}),
    }


def _tpu_identity(order: Order, choice: Choice) -> dict[str, str | Manifest]:
    """The TPU variables that the webhook will not add. Multislice jobs always go to Berth."""
    devices = order.devices
    if devices.tpu and choice.scheduler != BERTH:
        hosts = ",".join(_host(order, rank) for rank in range(devices.pods))
        return {"TPU_WORKER_ID": _RANK, "TPU_WORKER_HOSTNAMES": hosts}
    if devices.slices == 1:
        return {}
    single_hosts = devices.pods == devices.slices
    return {NUM_SLICES: str(devices.slices), **({COORDINATOR: _host(order, 0)} if single_hosts else {})}


def _node_selector(order: Order, choice: Choice) -> dict[str, str]:
    devices, labels = order.devices, {}
    if devices.tpu:
        labels = {ACCELERATOR: devices.tpu.accelerator, TOPOLOGY: devices.tpu.topologies[0]}
    elif devices.gke_accelerator and not choice.by_berth:
        labels = {_GKE_ACCELERATOR: devices.gke_accelerator}
    return labels | order.node_selector


def _affinity(order: Order, choice: Choice) -> Manifest:
    devices = order.devices
    if devices.tpu and devices.pods > 1 and choice.scheduler == DEFAULT:
        one_slice = {"labelSelector": {"matchLabels": {"job-name": order.name}}, "topologyKey": NODE_POOL}
        return {"podAffinity": {REQUIRED: [one_slice]}}
    if devices.gke_accelerator and choice.by_berth:
        # On GKE the same card comes in machines with different networks. Elsewhere its type is all there is to go by.
        on_gke = {"key": _GKE_ACCELERATOR, "operator": "In", "values": [devices.gke_accelerator]}
        elsewhere = {"key": _GKE_ACCELERATOR, "operator": "DoesNotExist"}
        terms = [{"matchExpressions": [each]} for each in (on_gke, elsewhere)]
        return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    return {}


def _host(order: Order, rank: int) -> str:
    return f"{order.name}-{rank}.{order.name}"


def _literal(text: str) -> str:
    """The kubelet expands `$(NAME)`, and makes `$` of `$$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _given(**fields: Any) -> Manifest:
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}
