"""Reads what a claim asks for, with its DeviceClasses."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from berth.model.claims import Claim, ClaimRequest, Constraint
from berth.model.errors import BadInput, located, quoted
from berth.model.node_rules import Toleration
from berth.model.quantity import parse_thousandths
from berth.translate.dra import fields
from berth.translate.dra.selectors import selector_of
from berth.translate.objects import names
from berth.translate.objects.decode import UnknownField, every_field
from berth.translate.objects.resource_claims import DeviceClass

MOST_DEVICES = 32
"""Kubernetes' limit for the requests of a claim, and for its devices."""

MOST_CONSUMERS = 256

_MOST_ALTERNATIVES = 8
_CHANNEL_CONFIG = "ComputeDomainChannelConfig"
_CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"


class ClassMissing(Exception):
    pass


class ClaimSpec(NamedTuple):
    claim: Claim
    """Without a name, which each pod gives it."""
    written: fields.Devices
    classes: Mapping[str, fields.Class]

    @property
    def compute_domain(self) -> str | None:
        """Which of NVIDIA's ComputeDomains it joins, if it asks for a channel."""
        for config in self.written.config:
            match config.opaque.parameters:
                case {"kind": kind, "domainID": domain} if kind == _CHANNEL_CONFIG:
                    return str(domain)
        return "" if _CHANNEL_CLASS in self.classes else None


def read_claim(spec: Mapping[str, Any], classes: Mapping[str, DeviceClass]) -> ClaimSpec:
    """Raises UnknownField, any other BadInput, or ClassMissing."""
    written = every_field(spec, fields.Claim, "spec").devices
    if len(written.requests) > MOST_DEVICES:
        raise BadInput(f"spec.devices.requests: there are more than {MOST_DEVICES}; use a second claim")
    used: dict[str, fields.Class] = {}
    requests, known = [], set[str]()
    for position, request in enumerate(written.requests):
        where = f"spec.devices.requests[{position}]"
        if bool(request.exactly) == bool(request.first_available) or request.first_available[_MOST_ALTERNATIVES:]:
            raise BadInput(f"{where}: give it either exactly, or firstAvailable with 1 to {_MOST_ALTERNATIVES} entries")
        if request.name in known:
            raise BadInput(f"{where}: {quoted(request.name)} is the name of an earlier request; rename one")
        options = dict(alternatives_of(request))
        for wanted in options.values():
            used[wanted.device_class_name] = _read_class(wanted.device_class_name, classes)
        requests.append(
            tuple(_request(name, each, used[each.device_class_name], where) for name, each in options.items())
        )
        known |= {request.name, *options}
    with located("spec.devices.constraints"):
        constraints = tuple(_constraint(each, known) for each in written.constraints)
    return ClaimSpec(Claim("", tuple(requests), constraints), written, used)


def alternatives_of(request: fields.Request) -> Iterator[tuple[str, fields.Wanted]]:
    """Each with its name in an allocation."""
    if request.exactly:
        yield request.name, request.exactly
    for each in request.first_available:
        yield f"{request.name}/{each.name}", each


def _read_class(name: str, classes: Mapping[str, DeviceClass]) -> fields.Class:
    if name == names.DRIVER:
        raise BadInput(f"DeviceClass {name} is only for the claims that Berth writes; ask for {names.GPU} instead")
    if name not in classes:
        raise ClassMissing(name)
    return every_field(classes[name].spec, fields.Class, f"DeviceClass {name}: spec")


def _request(name: str, wanted: fields.Wanted, device_class: fields.Class, where: str) -> ClaimRequest:
    if wanted.allocation_mode not in ("", "ExactCount", "All"):
        raise UnknownField(f"{where}.allocationMode: {quoted(wanted.allocation_mode)}")
    if wanted.count is not None and wanted.count < 0:
        raise BadInput(f"{where}: count is {wanted.count}; give 1 or more")
    with located(f"{where}: capacity.requests"):
        asked = wanted.capacity.requests if wanted.capacity else {}
        capacity = tuple(sorted((key, parse_thousandths(text)) for key, text in asked.items()))
    return ClaimRequest(
        name,
        tuple(selector_of(each.cel.expression) for each in (*device_class.selectors, *wanted.selectors)),
        None if wanted.allocation_mode == "All" else wanted.count or 1,
        capacity,
        tuple(Toleration(t.key, None if t.operator == "Exists" else t.value, t.effect) for t in wanted.tolerations),
        isinstance(wanted, fields.Exactly) and wanted.admin_access,
    )


def _constraint(constraint: fields.Constraint, requests: set[str]) -> Constraint:
    attribute = constraint.match_attribute or constraint.distinct_attribute
    if "/" not in attribute or (constraint.match_attribute and constraint.distinct_attribute):
        raise BadInput("give each either matchAttribute or distinctAttribute, with its domain, as in example.com/numa")
    if unknown := sorted({*constraint.requests} - requests):
        raise BadInput(f"{quoted(unknown[0])} is not a request of this claim")
    return Constraint(attribute, bool(constraint.distinct_attribute), frozenset(constraint.requests))
