"""Would it fit? A size, a type and a shape give a place or a time."""

from berth.dashboard.domains import domain_of
from berth.dashboard.room import Ask, find_room
from berth.dashboard.visit import Visit
from berth.model.topology import NODE
from berth.translate.objects import names

_MOST_NODES = 128


async def show(visit: Visit) -> dict[str, object]:
    summary, detail = visit.summary, visit.detail
    types = {each.model: each for each in sorted(summary.types, key=lambda each: -each.gpus) if each.gpus}
    if not types or not detail.nodes:
        return {"ask": None}
    levels = "", *detail.levels, NODE.name
    kind = types[visit.choice("type", types)]
    width = max((each.gpus for each in kind.node_kinds), default=1)
    teams = sorted({team for each in detail.teams_of.values() for team in each})
    if not (teams and visit.namespace):
        teams.insert(0, "")
    team = visit.choice("team", teams)
    pods, each = visit.number("pods", 1, 1, 100_000), visit.number("each", width, 1, 1024)
    ask = Ask(pods, each, kind.model, visit.choice("within", levels), team)
    room = find_room(summary, detail, ask, visit.now)
    return {
        "ask": ask,
        "types": types,
        "levels": levels,
        "teams": teams,
        "width": width,
        "room": room,
        "root": domain_of(detail.levels, room.nodes[:_MOST_NODES]) if room.nodes else None,
        "looks": [visit.legend.look(state) for state in detail.states],
        "command": None if kind.resource == names.TPU else _command(visit, ask),
    }


def _command(visit: Visit, ask: Ask) -> str:
    namespaces = (each for each, teams in visit.detail.teams_of.items() if ask.team in teams)
    options = {
        "--nodes": ask.pods,
        "--gpus": ask.each,
        "--gpu-type": ask.model,
        "--require-topology": ask.within,
        "--virtual-cluster": ask.team,
        "-n": next(namespaces, visit.namespace or ("NAMESPACE" if visit.teams else "")),
    }
    flags = (word for flag, value in options.items() if value for word in (flag, value))
    return visit.command("berth", "submit", "--image", "IMAGE", *flags, program=["PROGRAM"])
