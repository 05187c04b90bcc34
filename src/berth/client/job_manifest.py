"""The Indexed Job, the headless Service and the Secrets that `berth submit` creates."""

import base64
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
from berth.translate.status.dependencies import write_dependencies
from berth.translate.status.workload_report import SUBMITTED
from berth.translate.workloads.spec.gke_gate import GATE

Manifest: TypeAlias = dict[str, Any]

RESTRICTED_USER = 1000

_CONTAINER = "main"
_WORKDIR, _ARCHIVE = "/workdir", "/berth-archive"
_SECRET_BYTES = 1_000_000
"""A Secret holds 1 MiB."""
_TORCH_PORT, _JAX_PORT = 29500, 6002
_GKE_ACCELERATOR = "cloud.google.com/gke-accelerator"
_RANK = {"fieldRef": {"fieldPath": f"metadata.annotations['{names.COMPLETION_INDEX}']"}}

_READ_BY_BERTH = names.PEER_VARIABLES | {
    *(NUM_SLICES, COORDINATOR, "MEGASCALE_SLICE_ID", "MEGASCALE_PORT"),
    *("TPU_WORKER_ID", "TPU_NAME", "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"),
}
"""Variables whose values stay in the Job, since the webhook cannot see into a Secret."""

_RESTRICTED_POD = {"runAsNonRoot": True, "runAsUser": RESTRICTED_USER, "seccompProfile": {"type": "RuntimeDefault"}}
_RESTRICTED_CONTAINER = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def manifests_of(order: Order, choice: Choice, namespace: str | None) -> list[Manifest]:
    """The Job, and then what it is to own."""
    variables = {name: value.encode() for name, value in order.env.items() if name not in _READ_BY_BERTH}
    contents = ({_env_secret(order): variables} if variables else {}) | _workdir_secrets(order)
    secrets = (
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": _metadata(order, namespace) | {"name": name},
            "immutable": True,
            "data": {key: base64.b64encode(value).decode() for key, value in data.items()},
        }
        for name, data in contents.items()
    )
    return [job_of(order, choice, namespace), _service(order, namespace), *secrets]


def job_of(order: Order, choice: Choice, namespace: str | None) -> Manifest:
    annotations = {} if choice.scheduler == DEFAULT else dict(order.annotations)
    if order.array:
        annotations[names.GANG_SIZE] = "1"
    elif choice.by_berth and (order.max_restarts or order.devices.pods > 1):
        # Even with no restarts to spend: the peers of a drained rank crash, and would fail the job.
        annotations[names.RESTART] = "gang"
    template = {"metadata": _given(labels=SUBMITTED, annotations=annotations), "spec": _pod(order, choice)}
    pods, at_once = order.array or (order.devices.pods, order.devices.pods)
    spec = _given(
        completionMode="Indexed",
        completions=pods,
        parallelism=at_once,
        suspend=bool(order.after) or None,
        **_restarts(order, choice),
        ttlSecondsAfterFinished=order.ttl_seconds,
        template=template,
    )
    after = {"annotations": {names.AFTER: write_dependencies(order.after)}} if order.after else {}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": _metadata(order, namespace) | after, "spec": spec}


def _service(order: Order, namespace: str | None) -> Manifest:
    """It gives rank N the name NAME-N.NAME, even before that pod is ready."""
    spec = _given(
        clusterIP="None",
        publishNotReadyAddresses=True,
        selector={"job-name": order.name},
        ports=[{"name": f"port-{port}", "port": port} for port in order.ports],
    )
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(order, namespace), "spec": spec}


def _env_secret(order: Order) -> str:
    return f"{order.name}.berth-env"


def _workdir_secrets(order: Order) -> dict[str, dict[str, bytes]]:
    """Not ConfigMaps, which anyone with the `view` role can read."""
    parts = (order.workdir[start : start + _SECRET_BYTES] for start in range(0, len(order.workdir), _SECRET_BYTES))
    return {f"{order.name}.berth-workdir-{n}": {f"part-{n}": part} for n, part in enumerate(parts)}


def _metadata(order: Order, namespace: str | None) -> Manifest:
    return _given(name=order.name, namespace=namespace, labels=SUBMITTED)


def _restarts(order: Order, choice: Choice) -> Manifest:
    """A drain costs none. One crash usually takes every rank with it, so without Berth they are counted by rank."""
    rules: list[Manifest] = [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
    if order.restart_codes:
        action = "FailIndex" if order.array else "FailJob"
        rules.append({"action": action, "onExitCodes": {"operator": "NotIn", "values": order.restart_codes}})
    limit = {"backoffLimit": order.max_restarts}
    if order.array:
        limit = {"backoffLimitPerIndex": order.max_restarts}
    elif order.max_restarts and not choice.by_berth:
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
        tolerations=[
            *([{"key": taint, "operator": "Exists", "effect": "NoSchedule"}] if taint else []),
            *(
                {"key": key, "operator": "Exists"} if value is None else {"key": key, "value": value}
                for key, value in order.tolerations
            ),
        ],
        securityContext=_RESTRICTED_POD if order.restricted else None,
        resourceClaims=[
            {"name": f"claim-{n}", "resourceClaimTemplateName": each} for n, each in enumerate(order.claims)
        ],
        initContainers=[_unpacker(order)] if order.workdir else None,
        containers=[_container(order, choice, list(claims))],
        volumes=[
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            *({"name": f"volume-{n}", "persistentVolumeClaim": {"claimName": claim}} for n, claim in enumerate(claims)),
            *(_workdir_volumes(order) if order.workdir else ()),
        ],
    )


def _workdir_volumes(order: Order) -> list[Manifest]:
    sources = [{"secret": {"name": name}} for name in _workdir_secrets(order)]
    return [{"name": "archive", "projected": {"sources": sources}}, {"name": "workdir", "emptyDir": {}}]


def _unpacker(order: Order) -> Manifest:
    """In the job's own image, so that there is no other to pull."""
    return _given(
        name="workdir",
        image=order.image,
        command=["sh", "-c", f"cat {_ARCHIVE}/part-* | tar -xzf - -C {_WORKDIR}"],
        # A ResourceQuota wants them of every container. They add nothing to the pod's.
        resources=_given(requests=order.default_requests | order.requests),
        securityContext=_RESTRICTED_CONTAINER if order.restricted else None,
        volumeMounts=[{"name": "archive", "mountPath": _ARCHIVE}, {"name": "workdir", "mountPath": _WORKDIR}],
    )


def _container(order: Order, choice: Choice, claims: list[str]) -> Manifest:
    counts = {order.devices.resource: order.devices.gpus, names.TPU: order.devices.chips}
    limits = {resource: str(count) for resource, count in counts.items() if count} | order.resources
    own = {
        name: value if name in _READ_BY_BERTH else {"secretKeyRef": {"name": _env_secret(order), "key": name}}
        for name, value in order.env.items()
    }
    variables = _rendezvous(order) | _tpu_identity(order, choice) | own
    mounts = (
        _given(name=f"volume-{claims.index(claim)}", mountPath=path, readOnly=read_only or None)
        for claim, path, read_only in order.mounts
    )
    return _given(
        name=_CONTAINER,
        image=order.image,
        command=list(map(_literal, order.command)),
        workingDir=_WORKDIR if order.workdir else None,
        resources=_given(
            requests=order.default_requests | order.requests,
            limits=limits,
            claims=[{"name": f"claim-{n}"} for n in range(len(order.claims))],
        ),
        ports=[{"containerPort": port} for port in order.ports],
        envFrom=[{"secretRef": {"name": name}} for name in order.secrets],
        env=[
            {"name": name, "valueFrom": value} if isinstance(value, dict) else {"name": name, "value": _literal(value)}
            for name, value in variables.items()
        ],
        volumeMounts=[
            {"name": "shm", "mountPath": "/dev/shm"},
            *([{"name": "workdir", "mountPath": _WORKDIR}] if order.workdir else []),
            *mounts,
        ],
        securityContext=_RESTRICTED_CONTAINER if order.restricted else None,
        # The scheduler keeps these last lines of the log when the pod has gone.
        terminationMessagePolicy="FallbackToLogsOnError",
    )


def _rendezvous(order: Order) -> dict[str, str | Manifest]:
    devices, first, rank = order.devices, _host(order, 0), _rank(order)
    has_one_process = devices.gpus <= 1 and not devices.tpu and names.SKU not in order.annotations
    pods, processes = str(devices.pods), "auto" if names.SKU in order.annotations else str(devices.gpus or 1)
    return {
        # torchrun takes each of its options from PET_<OPTION>.
        "PET_NNODES": pods,
        "PET_NPROC_PER_NODE": processes,
        "PET_NODE_RANK": rank,
        "PET_MASTER_ADDR": first,
        "PET_MASTER_PORT": str(_TORCH_PORT),
        # torch.distributed, for one process in each pod. torchrun sets these afresh for its workers.
        "MASTER_ADDR": first,
        "MASTER_PORT": str(_TORCH_PORT),
        "WORLD_SIZE": pods,
        "RANK": rank,
        # Without these, accelerate has each pod train alone. With them, Lightning starts no process for a second GPU.
        **({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"} if has_one_process and devices.pods > 1 else {}),
        "JAX_COORDINATOR_ADDRESS": f"{first}:{_JAX_PORT}",
        "JAX_NUM_PROCESSES": pods,
        "JAX_PROCESS_ID": rank,
        # Scripts that were written for xpk read these.
        "JAX_COORDINATOR_PORT": str(_JAX_PORT),
        "NNODES": pods,
        "NODE_RANK": rank,
        **({"GPUS_PER_NODE": str(devices.gpus)} if devices.gpus else {}),
    }


def _tpu_identity(order: Order, choice: Choice) -> dict[str, str | Manifest]:
    """The TPU variables that the webhook will not add. Multislice jobs always go to Berth."""
    devices = order.devices
    if devices.tpu and choice.scheduler != BERTH:
        hosts = ",".join(_host(order, rank) for rank in range(devices.pods))
        return {"TPU_WORKER_ID": _rank(order), "TPU_WORKER_HOSTNAMES": hosts}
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
    devices, affinity = order.devices, dict[str, Manifest]()
    if devices.tpu and devices.pods > 1 and choice.scheduler == DEFAULT:
        one_slice = {"labelSelector": {"matchLabels": {"job-name": order.name}}, "topologyKey": NODE_POOL}
        affinity["podAffinity"] = {REQUIRED: [one_slice]}
    choices: list[list[Manifest]] = [[]]
    if devices.gke_accelerator and choice.by_berth:
        # On GKE the same card comes in machines with different networks. Elsewhere its type is all there is to go by.
        on_gke = {"key": _GKE_ACCELERATOR, "operator": "In", "values": [devices.gke_accelerator]}
        choices = [[on_gke], [{"key": _GKE_ACCELERATOR, "operator": "DoesNotExist"}]]
    excluded = [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in order.excluded_nodes]
    if any(terms := [_given(matchExpressions=each, matchFields=excluded) for each in choices]):
        affinity["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": terms}}
    return affinity


def _rank(order: Order) -> str | Manifest:
    """Each run of a sweep is a world of its own."""
    return "0" if order.array else _RANK


def _host(order: Order, rank: int) -> str:
    return "localhost" if order.array else f"{order.name}-{rank}.{order.name}"


def _literal(text: str) -> str:
    """The kubelet expands `$(NAME)`, and makes `$` of `$$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _given(**fields: Any) -> Manifest:
    return {name: value for name, value in fields.items() if value not in (None, {}, [])}
