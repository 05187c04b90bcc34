"""The tree of virtual clusters, with what each is promised, uses, borrows and lends."""

from collections import defaultdict
from typing import NamedTuple

from berth.dashboard.visit import Visit
from berth.translate.status.cluster_detail import Detail, Standing
from berth.translate.status.cluster_summary import Share, TypeShare, with_depths


class Row(NamedTuple):
    team: Share
    depth: int
    is_department: bool
    types: list[tuple[TypeShare, float]]
    """Each with how much of it is lent."""
    turn: int
    """Among its siblings, from 1. The least fair share goes first."""
    siblings: int


async def show(visit: Visit) -> dict[str, object]:
    teams, lent = visit.summary.virtual_clusters, _lent(visit.detail)
    families: dict[str | None, list[float]] = {}
    for team in reversed(teams):  # A department comes just before its subtree, so this has its sums ready.
        families.setdefault(team.parent, []).append(_fair_share(team))
        for each in team.types:
            # Idle seats stay where they are while their team's work overflows, so more can seem to be lent.
            key = team.name, each.model
            lent[key] = min(lent[key], max(0, each.guaranteed - each.used))
            lent[team.parent, each.model] += lent[key]
    rows = []
    for team, depth in with_depths(teams):
        types, own = [(each, lent[team.name, each.model]) for each in team.types], _fair_share(team)
        turn = 1 + sum(other < own for other in families[team.parent])
        rows.append(Row(team, depth, team.name in families, types, turn, len(families[team.parent])))
    return {"page": visit.page(rows, 200), "short": [team for team in teams if team.problems]}


def _fair_share(team: Share) -> float:
    return team.borrowed_device_hours / team.weight if team.weight else float("inf")


def _lent(detail: Detail) -> dict[tuple[str | None, str], float]:
    """By team and model: the devices of its guarantee that other teams are borrowing."""
    lent: dict[tuple[str | None, str], float] = defaultdict(float)
    for node in detail.nodes:
        for state, owner, model in zip(
            node.devices, detail.owners(node), detail.hardware[node.hardware].models, strict=True
        ):
            for use in detail.states[state].uses:
                if use.standing is Standing.BORROWING and use.team != owner:
                    lent[owner, model] += use.part
    return lent
