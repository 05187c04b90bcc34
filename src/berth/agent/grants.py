"""From a claim's allocation to the cards and variables that each of its requests gets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from berth.model import shares
from berth.model.errors import BadInput
from berth.model.machine import DiscoveredGpu, Machine
from berth.model.quantity import MIB, format_size
from berth.translate.objects import names
from berth.translate.objects.resource_claims import ResourceClaim, Result

_CARDS = "BERTH_GPU_UUIDS"
_LIMIT = "BERTH_GPU_MEMORY_LIMIT"


@dataclass(frozen=True, slots=True)
class Grant:
    request: str
    cards: tuple[DiscoveredGpu, ...]
    share: int
    """Bytes on each card, or 0 for whole cards."""

    def variables(self, driver_limits: bool = False) -> dict[str, str]:
        variables = {
            # CDI already adds the cards. With any other value NVIDIA's runtime would add devices of its own.
            "NVIDIA_VISIBLE_DEVICES": "void",
            _CARDS: ",".join(card.uuid for card in self.cards),
        }
        if not self.share:
            return variables
        totals, limit = [card.memory for card in self.cards], shares.limit(self.share, len(self.cards))
        if driver_limits:
            # CUDA then reports the limit as each card's size.
            totals = [min(limit, *totals) // MIB * MIB] * len(totals)
            # The toolkit's hook needs both. A soft limit would stay booked after the container has gone.
            variables |= {"NVIDIA_GPU_MEMORY_REQUEST": "0", shares.DRIVER_LIMIT: str(totals[0] // MIB)}
            # A program may now fill its limit to the byte, and the driver need not count its context against that.
            limit += shares.allowance()
        return variables | shares.share_variables(self.share, totals) | {_LIMIT: str(limit)}


class Booking(NamedTuple):
    """What a claim's containers were told of one card."""

    share: int
    """Bytes, or 0 for the whole card."""
    limit: int
    """The most that they may hold together."""
    enforced: bool
    """Whether they were told that limit. If not, the fraction that they were given left no room for a context."""

    def beside(self, other: "Booking") -> "Booking":
        """That of a pod which has both."""
        share = self.share + other.share if self.share and other.share else 0
        return Booking(share, self.limit + other.limit, self.enforced and other.enforced)


def bookings_of(requests: Iterable[Mapping[str, str]]) -> dict[str, Booking]:
    """By the card's UUID, from the variables of each request. Requests name one card twice only to take turns on it."""
    bookings: dict[str, Booking] = {}
    for variables in requests:
        share, limit = (
            int(text) if (text := variables.get(name, "")).isdecimal() else 0 for name in (shares.SIZE, _LIMIT)
        )
        booking = Booking(share, limit or share + shares.allowance(), enforced=bool(limit))
        for card in filter(None, variables.get(_CARDS, "").split(",")):
            bookings[card] = max(bookings.get(card, booking), booking, key=lambda each: (not each.share, each))
    return bookings


def grants_of(claim: ResourceClaim, node: str, machine: Machine) -> list[Grant]:
    """Raises BadInput if any part of the allocation cannot be honoured here."""
    if claim.status.allocation is None:
        raise BadInput("it is not allocated")
    requests: dict[str, set[DiscoveredGpu]] = {}
    for result in claim.devices.results:
        if result.driver == names.DRIVER:
            requests.setdefault(result.request, set()).add(_card(result, node, machine))
    return [_grant(request, cards, claim.share(request)) for request, cards in requests.items()]


def _card(result: Result, node: str, machine: Machine) -> DiscoveredGpu:
    if result.pool != node:
        raise BadInput(f"device {result.device} is in the pool {result.pool}, and this node is {node}")
    card = next((card for card in machine.cards if card.device == result.device), None)
    if card is None:
        raise BadInput(f"{node} has no device {result.device}; its ResourceSlice lists those that it has")
    if card.fault:
        raise BadInput(f"GPU {card.index} ({card.uuid}) {card.fault}")
    return card


def _grant(request: str, cards: set[DiscoveredGpu], share: int) -> Grant:
    # Another allocator may go by nvidia-smi's total. What the driver reserves is less than the context's allowance.
    if share > (most := min(card.memory + card.reserved for card in cards)):
        raise BadInput(
            f"parameters.memory: {format_size(share)} will not do; give up to the card's {format_size(most)}"
        )
    # Containers name only the request, and not the alternative that an allocator chose.
    return Grant(request.partition("/")[0], tuple(sorted(cards, key=lambda card: card.index)), share)
