"""What the generated week counts for in each team's and department's fair share."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import log

from berth.engine.fairness.fair_share import HALF_LIFE
from berth.sandbox.busy.jobs import TEMPLATES
from berth.sandbox.fleet import Manifest
from berth.translate.history.pod_runs import PodRun


def borrowed_device_seconds(week: Sequence[PodRun], clusters: Sequence[Manifest], now: float) -> dict[str, float]:
    """A team's count is of its borrowers, and a department's is of what its teams used beyond their guarantees."""
    counts = {}
    for name in (each["metadata"]["name"] for each in clusters):
        teams = {each["metadata"]["name"]: each["spec"] for each in clusters if each["spec"].get("parent") == name}
        own = (pod for pod in week if pod.note.team == name and pod.note.standing == "borrowing")
        pods = [pod for pod in week if pod.note.team in teams] if teams else list(own)
        counts[name] = sum(_beyond(pods, _cards_by_model(list(teams.values())), now))
    return counts


def _cards_by_model(specs: Sequence[Manifest]) -> dict[str, float]:
    # A share of a card has the card's type, and no resource.
    devices = {each.device.gpu_type: each.device for each in TEMPLATES if each.device.resource}
    cards: dict[str, float] = defaultdict(float)
    for guarantee in (each for spec in specs for each in spec["guarantees"] if "from" not in each):
        device = devices[guarantee["gpuType"]]
        cards[device.model] += guarantee["gpus"] * guarantee.get("count", 1) * device.part_of_card
    return cards


def _beyond(pods: Sequence[PodRun], free: dict[str, float], now: float) -> Iterator[float]:
    changes: dict[str, Counter[float]] = defaultdict(Counter)
    for pod in pods:
        for model, cards in pod.note.devices.items():
            changes[model][pod.started] += round(1000 * cards)
            changes[model][pod.end.at if pod.end else now] -= round(1000 * cards)
    for model, thousandths in changes.items():
        in_use = 0
        for start, end in pairwise(sorted(thousandths)):
            in_use += thousandths[start]
            kept = 0.5 ** ((now - end) / HALF_LIFE) - 0.5 ** ((now - start) / HALF_LIFE)
            yield max(0, in_use / 1000 - free.get(model, 0)) * HALF_LIFE / log(2) * kept
