"""What the agent offers on its node, or why it offers nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from berth.model.machine import Machine
from berth.model.shares import Enforcement

_FIRST_DRIVER_WITH_LIMITS = 615


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    message: str
    """The cause and the fix, for the node's condition."""


SWITCHED_OFF = Refusal("SwitchedOff", "the agent runs with --no-devices")


@dataclass(frozen=True, slots=True)
class Offer:
    machine: Machine
    devices: Mapping[str, str]
    """The CDI device of each sound card, by its UUID."""
    enforcement: Enforcement = Enforcement.WATCHED
    caveat: str = ""
    """Why shares are only counted, if they are."""


def offer_of(machine: Machine, devices: Mapping[str, str], problem: str) -> Offer | Refusal:
    """The machine, less the cards that have no CDI device. `problem` says why they have none."""
    if not machine.cards:
        return Refusal("NoGPUs", "the NVIDIA driver shows no GPU; check `nvidia-smi -L` on the node")
    sound = [card for card in machine.cards if not card.fault]
    missing = [card for card in sound if card.uuid not in devices]
    if sound and missing == sound:
        return Refusal("NoToolkitSpec", f"no GPU can be handed to a container: {problem}")
    cards = (
        replace(card, fault=f"has no CDI device: {problem}") if card in missing else card for card in machine.cards
    )
    return Offer(replace(machine, cards=tuple(cards)), devices)


def driver_has_limits(machine: Machine) -> bool:
    branch = machine.driver.partition(".")[0]
    return branch.isdecimal() and int(branch) >= _FIRST_DRIVER_WITH_LIMITS


def describe(offer: Offer) -> str:
    cards = offer.machine.cards
    out = [f"GPU {card.index} ({card.uuid or 'UUID unknown'}) {card.fault}" for card in cards if card.fault]
    shares = ": ".join(filter(None, (f"shares are {offer.enforcement}", offer.caveat)))
    return "; ".join([f"{len(cards) - len(out)} of {len(cards)} GPUs are offered", *out, shares])
