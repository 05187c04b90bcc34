"""What a pod asks of a node, counted as the kubelet counts it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from berth.model.errors import BadInput, located, quoted, suggestion
from berth.model.quantity import parse_quantity
from berth.translate.objects.core import Container, ContainerStatus, Pod, PodSpec, PodStatus, Resources
from berth.translate.objects.memo import cached_by

Amounts: TypeAlias = dict[str, int]

_BUILT_IN = ("cpu", "memory", "ephemeral-storage")


def parse_amounts(texts: Mapping[str, str]) -> Amounts:
    amounts = {}
    for resource, text in texts.items():
        try:
            amounts[resource] = parse_quantity(resource, text)
        except BadInput as error:
            raise BadInput(f"{resource}: {error}") from None
    return amounts


def _resource_spec(spec: PodSpec) -> object:
    """Every part of the spec that this module reads."""
    return spec.containers, spec.init_containers, spec.resources, spec.overhead


@cached_by(_resource_spec)
def check_resources(spec: PodSpec) -> None:
    """Refuse what the API server would."""

    def check(container: Container) -> Amounts:
        for field, texts in (("limits", container.resources.limits), ("requests", container.resources.requests)):
            with located(field):
                parse_amounts(texts)
                for resource, text in texts.items():
                    _check_resource(resource, text)
        for resource, text in container.resources.requests.items():
            limit = container.resources.limits.get(resource, text)
            if "/" in resource and parse_quantity(resource, limit) != parse_quantity(resource, text):
                raise BadInput(f"{resource}: the request is {text} but the limit is {limit}; make them equal")
        return {}

    _total(spec, check)
    if spec.resources:
        with located("spec.resources.limits"):
            parse_amounts(spec.resources.limits)


def pod_requests(pod: Pod) -> Amounts:
    return dict(_pod_requests(pod))


@cached_by(lambda pod: (_resource_spec(pod.spec), _resize_status(pod.status)))
def _pod_requests(pod: Pod) -> Amounts:
    spec, status = pod.spec, pod.status
    total = _total(spec, lambda container: _requests(container.resources))
    with located("spec.resources"):
        own = _pod_level(spec.resources, total) if spec.resources else {}
    with located("status.nodeAllocatableResourceClaimStatuses"):
        claimed = list(_held_through_claims(status))
    total = _sum([total, *claimed]) if claimed else total
    if statuses := {s.name: s for s in (*status.container_statuses, *status.init_container_statuses) if s.resources}:
        # While a resize is under way, the node may be holding the old amount, the new or one in between.
        refused = _resize_refused(status)
        allocated = _sum([_total(spec, _from_status(statuses, lambda s: s.allocated_resources)), *claimed])
        actual = _total(spec, _from_status(statuses, lambda s: s.resources.requests if s.resources else {}))
        total = _greatest([allocated, actual] if refused else [total, allocated, actual])
        if own and status.resources:
            held = _greatest(map(parse_amounts, (status.allocated_resources, status.resources.requests)))
            own = {name: max(held.get(name, amount), 0 if refused else amount) for name, amount in own.items()}
    with located("spec.overhead"):
        return _sum([total | own, parse_amounts(spec.overhead)])


def same_requests(old: Pod, new: Pod) -> bool:
    """For two versions of a pod with one spec. A resize or a claim changes its requests through the status alone."""
    return _resize_status(old.status) == _resize_status(new.status) or pod_requests(old) == pod_requests(new)


def pod_limits(spec: PodSpec) -> Amounts:
    total = _total(spec, lambda container: parse_amounts(container.resources.limits))
    if spec.resources:
        total |= parse_amounts(spec.resources.limits)
    overhead = parse_amounts(spec.overhead)
    return {resource: amount + overhead.get(resource, 0) for resource, amount in total.items()}


def _held_through_claims(status: PodStatus) -> Iterator[Amounts]:
    for claim in status.node_allocatable_resource_claim_statuses:
        yield parse_amounts(claim.resources)
        yield parse_amounts({each.name: each.quantity for each in claim.mapping})
        yield parse_amounts({each.name: each.per_pod for each in claim.overhead})
        yield from [parse_amounts({each.name: each.per_container for each in claim.overhead})] * len(claim.containers)


def _resize_refused(status: PodStatus) -> bool:
    return any(each.type == "PodResizePending" and each.reason == "Infeasible" for each in status.conditions)


def _resize_status(status: PodStatus) -> object:
    """Every part of the status that `pod_requests` reads."""
    containers = status.container_statuses, status.init_container_statuses
    claimed = status.node_allocatable_resource_claim_statuses
    return containers, claimed, status.allocated_resources, status.resources, _resize_refused(status)


def _total(spec: PodSpec, amounts_of: Callable[[Container], Amounts]) -> Amounts:
    """The greater of what runs together, and of each init container with the sidecars started before it."""
    sidecars: list[Amounts] = []
    peaks = []
    for position, container in enumerate(spec.init_containers):
        with located(f"spec.initContainers[{position}].resources"):
            amounts = amounts_of(container)
        if container.restart_policy == "Always":
            sidecars.append(amounts)
        else:
            peaks.append(_sum([amounts, *sidecars]))
    running = list(sidecars)
    for position, container in enumerate(spec.containers):
        with located(f"spec.containers[{position}].resources"):
            running.append(amounts_of(container))
    return _greatest([_sum(running), *peaks])


def _requests(resources: Resources) -> Amounts:
    """A limit without a request is also the request. The API server fills that in; a file may not have."""
    return parse_amounts(resources.limits | resources.requests)


def _check_resource(resource: str, text: str) -> None:
    if "/" not in resource:
        if resource not in _BUILT_IN and not resource.startswith("hugepages-"):
            raise BadInput(
                f"{quoted(resource)} is not a resource; {suggestion(resource, [*_BUILT_IN, 'nvidia.com/gpu'])}"
            )
    elif not text.isdecimal() and parse_quantity("cpu", text) % 1000:
        raise BadInput(f"{resource}: {quoted(text)} is not a whole number; for part of a GPU, use berth.dev/gpu-memory")


def _pod_level(resources: Resources, containers: Amounts) -> Amounts:
    """A pod-level limit stands in for the request only where no container asks for that resource."""
    implied = {name: amount for name, amount in parse_amounts(resources.limits).items() if name not in containers}
    own = implied | parse_amounts(resources.requests)
    return {name: amount for name, amount in own.items() if name in ("cpu", "memory") or name.startswith("hugepages-")}


def _from_status(
    statuses: Mapping[str, ContainerStatus], field: Callable[[ContainerStatus], Mapping[str, str]]
) -> Callable[[Container], Amounts]:
    def amounts_of(container: Container) -> Amounts:
        status = statuses.get(container.name)
        return _requests(container.resources) | (parse_amounts(field(status)) if status else {})

    return amounts_of


def _sum(all_amounts: Iterable[Amounts]) -> Amounts:
    total: Amounts = {}
    for amounts in all_amounts:
        for resource, amount in amounts.items():
            total[resource] = total.get(resource, 0) + amount
    return total


def _greatest(all_amounts: Iterable[Amounts]) -> Amounts:
    greatest: Amounts = {}
    for amounts in all_amounts:
        for resource, amount in amounts.items():
            greatest[resource] = max(greatest.get(resource, 0), amount)
    return greatest
