"""From a claim's allocation to the cards and variables that each of its requests gets."""

from dataclasses import dataclass

from berth.model.errors import BadInput
from berth.model.machine import DiscoveredGpu, Machine
from berth.model.quantity import MIB, format_size
from berth.translate.objects import names
from berth.translate.objects.resource_claims import ResourceClaim, Result


@dataclass(frozen=True, slots=True)
class Grant:
    request: str
    cards: tuple[DiscoveredGpu, ...]
    share: int
    """Bytes on each card, or 0 for whole cards."""

    def variables(self) -> dict[str, str]:
        variables = {
            # CDI already adds the cards. With any other value NVIDIA's runtime would add devices of its own.
            "NVIDIA_VISIBLE_DEVICES": "void",
            "BERTH_GPU_UUIDS": ",".join(card.uuid for card in self.cards),
        }
        if not self.share:
            return variables
        millionths = self.share * 10**6 // max(card.memory for card in self.cards)
        fraction = f"{millionths / 10**6:.6f}".rstrip("0").rstrip(".")
        limits = (f"{ordinal}={self.share // MIB}M" for ordinal in range(len(self.cards)))
        return variables | {
            "BERTH_GPU_MEMORY": str(self.share),
            "BERTH_GPU_FRACTION": fraction,
            # Every release of JAX reads this name. It fails if the newer XLA_CLIENT_MEM_FRACTION is set as well.
            "XLA_PYTHON_CLIENT_MEM_FRACTION": fraction,
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ",".join(limits),
        }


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
    if share > (most := min(card.memory for card in cards)):
        raise BadInput(
            f"parameters.memory: {format_size(share)} will not do; give up to the card's {format_size(most)}"
        )
    # Containers name only the request, and not the alternative that an allocator chose.
    return Grant(request.partition("/")[0], tuple(sorted(cards, key=lambda card: card.index)), share)
