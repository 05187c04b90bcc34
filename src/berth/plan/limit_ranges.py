"""Refuses a new pod or claim that is outside a LimitRange's bounds, as the API server does after the webhooks."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

from msgspec.structs import replace

from berth.model.errors import BadInput, located
from berth.model.quantity import format_amount, parse_quantity
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.pod_defaults import Limit, LimitRange
from berth.translate.objects.pod_resources import Amounts, parse_amounts, pod_limits, pod_requests
from berth.translate.objects.storage import PersistentVolumeClaim


def check_bounds(item: Object, ranges: Iterable[LimitRange]) -> None:
    if item.metadata.resource_version:  # It has been created, and a LimitRange judges nothing again.
        return
    for each in (each for each in ranges if each.metadata.namespace == item.metadata.namespace):
        for limit in each.spec.limits:
            for subject, requests, limits in _bounded(item, limit.type):
                with located(f"LimitRange {each.metadata.name}"):
                    if fault := next(_faults(limit, requests, limits), None):
                        raise BadInput(f"{subject} {fault}")


def _bounded(item: Object, kind: str) -> Iterator[tuple[str, Amounts, Amounts]]:
    """What a limit of this type is for, with its requests and its limits."""
    if isinstance(item, Pod) and kind == "Container":
        for container in item.spec.all_containers:
            limits = parse_amounts(container.resources.limits)
            yield f"container {container.name}", limits | parse_amounts(container.resources.requests), limits
    elif isinstance(item, Pod) and kind == "Pod":
        spec = replace(item.spec, overhead={})
        yield "the pod", pod_requests(replace(item, spec=spec)), pod_limits(spec)
    elif isinstance(item, PersistentVolumeClaim) and kind == PersistentVolumeClaim.KIND:
        requests = parse_amounts(item.spec.resources.requests)
        yield "the claim", requests, requests


def _faults(limit: Limit, requests: Amounts, limits: Amounts) -> Iterator[str]:
    def has(word: str, amounts: Amounts, name: str) -> str:
        if name not in amounts:
            return f"has no {word} of {name}"
        return f"has a {word} of {format_amount(name, amounts[name])} {name}"

    for name, least in parse_amounts(limit.min).items():
        if requests.get(name, -1) < least:
            yield f"{has('request', requests, name)}, and the minimum is {limit.min[name]}"
    for name, most in parse_amounts(limit.max).items():
        if requests.get(name, 0) > most:
            yield f"{has('request', requests, name)}, and the maximum is {limit.max[name]}"
        if limits.get(name, most + 1) > most:
            yield f"{has('limit', limits, name)}, and the maximum is {limit.max[name]}"
    for name, text in limit.max_limit_request_ratio.items():
        ratio = Fraction(parse_quantity("cpu", text), 1000)  # Only CPU is read to a thousandth.
        if not requests.get(name) or not 0 < limits.get(name, 0) <= ratio * requests[name]:
            both = f"{has('request', requests, name)} and {has('limit', limits, name)}"
            yield f"{both}; give a limit of at most {text} times the request"
    for name, default in parse_amounts(limit.default).items():
        if limits.get(name) == default < requests.get(name, 0):
            yield f"{has('request', requests, name)}, above the default limit of {limit.default[name]}; give it a limit"
