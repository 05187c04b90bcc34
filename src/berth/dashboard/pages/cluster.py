"""What is free of each type, and the map. A large cluster is drawn as its domains, each of which opens."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from berth.dashboard.domains import Domain, domain_of
from berth.dashboard.legend import Look
from berth.dashboard.visit import NotFound, Visit

_MOST_NODES, _MOST_DEVICES, _MOST_DOMAINS = 256, 4096, 400
_MOST_COLOURS = 4
"""In one domain's bar. The rest of what is in use there is grey."""

_NOT_IN_USE = "held", "failed", "idle"


class Tally(NamedTuple):
    devices: int
    counts: Counter[str]
    """By colour."""
    bar: list[tuple[str, float, float]]
    """The colour, start and width of each part, in percent."""


async def show(visit: Visit) -> dict[str, object]:
    detail, path = visit.detail, tuple(visit.url.query.getall("in", ()))
    colour, team = visit.choice("colour", ("team", "standing")), visit.choice("team", ("", *visit.teams))
    looks = [visit.legend.look(state, by_standing=colour == "standing", only=team) for state in detail.states]
    nodes = [node for node in detail.nodes if node.devices and node.domains[: len(path)] == path]
    if path and detail.nodes and not nodes:
        raise NotFound(f"No node with accelerators is in {'/'.join(path)} now. Go back to the cluster.")
    root = domain_of(detail.levels, nodes, path) if nodes else Domain((), ())
    page_size = max(1, min(_MOST_NODES, _MOST_DEVICES // max((len(node.devices) for node in nodes), default=1)))
    depths = (depth for depth in range(len(detail.levels), 0, -1) if 1 < root.count(depth) <= _MOST_DOMAINS)
    depth, page = next(depths, None) if len(nodes) > page_size else None, visit.page(nodes, page_size)
    if depth is None and nodes:
        root = domain_of(detail.levels, page.items, path)
    states = Domain((), detail.nodes).states()
    return {
        "root": root,
        "path": [(detail.levels[n], name, path[: n + 1]) for n, name in enumerate(path) if name and nodes],
        "depth": depth,
        "page": page,
        "colour": colour,
        "team": team,
        "looks": looks,
        "tally": partial(_tally, looks),
        "closed": sum(detail.states[each].is_idle for node in detail.nodes if node.taints for each in node.devices),
        "teams": sorted({use.team for state in detail.states for use in state.uses}),
        "unused": sum(number for state, number in states.items() if "unused" in looks[state].classes),
    }


def _tally(looks: Sequence[Look], domain: Domain) -> Tally:
    counts: Counter[str] = Counter()
    for state, number in domain.states().items():
        counts[looks[state].colour] += number
    total, in_use = counts.total(), [each for each in counts.most_common() if each[0] not in (*_NOT_IN_USE, "other")]
    parts = dict(sorted(in_use[:_MOST_COLOURS]))
    parts["other"] = counts["other"] + sum(number for _, number in in_use[_MOST_COLOURS:])
    parts |= {each: counts[each] for each in ("held", "failed")}
    starts = accumulate(parts.values(), initial=0)
    bar = [
        (colour, round(100 * start / total, 1), round(100 * number / total, 1))
        for (colour, number), start in zip(parts.items(), starts, strict=False)
        if number
    ]
    return Tally(total, counts, bar)
