"""The cards that HAMi's and Volcano's device plugins list on a node, whose resources count slots and not cards."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from berth.model.errors import BadInput
from berth.model.quantity import MIB

_MODEL_FIELD = {"hami.io/node-nvidia-register": 4, "volcano.sh/node-vgpu-register": 3}
"""Cards end with a colon, and their fields are a UUID, slots, MiB and more. Later releases of HAMi write JSON."""

_MOST_MIB = 2**30


class Registered(NamedTuple):
    model: str
    memory: int
    healthy: bool


class _Entry(msgspec.Struct):
    devmem: int = 0
    type: str = ""
    health: bool = False


def has_register(annotations: Mapping[str, str]) -> bool:
    return not annotations.keys().isdisjoint(_MODEL_FIELD)


def read_register(annotations: Mapping[str, str]) -> list[Registered]:
    for key, model_field in _MODEL_FIELD.items():
        if text := annotations.get(key, "").strip():
            try:
                entries = _entries(text, model_field)
            except (ValueError, IndexError, RecursionError):
                raise BadInput(
                    f"metadata.annotations[{key}]: this is no list of cards; restart the device plugin that "
                    "writes it, or remove it if that plugin is gone"
                ) from None
            return [Registered(each.type, min(max(each.devmem, 0), _MOST_MIB) * MIB, each.health) for each in entries]
    return []


def _entries(text: str, model_field: int) -> list[_Entry]:
    if text.startswith("["):
        return msgspec.json.decode(text, type=list[_Entry])
    cards = (card.split(",") for card in text.split(":") if card)
    return [_Entry(int(fields[2]), fields[model_field], "false" not in fields) for fields in cards]
