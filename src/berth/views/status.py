"""The scheduler's summary, for people."""

import re
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from berth.model.node_rules import CORDON
from berth.model.quantity import GIB
from berth.translate.status.cluster_summary import DeviceType, Place, Share, Summary, TypeShare, Waiting, with_depths
from berth.views.tables import age, from_now, table

_MOST_QUEUED = 20
_BAR = 20
_LEGEND = ". idle   # in use   + shared, with room left   ~ held   ! failed"
_UNSCHEDULABLE = "cordoned or tainted"


def draw_status(summary: Summary, leader: str | None, now: float) -> Iterator[RenderableType]:
    if leader:
        yield Text(f"Berth is scheduling {summary.nodes} nodes, {summary.agent_nodes} of them with its agent.\n")
    else:
        yield Text("Berth is not running. This is how things stood when it last did.\n", "bold red")
    yield from _map(summary.places)
    if summary.types:
        yield Text()
        yield _types(summary.types)
    if tenants := summary.virtual_clusters:
        yield Text()
        yield _tenants(tenants, summary.types)
        yield from (Text(_shortfall(team), "yellow") for team in tenants if team.unseated)
        yield from (Text(f"{team.name}: {problem}", "yellow") for team in tenants for problem in team.problems)
    yield Text()
    if summary.queue:
        yield _queue(summary.queue[:_MOST_QUEUED], now)
    if (more := len(summary.queue) - _MOST_QUEUED) > 0:
        yield Text(f"and {more} more, which -o json lists")
    if (others := summary.waiting - len(summary.queue)) > 0:
        yield Text(f"{others} {'more ' * bool(summary.queue)}waiting in the cluster, not listed here.")
    elif not summary.queue:
        yield Text("Nothing is waiting.")


def _map(places: list[Place]) -> Iterator[Text]:
    width = max((2 * len(place.path) + len(place.path[-1]) for place in places), default=0)
    above: list[str] = []
    for place in places:
        *domains, name = place.path
        for depth, domain in enumerate(domains):
            if above[: depth + 1] != domains[: depth + 1]:
                yield Text("  " * depth + domain, "bold")
        above = domains
        line = Text(f"{'  ' * len(domains)}{name}".ljust(width))
        if place.cards:
            cards = place.cards.replace(".", "x") if place.unschedulable else place.cards
            line += Text.assemble(" ".join(cards), (f"  {place.model}", "dim"))
        elif place.gpus:
            in_use, not_idle = (round(_BAR * (place.gpus - place.idle - n) / place.gpus) for n in (place.held, 0))
            idle = place.idle - place.unschedulable
            bar = ("#" * in_use).ljust(not_idle, "~").ljust(round(_BAR * (place.gpus - idle) / place.gpus), "x")
            line.append(f"{bar:.<{_BAR}}  {place.nodes} nodes, {idle} of {place.gpus} GPUs idle")
            line.append(f", {place.held} held" if place.held else "")
            line.append(f", {place.unschedulable} {_UNSCHEDULABLE}" if place.unschedulable else "")
        if place.taints:
            line.append("  cordoned" if CORDON.key in place.taints else "  tainted", "yellow")
        line.rstrip()
        yield line
    if any(place.cards for place in places):
        yield Text(_LEGEND + f"   x {_UNSCHEDULABLE}" * any(place.unschedulable for place in places), "dim")


def _types(types: list[DeviceType]) -> Table:
    def row(kind: DeviceType) -> list[str]:
        gangs = (
            f"{each.pods} x {each.gpus_each} {f'in a {each.within}' if each.within else 'anywhere'}"
            for each in kind.largest_gangs
        )
        others = {"held": kind.held, _UNSCHEDULABLE: kind.unschedulable, "failed": kind.failed}
        idle = f"{kind.idle - kind.unschedulable}/{kind.gpus}"
        return [
            kind.model or "unknown",
            ", ".join([idle, *(f"{count} {state}" for state, count in others.items() if count)]),
            f"{kind.free_memory // GIB}/{kind.memory // GIB}Gi" if kind.memory else "-",
            f"{kind.largest_share // GIB}Gi" if kind.largest_share else "-",
            ", ".join(gangs) or "none",
        ]

    return table(["TYPE", "IDLE", "MEMORY FREE", "LARGEST SHARE", "LARGEST GANG NOW (PODS x GPUS)"], map(row, types))


def _tenants(tenants: list[Share], types: list[DeviceType]) -> Table:
    rows = []
    for team, depth in with_depths(tenants):
        for position, kind in enumerate(team.types or [TypeShare("-", 0, 0, 0)]):
            amounts = [kind.model or "unknown", *(f"{n:g}" for n in (kind.guaranteed, kind.used, kind.borrowed))]
            own = (f"{n:g}" for n in (team.unseated, team.weight, round(team.borrowed_device_hours)))
            rows.append(["", *amounts] if position else ["  " * depth + team.name, *amounts, *own])
    rows += (["(unpromised)", kind.model or "unknown", str(kind.unpromised)] for kind in types if kind.unpromised)
    header = ["VIRTUAL CLUSTER", "TYPE", "GUARANTEED", "USED", "BORROWED", "UNSEATED", "WEIGHT", "HOURS BORROWED"]
    return table(header, (row + [""] * (len(header) - len(row)) for row in rows))


def _shortfall(team: Share) -> str:
    """The VirtualCluster's own status counts all that is promised, so its figure differs from the table's."""
    return f"{team.name}: of the {team.guaranteed} promised, GUARANTEED leaves out the {team.unseated} unseated."


def _queue(queue: list[Waiting], now: float) -> Table:
    def row(gang: Waiting) -> list[str]:
        return [
            str(gang.place or "-"),
            f"{gang.namespace}/{gang.name}",
            *map(str, (gang.pods, gang.gpus, gang.virtual_cluster or "-", gang.priority)),
            age(now - gang.since),
            from_now(gang.start.expected, now) if gang.start.expected else "-",
            re.sub("(?<=.)([A-Z])", r" \1", gang.reason).lower(),
        ]

    return table(
        ["#", "WAITING", "PODS", "GPUS", "VIRTUAL CLUSTER", "PRIORITY", "AGE", "STARTS", "WHY"], map(row, queue)
    )
