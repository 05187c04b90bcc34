"""Kubernetes' own API for gangs, in scheduling.k8s.io. Each of 1.35, 1.36 and 1.37 gave it another shape."""

from typing import Any

from berth.translate.objects.core import Part, PodClaim


class GangPolicy(Part):
    min_count: int | None = None


class Policy(Part):
    basic: dict[str, Any] | None = None
    gang: GangPolicy | None = None


class TopologyConstraint(Part):
    key: str


class Constraints(Part):
    topology: list[TopologyConstraint] = []


class DisruptionMode(Part):
    single: dict[str, Any] | None = None
    all: dict[str, Any] | None = None


class Scheduling(Part):
    """A Job's `spec.scheduling`, which its controller copies to a PodGroup's spec."""

    scheduling_policy: Policy | None = None
    scheduling_constraints: Constraints | None = None
    disruption_mode: DisruptionMode | str | None = None
    """Text in 1.36."""
    resource_claims: list[PodClaim] = []
