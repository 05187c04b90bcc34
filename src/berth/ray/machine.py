"""The cards that Ray can use on this machine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from berth.model import shares
from berth.model.machine import DiscoveredGpu
from berth.model.quantity import MIB
from berth.nvml.discovery import NoNvml, discover

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_cards(cards: Sequence[DiscoveredGpu], environment: Mapping[str, str]) -> list[DiscoveredGpu]:
    """In CUDA's order. In a pod that holds a share of each card, a card is as large as the share."""
    if VISIBLE in environment:
        cards = _named(cards, environment[VISIBLE])
    share = environment.get(shares.SIZE, "")
    return [replace(card, memory=int(share)) if share.isdecimal() else card for card in cards]


def whole_card_mib(
    held: Sequence[DiscoveredGpu], cards: Sequence[DiscoveredGpu], environment: Mapping[str, str]
) -> int:
    """The size that CUDA reports for the largest of `cards` of which only a share is `held`, or 0 if there is none."""
    if (limit := environment.get(shares.DRIVER_LIMIT, "")).isdecimal():
        cards = [replace(card, memory=min(card.memory, int(limit) * MIB)) for card in cards]
    sizes = {card.uuid: card.memory for card in held}
    return max((card.memory // MIB for card in cards if sizes.get(card.uuid, card.memory) < card.memory), default=0)


@cache
def local_sizes() -> tuple[int, int]:
    """The MiB of the smallest card, since Ray may hand out any of them, and `whole_card_mib`. 0 for no telling."""
    try:
        cards, environment = discover().cards, _node_environment()
    except (NoNvml, OSError):
        return 0, 0
    visible = visible_cards(cards, environment)
    return min((card.memory // MIB for card in visible), default=0), whole_card_mib(visible, cards, environment)


def _node_environment() -> Mapping[str, str]:
    """A worker is told its own cards and size, so its node's are read from its raylet."""
    if not (raylet := os.environ.get("RAY_RAYLET_PID")):
        return os.environ
    entries = os.fsdecode(Path("/proc", raylet, "environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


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
