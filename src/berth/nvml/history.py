"""What must be remembered because the driver reports it once: a lost card's identity, and fatal Xids."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from berth.model.links import LinkGraph
from berth.model.machine import DiscoveredGpu, Machine

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class History:
    machine: Machine = field(default_factory=Machine)
    """The last reading, without the faults that come from Xids."""
    xids: dict[str, int] = field(default_factory=dict)
    """By UUID. Only the first is kept, since those after it are mostly its effects."""

    def after_reading(self, machine: Machine, keep_links: bool) -> "History":
        """With `keep_links`, the links of a faulty card, which cannot be read, stay as they were."""
        before = self.machine
        if not _same_slots(before, machine):
            return replace(self, machine=machine)
        cards = tuple(map(_keep_identity, before.cards, machine.cards))
        links = _keep_links(before, machine) if keep_links else machine.links
        return replace(self, machine=Machine(cards, links))

    def after_xid(self, index: int, xid: int) -> "History":
        uuid = self.machine.cards[index].uuid
        return replace(self, xids={uuid: xid} | self.xids) if uuid else self

    def present(self) -> Machine:
        cards = (
            replace(card, fault=card.fault or f"reported Xid {self.xids[card.uuid]}")
            if card.uuid in self.xids
            else card
            for card in self.machine.cards
        )
        return replace(self.machine, cards=tuple(cards))


def _same_slots(before: Machine, now: Machine) -> bool:
    """Whether indices still mean the same cards, which a reload of the driver can change."""
    return len(before.cards) == len(now.cards) and all(
        old.uuid == new.uuid for old, new in zip(before.cards, now.cards, strict=True) if old.uuid and new.uuid
    )


def _keep_identity(old: DiscoveredGpu, new: DiscoveredGpu) -> DiscoveredGpu:
    return replace(old, fault=new.fault) if new.fault and old.uuid else new


def _keep_links(before: Machine, now: Machine) -> LinkGraph | None:
    if before.links is None or now.links is None:
        return now.links
    faulty = {card.index for card in now.cards if card.fault}
    old, new, gpus = before.links.rows, now.links.rows, range(len(now.links))
    return LinkGraph(tuple(tuple(old[a][b] if faulty & {a, b} else new[a][b] for b in gpus) for a in gpus))


def load(file: Path) -> History:
    try:
        return msgspec.json.decode(file.read_bytes(), type=History)
    except FileNotFoundError:
        return History()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning("%s cannot be read (%s), so earlier GPU faults are forgotten", file, error)
        return History()


def save(history: History, file: Path) -> None:
    draft = file.with_name(f"{file.name}.draft")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(history))
        draft.replace(file)
    except OSError as error:
        log.warning("%s cannot be written (%s), so a restart will forget GPU faults", file, error.strerror)
