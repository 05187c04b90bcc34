"""Which pod holds which card, and what it does there. Pure: the figures come from the driver and the cgroups."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from berth.agent.grants import Booking
from berth.nvml.usage import CardUsage
from berth.translate.objects.core import Pod


@dataclass(frozen=True, slots=True)
class Holding:
    pod: Pod
    card: str
    """Its UUID."""
    booking: Booking


@dataclass(frozen=True, slots=True)
class Usage:
    """One pod's use of one card, over all its containers and processes. None is "not known"."""

    holding: Holding
    memory: int | None
    utilization: int | None
    """A percentage. Work that is too brief can round to 0."""
    idle: bool
    """Whether it is known to have done no work."""


def holdings(pods: Iterable[Pod], claims: Mapping[tuple[str, str], Mapping[str, Booking]]) -> Iterator[Holding]:
    """`claims` has the bookings of each prepared claim, by its namespace and name, and then by card."""
    for pod in (pod for pod in pods if not pod.finished):
        booked: dict[str, Booking] = {}
        names = chain(
            (each.resource_claim_name for each in pod.spec.resource_claims),
            (each.resource_claim_name for each in pod.status.resource_claim_statuses),
        )
        for name in set(filter(None, names)):
            for card, booking in claims.get((pod.metadata.namespace, name), {}).items():
                booked[card] = booked[card].beside(booking) if card in booked else booking
        yield from (Holding(pod, card, booking) for card, booking in booked.items())


def measure(held: Sequence[Holding], cards: Mapping[str, CardUsage], pids: Mapping[str, set[int]]) -> list[Usage]:
    """`pids` has the processes of each pod, by its UID."""
    holders = Counter(each.card for each in held)
    known = set[int]().union(*pids.values())
    return [
        _usage(each, cards.get(each.card, CardUsage()), pids.get(each.pod.identity), known, holders[each.card] == 1)
        for each in held
    ]


def _usage(holding: Holding, card: CardUsage, own: set[int] | None, known: set[int], alone: bool) -> Usage:
    memory = sum(card.memory.get(pid, 0) for pid in own) if own and card.memory is not None else None
    working = card.working or {}
    if own and (percentages := [working[pid] for pid in own & working.keys()]):
        return Usage(holding, memory, min(100, sum(percentages)), idle=False)
    # A process of no known pod may be this one's: it has just ended, or is an MPS server that works for it.
    all_is_the_neighbours = bool(own and working) and working.keys() <= known
    if all_is_the_neighbours or (card.utilization == 0 and not working):
        return Usage(holding, memory, 0, idle=True)
    return Usage(holding, memory, card.utilization if alone else None, idle=False)
