"""What the agent offers on its node, or why it offers nothing."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from berth.model.machine import Machine


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    message: str
    """The cause and the fix, for the node's condition."""


SWITCHED_OFF = Refusal("SwitchedOff", "the agent runs with --no-devices")


def offer_of(machine: Machine, in_toolkit: Collection[str]) -> Machine | Refusal:
    """The machine, less the cards whose UUID the toolkit's CDI spec does not name."""
    if not machine.cards:
        return Refusal("NoGPUs", "the NVIDIA driver shows no GPU; check `nvidia-smi -L` on the node")
    sound = [card for card in machine.cards if not card.fault]
    missing = [card for card in sound if card.uuid not in in_toolkit]
    if sound and missing == sound:
        return Refusal(
            "NoToolkitSpec",
            "no CDI spec of kind nvidia.com/gpu names these GPUs by UUID; run "
            "`nvidia-ctk cdi generate --device-name-strategy=uuid --output=/etc/cdi/nvidia.yaml` on the node",
        )
    fault = "is not in the toolkit's CDI spec, which `nvidia-ctk cdi generate` renews"
    return replace(machine, cards=tuple(replace(c, fault=fault) if c in missing else c for c in machine.cards))


def describe(machine: Machine) -> str:
    out = [card for card in machine.cards if card.fault]
    count = f"{len(machine.cards) - len(out)} of {len(machine.cards)} GPUs are offered"
    return "; ".join([count, *(f"GPU {card.index} ({card.uuid or 'UUID unknown'}) {card.fault}" for card in out)])
