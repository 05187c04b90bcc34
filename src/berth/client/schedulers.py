"""Which scheduler a job goes to, and what it loses there."""

from collections.abc import Iterator
from typing import NamedTuple

from berth.client.job_request import Order, check_name, flag_of
from berth.model.errors import BadInput, quoted, suggestion
from berth.translate.objects import names
from berth.translate.status.cluster_summary import Summary
from berth.translate.workloads.spec.gke_gate import GATE

AUTO, BERTH, DEFAULT, GKE = "auto", names.SCHEDULER, "default-scheduler", GATE.rstrip("-")

_LONGEST_GATE_SUFFIX = 63 - len(GATE.partition("/")[2])
_NEED_THE_WEBHOOK = (names.GPU_MEMORY, names.SKU)
_NEED_BERTH = (*_NEED_THE_WEBHOOK, names.REQUIRE_TOPOLOGY, names.GPU_LINK)


class Presence(NamedTuple):
    running: bool
    summary: Summary | None = None


class Choice(NamedTuple):
    scheduler: str
    by_berth: bool
    """Whether Berth places it, which it also does behind a gate that it serves."""
    notes: list[str]


def check_scheduler(word: str) -> None:
    if word not in (known := (AUTO, BERTH, DEFAULT, GKE)):
        raise BadInput(f"--scheduler: {quoted(word)} is not one that submit knows; {suggestion(word, known)}")


def choose(order: Order, wanted: str, berth: Presence | None) -> Choice:
    """`berth` is None if the cluster was not asked. Raises BadInput for a job that would not get what it needs."""
    if wanted == GKE:
        return _behind_gate(order, berth)
    if wanted == BERTH or (wanted == AUTO and berth and berth.running):
        return Choice(BERTH, True, list(_obstacles(order, berth)) if berth else [])
    if needs := _listed(_needs(order)):
        if wanted == AUTO:
            raise BadInput(
                f"this job needs Berth for {needs}, and Berth is not running in this cluster; "
                "see `berth install`, or use --scheduler berth to wait for it"
            )
        raise BadInput(f"this job needs Berth for {needs}, which {DEFAULT} cannot give; use --scheduler berth")
    fallback = [f"Berth is not running in this cluster, so this goes to {DEFAULT}"] if wanted == AUTO else []
    return Choice(DEFAULT, False, [*fallback, *_losses(order, placed_apart=True)])


def _behind_gate(order: Order, berth: Presence | None) -> Choice:
    check_name(order.name, _LONGEST_GATE_SUFFIX)
    if order.array:
        raise BadInput("behind GKE's gate a job's pods start together, so --array will not do; use another --scheduler")
    served = bool(berth and berth.running and berth.summary and berth.summary.serves_gke_gate)
    # Admission never sees a pod that has only the gate, so it gets no SKU, claim or multislice identity.
    needs = _needs(order) if berth and not served else _needs(order, _NEED_THE_WEBHOOK)
    if listed := _listed(needs):
        raise BadInput(f"this job needs Berth for {listed}, which GKE's gate cannot give; use --scheduler berth")
    if served or not berth:
        return Choice(GKE, served, [])
    warning = "Berth does not serve GKE's gate here, so this will wait for ever unless GKE's topology scheduler runs"
    return Choice(GKE, False, [warning, *_losses(order, placed_apart=False)])


def _needs(order: Order, keys: tuple[str, ...] = _NEED_BERTH) -> Iterator[str]:
    yield from (flag_of(key) for key in keys if key in order.annotations)
    if keys is _NEED_BERTH and order.annotations.get(names.CAPACITY, "").lower() == "guaranteed":
        yield "--capacity guaranteed"
    if order.devices.slices > 1:
        yield "--num-slices"
    if order.after and keys is _NEED_BERTH:
        yield "--after"


def _obstacles(order: Order, berth: Presence) -> Iterator[str]:
    if not berth.running:
        yield "Berth is not running in this cluster, so this will wait until it is"
    elif names.GPU_MEMORY in order.annotations and berth.summary and not _shares_gpus(berth.summary):
        yield "--gpu-memory needs a node with Berth's agent, so this will wait until there is one"


def _shares_gpus(summary: Summary) -> bool:
    """The sandbox does, with no agent."""
    return bool(summary.agent_nodes) or any(
        kind.largest_share or (kind.division and kind.memory) for kind in summary.types
    )


def _losses(order: Order, *, placed_apart: bool) -> Iterator[str]:
    devices, annotations = order.devices, order.annotations
    lost = []
    if placed_apart and devices.pods > 1:
        lost += ["starting all its pods together", "placing them close together"]
    if devices.gpus > 1:
        lost.append("choosing well-linked GPUs")
    lost.append("your team's guarantee")
    lost += (
        flag_of(key) for key in (names.PREFER_TOPOLOGY, names.VIRTUAL_CLUSTER, names.CAPACITY) if key in annotations
    )
    yield f"lost without Berth: {_listed(iter(lost))}"
    if names.GPU_TYPE in annotations and not devices.gke_accelerator:
        yield "--gpu-type is lost, so any GPU may be given; to choose, name the nodes' label in --node-selector"
    if names.MAX_RUNTIME in annotations:
        yield "--max-runtime becomes a deadline for each pod"


def _listed(items: Iterator[str]) -> str:
    *first, last = list(items) or [""]
    return f"{', '.join(first)} and {last}" if first else last
