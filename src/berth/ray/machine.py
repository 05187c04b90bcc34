"""The cards that Ray can use on this machine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from berth.model.machine import DiscoveredGpu
from berth.model.quantity import MIB
from berth.nvml.discovery import NoNvml, discover

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_cards(cards: Sequence[DiscoveredGpu], environment: Mapping[str, str]) -> list[DiscoveredGpu]:
    """In CUDA's order. In a pod that holds a share of each card, a card is as large as the share."""
    if VISIBLE in environment:
        cards = _named(cards, environment[VISIBLE])
    share = environment.get("BERTH_GPU_MEMORY", "")
    return [replace(card, memory=int(share)) if share.isdecimal() else card for card in cards]


@cache
def local_card_mib() -> int:
    """The smallest, since Ray may hand out any of them; 0 if there is no telling."""
    environment = dict(os.environ)
    if "RAY_RAYLET_PID" in environment:  # A worker is shown its own cards, not its node's.
        environment.pop(VISIBLE, None)
    try:
        return min((card.memory // MIB for card in visible_cards(discover().cards, environment)), default=0)
    except NoNvml:
        return 0


def _named(cards: Sequence[DiscoveredGpu], text: str) -> list[DiscoveredGpu]:
    """As CUDA does, this stops at the first word that does not name one new card."""
    named: list[DiscoveredGpu] = []
    for word in map(str.strip, text.split(",")):
        found = [card for card in cards if _is_called(card, word)]
        if len(found) != 1 or found[0] in named:
            break
        named += found
    return named


def _is_called(card: DiscoveredGpu, word: str) -> bool:
    return word == str(card.index) or (word.startswith("GPU-") and card.uuid.startswith(word))
