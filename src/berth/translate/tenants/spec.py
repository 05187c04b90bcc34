"""One VirtualCluster, read as a tenant and its SKUs; and a tenant's usage and cells, written as its status."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction

from berth.model.errors import BadInput, located, quoted, suggestion
from berth.model.gang import MILLI_GPU
from berth.model.links import LINK_FLOORS
from berth.model.node_rules import DerivedNodeRule, NodeRules, Requirement, Toleration
from berth.model.quantity import format_time, parse_duration, parse_quantity, parse_size
from berth.model.tenant import CellRecord, Guarantee, SeatRecord, SeatSize, Tenant, TenantStatus
from berth.model.topology import Level
from berth.translate.nodes import tpu_shapes
from berth.translate.nodes.topology_levels import check_level
from berth.translate.nodes.vendors import GPU_VENDORS, TPU, Vendor
from berth.translate.objects.core import seconds
from berth.translate.objects.selectors import equal_to
from berth.translate.objects.virtual_cluster import (
    CellStatus,
    GuaranteeSpec,
    SeatStatus,
    SkuSpec,
    VirtualCluster,
    VirtualClusterStatus,
)
from berth.translate.tenants.dates import read_dates
from berth.translate.workloads.spec.annotations import parse_types
from berth.translate.workloads.spec.node_constraints import read_tolerations

MAX_CELLS = 20_000
MAX_CELL_GPUS = 1_000_000
EVERY_TYPE = "*"
"""As the key of a limit."""
_PRIORITIES = range(-(2**31), 2**31)

# A guarantee cannot be kept on a node that the cloud provider may preempt.
_NOT_SPOT = tuple(
    Requirement(key, "NotIn", (value,))
    for key, value in {
        "cloud.google.com/gke-spot": "true",
        "cloud.google.com/gke-preemptible": "true",
        "eks.amazonaws.com/capacityType": "SPOT",
        "karpenter.sh/capacity-type": "spot",
        "kubernetes.azure.com/scalesetpriority": "spot",
    }.items()
)


@dataclass(frozen=True)
class Sku:
    gpus: int
    gpu_memory: int
    cpu: int
    memory: int
    memory_limit: int | None
    """None for as much as the host can spare."""


@dataclass(frozen=True)
class TenantSpec:
    """All that a VirtualCluster's spec says."""

    tenant: Tenant
    namespaces: frozenset[str]
    queues: frozenset[str]
    skus: dict[str, Sku]
    gpu_types: tuple[str, ...]
    """For its pods that name none."""
    idle_after: int | None
    """Seconds."""


def read_tenant_spec(item: VirtualCluster, levels: tuple[Level, ...] | None) -> TenantSpec:
    spec = item.spec
    cells: list[Guarantee] = []
    for position, guarantee in enumerate(spec.guarantees):
        with located(f"spec.guarantees[{position}]"):
            if not 0 <= guarantee.count <= MAX_CELLS - len(cells):
                raise BadInput(f"count: {guarantee.count} will not do; the limit is {MAX_CELLS} cells in all")
            cells += [_dated(_guarantee(guarantee, levels), *read_dates(guarantee))] * guarantee.count
    if odd := next((name for name in spec.namespaces if "*" in name), None):
        raise BadInput(f"spec.namespaces: {quoted(odd)} is not a namespace; list each one by its name")
    skus = {}
    for position, sku in enumerate(spec.skus):
        with located(f"spec.skus[{position}]"):
            if sku.name in skus:
                raise BadInput(f"name: {quoted(sku.name)} is taken; give each SKU its own")
            skus[sku.name] = _sku(sku)
    with located("spec.borrowing.limits"):
        borrowing_limits = _limits(spec.borrowing.limits)
    with located("spec.lending.limits"):
        lending_limits = _limits(spec.lending.limits)
    if not (math.isfinite(spec.borrowing.weight) and spec.borrowing.weight >= 0):
        raise BadInput(f"spec.borrowing.weight: {spec.borrowing.weight} will not do; write 0 or more")
    if (max_priority := spec.borrowing.max_priority) not in _PRIORITIES:
        raise BadInput(
            f"spec.borrowing.maxPriority: {max_priority} will not do; "
            f"write a PriorityClass's value, from {_PRIORITIES[0]} to {_PRIORITIES[-1]}"
        )
    with located("metadata.creationTimestamp"):
        created = seconds(item.metadata.creation_timestamp)
    with located("spec.jobs.gpuTypes"):
        gpu_types = tuple(name for text in spec.jobs.gpu_types for name in parse_types(text))
    idle_after = _duration("idleAfter", spec.jobs.idle_after)
    default, longest = (
        _duration("defaultRuntime", spec.jobs.default_runtime),
        _duration("maxRuntime", spec.jobs.max_runtime),
    )
    if default > longest > 0:
        raise BadInput(f"spec.jobs.defaultRuntime: {spec.jobs.default_runtime} is above maxRuntime; lower it")
    tenant = Tenant(
        item.metadata.name,
        tuple(cells),
        borrowing_limits,
        Fraction(str(spec.borrowing.weight)),
        created,
        max_priority,
        lending_limits,
        spec.parent or None,
        default or longest,
        longest,
    )
    return TenantSpec(tenant, frozenset(spec.namespaces), frozenset(spec.queues), skus, gpu_types, idle_after or None)


def _duration(field: str, text: str) -> int:
    with located(f"spec.jobs.{field}"):
        return parse_duration(text) if text else 0


def _limits(limits: dict[str, int]) -> tuple[tuple[str, int], ...]:
    for gpu_type, limit in limits.items():
        if (gpu_type != EVERY_TYPE and len(parse_types(gpu_type)) > 1) or not 0 <= limit <= MAX_CELL_GPUS:
            raise BadInput(f"{quoted(gpu_type)}: give one type and 0 to {MAX_CELL_GPUS} devices, as in H100: 16")
    return tuple(sorted(("" if gpu_type == EVERY_TYPE else gpu_type, limit) for gpu_type, limit in limits.items()))


def _guarantee(spec: GuaranteeSpec, levels: tuple[Level, ...] | None) -> Guarantee:
    if spec.tpu_type:
        return _slice(spec)
    if not 1 <= spec.gpus <= MAX_CELL_GPUS:
        raise BadInput(f"gpus: {spec.gpus} will not do; write a number from 1 to {MAX_CELL_GPUS}")
    with located("gpuType"):
        types = parse_types(spec.gpu_type) if spec.gpu_type else ()
    # `node` is the level, and only `NODE` the link.
    link = 0 if spec.within in ("node", "Node") else LINK_FLOORS.get(spec.within.upper(), 0)
    with located("within"):
        if spec.within.upper().startswith("NVL") and not link and "domain" not in spec.within.lower():
            raise BadInput(f"{quoted(spec.within)} is not a link; {suggestion(spec.within, LINK_FLOORS)}")
        level = check_level(spec.within, levels) if spec.within and not link else None
    rules = _rules(spec, GPU_VENDORS, tpu_shapes.NO_TPUS)
    return Guarantee(_stored_key(spec, types), spec.gpus, types, level, link, rules)


def _dated(guarantee: Guarantee, start: float, end: float) -> Guarantee:
    dates = (f" {word} {format_time(time)}" for word, time in (("from", start), ("until", end)) if math.isfinite(time))
    return replace(guarantee, key=guarantee.key + "".join(dates), start=start, end=end, undated_title=guarantee.title)


def _slice(spec: GuaranteeSpec) -> Guarantee:
    if spec.gpus or spec.gpu_type or spec.within:
        raise BadInput("tpuType names one whole slice; remove gpus, gpuType and within, and use count for more")
    with located("tpuType"):
        kind = tpu_shapes.parse_slice_type(spec.tpu_type)
    shaped = (
        Requirement(tpu_shapes.ACCELERATOR, "In", (kind.accelerator,)),
        Requirement(tpu_shapes.TOPOLOGY, "In", kind.topologies),
    )
    rules = _rules(spec, (TPU,), DerivedNodeRule("another kind of slice", (shaped,)))
    return Guarantee(_stored_key(spec, ()), kind.chips, (), tpu_shapes.SLICE_LEVEL, 0, rules, TPU.classes)


def _rules(spec: GuaranteeSpec, vendors: Iterable[Vendor], rule: DerivedNodeRule) -> NodeRules:
    tolerations = (*read_tolerations(spec.tolerations, "tolerations"), *(Toleration(each.resource) for each in vendors))
    named = {*spec.node_selector, *(toleration.key for toleration in tolerations)}
    not_spot = () if named & {"", *(requirement.key for requirement in _NOT_SPOT)} else _NOT_SPOT
    return NodeRules((*equal_to(spec.node_selector), *not_spot), None, tolerations, (rule,))


def _stored_key(spec: GuaranteeSpec, types: tuple[str, ...]) -> str:
    """The value of `status.cells[].guarantee`. This is a storage format, though it reads as English.

    A scheduler finds its predecessor's cells by it, so any change would take running gangs out of their cells on an
    upgrade. To reword messages, change `Guarantee.title`.
    """
    key = spec.tpu_type or f"{spec.gpus} {','.join(types) or 'GPUs'}"
    if spec.within:
        key += f" within {spec.within}"
    if spec.node_selector:
        key += " on " + ",".join(f"{label}={value}" for label, value in sorted(spec.node_selector.items()))
    return key


def _sku(spec: SkuSpec) -> Sku:
    if not 0 <= spec.gpus <= MAX_CELL_GPUS:
        raise BadInput(f"gpus: {spec.gpus} will not do; write 0 or more")
    with located("cpu"):
        cpu = parse_quantity("cpu", spec.cpu or "0")
    sizes = {}
    for field, text in {"gpuMemory": spec.gpu_memory, "memory": spec.memory, "memoryLimit": spec.memory_limit}.items():
        with located(field):
            sizes[field] = parse_size(text) if text and (field, text) != ("memoryLimit", "host") else 0
    if 0 < sizes["memoryLimit"] < sizes["memory"]:
        raise BadInput(f"memoryLimit: {spec.memory_limit} is below memory, {spec.memory}; raise it, or write host")
    if spec.memory_limit and not spec.memory:
        raise BadInput("memoryLimit needs memory, which is the part that is guaranteed; add it")
    limit = None if spec.memory_limit == "host" else sizes["memoryLimit"] or sizes["memory"]
    return Sku(spec.gpus, sizes["gpuMemory"], cpu, sizes["memory"], limit)


def read_records(item: VirtualCluster) -> list[CellRecord]:
    return [
        CellRecord(
            cell.guarantee,
            tuple(
                SeatRecord(SeatSize(s.size, s.whole), s.node or None, tuple(s.gpus)) for s in cell.seats if s.size > 0
            ),
            tuple(cell.gangs),
            cell.idle,
        )
        for cell in (item.status.cells if item.status else ())
    ]


def write_status(status: TenantStatus, problems: list[str]) -> VirtualClusterStatus:
    problems = [*problems, *status.problems]
    more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
    return VirtualClusterStatus(
        guaranteed=status.guaranteed,
        used=status.used / MILLI_GPU,
        borrowed=status.borrowed / MILLI_GPU,
        unseated=status.unseated,
        message=problems[0] + more if problems else "",
        problems=problems[:100],
        cells=[
            CellStatus(
                record.guarantee_key,
                [SeatStatus(s.size.gpus, s.size.whole, s.node or "", list(s.gpus)) for s in record.seats],
                list(record.gangs),
                record.idle,
            )
            for record in status.records
        ],
    )
