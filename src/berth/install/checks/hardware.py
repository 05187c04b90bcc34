"""The nodes, read as the scheduler reads them."""

from typing import NamedTuple

from berth.cache.nodes import NodeCache
from berth.cache.source import Source
from berth.engine.engine import Engine
from berth.install.checks.survey import Findings, Survey, ok, some, warning
from berth.model.errors import BadInput
from berth.model.node_info import NodeInfo
from berth.translate.nodes.plugin_devices import SHARED
from berth.translate.nodes.vendors import NVIDIA, TPU, VENDORS, vendor_of
from berth.translate.objects.core import Node, ResourceSlice

_NETWORK = ("block", "subblock")
_NOT_THE_NETWORK = ("zone", "topology.kubernetes.io/region")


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
