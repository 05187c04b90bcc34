"""A plan as a map of the cluster, with a mark for each gang."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, product
from string import ascii_letters

from rich.text import Text

from berth.cache.cluster import Cluster
from berth.cache.status.map_outline import MOST_NODES, drawn_tier, heading, models, telling_tiers
from berth.engine.placement.fit import card_slots
from berth.engine.state.view import View
from berth.model.calendar import StartEstimate
from berth.model.gang import DeviceRequest
from berth.model.links import link_name
from berth.plan.planner import Plan, PlannedPod
from berth.translate.objects import names
from berth.translate.objects.core import seconds
from berth.translate.status.start_estimate import sentence_for

MOST_LINES = 40

_COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")
_LEGEND = ". idle   # in use already   + shared by several   ! failed"


@dataclass
class _Gang:
    mark: str
    colour: str
    title: str
    pods: list[PlannedPod]


def draw_plan(plan: Plan, cluster: Cluster, unplanned: int = 0) -> Iterator[Text]:
    """`unplanned` counts the workloads that were left out."""
    view = cluster.engine.free_view
    by_title: dict[tuple[str, str, bool], list[PlannedPod]] = {}
    for pod in plan.pods:
        by_title.setdefault((pod.namespace, pod.gang or pod.name, bool(pod.gang)), []).append(pod)
    marks = ("".join(letters) for size in count(1) for letters in product(ascii_letters.swapcase(), repeat=size))
    placed: list[_Gang] = []
    waiting: dict[str, list[str]] = {}
    for (namespace, name, _), pods in by_title.items():
        title = name if namespace == "default" else f"{namespace}/{name}"
        if pods[0].reason:
            waiting.setdefault(pods[0].reason + _start(pods[0]), []).append(title)
        else:
            placed.append(_Gang(next(marks), _COLOURS[len(placed) % len(_COLOURS)], title, pods))

    yield from _node_map(view, placed) if len(view) <= MOST_NODES else _domain_map(view, placed)
    if placed:
        yield Text("\nPlaced", "bold")
        width = max(len(gang.title) for gang in placed[:MOST_LINES])
        yield from _at_most(
            [_placed_line(view, gang, width, bool(cluster.tenants.items)) for gang in placed[:MOST_LINES]], len(placed)
        )
    if plan.interrupted:
        yield Text("\nInterrupted", "bold")
        for each in plan.interrupted:
            size = (
                f"{each['pods']} pod{'s' * (each['pods'] != 1)}, {each['devices']} device{'s' * (each['devices'] != 1)}"
            )
            where = f"on {_some(each['nodes'])}" if each["nodes"] else "with the rest of its workload"
            yield Text(f"  {each['namespace']}/{each['name']} ({size}), {where}")
    if plan.evictions:
        yield Text("\nEvicted", "bold")
        victims: dict[str, list[str]] = {}
        for each in plan.evictions:
            victims.setdefault(each["for"], []).append(f"{each['namespace']}/{each['name']}")
        lines = [Text(f"  {_some(names)}, for {winner}") for winner, names in victims.items()]
        yield from _at_most(lines[:MOST_LINES], len(lines))
    if waiting:
        yield Text("\nWaiting", "bold")
        lines = [Text(f"  {_some(titles)}: {reason}") for reason, titles in waiting.items()]
        yield from _at_most(lines[:MOST_LINES], len(lines))
    if cluster.tenants.items:
        yield Text("\nVirtual clusters, in devices", "bold")
        for name in cluster.tenants.items:
            status = cluster.tenants.status(name)
            figures = f"{status.used:g} used, {status.borrowed:g} borrowed, {status.unseated} unseated"
            yield Text(f"  {name}: {status.guaranteed} guaranteed, {figures}")
    yield Text(f"\n{sum(len(gang.pods) for gang in placed)} of {len(plan.pods)} pods placed.")
    if unplanned:
        yield Text(f"{unplanned} {'workload was' if unplanned == 1 else 'workloads were'} not planned.", "bold")


def _start(pod: PlannedPod) -> str:
    times = (pod.start.expected, pod.start.latest) if pod.start else ()
    return f" {sentence_for(StartEstimate(*(seconds(each) or None for each in times)))}".rstrip()


def _node_map(view: View, placed: list[_Gang]) -> Iterator[Text]:
    users: dict[tuple[str, int | None], list[_Gang]] = {}
    for gang in placed:
        for pod in gang.pods:
            for slot in pod.gpus or range(int(pod.requests.get(names.TPU, 0))) or (None,):
                if gang not in (here := users.setdefault((pod.node or "", slot), [])):
                    here.append(gang)
    tree = view.tree
    tiers = telling_tiers(tree)
    cell = max((len(gang.mark) for gang in placed), default=1)
    width = max((len(node.name) for node in view.nodes), default=0) + 2 * len(tiers)
    for row, node in enumerate(view.nodes):
        above = [tier for tier in tiers if tree.labelled[tier][row]]
        for depth, tier in enumerate(above):
            if tree.starts[tier][tree.domain_of[tier][row]] == row:
                yield Text("  " * depth + heading(tree, tier, row), "bold")
        line = Text(f"{'  ' * len(above)}{node.name}".ljust(width + 1))
        idle = view.rooms[row].cards.idle()
        for index, gpu in enumerate(node.devices.gpus):
            match users.get((node.name, index), []):
                case [gang]:
                    line.append(f" {gang.mark:{cell}}", gang.colour)
                case []:
                    line.append(f" {'.' if index in idle else '#' if gpu.healthy else '!':{cell}}", "dim")
                case _:
                    line.append(f" {'+':{cell}}")
        if kinds := models(node):
            line.append(f"  {kinds}", "dim")
        if gangs := users.get((node.name, None)):
            line.append(f"  without GPUs: {_some([gang.mark for gang in gangs])}")
        line.rstrip()
        yield line
    yield Text(_LEGEND, "dim")


def _domain_map(view: View, placed: list[_Gang]) -> Iterator[Text]:
    tree = view.tree
    tier = drawn_tier(tree)
    pods = Counter(int(tree.domain_of[tier][view.rows_of[p.node][0]]) for g in placed for p in g.pods if p.node)
    idle = tree.sums(tier, card_slots(view, DeviceRequest(1))).tolist()
    starts = tree.starts[tier].tolist()
    titles = [_domain_title(view, tier, row) for row in starts]
    for domain, (start, stop) in enumerate(zip(starts, [*starts[1:], len(view)], strict=True)):
        gpus = sum(len(node.devices.gpus) for node in view.nodes[start:stop])
        bar = "#" * round(20 * (gpus - idle[domain]) / max(gpus, 1))
        yield Text(
            f"{titles[domain]:{max(map(len, titles))}}  {bar:.<20}  {stop - start} nodes, "
            f"{idle[domain]} of {gpus} GPUs idle, {pods[domain]} pods placed"
        )


def _domain_title(view: View, tier: int, row: int) -> str:
    if tier == view.tree.top:
        return "the cluster"
    tier = next(tier for tier in range(tier, -1, -1) if view.tree.labelled[tier][row])
    return f"{view.tree.levels[tier].name} {view.tree.name(tier, row) if tier else view.nodes[row].name}"


def _placed_line(view: View, gang: _Gang, width: int, with_standing: bool) -> Text:
    tree = view.tree
    rows = [view.rows_of[pod.node][0] for pod in gang.pods if pod.node]
    tier = next(tier for tier, domains in enumerate(tree.domain_of) if len(set(domains[rows].tolist())) == 1)
    where = _domain_title(view, tier, rows[0])
    if len(rows) > 1:
        text = f"{len(rows)} pods " + (f"on {len(set(rows))} nodes in {where}" if tier else f"on {where}")
    else:
        gpus = gang.pods[0].gpus
        text = where + (f", GPU{'s' * (len(gpus) > 1)} {','.join(map(str, gpus))}" if gpus else "")
    links = (view.nodes[row].devices.links for row in rows)
    if weakest := [
        link for pod, graph in zip(gang.pods, links, strict=True) if graph and (link := graph.weakest(pod.gpus))
    ]:
        text += f", weakest link {link_name(min(weakest))}"
    if devices := [device for pod in gang.pods for device in pod.devices]:
        text += f", {_claimed(devices, by_name=len(gang.pods) == 1)}"
    if with_standing:
        text += ", guaranteed" if gang.pods[0].guaranteed else ", borrowing"
    return Text.assemble("  ", (gang.mark, gang.colour), f"  {gang.title:{width}}  {text}")


def _claimed(devices: list[dict[str, str]], by_name: bool) -> str:
    by_claim: dict[str, dict[tuple[str, str, str], str]] = {}
    for each in devices:
        by_claim.setdefault(each["claim"], {})[each["driver"], each["pool"], each["device"]] = each["device"]
    return ", ".join(
        f"claim {claim} ({_some([*some.values()]) if by_name else f'{len(some)} device' + 's' * (len(some) > 1)})"
        for claim, some in by_claim.items()
    )


def _at_most(lines: list[Text], total: int) -> Iterator[Text]:
    more = [Text(f"  and {total - len(lines)} more; -o json lists every pod")] if total > len(lines) else []
    return chain(lines, more)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
