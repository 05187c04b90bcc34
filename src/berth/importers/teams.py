"""Queues with quotas, in the terms that Kueue, KAI and Volcano share, and the VirtualClusters that they become."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import floor, inf
from typing import Any, NamedTuple

from berth.importers.dump import check_name, is_namespace
from berth.importers.output import Imported, Notes, virtual_cluster
from berth.model.errors import BadInput, located, quoted
from berth.model.node_info import Device
from berth.model.quantity import exact_quantity
from berth.model.tenant_tree import TenantTree
from berth.translate.nodes import tpu_shapes
from berth.translate.nodes.vendors import NVIDIA, TPU, division_in, vendor_of
from berth.translate.tenants.spec import EVERY_TYPE, MAX_CELL_GPUS
from berth.translate.workloads.compat.hived import dns_name, gpu_type_of
from berth.translate.workloads.compat.queues import IMPLIED


class Quota(NamedTuple):
    """Of one type of device."""

    type: str
    """As a limit names it. Empty for any."""
    guaranteed: int
    borrows: float = inf
    """The most beyond that."""
    keeps: int = 0
    """How many of the guaranteed ones are never lent."""
    cell: Mapping[str, Any] = {}
    """The guarantee's other fields."""


@dataclass
class Team:
    name: str
    parent: str = ""
    quotas: list[Quota] = field(default_factory=list)
    weight: float = 1
    namespaces: set[str] = field(default_factory=set)
    queues: set[str] = field(default_factory=set)
    """As for `spec.queues`."""


def device_type(resource: str, node_labels: Mapping[str, str]) -> str | None:
    """The type of what a resource counts on nodes with these labels. None if that is not whole accelerators."""
    vendor = vendor_of(resource)
    if vendor is None or resource == vendor.core_resource:
        return None
    if vendor is TPU:
        return tpu_shapes.model_of(node_labels.get(tpu_shapes.ACCELERATOR, "")).strip()
    model = next((node_labels[key] for key in vendor.model_labels if node_labels.get(key)), "")
    if division := division_in(resource):
        return division
    if re.search("-MIG-|-SHARED$", model):
        return model
    return gpu_type_of(model) or ("" if vendor is NVIDIA else vendor.name)


def amount(text: str) -> float:
    return float(exact_quantity(text.strip()))


def whole_devices(devices: float, name: str, notes: Notes) -> int:
    if devices > MAX_CELL_GPUS:
        notes.not_carried(name, "an unlimited quota", "it has no guarantee, and borrows")
        return 0
    if devices % 1:
        notes.add(name, "a guarantee is whole devices, so the quota is rounded down")
    return floor(devices)


def tree_of(teams: Sequence[Team], notes: Notes) -> TenantTree:
    """A parent that is not among them is dropped."""
    names = {team.name for team in teams}
    for team in teams:
        if team.parent and team.parent not in names:
            notes.not_carried(team.name, f"the parent {quoted(team.parent)}, which is not in this file")
            team.parent = ""
    tree = TenantTree({team.name: team.parent or None for team in teams})
    for name, chain in tree.cycles.items():
        raise BadInput(f"{' -> '.join((name, *chain))} is a cycle; remove one of these parents")
    return tree


def subtract_children(teams: Sequence[Team], tree: TenantTree, notes: Notes) -> None:
    """In KAI and Volcano a parent's quota includes its children's. In Berth it adds to them."""
    by_name = {team.name: team for team in teams}
    for name in sorted(tree.departments, key=lambda name: -len(tree.path(name))):
        below = [quota for each in tree.departments[name] if each != name for quota in by_name[each].quotas]
        for position, own in enumerate(quotas := by_name[name].quotas):
            theirs = sum(each.guaranteed for each in below if each.type == own.type)
            kept = sum(each.keeps for each in below if each.type == own.type)
            excess = max(0, theirs - own.guaranteed)
            if excess and (own.guaranteed or own.borrows < excess):
                notes.add(name, "its children's quotas add up to more than its own, and each is now a guarantee")
            quotas[position] = own._replace(
                guaranteed=max(0, own.guaranteed - theirs),
                borrows=max(0, own.borrows - excess),
                keeps=max(0, own.keeps - kept),
            )


def admit_namespaces(
    teams: Iterable[Team], tree: TenantTree, users: Mapping[str, set[str]], given: Sequence[str], notes: Notes
) -> None:
    """For queues that any namespace may use. `users` are the namespaces that are seen to use each."""
    for team in teams:
        if team.name in tree.departments and team.name not in users:
            continue
        team.namespaces, team.queues = {*given, *users.get(team.name, ())}, {team.name}
        if not team.namespaces:
            team.namespaces = {"default" if team.name in IMPLIED else dns_name(team.name)}
            notes.add(
                team.name,
                "no job in this file shows which namespaces use it, so it lists the one of its own name; "
                "fill in spec.namespaces, or give --namespace",
            )


def as_virtual_clusters(teams: Sequence[Team], notes: Notes) -> Imported:
    manifests, seen = [], set()
    for team in teams:
        with located(quoted(team.name)):
            check_name(team.name)
            if team.name in seen:
                raise BadInput("two virtual clusters would have this name; rename one of the queues")
            if odd := next((each for each in sorted(team.namespaces) if not is_namespace(each)), None):
                raise BadInput(f"{quoted(odd)} is not a namespace's name; correct it")
            seen.add(team.name)
            manifests.append(virtual_cluster(team.name, _spec(team)))
    advice = (
        "a guarantee is kept on real devices, whole or not at all, and its owner evicts borrowers; "
        "check that these fit with `berth plan --live FILE`"
    )
    promises = any("guarantees" in each["spec"] for each in manifests)
    return Imported(manifests, [*notes, advice] if promises else list(notes))


def covers(gpu_type: str, other: str) -> bool:
    """Whether a limit on the first type counts devices of the other."""
    return Device(other).is_type(gpu_type)


def _spec(team: Team) -> dict[str, Any]:
    borrowing, lending = {}, {}
    for gpu_type in dict.fromkeys(quota.type for quota in team.quotas):
        counted = [quota for quota in team.quotas if covers(gpu_type, quota.type)]
        if (borrows := sum(quota.borrows for quota in counted)) <= MAX_CELL_GPUS:
            borrowing[gpu_type or EVERY_TYPE] = floor(borrows)
        if any(quota.keeps and quota.guaranteed for quota in counted):
            lending[gpu_type or EVERY_TYPE] = sum(max(0, quota.guaranteed - quota.keeps) for quota in counted)
    weight = {} if team.weight == 1 else {"weight": team.weight if team.weight % 1 else int(team.weight)}
    spec = {
        "parent": team.parent,
        "namespaces": sorted(team.namespaces),
        "queues": sorted(team.queues),
        "guarantees": [_guarantee(quota) for quota in team.quotas if quota.guaranteed],
        "borrowing": _limits(borrowing) | weight,
        "lending": _limits(lending),
    }
    return {key: value for key, value in spec.items() if value}


def _limits(limits: dict[str, int]) -> dict[str, Any]:
    if limits.get(EVERY_TYPE) == 0:
        limits = {EVERY_TYPE: 0}
    return {"limits": limits} if limits else {}


def _guarantee(quota: Quota) -> dict[str, Any]:
    if "tpuType" in quota.cell:
        return dict(quota.cell)
    return {**({"gpuType": quota.type} if quota.type else {}), "gpus": quota.guaranteed, **quota.cell}
