"""The claim by which a pod gets the GPUs that were chosen for it: how the pod names it, and what it says."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from berth.model.errors import BadInput
from berth.model.node_rules import DerivedNodeRule, Requirement
from berth.model.quantity import format_quantity, parse_quantity
from berth.translate.objects import names
from berth.translate.objects.core import ClaimUse, Container, Pod, PodClaim, PodSpec

AGENT = "has the agent"
"""The key of a label that no real node can have."""

NO_AGENT = DerivedNodeRule(
    "having Berth's agent, which serves only the pods that `berth webhook` gave a claim when they were created",
    ((Requirement(AGENT, "DoesNotExist"),),),
)

CLAIMS_GPUS = "scheduler.berth.dev/claims-gpus"
"""The label of a pod that has a claim. Only by this can an autoscaler tell that an agent's node is in use."""

FINALIZER = "resource.kubernetes.io/delete-protection"
"""Without it, Kubernetes leaves a claim allocated after its pod has gone."""

_MOST_DEVICES = 32
"""Kubernetes' limit for one allocation."""


class Span(NamedTuple):
    """Which of a pod's GPUs one container gets, by position."""

    start: int
    stop: int

    @property
    def request(self) -> str:
        return f"gpus-{self.start}-to-{self.stop - 1}"


def claim_of(pod: Pod) -> str | None:
    return next((each.resource_claim_name for each in pod.spec.resource_claims if each.name == names.CLAIM), None)


def with_claim(pod: Pod, unique: str) -> Pod:
    """It replaces any that the pod came with, since a copy of a running pod names that pod's claim."""
    spec, spans = pod.spec, _spans(pod.spec)
    if (entries := sum(span.stop - span.start for span in _distinct_spans(pod))) > _MOST_DEVICES:
        raise BadInput(
            f"spec: the containers' different sets of GPUs add up to {entries}, and Kubernetes can hand over at most "
            f"{_MOST_DEVICES}; ask for fewer, or give each init container as many as the first container that has any"
        )

    def using(container: Container) -> Container:
        uses = [use for use in container.resources.claims if use.name != names.CLAIM]
        if span := spans.get(container.name):
            uses.append(ClaimUse(names.CLAIM, span.request))
        return replace(container, resources=replace(container.resources, claims=uses))

    others = [each for each in spec.resource_claims if each.name != names.CLAIM]
    spec = replace(
        spec,
        init_containers=list(map(using, spec.init_containers)),
        containers=list(map(using, spec.containers)),
        resource_claims=[*others, PodClaim(names.CLAIM, f"berth-{unique}")],
    )
    return replace(pod, metadata=replace(pod.metadata, labels={**pod.metadata.labels, CLAIMS_GPUS: "true"}), spec=spec)


def new_claim(pod: Pod) -> dict[str, Any]:
    """Its spec can never change, so it says nothing of the node."""
    meta = pod.metadata
    owner = {"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid, "controller": True}
    requests = [
        {"name": span.request, "exactly": {"deviceClassName": names.DRIVER, "count": span.stop - span.start}}
        for span in _distinct_spans(pod)
    ]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": claim_of(pod), "ownerReferences": [owner], "finalizers": [FINALIZER]},
        "spec": {"devices": {"requests": requests}},
    }


def claim_status(pod: Pod, node: str, devices: Sequence[str], share: int) -> dict[str, Any]:
    """With no devices the claim is allocated empty, and leaves the choice to the node's device plugin."""
    allocation: dict[str, Any] = {}
    if devices:
        results = [
            {"request": span.request, "driver": names.DRIVER, "pool": node, "device": device}
            for span in _distinct_spans(pod)
            for device in devices[span.start : span.stop]
        ]
        opaque = {"driver": names.DRIVER, "parameters": {"memory": format_quantity("memory", share)}}
        on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        allocation = {
            "devices": {"results": results, "config": [{"source": "FromClaim", "opaque": opaque}] if share else []},
            "nodeSelector": {"nodeSelectorTerms": [on_node]},
        }
    user = {"resource": "pods", "name": pod.metadata.name, "uid": pod.metadata.uid}
    return {"allocation": allocation, "reservedFor": [user]}


def has_one_gpu_per_container(spec: PodSpec) -> bool:
    return all(span.stop - span.start == 1 for span in _spans(spec).values())


def _distinct_spans(pod: Pod) -> list[Span]:
    return sorted(set(_spans(pod.spec).values()))


def _spans(spec: PodSpec) -> dict[str, Span]:
    """Each container's GPUs. Containers that run together get different ones; an init container's are reused."""
    spans, taken = {}, 0
    for position, container in enumerate(spec.all_containers):
        amounts = container.resources.limits | container.resources.requests
        if count := parse_quantity(names.GPU, amounts.get(names.GPU, "0")):
            spans[container.name] = Span(taken, taken + count)
            if position >= len(spec.init_containers) or container.restart_policy == "Always":
                taken += count
    # A share that only an annotation asks for is the whole pod's.
    return spans or {container.name: Span(0, 1) for container in spec.all_containers}
