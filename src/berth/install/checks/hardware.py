"""The nodes, read as the scheduler reads them."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from berth.cache.nodes import NodeCache
from berth.cache.source import Source
from berth.engine.engine import Engine
from berth.install.checks.survey import Findings, Survey, ok, some, warning
from berth.model.errors import BadInput
from berth.model.finding import Finding
from berth.model.node_info import NodeInfo
from berth.model.shares import Enforcement
from berth.translate.nodes.marks import QUARANTINED, SUSPECT, marked_until
from berth.translate.nodes.plugin_devices import SHARED
from berth.translate.nodes.vendors import NVIDIA, TPU, VENDORS, vendor_of
from berth.translate.objects import names
from berth.translate.objects.core import Node, ResourceSlice

_NETWORK = ("block", "subblock")
_NOT_THE_NETWORK = ("zone", "topology.kubernetes.io/region")

_ENFORCED = {
    Enforcement.LIMITED: "the driver refuses memory past a share",
    Enforcement.WATCHED: "the agent evicts a pod that stays over its share",
}
_GKE_GPUS, _GKE_DRA = "cloud.google.com/gke-accelerator", "cloud.google.com/gke-gpu-dra-driver"
_OTHER_CLOUDS_GPUS = ("k8s.amazonaws.com/accelerator", "kubernetes.azure.com/accelerator", "accelerator")
_OPERATORS_PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
_MARKS = {
    SUSPECT: "Several teams' jobs have lately failed on {}, so Berth prefers other nodes.",
    QUARANTINED: "The kubelet keeps rejecting pods on {}, so Berth places nothing there.",
}


class _Fleet(NamedTuple):
    engine: Engine
    inventory: NodeCache
    faults: dict[str, str]
    """By the name of the object."""

    @property
    def accelerated(self) -> list[NodeInfo]:
        return [host for host in self.engine.nodes.values() if host.devices.gpus]


async def topology(survey: Survey) -> Findings:
    fleet = await _read_fleet(survey)
    if not (hosts := fleet.accelerated):
        yield warning("No node offers a GPU or a TPU.", "Add such nodes, with their device plugin or Berth's agent.")
        return
    levels = [level for level in fleet.engine.levels if any(level.domain(host.labels) for host in hosts)]
    found = f"Topology levels, widest first: {', '.join([*(level.name for level in levels), 'node'])}."
    fix = (
        "Create those nodes with compact placement, or label them and name the labels in --levels (the chart's levels)."
    )
    if len(hosts) > 1 and all(level.name in _NOT_THE_NETWORK for level in levels):
        yield warning(f"{found} No label tells which nodes are close together.", fix)
        return
    yield ok(found)
    configured = [level.name for level in (await survey.settings()).levels or ()]
    lacking: dict[str, list[str]] = {}
    for level in (level for level in levels if level.name in (configured or _NETWORK)):
        # TPU nodes need no topology labels: their slice says which are close.
        if without := [host.name for host in hosts if not level.domain(host.labels) and not _has_tpus(host)]:
            lacking.setdefault(some(without), []).append(level.name)
    for nodes, missing in lacking.items():
        yield warning(f"No {' or '.join(missing)} is known for {nodes}, so a gang that requires one avoids them.", fix)


async def failing_nodes(survey: Survey) -> Findings:
    nodes, found = await survey.all(Node), False
    for mark, what in _MARKS.items():
        if marked := [node.metadata.name for node in nodes if marked_until(node, mark) > time.time()]:
            found = True
            yield warning(what.format(some(marked)), f"Check them, then run `kubectl annotate node NAME {mark}-`.")
    if not found:
        yield ok("No node is avoided for failing jobs.")


async def gpus(survey: Survey) -> Findings:
    fleet = await _read_fleet(survey)
    nodes, agents = fleet.inventory.items, fleet.inventory.agents
    for name, fault in fleet.faults.items():
        yield warning(f"Berth cannot use {name}: {fault}.", "Correct that field.")
    refusals: dict[str, list[str]] = {}
    for name, node in nodes.items():
        for condition in node.status.conditions:
            if condition.status != "True" and condition.reason != "SwitchedOff":
                refusals.setdefault(condition.message, []).append(name)
    for message, where in refusals.items():
        yield warning(f"The agent offers no GPUs on {some(where)}.", f"It says: {message}.")
    if failed := [host.name for host in fleet.accelerated if not all(gpu.healthy for gpu in host.devices.gpus)]:
        yield warning(f"Some GPUs are out of use on {some(failed)}.", "`kubectl describe node` says which, and why.")
    if agents:
        yield ok(f"The agent hands over the GPUs on {some(agents)}.")
    for finding in (
        *_shares(await survey.all(ResourceSlice), nodes),
        *_labels([nodes[name] for name in agents if name in nodes]),
    ):
        yield finding
    if stock := [
        host.name for host in fleet.accelerated if not host.devices.scheduler_picks_devices and _agent_could_serve(host)
    ]:
        yield warning(
            f"A device plugin chooses the GPUs on {some(stock)}, so Berth places no memory share there.",
            "If you want shares or chosen GPUs there, set agent.enabled and agent.nodeSelector in the chart.",
        )
    divided: dict[str, dict[str, set[str]]] = {}
    for host in fleet.accelerated:
        for gpu in (gpu for gpu in set(host.devices.gpus) if gpu.division):
            how = "time-sliced" if SHARED in gpu.division else "in MIG mode" if "MIG" in gpu.model else "partitioned"
            divided.setdefault(how, {}).setdefault(host.name, set()).add(gpu.division)
    for how, hosts in divided.items():
        divisions = ", ".join(sorted(set().union(*hosts.values())))
        yield warning(
            f"GPUs are {how} on {some(hosts)}. Their parts do not count as cards, in a request or a guarantee.",
            f"To have several, or a guarantee of them, name the type: {divisions}.",
        )
    for vendor in VENDORS:
        classes = ((host.name, each) for host in fleet.accelerated for each in host.devices.pools)
        if vendor is not NVIDIA and (where := [name for name, each in classes if vendor_of(each.name) is vendor]):
            yield ok(f"{vendor.name} devices are on {some(set(where))}.")


def _shares(slices: list[ResourceSlice], nodes: Mapping[str, Node]) -> Iterator[Finding]:
    where: dict[str, list[str]] = {}
    for each in slices:
        node = each.whole_spec.get("nodeName", "")
        if each.driver == names.DRIVER and node in nodes:
            where.setdefault(each.metadata.annotations.get(names.SHARE_ENFORCEMENT, ""), []).append(node)
    for enforcement, meaning in _ENFORCED.items():
        if enforcement in where:
            yield ok(f"Shares are {enforcement} on {some(where[enforcement])}: {meaning}.")
    if counted := where.get(Enforcement.COUNTED):
        yield warning(
            f"Shares are only counted on {some(counted)}, so a pod there can take its neighbour's GPU memory.",
            f"`kubectl describe node` says why, under {names.AGENT_CONDITION}.",
        )


def _labels(agents: list[Node]) -> Iterator[Finding]:
    """Labels that make other programs wait for a device plugin, which the agent's nodes do not have."""
    labels = {node.metadata.name: node.metadata.labels for node in agents}
    unready = "cluster-autoscaler takes {} as unready, and enough such nodes stop all its scaling."
    if where := [name for name, has in labels.items() if _GKE_GPUS in has and has.get(_GKE_DRA) != "true"]:
        yield warning(unready.format(some(where)), f"Add the label {_GKE_DRA}=true to the node pool.")
    for label in _OTHER_CLOUDS_GPUS:
        if where := [name for name, has in labels.items() if label in has]:
            fix = f"If you run it, leave the label {label} off that node group, or raise its ok-total-unready-count."
            yield warning(unready.format(some(where)), fix)
    if where := [name for name, has in labels.items() if has.get(_OPERATORS_PLUGIN) == "false"]:
        yield warning(
            f"The GPU Operator's validator waits for a device plugin on {some(where)}, which stalls driver upgrades.",
            f"Set the operator's devicePlugin.enabled=false, then remove the label {_OPERATORS_PLUGIN}.",
        )


async def _read_fleet(survey: Survey) -> _Fleet:
    engine = Engine()
    fleet = _Fleet(engine, NodeCache(engine, Source(await survey.settings())), {})
    items: list[Node | ResourceSlice] = [*await survey.all(Node), *await survey.all(ResourceSlice)]
    for item in items:
        try:
            if isinstance(item, Node):
                fleet.inventory.put_node(item)
            else:
                fleet.inventory.put_slice(item)
        except BadInput as error:
            fleet.faults[f"{item.KIND} {item.metadata.name}"] = str(error)
    fleet.inventory.sync()
    return fleet


def _has_tpus(host: NodeInfo) -> bool:
    return host.devices.gpus[0].device_class in TPU.classes


def _agent_could_serve(host: NodeInfo) -> bool:
    return NVIDIA.plugin_class in host.devices.pools
